"""What can be said of each task: its state, its moves, and sentences that ask for them."""

from __future__ import annotations

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from mwi.reservoirs.tasks.envs import Spaces


@dataclass(frozen=True)
class Move:
    does: str
    cues: str
    examples: Sequence[str]
    actions: Sequence[int] = ()
    along: Sequence[float] = ()
    opposite: str | None = None


@dataclass(frozen=True)
class Card:
    about: str
    things: Sequence[str]
    """What a language model calls the task. A small one picks these far better than an id."""
    goal: str
    examples: Sequence[str]
    moves: Mapping[str, Move]
    fields: Sequence[str] = ()
    """The names of an observation's first entries."""
    dead_zone: float = 0.15
    """A share of the box, within which an action is no move in any direction."""

    def scores(self, outputs: Float[np.ndarray, "*batch output"], spaces: Spaces) -> np.ndarray:
        """How strongly a policy's outputs stand for each move, on the last axis."""
        if spaces.discrete:
            return np.stack([outputs[..., m.actions].max(-1) for m in self.moves.values()], -1)
        shares = np.clip(outputs / spaces.high, -1, 1)
        scores = [
            shares[..., : len(move.along)] @ move.along / np.abs(move.along).sum()
            if move.along
            else np.full(shares.shape[:-1], self.dead_zone)
            for move in self.moves.values()
        ]
        return np.stack(scores, -1)

    def move(self, action: ArrayLike, spaces: Spaces) -> str:
        """The name of the move that an action for `env.step` makes."""
        outputs = np.arange(spaces.n_outputs) == action if spaces.discrete else np.ravel(action)
        return list(self.moves)[self.scores(outputs, spaces).argmax()]


def _read() -> dict[str, Card]:
    cards = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {
        task: Card(**card | {"moves": {name: Move(**m) for name, m in card["moves"].items()}})
        for task, card in cards.items()
    }


CARDS = _read()
