"""What a run's checkpoint says about itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import nn

from mwi import inputs
from mwi.evaluation import METRICS, evaluate
from mwi.models.tied import TiedGPT
from mwi.train.gpt.trainer import Trainer
from mwi.worlds.base import TEST_SEED, Episodes

_EARLIER = "In an earlier stage: "


def describe(
    trainer: Trainer,
    stored: nn.Module,
    held_out: Episodes | None,
    n_games: int,
    earlier: Sequence[str],
    wall: float,
    cpu: float,
) -> dict[str, Any]:
    """The model's shape, what its training cost, its held-out scores, and the recipe's priors.

    `stored` is the model as it will be read back. `held_out` stand in for fresh games, and
    `earlier` are the notes of the stage before.
    """
    recipe, world = trainer.recipe, trainer.world
    games = world.sample(n_games, TEST_SEED) if held_out is None else held_out[:n_games]
    scores = evaluate(stored, inputs.cut(games, world.n_ctx))
    steps = range(trainer.steps_done)
    names = [*METRICS, "loss"] if world.probs_hold_for(games) else ["loss"]
    names = [name for name in names if math.isfinite(getattr(scores, name))]  # as JSON has no NaN
    intervals = {
        name: [round(end, 5) for end in ends]
        for name in names
        if all(map(math.isfinite, ends := scores.intervals[name]))
    }
    return {
        **world.card_fields(),
        "step": trainer.steps_done,
        "config": asdict(trainer.model.cfg),
        "tied": trainer.tied,
        "training": {
            "games": sum(recipe._batch_shape(step, world.n_ctx)[1] for step in steps),
            "seconds": round(wall),
            "cpu_seconds": round(cpu),
            "device": trainer.device.type,
        },
        "metrics": {
            "games": len(games),
            "seed": TEST_SEED if held_out is None else None,
            **{name: round(getattr(scores, name), 5) for name in names},
            "intervals": intervals,
        },
        "notes": _notes(trainer, earlier),
    }


def _notes(trainer: Trainer, earlier: Sequence[str]) -> list[str]:
    recipe, recorded = trainer.recipe, trainer.recorded
    games = "fresh games" if recorded is None else f"{len(recorded):,} given games"
    notes = [f"Trained on next-token prediction alone, on {games}; no label was used."]
    if trainer.tied:
        notes.append("The weights are tied under the board's eight symmetries. This is a prior.")
    if isinstance(trainer.model, TiedGPT) and len(trainer.model.rows) > 1:
        notes.append(
            "Each token map has its own embedding and unembedding, tied under its own symmetries; "
            "a token's vector is their sum. The maps share no weights, but do share that prior."
        )
    if recipe.targets == "exact":
        notes.append("The target is the exact next-token distribution, not one sampled token.")
    if recipe.curriculum_share:
        notes.append(f"The first {recipe.curriculum_share:.0%} of steps saw shorter prefixes.")
    notes += trainer.world.card_notes(asdict(recipe) | asdict(trainer.model.cfg))
    if recipe.dispute_weight:
        notes.append(
            f"A move that only one rule set allows weighed {1 + recipe.dispute_weight:g} times as "
            "much in the loss as another, which leaves the optimum where it is."
        )
    inherited = (note.removeprefix(_EARLIER) for note in earlier)
    return notes + [_EARLIER + note for note in inherited if note not in notes]
