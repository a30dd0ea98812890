"""Training on games from files, of which there are only so many."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from mwi.inputs import splits
from mwi.train.gpt.recipe import Recipe
from mwi.worlds.base import Episodes, World

_HELD_OUT, _PASSES, _FEWEST_STEPS = 0.1, 20, 50


def split(games: Episodes, world: World) -> tuple[Episodes, Episodes]:
    """Games to train on and games to score. Views and copies of one game stay on one side."""
    if not isinstance(games, Episodes):
        raise TypeError("games are Episodes, such as those of world.read(path)")
    if games.world.vocab != world.vocab:
        raise ValueError(f"the games are from {games.world.name}, not {world.name}")
    fitted, held_out = splits.split(splits.copies(games), _HELD_OUT, seed=0)
    splits.require_held_out(held_out)
    return games[np.sort(fitted)], games[np.sort(held_out)]


def fitted_to(recipe: Recipe, games: Episodes, steps: int | None) -> Recipe:
    """Only the tokens played are known, and a few games are soon learnt by heart."""
    enough = max(_PASSES * len(games) // recipe.games_per_step, _FEWEST_STEPS)
    steps = steps or min(recipe.steps, enough)
    return replace(
        recipe, steps=steps, targets="sampled", telling_share=0, dispute_weight=0, lean=0.5
    )


def digest(games: Episodes) -> str:
    return hashlib.sha256((games.tokens * games.mask).astype("<i8").tobytes()).hexdigest()[:16]
