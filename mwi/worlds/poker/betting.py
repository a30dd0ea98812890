"""No-limit betting with equal stacks, so with no side pots. Seat 0 is PHH's `p1`."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool

from mwi.jit import njit
from mwi.worlds.poker.vocab import ACTIONS, MAX_SEATS

SMALL_BLIND, BIG_BLIND = 50, 100
FOLD, CALL, ALLIN, N_ACTIONS = 0, 1, len(ACTIONS) - 1, len(ACTIONS)
PERCENT = (0, 0, 25, 50, 100, 200, 0)
"""Of the pot after a call, by which each action raises."""
NOBODY = -1

State: TypeAlias = Any
_STATE = np.dtype(
    [
        *((name, np.int64) for name in ("seats", "stack", "street", "actor", "n_live", "n_raises")),
        ("pot", np.int64),  # with this street's bets
        ("top", np.int64),  # the most that anyone has spent in the hand
        ("base", np.int64),  # and that, when this street began
        ("least_raise", np.int64),
        ("spent", np.int64, MAX_SEATS),
        ("live", np.uint8, MAX_SEATS),
        ("waiting", np.uint8, MAX_SEATS),
    ],
    align=True,
)


def blank() -> State:
    return np.zeros(1, dtype=_STATE)[0]


@njit()
def begin(state: State, seats: int, stack: int) -> None:
    """Start a hand, and post the blinds."""
    state.street = state.base = state.n_raises = 0
    state.seats, state.stack, state.n_live = seats, stack, seats
    state.pot, state.top, state.least_raise = SMALL_BLIND + BIG_BLIND, BIG_BLIND, BIG_BLIND
    for seat in range(MAX_SEATS):
        state.live[seat] = state.waiting[seat] = seat < seats
        state.spent[seat] = 0
    big = 0 if seats == 2 else 1
    state.spent[big], state.spent[1 - big] = BIG_BLIND, SMALL_BLIND
    _pass_turn(state, big + 1)


@njit()
def _pass_turn(state: State, first: int) -> None:
    state.actor = NOBODY
    for seat in range(first, first + state.seats):
        if state.n_live > 1 and state.waiting[seat % state.seats]:
            state.actor = seat % state.seats
            return


@njit()
def to_call(state: State) -> int:
    return state.top - state.spent[state.actor]


@njit()
def _raised_by(state: State, action: int) -> int:
    if action == ALLIN:
        return state.stack - state.top
    return PERCENT[action] * (state.pot + to_call(state)) // 100


@njit()
def legal(state: State) -> Bool[np.ndarray, " action"]:
    allowed = np.ones(N_ACTIONS, dtype=np.bool_)
    allowed[FOLD], allowed[ALLIN] = to_call(state) > 0, state.top < state.stack
    for action in range(CALL + 1, ALLIN):
        allowed[action] = state.least_raise <= _raised_by(state, action) < state.stack - state.top
    return allowed


@njit()
def act(state: State, action: int) -> None:
    seat = state.actor
    if action == FOLD:
        state.live[seat] = False
        state.n_live -= 1
    elif action > CALL:
        state.least_raise = _raised_by(state, action)
        state.top += state.least_raise
        state.n_raises += 1
        for other in range(state.seats):
            state.waiting[other] = state.live[other]
    if action != FOLD:
        state.pot += to_call(state)
        state.spent[seat] = state.top
    state.waiting[seat] = False
    _pass_turn(state, seat + 1)


@njit()
def next_street(state: State) -> None:
    state.street += 1
    state.base, state.least_raise = state.top, BIG_BLIND
    for seat in range(state.seats):
        state.waiting[seat] = state.live[seat] and state.top < state.stack
    _pass_turn(state, 0)
