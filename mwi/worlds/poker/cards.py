"""Cards, two-card holdings, and the strength of the best five of up to seven cards.

A card is `4 * rank + suit`. A set of cards is an integer with 13 bits a suit. Strengths compare as
hands do: from the top, their bits are the category, the ranks that make it, and the kickers.
"""

from __future__ import annotations

from itertools import combinations

import numpy as np
from jaxtyping import Int

from mwi.jit import njit

NAMES = tuple(rank + suit for rank in "23456789TJQKA" for suit in "cdhs")
CATEGORIES = (
    "high card",
    "pair",
    "two pair",
    "three of a kind",
    "straight",
    "flush",
    "full house",
    "four of a kind",
    "straight flush",
)
CATEGORY_SHIFT = 26
SUIT = 2**13 - 1

BIT = np.array([1 << (13 * (card % 4) + card // 4) for card in range(52)])
HOLDINGS = np.array(list(combinations(range(52), 2)), dtype=np.uint8)
N_HOLDINGS = len(HOLDINGS)
HOLDING_NAMES = tuple(NAMES[high] + NAMES[low] for low, high in HOLDINGS.tolist())
HOLDING_BITS = BIT[HOLDINGS].sum(1)
HOLDING = np.zeros((52, 52), dtype=np.uint16)
"""The index of two cards, in either order."""
HOLDING[HOLDINGS[:, 0], HOLDINGS[:, 1]] = HOLDING[HOLDINGS[:, 1], HOLDINGS[:, 0]] = range(1326)


def _rank_tables() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For each set of ranks: its size, its highest n, its best straight, its worth as a flush."""
    ranks = np.arange(SUIT + 1)
    size = np.bitwise_count(ranks)
    top = np.tile(ranks, (6, 1))
    for _ in range(13):
        top = np.where(np.bitwise_count(top) > np.arange(6)[:, None], top & (top - 1), top)
    straight = np.zeros_like(ranks)
    for high, run in enumerate([0b1000000001111, *(0b11111 << low for low in range(9))], start=1):
        straight[ranks & run == run] = high
    flush = np.where(straight, 8 << CATEGORY_SHIFT | straight, 5 << CATEGORY_SHIFT | top[5])
    return size, top.astype(np.int16), straight.astype(np.int8), (flush * (size >= 5)).astype("i4")


_SIZE, _TOP, _STRAIGHT, _FLUSH = _rank_tables()
_BY_RANKS = np.array([13 * (high // 4) + low // 4 for low, high in HOLDINGS.tolist()], np.uint16)
# For each suit, the ranks that a holding has in it, counted from 1; 0 is no card.
_IN_SUIT = np.stack([np.where(suit == HOLDINGS % 4, HOLDINGS // 4 + 1, 0) for suit in range(4)])
_BY_SUITED = (169 + 14 * _IN_SUIT.max(2).astype(int) + _IN_SUIT.min(2)).astype(np.uint16)
N_KINDS = 169 + 196


@njit()
def count(cards: int) -> int:
    total = 0
    for suit in range(4):
        total += _SIZE[cards >> 13 * suit & SUIT]
    return total


@njit()
def _with(held: tuple[int, int, int, int], ranks: int) -> tuple[int, int, int, int]:
    """The ranks held at least once, twice, three and four times, after one more of each given."""
    one, two, three, four = held
    return one | ranks, two | one & ranks, three | two & ranks, four | three & ranks


@njit()
def _held(cards: int) -> tuple[int, int, int, int]:
    held = (0, 0, 0, 0)
    for suit in range(4):
        held = _with(held, cards >> 13 * suit & SUIT)
    return held


@njit()
def _unsuited(held: tuple[int, int, int, int]) -> int:
    one, two, three, four = held
    if four:
        category, made, kickers = 7, four, _TOP[1, one ^ four]
    elif three and _SIZE[two] > 1:
        category, made, kickers = 6, _TOP[1, three], _TOP[1, two ^ _TOP[1, three]]
    elif _STRAIGHT[one]:
        category, made, kickers = 4, _STRAIGHT[one], 0
    elif three:
        category, made, kickers = 3, three, _TOP[2, one ^ three]
    elif _SIZE[two] > 1:
        category, made, kickers = 2, _TOP[2, two], _TOP[1, one ^ _TOP[2, two]]
    elif two:
        category, made, kickers = 1, two, _TOP[3, one ^ two]
    else:
        category, made, kickers = 0, 0, _TOP[5, one]
    return category << CATEGORY_SHIFT | made << 13 | kickers


@njit()
def strength(cards: int) -> int:
    best = _unsuited(_held(cards))
    for suit in range(4):
        best = max(best, _FLUSH[cards >> 13 * suit & SUIT])
    return best


@njit()
def kind_strengths(board: int) -> tuple[Int[np.ndarray, " kind"], int]:
    """What each pair of ranks is worth on a full board, unsuited and in its longest suit.

    That is at most 183 evaluations for 1,081 holdings. The suit is returned too, for `by_holding`.
    """
    kinds, held, longest = np.zeros(N_KINDS, dtype=np.int32), _held(board), 0
    for high in range(13):
        for low in range(high + 1):
            kinds[13 * high + low] = _unsuited(_with(_with(held, 1 << high), 1 << low))
    for suit in range(4):
        suited = board >> 13 * suit & SUIT
        if _SIZE[suited] >= 3:
            longest = suit
            for high in range(14):
                for low in range(max(high, 1)):
                    kinds[169 + 14 * high + low] = _FLUSH[suited | (1 << high | 1 << low) >> 1]
    return kinds, longest


@njit()
def by_holding(kinds: Int[np.ndarray, " kind"], suit: int) -> Int[np.ndarray, " holding"]:
    """An entry means nothing where the holding shares a card with the board."""
    found = np.empty(N_HOLDINGS, dtype=np.int32)
    for holding in range(N_HOLDINGS):
        found[holding] = max(kinds[_BY_RANKS[holding]], kinds[_BY_SUITED[suit, holding]])
    return found


@njit()
def strengths(board: int) -> Int[np.ndarray, " holding"]:
    kinds, suit = kind_strengths(board)
    return by_holding(kinds, suit)
