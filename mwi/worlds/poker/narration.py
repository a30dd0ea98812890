"""A hand as a player would tell it: the table after each token, with chips and plain words."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mwi.worlds.base import Episodes
from mwi.worlds.poker import betting, vocab
from mwi.worlds.poker.vocab import ACTION, AT1, HOLE, ME, N2, P1, S20, SHOW, VOCAB

_SUITS = dict(zip("cdhs", "♣♦♥♠", strict=True))
_PLACES = ("under the gun", "hijack", "cutoff", "button")
_WORDS = {
    **{"FOLD": "fold", "CALL": "check or call", "ALLIN": "all in", "ME": "hero", "MUCK": "unseen"},
    **{"SHOW": "showdown", "WIN": "hero wins", "TIE": "a tie", "LOSE": "hero loses", "END": "end"},
    **{f"R{share}": f"raise {share}% of pot" for share in (25, 50, 100, 200)},
    **{f"N{n}": f"{n} seats" for n in range(2, 7)},
    **{f"S{n}": f"{n} big blinds" for n in vocab.STACKS},
    **{f"AT{n}": f"hero in seat {n}" for n in range(1, 7)},
    **{f"P{n}": f"seat {n}" for n in range(1, 7)},
}


class Seat(NamedTuple):
    stack: float = 0
    bet: float = 0
    cards: tuple[str, ...] = ()
    did: str = ""
    """Its last action on this street."""
    folded: bool = False


class _Chips(NamedTuple):
    """Before one action, and the amount that it raises to, if it does."""

    stacks: tuple[float, ...]
    bets: tuple[float, ...]
    pot: float
    raised_to: float


@dataclass(frozen=True)
class Moment:
    word: str
    """The token, in plain words."""
    sentence: str
    seats: tuple[Seat, ...] = ()
    hero: int | None = None
    actor: int | None = None
    board: tuple[str, ...] = ()
    pot: float = 0

    def place(self, seat: int) -> str:
        if len(self.seats) == 2:
            return ("big blind", "button")[seat]
        return ("small blind", "big blind", *_PLACES[6 - len(self.seats) :])[seat]

    def called(self, seat: int) -> str:
        return "the hero" if seat == self.hero else f"seat {seat + 1}"


def word_for(token: int) -> str:
    name = VOCAB[token]
    if vocab.is_card(np.array(token)):
        return name[0].replace("T", "10") + _SUITS[name[1]]
    return _WORDS.get(name, name.lower())


def moments(hand: Episodes) -> list[Moment]:
    """Of one hand, which may stop at any token. A hand from a file has its real amounts."""
    tokens = hand.tokens[0, hand.mask[0]].tolist()
    chips, found, shown = [*_chips(hand, tokens)], [], False
    now = Moment("", "", (Seat(),) * (tokens[0] - N2 + 2))
    if chips:
        now = _with_chips(now, chips[0])
    for pos, token in enumerate(tokens):
        word, seats = word_for(token), [*now.seats]
        now = replace(now, word=word)
        if pos < HOLE:
            now = replace(now, sentence="The hand begins.", hero=token - AT1 if pos == 2 else None)
        elif token == vocab.MUCK or vocab.is_card(np.array(token)):
            owner = now.hero if pos < HOLE + 2 else now.actor if shown else None
            if owner is None:
                now = replace(now, board=(*now.board, word), sentence="The board is dealt.")
            else:
                seats[owner] = seats[owner]._replace(cards=(*seats[owner].cards, word))
                said = f"{now.called(owner)} {'shows' if shown else 'is dealt'} cards."
                now = replace(now, seats=tuple(seats), sentence=said.capitalize())
        elif ME <= token < ACTION:
            actor = now.hero if token == ME else token - P1
            assert actor is not None
            said = f"It is {now.called(actor)}'s turn{' to show' * shown}."
            now = replace(now, actor=actor, sentence=said)
        elif ACTION <= token < SHOW:
            now = _acted(now, token, chips.pop(0))
        else:  # a new street, the showdown, its outcome or the end
            shown |= token == SHOW
            cleared = tuple(s._replace(bet=0, did="folded" * s.folded) for s in seats)
            said = "The hand is over." if token == vocab.END else f"{word.capitalize()}."
            now = replace(now, seats=cleared, actor=None, sentence=said)
        found.append(now)
    return found


def _with_chips(now: Moment, chips: _Chips) -> Moment:
    each = zip(now.seats, chips.stacks, chips.bets, strict=True)
    return replace(now, seats=tuple(s._replace(stack=a, bet=b) for s, a, b in each), pot=chips.pot)


def _acted(now: Moment, token: int, chips: _Chips) -> Moment:
    assert now.actor is not None
    seats = [*_with_chips(now, chips).seats]
    seat, top = seats[now.actor], max(chips.bets)
    paid = 0 if token == ACTION else min(max(chips.raised_to, top) - seat.bet, seat.stack)
    if token == ACTION:
        did = "folds"
    elif token == ACTION + 1:
        did = f"calls {amount(paid)}" if paid else "checks"
    else:
        did = f"{'raises to' if top else 'bets'} {amount(seat.bet + paid)}"
    did += ", all in" if paid and paid >= seat.stack else ""
    seats[now.actor] = Seat(seat.stack - paid, seat.bet + paid, seat.cards, did, token == ACTION)
    said = f"{now.called(now.actor).capitalize()} {did}."
    return replace(
        now, word=did, sentence=said, seats=tuple(seats), pot=chips.pot + paid, actor=None
    )


def amount(chips: float) -> str:
    return "unknown" if chips == np.inf else f"{chips:,.2f}".removesuffix(".00")


def _chips(hand: Episodes, tokens: list[int]) -> Iterator[_Chips]:
    """Before each action, and at least before the first."""
    sources = getattr(hand, "_sources", None)
    if hand.origins is not None and sources is not None:
        from mwi.worlds.poker.io import history  # pokerkit is slow to import

        for move in (move for street in history.replay(sources[0]).streets for move in street):
            yield _Chips(move.stacks, move.bets, move.pot, max(move.bets) + move.raised_by)
        return
    if len(tokens) < 2:
        return
    state, n_seats = betting.blank(), tokens[0] - N2 + 2
    betting.begin(state, n_seats, vocab.STACKS[tokens[1] - S20] * betting.BIG_BLIND)

    def table() -> _Chips:
        spent = state["spent"][:n_seats]
        bets = np.maximum(spent - state["base"], 0).tolist()
        return _Chips(tuple((state["stack"] - spent).tolist()), tuple(bets), int(state["pot"]), 0)

    for token in tokens:
        if vocab.FLOP <= token < ME:
            betting.next_street(state)
        elif ACTION <= token < SHOW:
            before = table()
            betting.act(state, token - ACTION)
            yield before._replace(raised_to=int(state["top"] - state["base"]))
    yield table()
