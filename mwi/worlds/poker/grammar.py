"""Which token may follow which. The betting is not checked: a real hand's need not fit ours."""

from __future__ import annotations

from collections.abc import Sequence

from mwi.worlds.poker import vocab
from mwi.worlds.poker.vocab import ACTION, AT1, CARD, END, FLOP, ME, MUCK, N2, P1, S20, SHOW, VOCAB

_CARDS = frozenset([*range(CARD, FLOP), MUCK])


def check(tokens: Sequence[int]) -> None:
    """Raise at the first token that no hand could have. A hand may stop anywhere."""
    cursor = _Cursor(tokens)
    try:
        _parse(cursor)
    except _StoppedError:
        return
    if cursor.pos < len(tokens):
        raise ValueError(f"position {cursor.pos}: {VOCAB[tokens[cursor.pos]]} comes after END")


class _StoppedError(Exception):
    """The tokens have run out."""


class _Cursor:
    def __init__(self, tokens: Sequence[int]) -> None:
        self.pos, self._tokens = 0, tokens

    def take(self, allowed: Sequence[int] | frozenset[int]) -> int:
        if self.pos == len(self._tokens):
            raise _StoppedError
        token = self._tokens[self.pos]
        if token not in allowed:
            wanted = "a card" if allowed is _CARDS else " ".join(VOCAB[t] for t in allowed)
            raise ValueError(f"position {self.pos}: expected {wanted}, not {VOCAB[token]}")
        if CARD <= token < FLOP and token in self._tokens[: self.pos]:
            raise ValueError(f"position {self.pos}: {VOCAB[token]} is dealt twice")
        self.pos += 1
        return token


def _parse(cursor: _Cursor) -> None:
    seats = cursor.take(range(N2, S20)) - N2 + 2
    cursor.take(range(S20, AT1))
    hero = cursor.take(range(AT1, AT1 + seats)) - AT1
    rivals = [P1 + seat for seat in range(seats) if seat != hero]
    for street, n_cards in enumerate((2, 3, 1, 1)):
        for _ in range(n_cards):
            cursor.take(_CARDS)
        closing = [FLOP + street if street < 3 else SHOW, END]
        while (token := cursor.take([ME, *rivals, *closing])) not in closing:
            cursor.take(range(ACTION, SHOW))
        if token == END:
            return
    token = cursor.take([*range(vocab.WIN, MUCK), *rivals, END])
    if vocab.WIN <= token < MUCK:
        token = cursor.take([*rivals, END])
    while token != END:
        if cursor.take(_CARDS) != MUCK:
            cursor.take(_CARDS)
        token = cursor.take([*rivals, END])
