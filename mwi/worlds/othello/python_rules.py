"""Rules that a user wrote as Python functions of a board, in the form that the engine calls."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from mwi.worlds.othello import engine
from mwi.worlds.othello.engine import Bits
from mwi.worlds.othello.rule_sets import RuleSet

_REMEMBERED = 2**17  # positions: labels, pairs and studies play the same games many times


class PythonRules:
    """`composed` supplies the start, and whichever of the two rules is no function."""

    redraws = False

    def __init__(self, own: RuleSet, composed: engine.Rules, size: int) -> None:
        self._own, self._composed, self._size = own, composed, size
        self.black, self.white = composed.black, composed.white
        self._bits = Bits(1) << np.arange(64, dtype=Bits).reshape(8, 8)[:size, :size]
        self.legal_squares = lru_cache(_REMEMBERED)(self._legal_squares)
        self.play = lru_cache(_REMEMBERED)(self._play)

    def __reduce__(self) -> tuple[Any, ...]:
        return PythonRules, (self._own, self._composed, self._size)

    def _legal_squares(self, me: Bits, you: Bits) -> Bits:
        if not callable(self._own.legal):
            return engine.legal_squares(self._composed, me, you)
        given = self._own.legal(self._board(me, you))
        legal = self._pack(self._checked(given, "legal", (0, 1), "true or false") == 1)
        if legal & (me | you):
            raise ValueError(f"the function legal of {self._own.name} allows an occupied square")
        return legal

    def _play(self, me: Bits, you: Bits, disc: Bits) -> tuple[Bits, Bits]:
        if not callable(self._own.effect):
            return engine.play(self._composed, me, you, disc)
        row, column = divmod(int(disc).bit_length() - 1, 8)
        given = self._own.effect(self._board(me & ~disc, you & ~disc), row, column)
        after = self._checked(given, "effect", (0, 1, 2), "0, 1 or 2")
        if after[row, column] != 1:
            raise ValueError(
                f"the function effect of {self._own.name} must put the mover's disc on the square "
                f"that is played: board[{row}, {column}] = 1"
            )
        return self._pack(after == 2), self._pack(after == 1)

    def _board(self, me: Bits, you: Bits) -> Int[np.ndarray, "row column"]:
        return (self._bits & me > 0) + 2 * (self._bits & you > 0)

    def _pack(self, discs: Bool[np.ndarray, "row column"]) -> Bits:
        return self._bits[discs].sum()

    def _checked(self, given: Any, function: str, values: tuple[int, ...], what: str) -> np.ndarray:
        array = np.asarray(given)
        if array.shape != self._bits.shape or not {*array.ravel().tolist()} <= {*values}:
            raise ValueError(
                f"the function {function} of {self._own.name} must return {what} for each square, "
                f"as [{self._size}, {self._size}]; it returned {given!r:.200}"
            )
        return array
