"""Real states of each task, sorted by the move that a reference player makes in them.

The speaking agent has no say in them: if it had, its agreement would be built in.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from jaxtyping import Float, Float32

from mwi.models.catalogue import DATA
from mwi.reservoirs.tasks.suite import slug
from mwi.store import Format

_FORMAT = Format("mwi-talk-states", version=1, fields={"reference": str})
_FOLDER = DATA / "talk"

States = Float32[np.ndarray, "state n"]


@dataclass(frozen=True, eq=False)
class Bank:
    reference: str
    by_move: Mapping[str, States]
    """Without the moves that the reference never makes."""
    visited: States
    bounds: Float[np.ndarray, "2 n"]
    """Of the task's observations."""

    def draw(self, move: str | None, seed: int) -> tuple[Float32[np.ndarray, " n"], str]:
        """A state for `move`, or for any if it has none; and the reference's move there."""
        rng = np.random.default_rng(seed)
        if move is None or move not in self.by_move:
            move = sorted(self.by_move)[rng.integers(len(self.by_move))]
        return rng.choice(self.by_move[move]), move

    def save(self, task: str) -> None:
        arrays = {f"move.{name}": states for name, states in self.by_move.items()}
        arrays |= {"visited": self.visited, "bounds": self.bounds}
        tensors = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
        path = _FOLDER / f"{slug(task)}.safetensors"
        _FORMAT.write_tensors(path, tensors, {"reference": self.reference})


@cache
def bank(task: str) -> Bank:
    tensors, header = _FORMAT.read_tensors(_FOLDER / f"{slug(task)}.safetensors")
    arrays = {name.removeprefix("move."): tensor.numpy() for name, tensor in tensors.items()}
    visited, bounds = arrays.pop("visited"), arrays.pop("bounds")
    return Bank(header["reference"], arrays, visited, bounds)
