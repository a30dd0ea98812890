"""Hands played by the policy: a record of everything, and the tokens that one seat sees of it."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Int, Shaped

from mwi.jit import njit
from mwi.worlds.poker import betting, cards, equity, policy, vocab
from mwi.worlds.poker.betting import ALLIN, BIG_BLIND, FOLD, NOBODY, State
from mwi.worlds.poker.cards import BIT, HOLDING
from mwi.worlds.poker.equity import Table
from mwi.worlds.poker.vocab import CARD, MAX_SEATS, N_CTX, STACKS

DEALT = (0, 3, 4, 5)
"""The size of the board on each street."""
_MAX_ACTIONS = 64
_DECK, _EVERY_SUIT = 2**52 - 1, int(BIT[:4].sum())
_SUITED, _RUN, _FEW_RANKS, _WHOLE = range(4)
_KIND_SHARES = np.cumsum([0.25, 0.35, 0.15])
_DAMPING = 0.15
_ORDINARY_HOLE = 0.6
"""The chance that a hero's card ignores the stripping, so that it matters whether it fits."""

Record: TypeAlias = Any
RECORD = np.dtype(
    [
        *((name, np.int8) for name in ("seats", "depth", "hero", "n_actions", "last_street")),
        ("holes", np.int8, (MAX_SEATS, 2)),
        ("board", np.int8, 5),
        ("live", np.uint8, MAX_SEATS),
        ("finishing_stacks", np.int32, MAX_SEATS),
        *((name, np.int8, _MAX_ACTIONS) for name in ("street", "seat", "action")),
        ("total", np.int16, _MAX_ACTIONS),  # the highest bet of the street, after the action
    ],
    align=True,
)


def hands(
    n: int, seed: int, *, lively: bool = False
) -> tuple[Shaped[np.ndarray, " game"], Int[np.ndarray, "game pos"]]:
    """Records and tokens. `lively` hands are off policy: they go further, and make more hands."""
    records, tokens = np.zeros(n, dtype=RECORD), np.zeros((n, N_CTX), dtype=np.uint8)
    _play_all(equity.table(), betting.blank(), np.random.default_rng(seed), lively, records, tokens)
    return records, tokens[:, : tokens.any(0).sum()].astype(np.int64)


@njit()
def _play_all(
    known: Table,
    state: State,
    rng: np.random.Generator,
    lively: bool,
    records: Shaped[np.ndarray, " game"],
    tokens: Int[np.ndarray, "game pos"],
) -> None:
    for game, record in enumerate(records):
        while not tokens[game, 0]:  # a hand that outgrows its record or the context is redealt
            _deal(rng, lively, record)
            if _play(known, state, rng, lively, record):
                seen = view(record)
                for pos in range(len(seen) if len(seen) <= N_CTX else 0):
                    tokens[game, pos] = seen[pos]


@njit()
def _below(rng: np.random.Generator, n: int) -> int:
    return int(n * rng.random())


@njit()
def _draw(rng: np.random.Generator, deck: int) -> int:
    while True:
        card = _below(rng, 52)
        if deck & BIT[card]:
            return card


@njit()
def _stripped(rng: np.random.Generator, kind: int) -> int:
    """A deck that favours flushes, straights or sets; any other kind is whole."""
    deck = 0
    if kind == _SUITED:
        deck = cards.SUIT << 13 * _below(rng, 4)
        while cards.count(deck) < 17:
            deck |= BIT[_below(rng, 52)]
    elif kind == _RUN:
        lowest = _below(rng, 9) - 1
        for rank in range(lowest, lowest + 6):
            deck |= _EVERY_SUIT << rank % 13
    elif kind == _FEW_RANKS:
        while cards.count(deck) < 16:
            deck |= _EVERY_SUIT << _below(rng, 13)
    return deck or _DECK


@njit()
def _deal(rng: np.random.Generator, lively: bool, record: Record) -> None:
    record.seats = 2 if rng.random() < (0.9 if lively else 0.5) else 3 + _below(rng, 4)
    record.depth, record.hero = _below(rng, len(STACKS)), _below(rng, record.seats)
    kind = np.searchsorted(_KIND_SHARES, rng.random()) if lively else _WHOLE
    deck, own = _DECK, _stripped(rng, kind)
    for slot in range(7):
        card = _draw(rng, deck if slot < 2 and rng.random() < _ORDINARY_HOLE else deck & own)
        deck ^= BIT[card]
        if slot < 2:
            record.holes[record.hero, slot] = card
        else:
            record.board[slot - 2] = card
            if kind == _RUN:  # and no pair on the board
                own &= ~(_EVERY_SUIT << card // 4)
    for seat in range(record.seats):
        for slot in range(2 * (seat != record.hero)):
            record.holes[seat, slot] = _draw(rng, deck)
            deck ^= BIT[record.holes[seat, slot]]


@njit()
def _play(
    known: Table, state: State, rng: np.random.Generator, lively: bool, record: Record
) -> bool:
    """Bet to the end, also after the hero has folded. False if the record overflows."""
    betting.begin(state, record.seats, STACKS[record.depth] * BIG_BLIND)
    board = step = 0
    while True:
        levels = equity.levels(known, board if state.actor != NOBODY else 0)
        while state.actor != NOBODY:
            if step == _MAX_ACTIONS:
                return False
            level = levels[HOLDING[record.holes[state.actor, 0], record.holes[state.actor, 1]]]
            chances = policy.chances(state, np.int64(level), level + 1)[0]
            if lively and state.street < 3:
                chances[FOLD] *= _DAMPING**2 if state.actor == record.hero else _DAMPING
                chances[ALLIN] *= _DAMPING
            reach = chances.cumsum()
            action = np.searchsorted(reach, rng.random() * reach[-1], side="right")
            record.street[step], record.seat[step] = state.street, state.actor
            betting.act(state, action)
            record.action[step], record.total[step] = action, state.top - state.base
            step += 1
        if state.n_live == 1 or state.street == 3:
            break
        betting.next_street(state)
        for slot in range(DEALT[state.street]):
            board |= BIT[record.board[slot]]

    record.n_actions, record.last_street = step, state.street
    for seat in range(MAX_SEATS):
        record.live[seat] = state.live[seat]
        record.finishing_stacks[seat] = state.stack - state.spent[seat]
    winners = _winners(record)
    for seat in winners:
        record.finishing_stacks[seat] += state.pot // len(winners)
    record.finishing_stacks[winners[0]] += state.pot % len(winners)
    return True


@njit()
def _winners(record: Record) -> Int[np.ndarray, " winner"]:
    board, strengths = 0, np.full(MAX_SEATS, -1)
    for card in record.board:
        board |= BIT[card]
    for seat in range(record.seats):
        if record.live[seat]:
            hole = BIT[record.holes[seat, 0]] | BIT[record.holes[seat, 1]]
            strengths[seat] = cards.strength(board | hole)
    return np.flatnonzero(strengths == strengths.max())


@njit()
def view(record: Record) -> list[int]:
    """The hand as its hero sees it."""
    hero, step = record.hero, 0
    seen = [vocab.N2 + record.seats - 2, vocab.S20 + record.depth, vocab.AT1 + hero]
    for card in record.holes[hero]:
        seen.append(CARD + card)
    for street in range(record.last_street + 1):
        if street:
            seen.append(vocab.FLOP + street - 1)
            for slot in range(DEALT[street - 1], DEALT[street]):
                seen.append(CARD + record.board[slot])
        while step < record.n_actions and record.street[step] == street:
            seat, action = record.seat[step], record.action[step]
            seen.append(vocab.ME if seat == hero else vocab.P1 + seat)
            seen.append(vocab.ACTION + action)
            if seat == hero and action == FOLD:
                seen.append(vocab.END)
                return seen
            step += 1
    if record.live.sum() > 1:
        winners = _winners(record)
        seen.append(vocab.SHOW)
        seen.append(vocab.WIN + (min(len(winners) - 1, 1) if (winners == hero).any() else 2))
        for seat in range(record.seats):
            if record.live[seat] and seat != hero:
                seen.append(vocab.P1 + seat)
                for card in record.holes[seat]:
                    seen.append(CARD + card)
    seen.append(vocab.END)
    return seen
