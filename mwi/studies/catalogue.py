"""Running one study by name."""

from __future__ import annotations

import os
from difflib import get_close_matches
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable, fingerprint
from mwi.studies.context import StudyContext
from mwi.studies.findings import Study
from mwi.studies.names import OF_AGENTS, STUDIES

GAMES = 300
_FEWEST, _MOST = 12, 5000
_SPEAKER = "weimann2004"  # it has an agent for every task


@tool
def study(
    name: str,
    model: str | os.PathLike[str] | Hookable | None = None,
    *,
    n: int = GAMES,
    world: str | None = None,
    layer: int | None = None,
    head: int | None = None,
    device: str | None = None,
    **grid: Any,
) -> Study:
    """Run a study: a fixed set of experiments, with controls, that answers one question.

    Probes and directions are fitted on one set of games, layers and strengths are chosen on a
    second, and every figure is measured on a third.

    Args:
        name: The study, such as `"quality"`, `"boards"`, `"routing"` or `"poker"`. The guide lists
            them all, with the worlds that each needs.
        model: A loaded model, or anything that `load` takes. The default is a shipped model.
        n: How many games or prefixes stand behind each figure, from 12 to 5,000. The poker study
            takes multiples of it.
        world: The world of an imported file, or of a model that has no card.
        layer: With `head`, the head for `"routing"` to steer, in place of the one that it finds.
        head: That head's number in its layer.
        device: Where to load a model that is given by name or path. The default is the CPU. A
            loaded model is studied where it is.
        **grid: The options of `"reservoirs"`, which takes no others: `reservoirs`, `tasks`,
            `seeds`, `steps`, `paper`, `keep` and `address`.

    Returns:
        A `Study`.

    Examples:
        >>> table = mwi.study("quality", "classic-6x6", n=12).tables["overall"]
        >>> table["games"].unique().tolist()
        ['classic', 'untrained model']

    Guide: [studies](studies.md).
    """
    if grid and name != "reservoirs":
        raise TypeError(f"the study {name} takes no option {next(iter(grid))!r}")
    if name in OF_AGENTS:
        given = (n, world, layer, head, device)
        if given != (GAMES, None, None, None, None) or (model and name != "talk"):
            raise ValueError(f"{name} is a study of agents, and takes no option of a transformer's")
        return _of_agents(name, model, grid)
    check(name, n)
    entry, options = STUDIES[name], {"layer": layer, "head": head}
    options = {key: value for key, value in options.items() if value is not None}
    if options and name != "routing":
        raise ValueError(f"only routing takes a layer and a head, not {name}")
    if model is None and not entry.models:
        raise ValueError(f"name the model to run the study {name} on")
    source = entry.models[0] if model is None else model
    if device is not None:
        inputs.usable_device(device, "study")
        if not isinstance(source, str | os.PathLike):
            raise ValueError("a loaded model is studied where it is; move it, and leave out device")
    context = resolve_name(f"mwi.studies.{entry.context}").load(source, n, world, device)
    return run(name, context, **options)


@tool
def run(name: str, context: StudyContext, **options: Any) -> Study:
    entry = STUDIES[name]
    panels = resolve_name(f"mwi.studies.{entry.function}")(context, **options)
    settings = {
        "model": str(context.source or "a loaded model"),
        "fingerprint": fingerprint(context.model),
        "world": context.world.name,
        "variants": "+".join(context.variants),
        "n": context.n,
    }
    return Study(name, entry.title, settings | options, panels)


def _of_agents(name: str, speaker: Any, grid: dict[str, Any]) -> Study:
    if name == "reservoirs":
        panels, settings = import_module("mwi.studies.agents.study").panels(**grid)
    else:
        speaker = speaker or _SPEAKER
        panels, settings = (
            import_module("mwi.studies.agents.talk").panels(speaker),
            {"model": str(speaker)},
        )
    return Study(name, OF_AGENTS[name], settings, panels)


def check(name: str, n: int) -> None:
    if name not in STUDIES:
        if name in OF_AGENTS:
            raise ValueError(f"{name} is a study of agents, not of a model")
        nearest = get_close_matches(str(name), [*STUDIES, *OF_AGENTS], cutoff=0)
        raise ValueError(f"unknown study {name!r}; the nearest are {', '.join(nearest)}")
    if not isinstance(n, int) or not _FEWEST <= n <= _MOST:
        raise ValueError(f"a study takes {_FEWEST} to {_MOST:,} games, not {n!r}")
