"""Many trainings and studies, in this process or on Ray. What is finished is not repeated."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mwi.models import checkpoint
from mwi.models.catalogue import is_published, locate
from mwi.store import check_writable
from mwi.studies import catalogue
from mwi.studies.findings import Study, load_study
from mwi.studies.runner import run_jobs
from mwi.train.gpt.recipe import PRESETS
from mwi.train.gpt.run import train_model
from mwi.worlds import registry


@dataclass(frozen=True)
class Job:
    """Studies of a model that exists, or of one trained on `world` by each of `presets` in turn."""

    studies: Sequence[str] = ()
    model: str | None = None
    world: str | None = None
    presets: Sequence[str] = ("short",)
    steps: int | None = None
    seed: int = 0
    n: int = catalogue.GAMES
    device: str | None = None
    """By default, training takes a GPU if there is one, and studies take the CPU."""

    def __post_init__(self) -> None:
        if (self.model is None) == (self.world is None):
            raise ValueError("give a job either a model to study or a world to train on")
        if isinstance(self.studies, str) or isinstance(self.presets, str):
            raise ValueError("a job's studies and presets are lists of names")
        if not self.presets or set(self.presets) - set(PRESETS):
            raise ValueError(f"presets are {self.presets}; use some of {', '.join(PRESETS)}")
        for name in self.studies:
            catalogue.check(name, self.n)

    @property
    def name(self) -> str:
        """Of its folder. This also checks that the model or the world exists."""
        if is_published(self.model):
            parts = [str(self.model)]
        elif self.model is not None:
            folder = locate(self.model)
            parts = [folder.resolve().name, checkpoint.read_card(folder)["fingerprint"]]
        else:
            world = registry.world(str(self.world)).name
            parts = [world, *self.presets, f"seed{self.seed}"]
            parts += [f"steps{self.steps}"] if self.steps else []
        return re.sub(r"[^\w.+-]", "_", "-".join(parts))

    def placed(self, cluster_has_gpu: bool) -> tuple[Job, int]:
        device = self.device or ("cuda" if self.world and cluster_has_gpu else "cpu")
        if not device.startswith("cuda"):
            return replace(self, device=device), 0
        if not cluster_has_gpu:
            raise ValueError(f"a job asks for the device {device!r}, and Ray has no GPU")
        return replace(self, device="cuda"), 1  # a worker sees only the GPU that it was given

    def run(self, folder: Path) -> list[Study]:
        model: Any = self.model
        paths = {name: folder / f"{name}-{self.n}.json" for name in self.studies}
        tabled = bool(paths) and all(path.exists() for path in paths.values())  # needs no weights
        for stage, preset in enumerate(self.presets if self.world and not tabled else ()):
            seed, out = len(self.presets) * self.seed + stage, folder / f"stage{stage}"
            options: dict[str, Any] = {"steps": self.steps, "seed": seed, "device": self.device}
            train_model(str(self.world), out, preset=preset, init=model, **options)
            model = out
        for name, path in paths.items():
            if not path.exists():
                study = catalogue.study(name, model, n=self.n, device=self.device)
                study.settings["model"] = self.model or folder.name
                study.save(path)
        return [load_study(paths[name]) for name in self.studies]


def run_grid(
    jobs: Iterable[Mapping[str, Any]], folder: str | os.PathLike[str], *, address: str | None = None
) -> list[Study]:
    """Train and study many models, in this process or on a Ray cluster.

    Every step is stored in the job's own folder, so the same call goes on from where it stopped.

    Args:
        jobs: A dict for each job. It has either a `model` to study, or a `world` to train on by
            each of `presets` in turn, with `steps` and `seed`. `studies` lists the studies to run,
            `n` is their number of games, and `device` is where to train and study.
        folder: Under this, each job gets a folder. A cluster's nodes must share it.
        address: `"local"`, or a cluster's address, to run the jobs on Ray. A job then takes one
            core, and one GPU if it trains and there are any. If its worker dies, it is resumed.

    Returns:
        Every job's studies, in order.

    Examples:
        >>> jobs = [{"model": "classic-6x6", "studies": ["quality"], "n": 12}]
        >>> mwi.run_grid(jobs, "runs/grid")
        [<study quality: overall, alpha, legal>]

    Guide: [grids](studies.md#grids).
    """
    root = Path(folder).expanduser().absolute()
    work: dict[Path, Job] = {}
    for index, given in enumerate(jobs):
        try:
            job = Job(**given)
            if work.setdefault(root / job.name, job) is not job:
                raise ValueError("an earlier job has the same model; list all its studies there")
        except (TypeError, ValueError) as error:
            raise ValueError(f"job {index}: {error}") from error
    check_writable(root / "jobs")
    return [study for studies in run_jobs(work, address) for study in studies]
