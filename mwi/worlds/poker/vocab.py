"""The 91 tokens. Each constant is a token, or the first of a run of them."""

from __future__ import annotations

import numpy as np

from mwi.worlds.poker import cards

MAX_SEATS = 6
STACKS = (20, 50, 100, 200)
"""In big blinds."""
ACTIONS = ("FOLD", "CALL", "R25", "R50", "R100", "R200", "ALLIN")
STREETS = ("preflop", "flop", "turn", "river")

VOCAB = (
    "PAD",
    "END",
    *(f"N{seats}" for seats in range(2, MAX_SEATS + 1)),
    *(f"S{stack}" for stack in STACKS),
    *(f"AT{seat}" for seat in range(1, MAX_SEATS + 1)),
    *cards.NAMES,
    *(street.upper() for street in STREETS[1:]),
    "ME",
    *(f"P{seat}" for seat in range(1, MAX_SEATS + 1)),
    *ACTIONS,
    *("SHOW", "WIN", "TIE", "LOSE", "MUCK"),
)
TOKEN = {name: token for token, name in enumerate(VOCAB)}
PAD, END, N2, S20, AT1, CARD, FLOP, ME, P1, ACTION, SHOW, WIN, MUCK = (
    TOKEN[name]
    for name in (
        *("PAD", "END", "N2", "S20", "AT1", "2c", "FLOP"),
        *("ME", "P1", "FOLD", "SHOW", "WIN", "MUCK"),
    )
)
N_TOKENS = len(VOCAB)
N_CTX = 128
HOLE = 3
"""The position of the hero's first card."""


def is_card(tokens: np.ndarray) -> np.ndarray:
    return (tokens >= CARD) & (tokens < FLOP)


def is_rival(tokens: np.ndarray) -> np.ndarray:
    return (tokens >= P1) & (tokens < ACTION)


def is_actor(tokens: np.ndarray) -> np.ndarray:
    """Of an action, and not of cards shown."""
    return (is_rival(tokens) | (tokens == ME)) & ~from_show_on(tokens)


def streets(tokens: np.ndarray) -> np.ndarray:
    """At each position, from 0 before the flop to 3 on the river."""
    return ((tokens >= FLOP) & (tokens < ME)).cumsum(-1)


def from_show_on(tokens: np.ndarray) -> np.ndarray:
    return (tokens == SHOW).cumsum(-1) > 0
