"""One holding's equity against each other holding, for weighing by a belief."""

from __future__ import annotations

from functools import cache
from itertools import combinations

import numpy as np
from jaxtyping import Float, Int

from mwi.jit import njit
from mwi.worlds.poker import cards
from mwi.worlds.poker.cards import BIT, HOLDING_BITS, N_HOLDINGS

_SAMPLED_BOARDS = 4000  # two thirds of them fit a matchup


def against_each(holding: int, board: Int[np.ndarray, " card"]) -> Float[np.ndarray, " holding"]:
    """Exact from the flop on. Before it, each entry has a standard error under 0.01."""
    if not len(board):
        return _before_the_flop(holding)
    dealt = BIT[board].sum()
    deck = BIT[BIT & (dealt | HOLDING_BITS[holding]) == 0]
    return _equities(holding, dealt + deck[_run_outs(len(deck), 5 - len(board))].sum(1))


@cache
def _run_outs(n_cards: int, to_come: int) -> Int[np.ndarray, "run_out card"]:
    return np.array(list(combinations(range(n_cards), to_come)), dtype=np.int64)


@cache
def _before_the_flop(holding: int) -> Float[np.ndarray, " holding"]:
    return _equities(holding, _boards()[_boards() & HOLDING_BITS[holding] == 0])


@cache
def _boards() -> Int[np.ndarray, " board"]:
    order = np.random.default_rng(0).random((_SAMPLED_BOARDS, 52)).argsort(1)
    return BIT[order[:, :5]].sum(1)


@njit()
def _equities(holding: int, boards: Int[np.ndarray, " board"]) -> Float[np.ndarray, " holding"]:
    points, played = np.zeros(N_HOLDINGS, np.int32), np.zeros(N_HOLDINGS, np.int32)
    for board in boards:
        strengths = cards.strengths(board)
        ours = strengths[holding]
        for rival in range(N_HOLDINGS):
            fits = HOLDING_BITS[rival] & board == 0
            points[rival] += fits * ((strengths[rival] < ours) + (strengths[rival] <= ours))
            played[rival] += fits
    found = np.empty(N_HOLDINGS)
    for rival in range(N_HOLDINGS):
        found[rival] = points[rival] / max(2 * played[rival], 1)
    return found
