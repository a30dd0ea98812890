"""How often a probe is right: by layer, by move and by class, with intervals over games."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mwi import stats
from mwi.hooks.probes.labels import Batch, Schema

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class ProbeScore:
    """Its tables have the columns value, low and high: a share, and its 95% interval."""

    _HEADLINE = ("accuracy", "majority")

    def __init__(
        self,
        schema: Schema,
        mean: Float[Tensor, "*feature class"],
        guessed: Iterable[tuple[Int[Tensor, "layer game pos *feature"], Batch]],
    ) -> None:
        self._names, tally = schema.names, stats.Tally()
        for guesses, batch in guessed:
            truth, known = batch.values.reshape(*batch.mask.shape, -1), batch.mask[..., None]
            right = (guesses.reshape(-1, *truth.shape) == truth) & known
            one_hot = (F.one_hot(truth, len(self._names)) * known[..., None]).float()
            hits = einsum(right.float(), one_hot, "layer game pos f, game pos f c -> game layer c")
            tally.add(
                class_hits=hits.long(),
                class_totals=one_hot.sum((1, 2)).long(),
                move_hits=right.sum(3).transpose(0, 1),
                move_totals=batch.mask * truth.shape[2],
                all_correct=right.all(3).sum(2).T,
                positions=batch.mask.sum(1),
                majority=((truth == mean.argmax(-1)) & known).sum((1, 2)),
            )
        if not tally["positions"].any():
            raise ValueError("nothing to score: the label is masked at every position")
        self._tally, self._layers = tally, {"layer": range(tally["class_hits"].shape[1])}

    @property
    def accuracy(self) -> list[float]:
        """The share of labels guessed right, for each layer."""
        return (self._tally["class_hits"].sum((0, 2)) / self._tally["class_totals"].sum()).tolist()

    @cached_property
    def df(self) -> pd.DataFrame:
        """By layer: `accuracy`, `all_correct` (every feature of a position) and `majority`."""
        tally, layers = self._tally, self._layers
        majority = np.repeat(tally["majority"][:, None], len(layers["layer"]), axis=1)
        tables = {
            "accuracy": self.among(self._names),
            "all_correct": stats.table(tally["all_correct"], tally["positions"][:, None], layers),
            "majority": stats.table(majority, tally["class_totals"].sum(1)[:, None], layers),
        }
        return stats.stack(tables, "metric")

    def among(self, classes: Sequence[str]) -> pd.DataFrame:
        """Accuracy by layer, where the true class is one of `classes`."""
        if unknown := set(classes) - set(self._names):
            raise ValueError(f"unknown classes {sorted(unknown)}; use {', '.join(self._names)}")
        chosen = np.isin(self._names, classes)
        totals = self._tally["class_totals"][:, chosen].sum(1)[:, None]
        return stats.table(self._tally["class_hits"][..., chosen].sum(2), totals, self._layers)

    def by_move(self) -> pd.DataFrame:
        """Accuracy by layer and move, counted from 1."""
        totals = self._tally["move_totals"]
        axes = {**self._layers, "move": range(1, totals.shape[1] + 1)}
        return stats.table(self._tally["move_hits"], totals[:, None], axes)

    def plot(self) -> Figure:
        from mwi.viz.charts import curves

        return curves(self.df, x="layer", by="metric", y_title="share right")

    def __repr__(self) -> str:
        return f"ProbeScore(accuracy={[round(share, 4) for share in self.accuracy]})"

    def _repr_html_(self) -> str:
        return self.df.pivot(index="layer", columns="metric", values="value").to_html()
