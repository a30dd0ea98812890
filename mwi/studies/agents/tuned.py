"""A fair test of the biology: one task, with every reservoir tuned alike and trained for long."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mwi.models.catalogue import AGENTS
from mwi.reservoirs.tasks.suite import slug
from mwi.studies.agents.records import Record
from mwi.studies.agents.returns import final_reward
from mwi.studies.agents.runs import Run
from mwi.studies.runner import run_jobs

SHIPPED = AGENTS / "tuned.safetensors"
CANDIDATES = [
    (("gamma", gamma), ("learning_rate", rate), ("freeze_after", 5))
    for gamma, rate in [(0.9, 0.002), (0.95, 0.004), (0.99, 0.004)]
]
_SEEDS, _TUNING_SEED = 5, 100


def grid(
    task: str, reservoirs: Sequence[str], steps: int, root: Path, address: str | None = None
) -> list[Record]:
    """Each reservoir takes the candidate that learns best in half the steps, on a seed of its own.

    That is judged by the return in training, so no held-out episode has a say.
    """

    def trained(runs: list[Run]) -> list[Record]:
        names = (
            f"{r.task}-{r.source}-{r.seed}-{r.steps}-{CANDIDATES.index(r.settings)}" for r in runs
        )
        return run_jobs({root / slug(n): r for n, r in zip(names, runs, strict=True)}, address)

    trials = [Run(r, task, _TUNING_SEED, steps // 2, c) for r in reservoirs for c in CANDIDATES]
    learned = [final_reward(record.arrays["curve"]) for record in trained(trials)]
    best = dict(zip(reservoirs, np.reshape(learned, (len(reservoirs), -1)).argmax(1), strict=True))
    return trained(
        [Run(r, task, s, steps, CANDIDATES[best[r]]) for s in range(_SEEDS) for r in best]
    )
