"""The exact equity of every holding against one uniform hand, on any board.

Everything is counted in integers, so that a holding's level never depends on rounding. A full board
is counted when asked for. Shorter ones, distinct up to suits, are summed once into a table.
"""

from __future__ import annotations

from functools import cache
from itertools import permutations
from math import comb
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mwi.jit import njit
from mwi.worlds.poker import cards
from mwi.worlds.poker.cards import BIT, HOLDING, HOLDING_BITS, HOLDINGS, N_HOLDINGS, SUIT

N_LEVELS = 32
_MOST_POINTS = np.array([2 * comb(50 - dealt, 5 - dealt) * comb(45, 2) for dealt in range(6)])

_SUIT_ORDERS = np.array(list(permutations(range(4))))
_ORDER = np.zeros(4**4, dtype=np.uint8)
_ORDER[_SUIT_ORDERS @ 4 ** np.arange(4)] = range(24)
_MOVED = HOLDINGS // 4 * 4 + _SUIT_ORDERS[:, HOLDINGS % 4]
_IMAGE = np.ascontiguousarray(HOLDING[_MOVED[..., 0], _MOVED[..., 1]])


class Table(NamedTuple):
    boards: Int[np.ndarray, " board"]
    """Of no to four cards, in their standard suits, sorted."""
    points: Int[np.ndarray, "board holding"]
    """Two for a win and one for a tie, over every run-out and every rival holding."""


@cache
def table() -> Table:
    """About 100 MB, built in a few seconds."""
    boards = [np.zeros(1, dtype=np.int64)]
    for _ in range(4):
        boards.append(np.setdiff1d(_successors(boards[-1])[0], 0))
    known = np.sort(np.concatenate(boards))
    found = Table(known, np.zeros((len(known), N_HOLDINGS), dtype=np.uint32))
    for dealt in reversed(range(5)):
        longer, orders = (array.ravel() for array in _successors(boards[dealt]))
        steps = np.argsort(longer)[np.count_nonzero(longer == 0) :]
        sums = np.zeros((len(boards[dealt]), N_HOLDINGS), np.uint32 if dealt else np.uint64)
        _add_up(found, steps // 52, longer[steps], orders[steps], sums)
        sums //= 5 - dealt  # a run-out came once for each of its cards
        found.points[np.searchsorted(known, boards[dealt])] = sums
    return found


@njit()
def _standard(board: int) -> tuple[int, int]:
    """The board with its suits sorted, and the index of the order that this puts them in."""
    standard = order = 0
    for suit in range(4):
        ranks, place = board >> 13 * suit & SUIT, 0
        for other in range(4):
            theirs = board >> 13 * other & SUIT
            place += theirs > ranks or (theirs == ranks and other < suit)
        standard |= ranks << 13 * place
        order += place << 2 * suit
    return standard, _ORDER[order]


@njit()
def _successors(
    boards: Int[np.ndarray, " board"],
) -> tuple[Int[np.ndarray, "board card"], Int[np.ndarray, "board card"]]:
    """`_standard` of each board with each card added; 0 where it has that card already."""
    longer, orders = np.zeros((len(boards), 52), np.int64), np.zeros((len(boards), 52), np.uint8)
    for row, board in enumerate(boards):
        for card in range(52):
            if not board & BIT[card]:
                longer[row, card], orders[row, card] = _standard(board | BIT[card])
    return longer, orders


@njit()
def _add_up(
    known: Table,
    rows: Int[np.ndarray, " step"],
    longer: Int[np.ndarray, " step"],
    orders: Int[np.ndarray, " step"],
    sums: Int[np.ndarray, "board holding"],
) -> None:
    """Add each longer board's points to a row of `sums`. Equal boards come one after another."""
    points = known.points[0]
    for step, row in enumerate(rows):
        if not step or longer[step] != longer[step - 1]:
            points = _points(known, longer[step])
        total, image = sums[row], _IMAGE[orders[step]]
        for holding in range(N_HOLDINGS):
            total[holding] += points[image[holding]]


@njit()
def _river_points(board: int) -> Int[np.ndarray, " holding"]:
    """Points against all holdings, less those against the ones that share either card."""
    kinds, suit = cards.kind_strengths(board)
    distinct, n = np.zeros(len(kinds), dtype=np.int32), 1  # an insertion sort: most are repeats
    for value in kinds:
        place = n
        while value and distinct[place - 1] > value:
            place -= 1
        if value and distinct[place - 1] != value:
            for later in range(n, place, -1):
                distinct[later] = distinct[later - 1]
            distinct[place], n = value, n + 1
    for kind, value in enumerate(kinds):
        kinds[kind] = np.searchsorted(distinct[:n], value) if value else 0
    places = cards.by_holding(kinds, suit)

    against = np.zeros((n + 1, 64), dtype=np.int16)  # by card, and in column 52 for any card
    for holding in range(N_HOLDINGS):
        if not HOLDING_BITS[holding] & board:
            for column in (HOLDINGS[holding, 0], HOLDINGS[holding, 1], np.uint8(52)):
                against[places[holding] + 1, column] += 1
    for place in range(n):
        for column in range(64):
            against[place + 1, column] += against[place, column]
            against[place, column] += against[place + 1, column]  # weaker, plus no stronger
    points = np.zeros(N_HOLDINGS, dtype=np.uint32)
    for holding in range(N_HOLDINGS):
        if not HOLDING_BITS[holding] & board:
            place, low, high = places[holding], HOLDINGS[holding, 0], HOLDINGS[holding, 1]
            points[holding] = against[place, 52] - against[place, low] - against[place, high] + 1
    return points


@njit()
def _points(known: Table, board: int) -> Int[np.ndarray, " holding"]:
    if cards.count(board) == 5:
        return _river_points(board)
    standard, order = _standard(board)
    row, points = known.points[np.searchsorted(known.boards, standard)], np.empty(1326, np.uint32)
    for holding in range(N_HOLDINGS):
        points[holding] = row[_IMAGE[order, holding]]
    return points


@njit()
def equity(known: Table, board: int, holding: int) -> float:
    return _points(known, board)[holding] / _MOST_POINTS[cards.count(board)]


@njit()
def levels(known: Table, board: int) -> Int[np.ndarray, " holding"]:
    """`floor(32 * equity)`, and at most 31: all that the policy knows of a player's cards."""
    points, found = _points(known, board), np.empty(N_HOLDINGS, dtype=np.uint8)
    most = float(_MOST_POINTS[cards.count(board)])  # a quotient of such integers floors exactly
    for holding in range(N_HOLDINGS):
        found[holding] = min(N_LEVELS * float(points[holding]) / most, N_LEVELS - 1)
    return found
