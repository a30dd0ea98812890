"""The model under study, its world, its games by split, and the measures that studies share."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.stored import load_probe
from mwi.hooks.probes.training import train_probe
from mwi.models.loading import load
from mwi.worlds import registry
from mwi.worlds.base import FIT_SEED, Episodes
from mwi.worlds.othello import ambiguous_prefixes
from mwi.worlds.othello.ambiguous_prefixes import AmbiguousPrefixes
from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.world import Othello

_FIT_GAMES_PER_TEST_GAME = 3


@dataclass(frozen=True, eq=False)
class StudyContext:
    source: str | os.PathLike[str] | None
    """None for a model that came loaded."""
    model: Any
    world: Any
    """An Othello world; for `quality`, any world."""
    n: int
    """Games or prefixes behind each figure."""
    _probes: dict[str, Probe] = field(default_factory=dict)

    @classmethod
    def load(
        cls, given: Any, n: int, world: str | None = None, device: str | None = None
    ) -> StudyContext:
        source = given if isinstance(given, str | os.PathLike) else None
        model = given if source is None else load(source, world=world, device=device or "cpu")
        if (known := registry.world(world) if world else inputs.world_of(model)) is None:
            raise ValueError("the model names no world that is known here; pass or register it")
        return cls(source, model, known, n)

    @property
    def variants(self) -> tuple[str, ...]:
        """The world's rule sets. One that is no mixture has just one."""
        return self.world.variants if isinstance(self.world, BoardWorld) else (self.world.name,)

    @property
    def layers(self) -> range:
        return range(self.model.cfg.n_layers)

    @property
    def n_fit(self) -> int:
        return _FIT_GAMES_PER_TEST_GAME * self.n

    def require(self, *variants: str) -> None:
        """Exactly these variants, in this order; or any two, if none are named."""
        if self.variants != variants and (variants or len(self.variants) != 2):
            wanted = "+".join(variants) or "two variants"
            raise ValueError(f"this study needs a model of {wanted}, not of {self.world.name}")

    def games(self, seed: int, n: int | None = None, variant: str | None = None) -> Episodes:
        """Ordinary games of the model's world, or of one of its variants."""
        if variant is None or len(self.variants) == 1:
            games = self.world.sample(n or self.n, seed)
        else:
            alone = Othello({variant: 1}, self.world.size).sample(n or self.n, seed)
            made_by = np.full(len(alone), self.variants.index(variant))
            games = replace(alone, world=self.world, variant=made_by)
        return inputs.cut(games, self.model.cfg.n_ctx)

    def ambiguous_prefixes(
        self, seed: int, lengths: range | None = None, n: int | None = None
    ) -> AmbiguousPrefixes:
        """By default from move 6, the first that can be disputed, to two thirds of a game."""
        lengths = lengths or range(6, 2 * self.world.n_ctx // 3)
        return ambiguous_prefixes.ambiguous_prefixes(self.world, n or self.n, lengths, seed)

    def board_probe(self, variant: str) -> Probe:
        """The one kept with the model, or else one fitted on that variant's games."""
        if not isinstance(self.world, BoardWorld):
            raise ValueError(f"this study needs a model of Othello, not of {self.world.name}")
        if variant not in self._probes and self.source and "revision" in self.model.card:
            with suppress(FileNotFoundError):
                self._probes[variant] = load_probe(self.source, "board", variant=variant)
        if variant not in self._probes:
            self._probes[variant] = self.fit_board_probe(variant, self.n_fit)
        return self._probes[variant]

    def fit_board_probe(self, variant: str, n: int) -> Probe:
        return train_probe(self.model, self.games(FIT_SEED, n, variant), "board", variant=variant)

    def logits(self, prefixes: AmbiguousPrefixes) -> Float[Tensor, "game vocab"]:
        """At each prefix's end. Neighbours share a batch, which is cut to their length."""
        found, lengths = [], prefixes.lengths
        tokens = prefixes.games.tensor().to(inputs.device(self.model))
        for rows in np.array_split(np.arange(len(lengths)), -(-len(lengths) // 24)):
            logits = self.model(tokens[rows, : lengths[rows].max()])
            found.append(logits[range(len(rows)), lengths[rows] - 1])
        if (last := torch.cat(found).cpu().float()).isnan().any():
            raise ValueError("the model's logits are NaN")
        return last


def share(
    prefixes: AmbiguousPrefixes, logits: Float[Tensor, "game vocab"]
) -> Float[Tensor, " game"]:
    """The second variant's share of the probability on disputed moves."""
    masses = (
        logits[:, None]
        .masked_fill(torch.tensor(~prefixes.only, device=logits.device), -torch.inf)
        .logsumexp(2)
    )
    return masses.softmax(1)[:, 1]


def implied_belief(
    prefixes: AmbiguousPrefixes, logits: Float[Tensor, "game vocab"]
) -> Float[np.ndarray, " game"]:
    """The probability of the second variant at which an exact predictor has this `share`."""
    first, second = (prefixes.only.sum(2) / prefixes.legal.sum(2)).T
    found = share(prefixes, logits).double().numpy()
    return found * first / (found * first + (1 - found) * second)


def means(arms: dict[str, Any], **axes: Any) -> pd.DataFrame:
    """Each arm's `[game, *axes]` values as a tidy table of means. NaN does not count."""
    values = np.stack([np.asarray(each, dtype=float) for each in arms.values()], 1)
    return stats.means(values, {"arm": [*arms], **axes})


def only(table: pd.DataFrame, **where: Any) -> pd.DataFrame:
    """The rows with these values, without those columns."""
    chosen = np.all([table[column] == value for column, value in where.items()], axis=0)
    return table[chosen].drop(columns=[*where]).reset_index(drop=True)
