"""What is true after each token, from the tokens alone. Unknown values are -1 or NaN."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float, Int

from mwi.jit import njit
from mwi.worlds.poker import cards, equity, matchups, observer, vocab
from mwi.worlds.poker.cards import BIT, HOLDING, HOLDING_BITS, N_HOLDINGS
from mwi.worlds.poker.equity import Table
from mwi.worlds.poker.simulate import DEALT
from mwi.worlds.poker.vocab import CARD, HOLE


def _visible(
    tokens: Int[np.ndarray, "game pos"],
) -> tuple[Int[np.ndarray, " game"], Int[np.ndarray, "game pos"], Bool[np.ndarray, "game pos"]]:
    """The hero's holding, the board, and where both are whole and known."""
    card = vocab.is_card(tokens)
    index = np.where(card, tokens - CARD, 0)
    on_board = card & (np.arange(tokens.shape[1]) > HOLE + 1)
    hole = np.pad(index[:, HOLE : HOLE + 2], ((0, 0), (0, 2)))
    whole = card.cumsum(1) == 2 + np.take(DEALT, vocab.streets(tokens), mode="clip")
    known = whole & (tokens != vocab.PAD) & (tokens != vocab.END) & ~vocab.from_show_on(tokens)
    holdings = HOLDING[hole[:, 0], hole[:, 1]].astype(np.int64)
    return holdings, (BIT[index] * on_board).cumsum(1), known


def category(tokens: Int[np.ndarray, "game pos"]) -> Int[np.ndarray, "game pos"]:
    holdings, boards, known = _visible(tokens)
    known &= boards > 0
    found = np.full(tokens.shape, -1, dtype=np.int8)
    found[known] = _categories((boards | HOLDING_BITS[holdings, None])[known])
    return found


@njit()
def _categories(hands: Int[np.ndarray, " n"]) -> Int[np.ndarray, " n"]:
    return np.array([cards.strength(hand) >> cards.CATEGORY_SHIFT for hand in hands])


def uniform_equity(tokens: Int[np.ndarray, "game pos"]) -> Float[np.ndarray, "game pos"]:
    holdings, boards, known = _visible(tokens)
    found = np.full(tokens.shape, np.nan)
    found[known] = _equities(equity.table(), boards[known], holdings[known.nonzero()[0]])
    return found


@njit()
def _equities(
    known: Table, boards: Int[np.ndarray, " n"], holdings: Int[np.ndarray, " n"]
) -> Float[np.ndarray, " n"]:
    found = np.empty(len(boards))
    for i in range(len(boards)):
        same = i > 0 and boards[i] == boards[i - 1] and holdings[i] == holdings[i - 1]
        found[i] = found[i - 1] if same else equity.equity(known, boards[i], holdings[i])
    return found


def revealed_equity(
    tokens: Int[np.ndarray, "game pos"], holdings: Int[np.ndarray, "game seat"]
) -> Float[np.ndarray, "game pos"]:
    """At each rival's turn, the equity of the cards that it really holds, if they are known."""
    _, boards, known = _visible(tokens)
    held = np.take_along_axis(holdings, (tokens - vocab.P1).clip(0, vocab.MAX_SEATS - 1), 1)
    known &= vocab.is_rival(tokens) & (held >= 0)
    found = np.full(tokens.shape, np.nan)
    found[known] = _equities(equity.table(), boards[known], held[known])
    return found


def belief(
    tokens: Int[np.ndarray, "game pos"], width: int, *, betting: bool, multiway: bool
) -> Float[np.ndarray, "game pos width"]:
    wanted = (tokens[:, :1] == vocab.N2) | multiway
    return observer.observe(tokens * wanted, width, naive=not betting)[1]


def posterior_equity(tokens: Int[np.ndarray, "game pos"]) -> Float[np.ndarray, "game pos"]:
    found, (holdings, boards, _) = np.full(tokens.shape, np.nan), _visible(tokens)
    for game in np.flatnonzero(tokens[:, 0] == vocab.N2):
        (beliefs,) = observer.observe(tokens[game : game + 1], N_HOLDINGS)[1]
        known = ~np.isnan(beliefs[:, 0])
        for board in np.unique(boards[game, known]):
            at = known & (boards[game] == board)
            each = matchups.against_each(int(holdings[game]), np.flatnonzero(BIT & board))
            found[game, at] = (beliefs[at] * each).sum(1).clip(0, 1)
    return found
