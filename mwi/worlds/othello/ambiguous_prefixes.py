"""Prefixes that two variants both allow, after which each has a move that the other lacks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int

from mwi.worlds.base import Episodes
from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.variants import PAD
from mwi.worlds.pairs import checked_place

_WALKS_PER_ROUND, _ROUNDS, _MAX_SETTLING = 2000, 25, 5000


class TooFewPrefixesError(ValueError):
    """The two variants part at once, or one of them never has a move of its own."""


@dataclass(frozen=True, eq=False)
class AmbiguousPrefixes:
    """Prefixes of a mixture of two variants, and the moves that each allows next."""

    games: Episodes
    legal: Bool[np.ndarray, "game 2 vocab"]
    """For a variant that is ruled out, on the board that it would have had."""

    @classmethod
    def at_end(cls, world: BoardWorld, tokens: Int[np.ndarray, "game pos"]) -> AmbiguousPrefixes:
        tokens = tokens[:, : (tokens != PAD).sum(1).max()]
        games = Episodes(world, tokens, mask := tokens != PAD)
        ends = np.arange(len(tokens)), mask.sum(1) - 1
        legal = [v.legal_tokens(v.legal_regardless(tokens)[ends]) for v in world._drawn()]
        return cls(games, np.stack(legal, 1))

    def __getitem__(self, rows: slice | np.ndarray) -> AmbiguousPrefixes:
        assert isinstance(self.games.world, BoardWorld)
        return self.at_end(self.games.world, self.games.tokens[rows])

    @property
    def lengths(self) -> Int[np.ndarray, " game"]:
        return self.games.mask.sum(1)

    @property
    def only(self) -> Bool[np.ndarray, "game 2 vocab"]:
        """The disputed moves, by the variant that allows them."""
        return self.legal & ~self.legal[:, ::-1]

    @property
    def both(self) -> Bool[np.ndarray, "game vocab"]:
        return self.legal[:, 0] & self.legal[:, 1]

    @property
    def disputed(self) -> Bool[np.ndarray, " game"]:
        """Whether each variant has a move of its own."""
        return np.min(self.only.sum(2), axis=1) > 0

    def last(self, values: np.ndarray) -> np.ndarray:
        """Of `[game, pos, ...]` values, those at each game's end."""
        return values[np.arange(len(values)), self.lengths - 1]

    def posterior(self) -> Float[np.ndarray, "game 2"]:
        return self.last(self.games.labels("posterior"))

    def after(
        self, allowed: Bool[np.ndarray, "game vocab"], rng: np.random.Generator
    ) -> AmbiguousPrefixes:
        """One move on, drawn from `allowed`. A game with none stays as it is."""
        assert isinstance(self.games.world, BoardWorld)
        tokens = np.pad(self.games.tokens, [(0, 0), (0, 1)])
        tokens[np.arange(len(tokens)), self.lengths] = _pick(allowed, rng)
        return self.at_end(self.games.world, tokens)


def _pick(allowed: Bool[np.ndarray, "game vocab"], rng: np.random.Generator) -> np.ndarray:
    """Where nothing is allowed, this is padding."""
    return (allowed * (1 + rng.random(allowed.shape))).argmax(1)


def ambiguous_prefixes(world: BoardWorld, n: int, lengths: range, seed: int) -> AmbiguousPrefixes:
    """`n` independent prefixes of uniform play among the moves that both variants allow.

    Each is cut at a random length at which the two disagree. They are sorted by length.
    """
    rng, found = np.random.default_rng(seed), np.empty((0, lengths[-1]), dtype=np.int64)
    for _ in range(_ROUNDS):
        tokens = np.full((_WALKS_PER_ROUND, lengths[-1]), PAD)
        forked = np.zeros(tokens.shape, dtype=bool)
        for ply in range(lengths[-1] + 1):
            replays = [variant.replay(tokens[:, :ply]) for variant in world._drawn()]
            one, other = (r.variant.legal_tokens(r.legal_squares[:, -1]) for r in replays)
            alive = replays[0].lengths == ply
            if ply in lengths:
                forked[:, ply - 1] = alive & (one & ~other).any(1) & (other & ~one).any(1)
            if ply < lengths[-1]:
                tokens[:, ply] = _pick(one & other & alive[:, None], rng)
        # Weighing a length by its rarity spreads the prefixes over the range.
        chances = forked / np.maximum(forked.sum(0), 1)
        keys = np.where(forked, rng.exponential(size=forked.shape) / (chances + 1e-300), np.inf)
        tokens[np.arange(lengths[-1]) > keys.argmin(1)[:, None]] = PAD
        drawn = np.argsort(keys.min(1))[: forked.any(1).sum()]
        if len(found := np.vstack([found, tokens[drawn]])[:n]) == n:
            return AmbiguousPrefixes.at_end(
                world, found[np.argsort((found != PAD).sum(1), kind="stable")]
            )
    raise TooFewPrefixesError(
        f"{world.name} gave only {len(found)} of {n} prefixes of {lengths[0]} to {lengths[-1]} "
        "moves that both variants allow, and after which each has a move that the other lacks"
    )


def settling_pairs(
    two: BoardWorld, n: int, seed: int, length: int, pos: int
) -> Int[np.ndarray, "2 pair pos"]:
    """Games of the second variant and of the first, alike but for the move that tells which."""
    pos, rng = checked_place(two.n_ctx, n, seed, length, pos), np.random.default_rng(seed)
    found = np.empty((2, 0, length), dtype=np.int64)
    if n > _MAX_SETTLING:
        raise ValueError(f"cannot draw {n:,} settling pairs; ask for up to {_MAX_SETTLING:,}")
    for round_ in range(_ROUNDS + n // 2):
        if round_ >= _ROUNDS and found.shape[1] < 2 * round_:  # too few to get there
            break
        size = min(max(8 * n, 64), 400)
        prefixes = ambiguous_prefixes(two, size, range(pos, pos + 1), int(rng.integers(2**61)))
        pair = [prefixes.after(prefixes.only[:, side], rng) for side in (1, 0)]
        for _ in range(length - pos - 1):
            allowed, draw = pair[0].both & pair[1].both, rng.integers(2**61)
            pair = [each.after(allowed, np.random.default_rng(draw)) for each in pair]
        usable = (pair[0].lengths == length) & (pair[0].only & pair[1].only).any(2).all(1)
        if usable.any():
            found = np.concatenate([found, [each.games.tokens[usable] for each in pair]], 1)[:, :n]
        if found.shape[1] == n:
            return found
    raise ValueError(
        f"{two.name} gave only {found.shape[1]} of {n} pairs that settle at position {pos}"
    )
