"""How close a probe comes to numbers or distributions, with intervals over games."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import stats
from mwi.hooks.probes.labels import Batch, Schema

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


class RegressionScore:
    """R² is the share of the variance explained, pooled over the label's entries."""

    _HEADLINE = ("r2", "r2_of_mean")

    def __init__(
        self,
        schema: Schema,
        mean: Float[Tensor, "*output"],
        guessed: Iterable[tuple[Float[Tensor, "layer game pos *output"], Batch]],
    ) -> None:
        self._has_kl, self._tally = schema.kind == "distributions", stats.Tally()
        for guesses, batch in guessed:
            truth, known = batch.values.reshape(*batch.mask.shape, -1), batch.mask[..., None]
            # The mean of the fitted games goes last, as one more layer.
            arms = [*guesses.reshape(-1, *truth.shape), mean.flatten().expand_as(truth)]
            centred = (truth - mean.flatten()) * known
            sums = {
                "n": batch.mask.sum(1),
                "truth": centred.sum(1),
                "squares": centred.square().sum((1, 2)),
                "errors": torch.stack(
                    [((q - truth) * known).square().sum((1, 2)) for q in arms], 1
                ),
            }
            if self._has_kl:
                entropy = -torch.xlogy(truth, truth).sum((1, 2))
                losses = [-(truth * q.clamp(min=1e-30).log()).sum((1, 2)) for q in arms]
                sums["kl"] = torch.stack(losses, 1) - entropy[:, None]
            self._tally.add(**sums)
        if not self._tally["n"].any():
            raise ValueError("nothing to score: the label is masked at every position")

    @property
    def r2(self) -> list[float]:
        """For each layer."""
        return self.df.loc[self.df["metric"] == "r2", "value"].tolist()

    @cached_property
    def df(self) -> pd.DataFrame:
        """By layer: `r2`, and `kl` for distributions, each beside that of guessing the mean."""
        tally = self._tally
        cells = {
            "r2": stats.bootstrap(_r2, *(tally[k] for k in ("n", "truth", "squares", "errors")))
        }
        if self._has_kl:
            cells["kl"] = stats.ratio(tally["kl"], tally["n"][:, None])
        layers, tables = range(cells["r2"].shape[1] - 1), {}
        for name, values in cells.items():
            tables[name] = stats.tidy(values[:, :-1], {"layer": layers})
            tables[f"{name}_of_mean"] = stats.tidy(values[:, [-1] * len(layers)], {"layer": layers})
        return stats.stack(tables, "metric")

    def plot(self) -> Figure:
        from mwi.viz.charts import curves

        shown = self.df[self.df["metric"].isin(self._HEADLINE)]
        return curves(shown, x="layer", by="metric", y_title="variance explained")

    def __repr__(self) -> str:
        return f"RegressionScore(r2={[round(share, 4) for share in self.r2]})"

    def _repr_html_(self) -> str:
        return self.df.pivot(index="layer", columns="metric", values="value").to_html()


def _r2(n: np.ndarray, truth: np.ndarray, squares: np.ndarray, errors: np.ndarray) -> np.ndarray:
    variance = squares - np.square(truth).sum(1) / n
    return 1 - errors / np.where(variance > 1e-9 * squares, variance, np.nan)[:, None]
