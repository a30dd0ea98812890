"""A Bayesian observer in the hero's seat: its belief about each rival, and what comes next.

Heads-up both are exact. At a larger table each rival is weighed on its own, which ignores that no
two can hold the same card.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from mwi.jit import njit
from mwi.worlds.poker import betting, cards, equity, policy, showdown, vocab
from mwi.worlds.poker.betting import BIG_BLIND, N_ACTIONS, NOBODY, State
from mwi.worlds.poker.cards import BIT, HOLDING, N_HOLDINGS
from mwi.worlds.poker.equity import N_LEVELS, Table
from mwi.worlds.poker.vocab import ACTION, AT1, CARD, FLOP, HOLE, ME, N2, P1, S20, STACKS

N_BUCKETS = 8


def observe(
    tokens: Int[np.ndarray, "game pos"],
    width: int = 0,
    *,
    naive: bool = False,
    shift: int = 0,
    still_in: bool = False,
) -> tuple[Float[np.ndarray, "game pos vocab"], Float[np.ndarray, "game pos width"]]:
    """The next token's chances, and the belief over `width` buckets or holdings.

    The belief is about the rival last named. After a token that the rules forbid, chances are zero
    and beliefs NaN. A `naive` observer learns nothing from the betting, and predicts the hero's
    actions as it would a rival's. `shift` has the hero play as if that many levels stronger. With
    `still_in`, a rival's fold passes the belief to the nearest one before it that has not folded.
    """
    probs = np.zeros((*tokens.shape, vocab.N_TOKENS), dtype=np.float32)
    beliefs = np.full((*tokens.shape, width), np.nan, dtype=np.float32)
    tokens = np.ascontiguousarray(tokens, np.int64)
    _observe_all(equity.table(), betting.blank(), tokens, naive, shift, still_in, probs, beliefs)
    return probs, beliefs


@njit()
def _observe_all(
    known: Table,
    state: State,
    tokens: Int[np.ndarray, "game pos"],
    naive: bool,
    shift: int,
    still_in: bool,
    probs: Float[np.ndarray, "game pos vocab"],
    beliefs: Float[np.ndarray, "game pos width"],
) -> None:
    for game in range(len(tokens)):
        if _header(tokens[game], probs[game]):
            _follow(known, state, tokens[game], naive, shift, still_in, probs[game], beliefs[game])


@njit()
def _header(tokens: Int[np.ndarray, " pos"], probs: Float[np.ndarray, "pos vocab"]) -> bool:
    """Whether the hand gets past its header."""
    if not N2 <= tokens[0] < S20:
        return False
    for pos, (first, n) in enumerate(((S20, len(STACKS)), (AT1, tokens[0] - N2 + 2), (CARD, 52))):
        probs[pos, first : first + n] = 1 / n
        if pos + 1 == len(tokens) or not probs[pos, tokens[pos + 1]]:
            return False
    return True


@njit()
def _follow(
    known: Table,
    state: State,
    tokens: Int[np.ndarray, " pos"],
    naive: bool,
    shift: int,
    still_in: bool,
    probs: Float[np.ndarray, "pos vocab"],
    beliefs: Float[np.ndarray, "pos width"],
) -> None:
    seats, hero = tokens[0] - N2 + 2, tokens[2] - AT1
    betting.begin(state, seats, STACKS[tokens[1] - S20] * BIG_BLIND)
    weights, levels = np.ones((seats, N_HOLDINGS)), equity.levels(known, 0)
    chances, rival = np.zeros((N_LEVELS, N_ACTIONS)), int(hero == 0)
    seen, board, hole, to_deal = 0, 0, 0, 2
    for pos in range(HOLE, len(tokens)):
        token = tokens[pos]
        news = token < ME
        if not probs[pos - 1, token] or token == vocab.END:
            return
        if token == vocab.SHOW:
            rivals = np.array([s for s in range(seats) if state.live[s] and s != hero])
            showdown.predict(tokens[pos:], probs[pos:], weights, rivals, board, hole)
            return

        if token < FLOP:
            showdown.rule_out(weights, token - CARD)
            seen, to_deal = seen | BIT[token - CARD], to_deal - 1
            if state.street:
                board |= BIT[token - CARD]
                levels = levels if to_deal else equity.levels(known, board)
            elif not to_deal:
                hole = HOLDING[tokens[HOLE] - CARD, token - CARD]
        elif token < ME:
            betting.next_street(state)
            to_deal = 3 if token == FLOP else 1
        elif token == ME and not naive:
            own = min(max(levels[hole] + shift, 0), N_LEVELS - 1)
            for action, chance in enumerate(policy.chances(state, own, own + 1)[0]):
                probs[pos, ACTION + action] = chance
        elif token < ACTION:
            chances = policy.chances(state, np.int64(0), np.int64(N_LEVELS))
            _average(chances, _shares(weights[state.actor], levels), probs[pos, ACTION:])
            if token != ME and rival != state.actor:
                rival, news = state.actor, True
        else:
            if state.actor != hero and not naive:
                _update(weights[rival], levels, chances[:, token - ACTION].copy())
                news = True
            betting.act(state, token - ACTION)
            while still_in and state.n_live > 1 and (rival == hero or not state.live[rival]):
                rival, news = (rival - 1) % seats, True

        if to_deal:
            _next_card(weights, hero, seen, probs[pos])
            continue
        if not ME <= token < ACTION:
            probs[pos, _forced(state, hero)] = 1
        if beliefs.shape[1] and news:
            _believe(weights[rival], levels, beliefs[pos])
        else:
            for entry in range(beliefs.shape[1]):
                beliefs[pos, entry] = beliefs[pos - 1, entry]


@njit()
def _forced(state: State, hero: int) -> int:
    if state.n_live == 1 or not state.live[hero]:
        return vocab.END
    if state.actor != NOBODY:
        return ME if state.actor == hero else P1 + state.actor
    return FLOP + state.street if state.street < 3 else vocab.SHOW


@njit()
def _next_card(
    weights: Float[np.ndarray, "seat holding"],
    hero: int,
    seen: int,
    probs: Float[np.ndarray, " vocab"],
) -> None:
    """A card that a rival is likely to hold is less likely to be dealt."""
    free = np.ones(52)
    for seat in range(len(weights) * (cards.count(seen) > 1)):
        if seat != hero:
            for card, held in enumerate(showdown.card_chances(weights[seat])):
                free[card] *= 1 - held
    for card in range(52):
        free[card] *= not seen & BIT[card]
    total = free.sum()
    for card in range(52):
        probs[CARD + card] = free[card] / total


@njit()
def _update(
    weights: Float[np.ndarray, " holding"],
    levels: Int[np.ndarray, " holding"],
    likelihoods: Float[np.ndarray, " level"],
) -> None:
    for holding in range(N_HOLDINGS):
        weights[holding] *= likelihoods[levels[holding]]


@njit()
def _shares(
    weights: Float[np.ndarray, " holding"], levels: Int[np.ndarray, " holding"]
) -> Float[np.ndarray, " level"]:
    # Neighbours often have one level. In three sums, none has to wait for the last addition.
    sums = np.zeros((3, N_LEVELS))
    for first in range(0, N_HOLDINGS, 3):
        for lane in range(3):
            sums[lane, levels[first + lane]] += weights[first + lane]
    total = sums.sum()
    for level in range(N_LEVELS):
        sums[0, level] = (sums[0, level] + sums[1, level] + sums[2, level]) / total
    return sums[0]


@njit()
def _average(
    chances: Float[np.ndarray, "level action"],
    shares: Float[np.ndarray, " level"],
    probs: Float[np.ndarray, " token"],
) -> None:
    for level in range(N_LEVELS):
        for action in range(N_ACTIONS):
            probs[action] += shares[level] * chances[level, action]


@njit(fastmath={"reassoc"})
def _believe(
    weights: Float[np.ndarray, " holding"],
    levels: Int[np.ndarray, " holding"],
    belief: Float[np.ndarray, " width"],
) -> None:
    if len(belief) == N_HOLDINGS:
        total = 0.0
        for holding in range(N_HOLDINGS):
            total += weights[holding]
        for holding in range(N_HOLDINGS):
            belief[holding] = weights[holding] / total
    else:
        shares, each = _shares(weights, levels), N_LEVELS // len(belief)
        for bucket in range(len(belief)):
            belief[bucket] = shares[bucket * each : (bucket + 1) * each].sum()
