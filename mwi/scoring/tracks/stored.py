"""What the tracks share: their tasks as stored, and how a method is entered."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from mwi.models.catalogue import DATA
from mwi.models.loading import load
from mwi.scoring.tracks import planted
from mwi.store import Format
from mwi.worlds import registry
from mwi.worlds.base import Episodes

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


@dataclass(frozen=True, eq=False)
class Stored:
    name: str
    settings: dict[str, Any]
    _tensors: dict[str, Tensor]

    def model(self) -> Any:
        """A new one each time, so that no method can change another's, or the judge's."""
        return (
            planted.model() if self.settings["model"] == "planted" else load(self.settings["model"])
        )

    def split(self, split: str) -> dict[str, Tensor]:
        prefix = f"{self.name}/{split}/"
        return {
            key.removeprefix(prefix): tensor.clone()
            for key, tensor in self._tensors.items()
            if key.startswith(prefix)
        }

    def games(self, tokens: Tensor) -> Episodes:
        array = tokens.long().numpy()
        return Episodes(registry.world(self.settings["model"]), array, array != 0)


def read(track: str) -> dict[str, Stored]:
    tensors, header = FORMAT.read_tensors(FOLDER / f"{track}.safetensors")
    return {name: Stored(name, settings, tensors) for name, settings in header["tasks"].items()}
