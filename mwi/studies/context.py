"""The model under study, its world, its games by split, and the tables that studies share."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from mwi import inputs, stats
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.stored import load_probe
from mwi.hooks.probes.training import train_probe
from mwi.models.loading import load
from mwi.worlds import registry
from mwi.worlds.base import FIT_SEED, TEST_SEED, Episodes

_FIT_GAMES_PER_TEST_GAME = 3


@dataclass(frozen=True, eq=False)
class StudyContext:
    source: str | os.PathLike[str] | None
    """None for a model that came loaded."""
    model: Any
    world: Any
    n: int
    """Games or prefixes behind each figure."""
    given: Episodes | None = None
    """Recorded games, to report on in place of sampled ones."""
    _probes: dict[tuple[str, str | None], Probe] = field(default_factory=dict)

    @classmethod
    def load(cls, given: Any, n: int, world: str | None = None, device: str | None = None) -> Self:
        source = given if isinstance(given, str | os.PathLike) else None
        model = given if source is None else load(source, world=world, device=device or "cpu")
        if (known := registry.world(world) if world else inputs.world_of(model)) is None:
            raise ValueError("the model names no world that is known here; pass or register it")
        return cls(source, model, known, n)

    @property
    def variants(self) -> tuple[str, ...]:
        """The world's rule sets. One that is no mixture has just one."""
        return tuple(self.world.variant_worlds())

    @property
    def layers(self) -> range:
        return range(self.model.cfg.n_layers)

    @property
    def n_fit(self) -> int:
        return _FIT_GAMES_PER_TEST_GAME * self.n

    def games(self, seed: int, n: int | None = None, variant: str | None = None) -> Episodes:
        """Ordinary games of the model's world, or of one of its variants."""
        if self.given is not None and seed == TEST_SEED:
            games = self.given
        elif variant is None or len(self.variants) == 1:
            games = self.world.sample(n or self.n, seed)
        else:
            alone = self.world.variant_worlds()[variant].sample(n or self.n, seed)
            made_by = np.full(len(alone), self.variants.index(variant))
            games = inputs.cut(replace(alone, world=self.world, variant=made_by), self.world.n_ctx)
        return inputs.cut(games, self.model.cfg.n_ctx)

    def probe(self, label: str, variant: str | None = None, n: int | None = None) -> Probe:
        """The one kept with the model, or else one fitted on `n` games of that variant."""
        key = label, variant
        if key not in self._probes and self.source and "revision" in self.model.card:
            with suppress(FileNotFoundError):
                self._probes[key] = load_probe(self.source, label, variant=variant)
        if key not in self._probes:
            self._probes[key] = self.fit_probe(label, variant, n or self.n_fit)
        return self._probes[key]

    def fit_probe(self, label: str, variant: str | None, n: int) -> Probe:
        return train_probe(self.model, self.games(FIT_SEED, n, variant), label, variant=variant)


def means(arms: dict[str, Any], **axes: Any) -> pd.DataFrame:
    """Each arm's `[game, *axes]` values as a tidy table of means. NaN does not count."""
    values = np.stack([np.asarray(each, dtype=float) for each in arms.values()], 1)
    return stats.means(values, {"arm": [*arms], **axes})


def only(table: pd.DataFrame, **where: Any) -> pd.DataFrame:
    """The rows with these values, without those columns."""
    chosen = np.all([table[column] == value for column, value in where.items()], axis=0)
    return table[chosen].drop(columns=[*where]).reset_index(drop=True)
