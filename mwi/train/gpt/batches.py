"""What a training step sees: games, the distribution to predict, and each term's weight."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int, Shaped

from mwi.inputs import cut
from mwi.train.gpt.recipe import Recipe
from mwi.worlds.base import Episodes, World

_TRAINING_SEEDS = 2**62  # far above any seed that people type, so that their games are held out


def draw(
    recipe: Recipe, world: World, seed: int, step: int, recorded: Episodes | None = None
) -> tuple[
    Int[np.ndarray, "game pos"],
    Float[np.ndarray, "game pos vocab"],
    Float[np.ndarray, "game pos #vocab"],
]:
    """Tokens, targets and weights. They depend on the arguments alone."""
    length, n_games = recipe.batch_shape(step, world.n_ctx)
    exact = recipe.targets == "exact"
    seed = _TRAINING_SEEDS + (seed << 32) + step
    if recorded is None:
        games = _fresh(recipe, world, n_games, seed, step)
    else:
        rng = np.random.default_rng(seed)
        games = world._disguised(recorded[rng.integers(len(recorded), size=n_games)], rng)
    games = cut(games[np.argsort(games.mask.sum(1), kind="stable")], length + (not exact))
    if games.tokens.shape[1] < 2 or (games.tokens[games.mask] >= len(world.vocab)).any():
        raise ValueError(f"{world.name} must sample two or more tokens a game, all in its vocab")
    if exact:
        tokens, mask, targets = games.tokens, games.mask, world.next_token_probs(games)
    else:
        tokens, mask = games.tokens[:, :-1], games.mask[:, 1:]
        targets = games.tokens[:, 1:, None] == np.arange(len(world.vocab))
    counted = (mask & targets.any(-1))[..., None]
    weight = counted * world._loss_weights(games)[:, : mask.shape[1], None]
    weight = weight / max(weight.sum(), 1)
    if recipe.dispute_weight:
        weight = weight * (1 + recipe.dispute_weight * world._disputed(games)[:, : mask.shape[1]])
    return (
        np.where(mask, tokens, 0),
        (targets * counted).astype(np.float32),
        weight.astype(np.float32),
    )


def _fresh(recipe: Recipe, world: World, n: int, seed: int, step: int) -> Episodes:
    """An exact target depends on its prefix alone, so the choice of prefixes does not bias it."""
    n_telling = round(recipe.telling_share * n)
    games = world.sample(n - n_telling, seed)
    if not n_telling:
        return games
    telling = world._sample_telling(n_telling, seed, recipe.lean_at(step))
    return Episodes(world, _joined(games.tokens, telling.tokens), _joined(games.mask, telling.mask))


def _joined(*parts: Shaped[np.ndarray, "_ _"]) -> Shaped[np.ndarray, "game pos"]:
    n_pos = max(part.shape[1] for part in parts)
    return np.vstack([np.pad(part, ((0, 0), (0, n_pos - part.shape[1]))) for part in parts])
