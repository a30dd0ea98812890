"""How often a probe is right: by layer, by move and by class, with intervals over games."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Bool, Int
from torch import Tensor

from mwi import stats
from mwi.hooks.labels import Batch

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class ProbeScore:
    """Its tables have the columns value, low and high: a share, and its 95% interval."""

    _names: tuple[str, ...]
    _hits: Int[np.ndarray, "game layer pos class"]
    _majority_hits: Int[np.ndarray, " game"]
    _totals: Int[np.ndarray, "game pos class"]
    _known: Bool[np.ndarray, "game pos"]

    def __post_init__(self) -> None:
        if not self._known.any():
            raise ValueError("nothing to score: the label is masked at every position")

    @property
    def accuracy(self) -> list[float]:
        """The share of labels guessed right, for each layer."""
        return (self._hits.sum((0, 2, 3)) / self._totals.sum()).tolist()

    @cached_property
    def df(self) -> pd.DataFrame:
        """By layer: `accuracy`, `all_correct` (every feature of a position) and `majority`."""
        layers = self._layers
        exact = (self._hits.sum(3) == self._totals.sum(2)[:, None]) & self._known[:, None]
        majority = np.repeat(self._majority_hits[:, None], len(layers["layer"]), axis=1)
        tables = {
            "accuracy": self.among(self._names),
            "all_correct": stats.table(exact.sum(2), self._known.sum(1)[:, None], layers),
            "majority": stats.table(majority, self._totals.sum((1, 2))[:, None], layers),
        }
        return stats.stack(tables, "metric")

    def among(self, classes: Sequence[str]) -> pd.DataFrame:
        """Accuracy by layer, where the true class is one of `classes`."""
        if unknown := set(classes) - set(self._names):
            raise ValueError(f"unknown classes {sorted(unknown)}; use {', '.join(self._names)}")
        chosen = np.isin(self._names, classes)
        totals = self._totals[..., chosen].sum((1, 2))[:, None]
        return stats.table(self._hits[..., chosen].sum((2, 3)), totals, self._layers)

    def by_move(self) -> pd.DataFrame:
        """Accuracy by layer and move, counted from 1."""
        axes = {**self._layers, "move": range(1, self._known.shape[1] + 1)}
        return stats.table(self._hits.sum(3), self._totals.sum(2)[:, None], axes)

    def plot(self) -> Figure:
        from mwi.viz.charts import curves

        return curves(self.df, x="layer", by="metric", y_title="share right")

    @property
    def _layers(self) -> dict[str, range]:
        return {"layer": range(self._hits.shape[1])}

    def __repr__(self) -> str:
        return f"ProbeScore(accuracy={[round(share, 4) for share in self.accuracy]})"

    def _repr_html_(self) -> str:
        return self.df.pivot(index="layer", columns="metric", values="value").to_html()


def tally(
    guesses: Int[Tensor, "layer game pos *feature"],
    majority: Int[Tensor, "*feature"],
    batch: Batch,
    n_classes: int,
) -> tuple[np.ndarray, ...]:
    """One batch's share of each of `ProbeScore`'s arrays."""
    truth = batch.classes.reshape(*batch.mask.shape, -1)
    one_hot = F.one_hot(truth, n_classes) * batch.mask[..., None, None]
    right = guesses.reshape(-1, *truth.shape) == truth
    hits = einsum(
        right.float(), one_hot.float(), "layer game pos f, game pos f c -> game layer pos c"
    )
    majority_hits = ((truth == majority) & batch.mask[..., None]).sum((1, 2))
    counts = (hits, majority_hits, one_hot.sum(2))
    return *(count.to(torch.int32).numpy() for count in counts), batch.mask.numpy()
