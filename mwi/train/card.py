"""What a finished run says about itself."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from mwi.evaluation import METRICS, evaluate
from mwi.train.trainer import Trainer
from mwi.worlds.base import TEST_SEED

_TEST_GAMES = 1000


def describe(trainer: Trainer, wall: float, cpu: float) -> dict[str, Any]:
    """The model's shape, what its training cost, its held-out scores, and the recipe's priors."""
    recipe, world = trainer.recipe, trainer.world
    scores = evaluate(trainer.model, world.sample(_TEST_GAMES, TEST_SEED))
    intervals = {name: [round(end, 5) for end in ends] for name, ends in scores.intervals.items()}
    return {
        "config": asdict(trainer.model.cfg),
        "tied": trainer.tied,
        "training": {
            "games": sum(recipe.batch_shape(step, world.n_ctx)[1] for step in range(recipe.steps)),
            "seconds": round(wall),
            "cpu_seconds": round(cpu),
            "device": trainer.device.type,
        },
        "metrics": {
            "games": _TEST_GAMES,
            "seed": TEST_SEED,
            **{name: round(getattr(scores, name), 5) for name in METRICS},
            "intervals": intervals,
        },
        "notes": _notes(trainer),
    }


def _notes(trainer: Trainer) -> list[str]:
    recipe = trainer.recipe
    notes = ["Trained on next-token prediction alone, on fresh games; no board label was used."]
    if trainer.tied:
        notes.append("The weights are tied under the board's eight symmetries. This is a prior.")
    if recipe.targets == "exact":
        notes.append("The target is the exact next-token distribution, not one sampled token.")
    if recipe.curriculum_share:
        notes.append(f"The first {recipe.curriculum_share:.0%} of steps saw shorter prefixes.")
    return notes
