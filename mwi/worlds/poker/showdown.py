"""What is predicted from `SHOW` on: the outcome, then each rival's cards given it."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from mwi.jit import njit
from mwi.worlds.poker import cards, vocab
from mwi.worlds.poker.cards import HOLDING, N_HOLDINGS
from mwi.worlds.poker.vocab import CARD

_WIN, _TIE, _LOSE = range(3)


@njit()
def rule_out(weights: Float[np.ndarray, "seat holding"], card: int) -> None:
    for other in range(52):
        for seat in range(len(weights) * (other != card)):
            weights[seat, HOLDING[card, other]] = 0


@njit(fastmath={"reassoc"})
def card_chances(weights: Float[np.ndarray, " holding"]) -> Float[np.ndarray, " card"]:
    """That a seat holds each card. They sum to two."""
    chances, total, start = np.zeros(52), 0.0, 0
    for low in range(51):  # the holdings of one lower card lie side by side
        own, higher, mass = weights[start : start + 51 - low], chances[low + 1 :], 0.0
        for high in range(len(own)):
            higher[high] += own[high]
            mass += own[high]
        chances[low] += mass
        total, start = total + mass, start + len(own)
    for card in range(52):
        chances[card] /= total or 1
    return chances


@njit()
def _outcomes(
    weights: Float[np.ndarray, "seat holding"],
    against: Int[np.ndarray, " holding"],
    rivals: Int[np.ndarray, " rival"],
) -> Float[np.ndarray, "so_far outcome"]:
    """The hero's chances once `rivals` have shown too, given the worst result so far."""
    win = no_loss = 1.0
    for seat in rivals:
        mass = np.zeros(3)
        for holding in range(N_HOLDINGS):
            mass[against[holding]] += weights[seat, holding]
        win *= mass[_WIN] / mass.sum()
        no_loss *= (mass[_WIN] + mass[_TIE]) / mass.sum()
    return np.array(
        ((win, no_loss - win, 1 - no_loss), (0.0, no_loss, 1 - no_loss), (0.0, 0.0, 1.0))
    )


@njit()
def predict(
    tokens: Int[np.ndarray, " pos"],
    probs: Float[np.ndarray, "pos vocab"],
    weights: Float[np.ndarray, "seat holding"],
    rivals: Int[np.ndarray, " rival"],
    board: int,
    hole: int,
) -> None:
    """Fill `probs`, as far as the tokens are possible. Both start at `SHOW`."""
    strengths, against = cards.strengths(board), np.empty(N_HOLDINGS, dtype=np.uint8)
    for holding in range(N_HOLDINGS):
        against[holding] = _TIE + np.sign(strengths[holding] - strengths[hole])
    given, so_far = np.zeros(N_HOLDINGS), _WIN
    for pos, token in enumerate(tokens):
        if pos and not probs[pos - 1, token]:
            return
        rival, stage = (pos - 1) // 3, (pos - 1) % 3
        if not pos:
            for outcome, chance in enumerate(_outcomes(weights, against, rivals)[_WIN]):
                probs[pos, vocab.WIN + outcome] = chance
        elif token == vocab.END:
            return
        elif stage == 0:
            if rival:
                first, second = tokens[pos - 1] - CARD, token - CARD
                so_far = max(so_far, against[HOLDING[first, second]])
                rule_out(weights, first)
                rule_out(weights, second)
            probs[pos, vocab.P1 + rivals[rival] if rival < len(rivals) else vocab.END] = 1
        elif stage == 1:
            fits = _outcomes(weights, against, rivals[rival + 1 :])[:, tokens[1] - vocab.WIN]
            for holding in range(N_HOLDINGS):
                worst = max(so_far, against[holding])
                given[holding] = weights[rivals[rival], holding] * fits[worst]
            for card, chance in enumerate(card_chances(given)):
                probs[pos, CARD + card] = chance / 2
        else:
            partners = given[HOLDING[token - CARD]]
            partners[token - CARD] = 0
            total = partners.sum()
            for card in range(52):
                probs[pos, CARD + card] = partners[card] / total
