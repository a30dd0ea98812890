"""A fair test of the biology: one task, with every reservoir tuned alike and trained for long."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mwi import stats
from mwi.models.catalogue import AGENTS
from mwi.reservoirs import networks
from mwi.reservoirs.tasks.suite import slug
from mwi.results import Panel
from mwi.studies.agents import genes, records, returns
from mwi.studies.agents.records import Record
from mwi.studies.agents.runs import Run
from mwi.studies.runner import run_jobs

SHIPPED = AGENTS / "tuned.safetensors"
CANDIDATES: list[tuple[tuple[str, float], ...]] = [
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
    learned = [returns.final_reward(record.arrays["curve"]) for record in trained(trials)]
    best = dict(zip(reservoirs, np.reshape(learned, (len(reservoirs), -1)).argmax(1), strict=True))
    return trained(
        [Run(r, task, s, steps, CANDIDATES[best[r]]) for s in range(_SEEDS) for r in best]
    )


def panels() -> Iterator[Panel]:
    found = records.read(SHIPPED)
    runs = returns.table(found).assign(sampled=[record.arrays["sampled"][0] for record in found])
    pairs = [pair for pair in returns.with_controls(runs) if pair[0] in networks.GENE_NETWORKS]
    policies = {"likeliest action": "score", "sampling": "sampled"}
    yield Panel(
        "tuned biology",
        "The same with frozen statistics, five seeds and longer runs. Each reservoir has the best "
        f"of {len(CANDIDATES)} discounts and learning rates, chosen on a seed of its own.",
        stats.stack({k: returns.biology(runs, pairs, v) for k, v in policies.items()}, "policy"),
    )
    rows = []
    for name, own in runs.groupby("reservoir", sort=False):
        discount, rate = found[own.index[0]].arrays["discount_and_rate"].round(4)
        late = np.mean([returns.binned(found[i].arrays["curve"]) for i in own.index], 0)
        row = stats.means(own["score"].to_numpy(), {"task": own["task"][:1], "reservoir": [name]})
        more = {"sampled": own["sampled"].mean(), "discount": discount, "rate": rate}
        more |= {"late gain": late[-2:].mean() - late[-4:-2].mean()}
        rows.append(row.assign(steps=own["steps"].max(), **more, random=own["random_score"].mean()))
    yield Panel(
        "tuned returns",
        "Each reservoir's mean held-out return over those seeds. late gain is the training return "
        "in the last fifth of the run, less that in the fifth before; near 0, it has converged.",
        pd.concat(rows, ignore_index=True),
    )
    yield replace(next(genes.panels(found)), key="tuned knock-outs")
