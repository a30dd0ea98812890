"""How close a probe comes to numbers or distributions, with intervals over games."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import stats
from mwi.hooks.probes.labels import Batch, Schema
from mwi.hooks.probes.probe_score import by_layer
from mwi.results import Panel, Result


class RegressionScore(Result):
    """How close a probe of numbers or distributions comes. `Probe.score` returns it.

    R² is the share of the label's variance that the probe explains, pooled over its entries.

    Examples:
        >>> name = "classic+nomidflip-6x6"
        >>> probe = mwi.load_probe(name, "posterior")
        >>> score = probe.score(mwi.load(name), mwi.world(name).sample(9))
        >>> len(score.r2)
        8

    Guide: [probes](probes.md).
    """

    _HEADLINE = ("r2", "r2_of_mean")

    def __init__(
        self,
        schema: Schema,
        mean: Float[Tensor, "*output"],
        guessed: Iterable[tuple[Float[Tensor, "layer game pos *output"], Batch]],
        axes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._has_kl, self._tally = schema.kind == "distributions", stats.Tally()
        for guesses, batch in guessed:
            truth, known = batch.values.reshape(*batch.mask.shape, -1), batch.mask[..., None]
            mean = mean.to(truth.device)
            # The mean of the fitted games goes last, as one more layer.
            arms = [*guesses.reshape(-1, *truth.shape), mean.flatten().expand_as(truth)]
            centred = (truth - mean.flatten().nan_to_num()) * known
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
            self._tally.add(batch.groups, **sums)
        if not self._tally["n"].any():
            raise ValueError("nothing to score: the label is masked at every position")
        self._layers = axes or {"layer": range(self._tally["errors"].shape[1] - 1)}

    @property
    def r2(self) -> list[float]:
        """The R² of each layer."""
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
        n_layers, tables = cells["r2"].shape[1] - 1, {}
        for name, values in cells.items():
            tables[name] = stats.tidy(values[:, :-1], self._layers)
            tables[f"{name}_of_mean"] = stats.tidy(values[:, [-1] * n_layers], self._layers)
        return stats.stack(tables, "metric")

    @property
    def caption(self) -> str:
        text = "The share of the label's variance that the probe explains in each layer (r2)"
        if self._has_kl:
            text += ", and the KL divergence of its guess from the truth, in nats (kl)"
        return f"{text}. Those named of_mean are for always guessing the label's mean."

    def _figure(self) -> Panel:
        shown, y = self.df[self.df["metric"].isin(self._HEADLINE)], "variance explained"
        return by_layer(self.caption, shown, by="metric", y=y)

    def _summary(self) -> pd.DataFrame:
        return self.df.pivot(index=[*self._layers], columns="metric", values="value")


def _r2(n: np.ndarray, truth: np.ndarray, squares: np.ndarray, errors: np.ndarray) -> np.ndarray:
    variance = squares - np.square(truth).sum(1) / n
    return 1 - errors / np.where(variance > 1e-9 * squares, variance, np.nan)[:, None]
