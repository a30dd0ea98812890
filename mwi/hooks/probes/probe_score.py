"""How often a probe is right: by layer, by move and by class, with intervals over games."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mwi import results, stats
from mwi.hooks.probes.labels import Batch, Schema
from mwi.results import Panel, Result


class ProbeScore(Result):
    """How often a probe of classes is right. `Probe.score` returns it.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(5)
        >>> score = mwi.load_probe("classic-6x6", "board").score(model, games)
        >>> score.accuracy[5] > 0.97
        True
        >>> occupied = score.among(["mine", "yours"])

    Guide: [probes](probes.md).
    """

    _HEADLINE = ("accuracy", "majority")

    def __init__(
        self,
        schema: Schema,
        mean: Float[Tensor, "*feature class"],
        guessed: Iterable[tuple[Int[Tensor, "layer game pos *feature"], Batch]],
        axes: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        self._names, self._knows_mean, tally = schema.names, not mean.isnan().any(), stats.Tally()
        for guesses, batch in guessed:
            truth, known = batch.values.reshape(*batch.mask.shape, -1), batch.mask[..., None]
            guesses = guesses.reshape(-1, *truth.shape)
            right = (guesses == truth) & known
            one_hot = (F.one_hot(truth, len(self._names)) * known[..., None]).float()
            hits = einsum(right.float(), one_hot, "layer game pos f, game pos f c -> game layer c")
            said = torch.zeros_like(hits).scatter_add_(
                2,
                guesses.transpose(0, 1).flatten(2),
                known.expand_as(truth).flatten(1)[:, None].expand(-1, len(guesses), -1).float(),
            )
            tally.add(
                batch.groups,
                class_hits=hits.long(),
                class_guesses=said.long(),
                class_totals=one_hot.sum((1, 2)).long(),
                move_hits=batch.by_place(right.sum(3).transpose(0, 1)),
                move_totals=batch.by_place(batch.mask) * truth.shape[2],
                all_correct=right.all(3).sum(2).T,
                positions=batch.mask.sum(1),
                majority=((truth == mean.argmax(-1).to(truth)) & known).sum((1, 2)),
            )
        if not tally["positions"].any():
            raise ValueError("nothing to score: the label is masked at every position")
        self._tally, self._layers = tally, axes or {"layer": range(tally["class_hits"].shape[1])}

    @property
    def accuracy(self) -> list[float]:
        """The share of labels guessed right, for each layer."""
        return (self._tally["class_hits"].sum((0, 2)) / self._tally["class_totals"].sum()).tolist()

    @cached_property
    def df(self) -> pd.DataFrame:
        """By layer: `accuracy`, `all_correct` (every feature of a position) and `majority`."""
        tally, layers = self._tally, self._layers
        majority = np.repeat(tally["majority"][:, None], len(self.accuracy), axis=1)
        tables = {
            "accuracy": self.among(self._names),
            "all_correct": stats.table(tally["all_correct"], tally["positions"][:, None], layers),
            "majority": stats.table(majority, tally["class_totals"].sum(1)[:, None], layers),
        }
        return stats.stack(
            {k: t for k, t in tables.items() if k != "majority" or self._knows_mean}, "metric"
        )

    def among(self, classes: Sequence[str]) -> pd.DataFrame:
        """Return a table of the accuracy in each layer, counting only some of the labels.

        Args:
            classes: The names of the true classes to count, such as `["mine", "yours"]`.
        """
        if unknown := set(classes) - set(self._names):
            raise ValueError(f"unknown classes {sorted(unknown)}; use {', '.join(self._names)}")
        chosen = np.isin(self._names, classes)
        totals = self._tally["class_totals"][:, chosen].sum(1)[:, None]
        return stats.table(self._tally["class_hits"][..., chosen].sum(2), totals, self._layers)

    def by_class(self) -> pd.DataFrame:
        """Return a table of each class's `f1` and `balanced_accuracy` in each layer.

        Accuracy says little about a rare class, such as a flipped disc, as never guessing it scores
        well. Such a guess has an F1 of 0, and a balanced accuracy of a half.
        """
        tally = self._tally
        true = tally["class_totals"][:, None]
        counts = np.broadcast_arrays(
            tally["class_hits"], tally["class_guesses"], true, true.sum(2, keepdims=True)
        )
        cells = stats.bootstrap(
            lambda *sums: stats.f1_and_balanced_accuracy(*sums).swapaxes(0, 1), *counts
        )
        return stats.tidy(
            cells, {"metric": ["f1", "balanced_accuracy"], **self._layers, "class": self._names}
        )

    def by_move(self) -> pd.DataFrame:
        """Return a table of the accuracy in each layer after each move, counted from 1."""
        totals = self._tally["move_totals"]
        axes = {**self._layers, "move": range(1, totals.shape[1] + 1)}
        return stats.table(self._tally["move_hits"], totals[:, None], axes)

    @property
    def caption(self) -> str:
        return (
            "The share of labels that the probe reads right in each layer (accuracy), the share of "
            "positions where it reads every label right (all_correct), and the accuracy of always "
            "guessing the commonest class (majority). For a rare class, see by_class()."
        )

    def _figure(self) -> Panel:
        return by_layer(self.caption, self.df, by="metric", y="share right")

    def _summary(self) -> pd.DataFrame:
        return self.df.pivot(index=[*self._layers], columns="metric", values="value")


def by_layer(about: str, table: pd.DataFrame, *, by: str, y: str) -> Panel:
    """A curve for each value of `by` or, where heads were probed apart, a grid of the first."""
    if "head" not in table:
        return results.curves("figure", about, table, x="layer", by=by, y=y)
    first = table[table[by] == table[by].iloc[0]]
    return results.grid("figure", about, first, x="head", title=y, centre=first["value"].min())
