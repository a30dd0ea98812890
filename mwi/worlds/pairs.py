"""Pairs of legal games that differ in one token."""

from __future__ import annotations

import operator

import numpy as np
from jaxtyping import Int

from mwi.worlds.base import Episodes, World, check_sample

MAX_PAIRS = 100_000
_ROUNDS, _GAMES_PER_ROUND = 200, 1000


def checked_place(world: World, n: int, seed: int, length: int, pos: int) -> int:
    check_sample(n, seed, MAX_PAIRS, "pairs")
    if n < 1 or not 2 <= operator.index(length) <= world.n_ctx:
        raise ValueError(
            f"ask for one pair or more, of 2 to {world.n_ctx} tokens; not {n} of {length}"
        )
    if not (-length < operator.index(pos) < length and pos):
        raise ValueError(f"pos is {pos}; games of {length} tokens can differ at 1 to {length - 1}")
    return pos % length


def any_move(
    world: World, n: int, seed: int, length: int | None, pos: int
) -> tuple[Episodes, Episodes]:
    length = max(world.n_ctx // 2, 2) if length is None else length
    pos, rng = checked_place(world, n, seed, length, pos), np.random.default_rng(seed)
    found = np.empty((2, 0, length), dtype=np.int64)
    for round_ in range(_ROUNDS):
        games = world.sample(min(4 * n * (round_ + 1), _GAMES_PER_ROUND), int(rng.integers(2**61)))
        if games.mask.shape[1] >= length and games.mask[:, length - 1].any():
            clean = games.tokens[games.mask[:, length - 1], :length]
            found = np.concatenate([found, _with_twins(world, clean, pos, rng)], 1)[:, :n]
        if found.shape[1] == n:
            return world.from_tokens(found[0]), world.from_tokens(found[1])
        if round_ >= 10 and not found.size:
            break
    raise ValueError(
        f"{world.name} gave only {found.shape[1]} of {n} pairs that stay legal after differing at "
        f"position {pos}; choose a later pos"
    )


def _with_twins(
    world: World, clean: Int[np.ndarray, "game pos"], pos: int, rng: np.random.Generator
) -> Int[np.ndarray, "2 pair pos"]:
    def allowed(tokens: np.ndarray) -> np.ndarray:
        return (
            world.next_token_probs(Episodes(world, tokens, np.ones(tokens.shape, bool)))[:, -1] > 0
        )

    others, twins = allowed(clean[:, :pos]), clean.copy()
    others[np.arange(len(clean)), clean[:, pos]] = False
    twins[:, pos] = (others * (1 + rng.random(others.shape))).argmax(1)
    rows = np.flatnonzero(others.any(1))
    for later in range(pos + 1, clean.shape[1]):
        if len(rows):
            rows = rows[allowed(twins[rows, :later])[np.arange(len(rows)), twins[rows, later]]]
    return np.stack([clean[rows], twins[rows]])
