"""An Othello position in black and white, whichever tokens a model has for its moves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.variants import PAD, SWAPPED, Variant

Board = Int[np.ndarray, " square"]
"""0 empty, 1 mine, 2 yours."""


@dataclass(frozen=True, eq=False)
class Position:
    world: BoardWorld
    rules: Variant
    board: Board
    black_moved: bool

    @classmethod
    def after(cls, played: list[int], rules: Variant, world: BoardWorld) -> Position | None:
        """None if `rules` do not allow these tokens."""
        if (tokens := world._move_tokens(rules).tolist())[-1] == PAD:  # passes are left out
            played = rules.encode([tokens.index(token) for token in played])[0].tolist()
        replay, n = rules.replay(np.array([[*played, PAD]])), len(played)
        board = rules.unpack(replay.you[0, n]) + 2 * rules.unpack(replay.me[0, n])
        return cls(world, rules, board, n % 2 == 1) if replay.lengths[0] >= n else None

    @cached_property
    def tokens(self) -> Int[np.ndarray, " move"]:
        """The model's token for each square, and for a pass. Padding where it has none."""
        return self.world._move_tokens(self.rules)

    @cached_property
    def legal(self) -> Bool[np.ndarray, " move"]:
        return self.legal_on(self.board)

    def legal_on(self, board: Board) -> Bool[np.ndarray, " move"]:
        return self.world._legal_on(self.rules, board[None])[0, self.tokens]

    def discs(self, board: Board) -> list[int]:
        """0 none, 1 black, 2 white."""
        return (board if self.black_moved else SWAPPED[board]).tolist()
