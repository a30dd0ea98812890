"""An Othello position in black and white, whichever tokens a model has for its moves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int

from mwi.worlds.base import World
from mwi.worlds.othello.passless import Passless
from mwi.worlds.othello.variants import PAD, Variant

Board = Int[np.ndarray, " square"]
"""0 empty, 1 mine, 2 yours."""

_SWAPPED = np.array([0, 2, 1])


@dataclass(frozen=True, eq=False)
class Position:
    rules: Variant
    board: Board
    black_moved: bool
    tokens: Int[np.ndarray, " move"]
    """The model's token for each square, and for a pass. Padding where it has none."""

    @classmethod
    def after(cls, played: list[int], rules: Variant, world: World) -> Position | None:
        """None if `rules` do not allow these tokens."""
        tokens, vocab = rules.token_of_move, world.vocab
        if isinstance(world, Passless):
            tokens = np.array([vocab.index(m) if m in vocab else PAD for m in rules.move_index])
            played = rules.encode([rules.move_index[vocab[token]] for token in played])[0].tolist()
        replay, n = rules.replay(np.array([[*played, PAD]])), len(played)
        board = rules.unpack(replay.you[0, n]) + 2 * rules.unpack(replay.me[0, n])
        return cls(rules, board, n % 2 == 1, tokens) if replay.lengths[0] >= n else None

    @cached_property
    def legal(self) -> Bool[np.ndarray, " move"]:
        return self.legal_on(self.board)

    def legal_on(self, board: Board) -> Bool[np.ndarray, " move"]:
        both = self.rules.legal_after(np.stack([board, _SWAPPED[board]]))
        legal, again = both[:, self.rules.token_of_move]
        if self.tokens[-1] == PAD:  # with no token for a pass, a side that is stuck is skipped
            return np.append((again if legal[-1] else legal)[:-1], False)
        return legal

    def discs(self, board: Board) -> list[int]:
        """0 none, 1 black, 2 white."""
        return (board if self.black_moved else _SWAPPED[board]).tolist()
