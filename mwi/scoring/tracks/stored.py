"""What the tracks share: a task with its data, the shipped ones, and how a method is entered."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mwi.inputs import prompts
from mwi.inputs.prompts import Prompts
from mwi.models.catalogue import DATA
from mwi.models.loading import load
from mwi.scoring.tracks import planted
from mwi.store import Format
from mwi.worlds import registry
from mwi.worlds.base import Episodes, as_array

FOLDER = DATA / "scoreboard" / "v1"
"""A change to any task makes a new folder, so that scores of one version can always be compared."""
FORMAT = Format("mwi-scoreboard-tasks", version=1, fields={"tasks": dict})
FITTING, SCORING = "fitting", "scoring"


class Entry(NamedTuple):
    method: Callable[[Any], Any]
    role: str = "built in"
    split: str = FITTING
    """Only a ceiling is shown the other."""
    untrained: bool = False
    roles: Mapping[str, str] = {}
    """Its role on those tasks, by name, where it has another."""


@dataclass(frozen=True, eq=False)
class Stored:
    """A task with both of its splits. A method is given one of them, in its track's own form."""

    track: str
    name: str
    settings: dict[str, Any]
    model: Callable[[], Any]
    """It makes a new one each time, so that no method can change another's, or the judge's."""
    _splits: Mapping[str, Mapping[str, Any]]
    built_in_rows: list[pd.DataFrame] = field(default_factory=list)
    """Once they are known."""

    def split(self, split: str) -> dict[str, Any]:
        """A copy, for the same reason."""
        return {
            key: x[np.arange(len(x))] if isinstance(x, Episodes | Prompts) else deepcopy(x)
            for key, x in self._splits[split].items()
        }

    def __repr__(self) -> str:
        return f"<task {self.name}, for the track {self.track}>"


def model_named(name: str) -> Any:
    return planted.model() if name == "planted" else load(name)


def read(track: str) -> dict[str, Stored]:
    tensors, header = FORMAT.read_tensors(FOLDER / f"{track}.safetensors")
    tasks = {}
    for name, settings in header["tasks"].items():
        splits: dict[str, dict[str, Any]] = {FITTING: {}, SCORING: {}}
        for key, tensor in tensors.items():
            if key.startswith(f"{name}/"):
                _, split, part = key.split("/")
                splits[split][part] = _widened(part, tensor, settings["model"])
        known = {"planted": planted.EDGES} if settings["model"] == "planted" else {}
        make = partial(model_named, settings["model"])
        tasks[name] = Stored(track, name, settings | known, make, splits)
    return tasks


def _widened(part: str, tensor: Any, model: str) -> Any:
    """Tokens are stored as bytes, and each shipped task's model has its world's name."""
    if part in ("base", "source", "games", "others"):
        world, tokens = registry.world(model), tensor.long().numpy()
        return Episodes(world, tokens, tokens != world.padding)
    return tensor.long() if part in ("clean", "corrupt") else tensor


def as_games(model: Any, given: Any) -> Episodes | Prompts:
    """A user's inputs, checked against the model, in a form from which rows can be taken."""
    text = prompts.whole(model, given)
    return given if isinstance(given, Episodes) else text


def for_each(given: Any, n: int, what: str) -> np.ndarray:
    """One value for each of `n` pairs, from that many or from one."""
    array = np.atleast_1d(as_array(given))
    if len(array) not in (1, n):
        raise ValueError(f"{what} has {len(array)} entries for {n} pairs")
    return np.broadcast_to(array, (n, *array.shape[1:])).copy()
