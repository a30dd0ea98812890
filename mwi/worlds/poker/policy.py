"""How every seat plays. Its one private input is the level of its own equity."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mwi.jit import njit
from mwi.worlds.poker import betting
from mwi.worlds.poker.betting import CALL, FOLD, N_ACTIONS, State
from mwi.worlds.poker.equity import N_LEVELS


class Constants(NamedTuple):
    """docs/poker.md has the formula."""

    bar: float = 0.35
    bar_per_seat: float = 0.04
    bar_per_raise: float = 0.06
    most_raises: int = 5
    fold_slope: float = -12.0
    price_slope: float = 6.0
    fair_price: float = 0.35
    raise_margin: float = 0.3
    raise_slopes: tuple[float, ...] = (4.0, 6.0, 8.0, 10.0, 12.0)
    raise_costs: tuple[float, ...] = (1.5, 1.0, 1.5, 3.0, 5.0)
    uniform_share: float = 0.03
    """It gives bluffs, and keeps every likelihood above zero."""


POLICY = Constants()


@njit()
def chances(state: State, first: int, last: int) -> Float[np.ndarray, "level action"]:
    """The actor's chance of each action, at the levels from `first` to before `last`."""
    legal, to_call = betting.legal(state), betting.to_call(state)
    price, even = to_call / (state.pot + to_call), POLICY.uniform_share / legal.sum()
    bar = POLICY.bar + POLICY.bar_per_seat * (state.n_live - 2)
    bar += POLICY.bar_per_raise * min(state.n_raises, POLICY.most_raises)
    table = np.zeros((last - first, N_ACTIONS))
    for row, level in enumerate(range(first, last)):
        equity = (level + 0.5) / N_LEVELS
        lead = (equity if state.street else 2 * equity - 0.5) - bar
        total = 0.0
        for action in range(N_ACTIONS):
            logit = 0.0
            if action == FOLD:
                logit = POLICY.fold_slope * lead + POLICY.price_slope * (price - POLICY.fair_price)
            elif action > CALL:
                logit = POLICY.raise_slopes[action - 2] * (lead - POLICY.raise_margin)
                logit -= POLICY.raise_costs[action - 2]
            table[row, action] = np.exp(logit) if legal[action] else 0
            total += table[row, action]
        for action in range(N_ACTIONS):
            table[row, action] *= (1 - POLICY.uniform_share) / total
            table[row, action] += even * legal[action]
    return table
