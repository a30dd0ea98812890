"""Pairs of legal games that differ in one token."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Int

from mwi.worlds.arrays import check_sample

MAX_PAIRS = 100_000
_ROUNDS, _GAMES_PER_ROUND = 200, 1000

Starts = Callable[[int, int], Int[np.ndarray, "game pos"]]
"""From a number of games and a seed, the starts of those that are long enough."""
Allowed = Callable[[Int[np.ndarray, "game pos"]], Bool[np.ndarray, "game vocab"]]
"""The tokens that may follow each game."""


def checked_place(n_ctx: int, n: int, seed: int, length: int, pos: int) -> int:
    check_sample(n, seed, MAX_PAIRS, "pairs")
    if n < 1 or not 2 <= operator.index(length) <= n_ctx:
        raise ValueError(f"ask for one pair or more, of 2 to {n_ctx} tokens; not {n} of {length}")
    if not (-length < operator.index(pos) < length and pos):
        raise ValueError(f"pos is {pos}; games of {length} tokens can differ at 1 to {length - 1}")
    return pos % length


def any_move(
    world: str, starts: Starts, allowed: Allowed, n: int, seed: int, length: int, pos: int
) -> Int[np.ndarray, "2 pair pos"]:
    rng, found = np.random.default_rng(seed), np.empty((2, 0, length), dtype=np.int64)
    for round_ in range(_ROUNDS):
        clean = starts(min(4 * n * (round_ + 1), _GAMES_PER_ROUND), int(rng.integers(2**61)))
        if len(clean):
            found = np.concatenate([found, _with_twins(allowed, clean, pos, rng)], 1)[:, :n]
        if found.shape[1] == n:
            return found
        if round_ >= 10 and not found.size:
            break
    raise ValueError(
        f"{world} gave only {found.shape[1]} of {n} pairs that stay legal after differing at "
        f"position {pos}; choose a later pos"
    )


def _with_twins(
    allowed: Allowed, clean: Int[np.ndarray, "game pos"], pos: int, rng: np.random.Generator
) -> Int[np.ndarray, "2 pair pos"]:
    others, twins = allowed(clean[:, :pos]), clean.copy()
    others[np.arange(len(clean)), clean[:, pos]] = False
    twins[:, pos] = (others * (1 + rng.random(others.shape))).argmax(1)
    rows = np.flatnonzero(others.any(1))
    for later in range(pos + 1, clean.shape[1]):
        if len(rows):
            rows = rows[allowed(twins[rows, :later])[np.arange(len(rows)), twins[rows, later]]]
    return np.stack([clean[rows], twins[rows]])
