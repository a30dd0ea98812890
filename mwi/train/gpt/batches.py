"""What a training step sees: games, the distribution to predict, and each term's weight."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, Shaped

from mwi.inputs import cut
from mwi.train.gpt.recipe import Recipe
from mwi.worlds.base import Episodes, PackedProbs, World

_TRAINING_SEEDS = 2**62  # far above any seed that people type, so that their games are held out


class Batch(NamedTuple):
    tokens: Int[np.ndarray, "game pos"]
    targets: Float32[np.ndarray, "game pos vocab"] | PackedProbs | Int[np.ndarray, "game pos"]
    """Whole distributions or, to send to a device, packed ones or the tokens played."""
    weight: Float32[np.ndarray, "game pos #vocab"]
    total: float
    """What the weights of these positions summed to, before they were divided by it."""


@dataclass(frozen=True)
class Batches:
    """The games of a step depend on these fields and on the step's number alone."""

    recipe: Recipe
    world: World
    seed: int
    recorded: Episodes | None = None

    def whole(self, step: int) -> Batch:
        """All of a step, with its targets written out and its games in order of length."""
        length, n_games = self.recipe._batch_shape(step, self.world.n_ctx)
        games = self._games(step, n_games, 0)
        return self._batch(games[np.argsort(games.mask.sum(1), kind="stable")], length, False)

    def share(self, step: int, rank: int, n_ranks: int, games_per_draw: int) -> Batch:
        """One process's share of a step, in compact form. It samples no game of another's.

        The step is cut into draws with a seed each, which are dealt out. So long as there are
        enough of them to go round, the number of processes does not change the games.
        """
        length, n_games = self.recipe._batch_shape(step, self.world.n_ctx)
        n_draws = max(math.ceil(n_games / games_per_draw), n_ranks)
        sizes = np.diff(np.arange(n_draws + 1) * n_games // n_draws).tolist()
        parts = [self._games(step, sizes[i], i) for i in range(rank, n_draws, n_ranks)]
        return self._batch(_joined(parts), length, True)

    def _games(self, step: int, n: int, draw: int) -> Episodes:
        world, seed = self.world, _TRAINING_SEEDS + (self.seed << 32) + step
        if draw:
            seed = _TRAINING_SEEDS + int(np.random.default_rng([seed, draw]).integers(2**62))
        if self.recorded is not None:
            rng = np.random.default_rng(seed)
            return world.augment_games(self.recorded[rng.integers(len(self.recorded), size=n)], rng)
        # An exact target depends on its prefix alone, so the choice of prefixes does not bias it.
        n_revealing = round(self.recipe.telling_share * n)
        parts = [world.sample(n - n_revealing, seed)]
        if n_revealing:
            parts.append(
                world.sample_revealing(n_revealing, seed, self.recipe._classic_share(step))
            )
        return _joined(parts)

    def _batch(self, games: Episodes, length: int, compact: bool) -> Batch:
        world, exact = self.world, self.recipe.targets == "exact"
        games = cut(games, length if exact else length + 1)
        if games.tokens.shape[1] < 2 or (games.tokens[games.mask] >= len(world.vocab)).any():
            raise ValueError(
                f"{world.name} must sample two or more tokens a game, all in its vocab"
            )
        tokens, mask = games.tokens, games.mask
        targets: np.ndarray | PackedProbs
        if not exact:
            tokens, mask = games.tokens[:, :-1], games.mask[:, 1:]
            counted, targets = mask, games.tokens[:, 1:]
            if not compact:
                one_hot = targets[..., None] == np.arange(len(world.vocab))
                targets = (one_hot & counted[..., None]).astype(np.float32)
        elif compact and (packed := world.packed_probs(games)) is not None:
            counted, targets = mask & packed.chances.any(0), packed
        else:
            probs = world.next_token_probs(games)
            counted = mask & probs.any(-1)
            targets = (probs * counted[..., None]).astype(np.float32)

        n_pos = mask.shape[1]
        weight = (counted * world.loss_weights(games)[:, :n_pos])[..., None]
        total = max(float(weight.sum()), 1)
        weight = weight / total
        if extra := self.recipe.dispute_weight:
            weight = weight * (1 + extra * world.disputed_moves(games)[:, :n_pos])
        return Batch(np.where(mask, tokens, 0), targets, weight.astype(np.float32), total)


def _joined(parts: list[Episodes]) -> Episodes:
    if len(parts) == 1:
        return parts[0]
    tokens, mask = _stacked([p.tokens for p in parts]), _stacked([p.mask for p in parts])
    return Episodes(parts[0].world, tokens, mask)


def _stacked(parts: list[Shaped[np.ndarray, "_ _"]]) -> Shaped[np.ndarray, "game pos"]:
    n_pos = max(part.shape[1] for part in parts)
    return np.vstack([np.pad(part, ((0, 0), (0, n_pos - part.shape[1]))) for part in parts])
