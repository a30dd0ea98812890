"""The reservoir by task by seed grid. A run that is shipped, or finished, is not repeated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mwi.models import agent_file
from mwi.models.catalogue import AGENTS
from mwi.reservoirs import catalogue, networks
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.envs import make
from mwi.reservoirs.tasks.suite import TASKS, slug
from mwi.studies.agents import records
from mwi.studies.agents.records import Record
from mwi.studies.runner import run_jobs
from mwi.train.ppo.run import budget, train_agent, whole_rollouts

SHIPPED = AGENTS / "records.safetensors"
BUDGETS = {
    "CartPole-v1": 100_000,
    "Acrobot-v1": 100_000,
    "MountainCarContinuous-v0": 50_000,
    "Pendulum-v1": 200_000,
}
"""Of the shipped grid, which two cores train in an hour."""

_RECORD_FILE = "record.safetensors"
_MAX_RUNS = 100_000


@dataclass(frozen=True)
class Run:
    source: str
    task: str
    seed: int
    steps: int
    settings: tuple[tuple[str, float], ...] = ()

    def placed(self, cluster_has_gpu: bool) -> tuple[Self, int]:
        return self, 0

    def run(self, folder: Path) -> Record:
        # This trains nothing where the agent is there, and refuses a folder of another run.
        options: dict[str, Any] = {"steps": self.steps, "seed": self.seed}
        card = train_agent(self.source, self.task, folder, settings=dict(self.settings), **options)
        path = folder / _RECORD_FILE
        if not path.exists() or records.read(path)[0].fingerprint != card["fingerprint"]:
            policy = agent_file.read(folder / agent_file.AGENT_FILE, Policy)
            records.write(path, [Record.of(policy)])
        return records.read(path)[0]


def grid(
    *,
    reservoirs: Sequence[str | os.PathLike[str]] | None = None,
    tasks: Sequence[str] | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    paper: bool = False,
    keep: str | os.PathLike[str] | None = None,
    address: str | None = None,
) -> list[Record]:
    """With `keep`, every run is trained there. Without, shipped runs stand in where they match."""
    if isinstance(reservoirs, str) or isinstance(tasks, str):
        raise ValueError("reservoirs and tasks are lists of names")
    if keep is None and address not in (None, "local"):
        raise ValueError("a cluster needs --keep, a folder that its nodes share")
    everything = networks.PAPER if paper else networks.WITH_CONTROLS
    sources = list(dict.fromkeys(map(str, reservoirs or everything)))
    tasks = list(dict.fromkeys(tasks or (TASKS if paper else BUDGETS)))
    seeds = (4 if paper else 3) if seeds is None else seeds
    if not 0 < len(sources) * len(tasks) * seeds <= _MAX_RUNS:
        raise ValueError(f"a grid has 1 to {_MAX_RUNS:,} runs; seeds is {seeds}")
    names = [name if name in everything else catalogue.reservoir(name).name for name in sources]
    if len(set(map(slug, names))) < len(names):
        raise ValueError(f"two of the reservoirs have one name: {', '.join(names)}")

    stored = records.read(SHIPPED) if keep is None and SHIPPED.exists() else []
    shipped = {Run(r.reservoir, r.task, r.seed, r.steps): r for r in stored}
    root = Path(keep or Path("runs", "reservoirs")).expanduser().absolute()
    found: dict[Path, Record | None] = {}
    work: dict[Path, Run] = {}
    for task in tasks:
        size = (
            steps
            if steps is not None
            else budget(task)
            if paper
            else BUDGETS.get(task, budget(task))
        )
        for name, source in zip(names, sources, strict=True):
            for seed in range(seeds):
                folder = root / f"{slug(task)}-{slug(name)}-seed{seed}-steps{size}"
                found[folder] = shipped.get(Run(source, task, seed, whole_rollouts(size)))
                if found[folder] is None:
                    work[folder] = Run(source, task, seed, size)
    for task in {run.task for run in work.values()}:
        make(task).close()  # a missing simulator is named now, not hours in
    found |= dict(zip(work, run_jobs(work, address), strict=True))
    return [record for record in found.values() if record]
