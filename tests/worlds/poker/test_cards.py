from itertools import combinations

import numpy as np
import pytest
from numba import njit
from phevaluator import evaluate_cards

from mwi.worlds.poker import cards, equity, matchups
from mwi.worlds.poker.cards import BIT, CATEGORY_SHIFT, HOLDING, HOLDINGS, NAMES, strength


def parse(text):
    return [NAMES.index(name) for name in text.split()]


@njit
def extend(hand, first, left, counts, seen):
    """Every way to add `left` cards. `seen` has a flag for each strength."""
    for card in range(first, 53 - left):
        if left > 1:
            extend(hand | BIT[card], card + 1, left - 1, counts, seen)
        else:
            value = strength(hand | BIT[card])
            counts[value >> CATEGORY_SHIFT] += 1
            seen[value >> 3] |= 1 << (value & 7)


@pytest.mark.parametrize(
    ("size", "expected", "distinct"),
    [
        (5, [1302540, 1098240, 123552, 54912, 10200, 5108, 3744, 624, 40], 7462),
        (
            7,
            [23294460, 58627800, 31433400, 6461620, 6180020, 4047644, 3473184, 224848, 41584],
            4824,
        ),
    ],
)
def test_every_hand_is_counted_in_its_category(size, expected, distinct):
    counts, seen = np.zeros(9, dtype=int), np.zeros(9 << CATEGORY_SHIFT - 3, dtype=np.uint8)
    extend(0, 0, size, counts, seen)
    assert (counts.tolist(), np.bitwise_count(seen).sum()) == (expected, distinct)


@pytest.mark.parametrize("size", [5, 6, 7])
def test_hands_are_ordered_as_phevaluator_orders_them(size):
    rng = np.random.default_rng(size)
    decks = [np.arange(52), np.arange(0, 52, 2), np.r_[:16, 48:52], np.arange(32, 52)]
    hands = [rng.permutation(deck)[:size] for deck in decks for _ in range(3000)]
    ours = [strength(BIT[hand].sum()) for hand in hands]
    theirs = [-evaluate_cards(*hand.tolist()) for hand in hands]
    ranks = [np.unique(values, return_inverse=True)[1] for values in (ours, theirs)]
    np.testing.assert_array_equal(*ranks)


@pytest.mark.parametrize(
    "board",
    ["2c 7d 9h Js Kc", "Ah 2h 3h 9h Kd", "5s 6s 7s 8s 9s", "Qc Qd Qh Qs 2c", "4d 4h Td Th Jd"],
)
def test_river_equity_and_levels_are_those_of_a_count_with_phevaluator(board):
    board = parse(board)
    live = np.flatnonzero(~np.isin(HOLDINGS, board).any(1))
    ranks = np.array([evaluate_cards(*board, *HOLDINGS[holding].tolist()) for holding in live])
    apart = cards.HOLDING_BITS[live, None] & cards.HOLDING_BITS[live] == 0
    points = (apart * (1 + np.sign(ranks - ranks[:, None]))).sum(1)
    bits, known = BIT[board].sum(), equity.table()
    assert (equity.levels(known, bits)[live] == np.minimum(32 * points // 1980, 31)).all()
    assert [equity.equity(known, bits, h) for h in live[::50]] == (points[::50] / 1980).tolist()


@pytest.mark.parametrize(
    ("hole", "board", "expected"),
    [
        ("As Ah", "", 0.852037),
        ("Kd Kc", "", 0.823957),
        ("Ad Kd", "", 0.670446),
        ("2c 2s", "", 0.503340),
        ("7h 2c", "", 0.345836),
        ("3s 2d", "", 0.323032),
        ("Ah Kh", "Jh 7h 2c", 0.721582),
    ],
)
def test_known_equities_against_a_uniform_hand(hole, board, expected):
    found = equity.equity(equity.table(), BIT[parse(board)].sum(), HOLDING[*parse(hole)])
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_the_table_agrees_with_a_count_over_run_outs(seed):
    dealt = np.random.default_rng(seed).permutation(52)[: 5 + seed % 2]
    holding, board = int(HOLDING[*dealt[:2]]), dealt[2:]
    rivals = [HOLDING[pair] for pair in combinations(np.setdiff1d(range(52), dealt), 2)]
    expected = matchups.against_each(holding, board)[rivals].mean()
    assert equity.equity(equity.table(), BIT[board].sum(), holding) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("hole", "rival", "board", "expected", "error"),
    [
        ("As Ah", "Kd Kc", "", 0.812555, 0.025),
        ("As Ks", "Qd Qc", "", 0.462145, 0.025),
        ("Ah Kh", "Qs Qd", "Jh 7h 2c", 539 / 990, 1e-9),
    ],
)
def test_known_matchups(hole, rival, board, expected, error):
    each = matchups.against_each(int(HOLDING[*parse(hole)]), np.array(parse(board), dtype=int))
    assert each[HOLDING[*parse(rival)]] == pytest.approx(expected, abs=error)
