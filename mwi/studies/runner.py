"""Jobs that each own a folder, run in this process or on Ray."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import gymnasium
import torch

from mwi import inputs
from mwi.worlds import registry

_RETRIES = 5

T = TypeVar("T", covariant=True)


class Runnable(Protocol[T]):
    def run(self, folder: Path) -> T:
        """Called again after a kill, it goes on from what the folder holds."""

    def placed(self, cluster_has_gpu: bool) -> tuple[Runnable[T], int]:
        """The job with its device settled, and how many GPUs it will use."""


def run_jobs(work: Mapping[Path, Runnable[T]], address: str | None) -> list[T]:
    if address is None or not work:
        return [job.run(path) for path, job in work.items()]
    try:
        import ray
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "an address needs the extra mwi[ray]: in mwi's checkout, pip install '.[ray]'"
        ) from error

    started = not ray.is_initialized()
    if started:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        local = {"include_dashboard": False} if address == "local" else {}
        ray.init(address, log_to_driver=False, **local)
    try:
        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_run_alone)
        has_gpu = ray.cluster_resources().get("GPU", 0) > 0
        placed = {path: job.placed(has_gpu) for path, job in work.items()}
        pending = [
            task.options(num_gpus=n_gpus).remote(
                job, path, Path.cwd(), registry.registered, _tasks(job)
            )
            for path, (job, n_gpus) in placed.items()
        ]
        left = pending
        with inputs.progress("jobs", len(pending), "job") as bar:
            while left:  # a job that fails is raised only once the others are done and stored
                left = ray.wait(left)[1]
                bar.update()
        try:
            return ray.get(pending)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
    finally:
        if started:
            ray.shutdown()


def _tasks(job: Any) -> dict[str, Any]:
    """A worker knows nothing of a task that the user has registered."""
    name = getattr(job, "task", None)
    return {name: gymnasium.registry[name]} if name in gymnasium.registry else {}


def _run_alone(
    job: Runnable[T], folder: Path, cwd: Path, worlds: Mapping[str, Any], tasks: Mapping[str, Any]
) -> T:
    gymnasium.registry.update(tasks)
    registry.registered.update(worlds)
    torch.set_num_threads(1)
    if cwd.is_dir():  # a job's model may be a relative path
        os.chdir(cwd)
    return job.run(folder)
