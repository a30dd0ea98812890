"""Sets of studies that make one report."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from mwi.models.catalogue import shipped
from mwi.studies import catalogue
from mwi.studies.findings import Study
from mwi.studies.grid import run_grid
from mwi.studies.names import STUDIES, SUITES

_TWO_RULES = "classic+nomidflip-6x6"
_FOUR_RULES = "classic+nomidflip+delflank+iago-6x6"
_OPTIONS = {
    **{suite: {"n", "keep", "address", "device"} for suite in SUITES},
    "reservoirs": {"reservoirs", "tasks", "seeds", "steps", "paper", "keep", "address"},
    "talk": {"model"},
}
_FLAGS = {"n": "sample", "reservoirs": "reservoir", "tasks": "task"}


def run(name: str, **options: Any) -> tuple[list[Study], list[str]]:
    """One study or a suite, and notes on what it leaves out."""
    allowed = _OPTIONS.get(name, {"n", "model", "world", "layer", "head", "device"})
    if extra := sorted(options.keys() - allowed):
        raise ValueError(f"--{_FLAGS.get(extra[0], extra[0])} does not go with {name}")
    if name not in SUITES:
        return [catalogue.study(name, **options)], []

    jobs, notes = _paper() if name == "metaothello" else (_beyond(), [])
    jobs = [
        {**job, "n": options.get("n", catalogue.GAMES), "device": options.get("device")}
        for job in jobs
    ]
    if name == "beyond":  # hours of training are always kept
        options.setdefault("keep", Path("runs", name))
    if "keep" not in options and options.get("address") not in (None, "local"):
        raise ValueError("a cluster needs --keep, a folder that its nodes share")
    with tempfile.TemporaryDirectory() as scratch:
        studies = run_grid(jobs, options.get("keep", scratch), address=options.get("address"))
    return sorted(studies, key=lambda study: [*STUDIES].index(study.name)), notes


def _paper() -> tuple[list[dict[str, Any]], list[str]]:
    models = STUDIES["quality"].models
    jobs = [
        {"model": model, "studies": [name for name in STUDIES if model in STUDIES[name].models]}
        for model in models
        if model in shipped()
    ]
    return jobs, [
        f"No {model} model is shipped, so it is not studied."
        for model in models
        if model not in shipped()
    ]


def _beyond() -> list[dict[str, Any]]:
    seeds = [
        {"world": _TWO_RULES, "presets": ["identity"], "seed": seed, "studies": ["routing"]}
        for seed in range(3)
    ]
    priors = [
        {
            "world": f"classic:{percent}+nomidflip:{100 - percent}-6x6",
            "steps": 4000,
            "studies": ["quality", "prior"],
        }
        for percent in (50, 90, 99)
    ]
    four_way = {"world": _FOUR_RULES, "steps": 8000, "studies": ["quality", "boards"]}
    return [*seeds, *priors, four_way]
