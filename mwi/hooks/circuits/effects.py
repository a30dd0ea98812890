"""What a sweep found: the metric after each edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mwi import results, stats
from mwi.results import Panel, Result


def with_words(table: pd.DataFrame, words: Mapping[int, str]) -> pd.DataFrame:
    """With a last column `token`, where the table has positions and their tokens are known."""
    if "pos" not in table or not table["pos"].isin(words).any():
        return table
    return table.assign(token=table["pos"].map(words))


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """The metric after each edit of a sweep. `patch`, `ablate` and `path_patch` return it.

    A *cell* is one thing that was edited, such as one head of one layer.

    Attributes:
        by_game: The metric of each game after each edit, as a tensor `[game, *cell]`. If the
            metric returns one number for all the games, the first axis has length 1.
        axes: The names of the cell's axes, such as `layer` and `head`, each with its entries.
        site: Where the edits were made.
        before_by_game: The metric of each game in the run that is edited, with no edit.
        source: The metric of the run that the activations come from. It is NaN for an ablation.
        method: `"exact"`, or `"attribution"` if the effects are first-order estimates.

    Examples:
        >>> model, tokens = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(3).tensor()
        >>> effects = mwi.ablate(model, tokens[:, :4], lambda logits: logits[:, -1, 9], layers=[7])
        >>> list(effects.axes), effects.values.shape, effects.by_game.shape
        (['layer', 'head'], torch.Size([1, 8]), torch.Size([3, 1, 8]))

    Guide: [patching](patching.md).
    """

    by_game: Float[Tensor, "#game *cell"]
    axes: Mapping[str, Sequence[Any]]
    site: str
    before_by_game: Float[Tensor, " #game"]
    source: float
    _names: Mapping[str, str] = field(default_factory=dict)
    method: str = "exact"
    _has_gap: bool = False
    """Whether the two runs differ on the metric by more than noise."""
    _words: Mapping[int, str] = field(default_factory=dict)

    @property
    def before(self) -> float:
        """The metric of the run that is edited, with no edit, averaged over games."""
        return float(self.before_by_game.mean())

    @property
    def values(self) -> Float[Tensor, "layer *pos_and_head"]:
        """The metric after each edit, averaged over games. It has an axis for each of `axes`."""
        return self.by_game.mean(0).float()

    @cached_property
    def df(self) -> pd.DataFrame:
        """A row for each cell: the metric, its `change` from `before`, and that change's `share`.

        The share is 1 where an edit moves the metric all the way from `before` to `source`. It is
        NaN if those two differ by no more than noise.
        """
        table = stats.plain_means(self.by_game.numpy(), self.axes)
        changes = self.by_game.flatten(1) - self.before_by_game[:, None]  # paired, so tighter
        paired = stats.plain_means(changes.numpy(), self.axes)[["value", "low", "high"]]
        table[["change", "change_low", "change_high"]] = paired.to_numpy()
        table["share"] = table["change"] / (self.source - self.before if self._has_gap else np.nan)
        if self._names and "unit" in table:
            table["name"] = [self._names.get(key, key) for key in table["unit"]]
        if "." in (first := table.columns[0]):  # such as layer.head
            parts = table[first].str.split(".", expand=True).astype(int)
            table = pd.concat([parts.set_axis(first.split("."), axis=1), table], axis=1)
        return with_words(table, self._words)

    def error(self, exact: Effects) -> dict[str, float]:
        """Measure how far an estimate, such as attribution patching's, is from the exact effects.

        Args:
            exact: The result of the same sweep with `method="exact"`.

        Returns:
            The `max` and the `mean` absolute error of a cell, the `relative` error of all cells
            together, and the `correlation` of the two sweeps.
        """
        if (self.site, self.axes) != (exact.site, exact.axes):
            raise ValueError(f"{self._cells} and {exact._cells} are not sweeps over the same cells")
        ours, theirs = (e.by_game.mean(0).flatten().numpy() - e.before for e in (self, exact))
        return stats.errors(ours, theirs)

    @property
    def caption(self) -> str:
        how = (
            "The" if self.method == "exact" else "A first-order estimate, not a measurement, of the"
        )
        text = (
            f"{how} metric after editing each cell of {self._cells}; the ten largest changes are "
            f"shown. With no edit it is {self.before:.4g}, and change is the difference from that."
        )
        if n_broken := int((~self.by_game.isfinite()).any(0).sum()):
            text += (
                f" In {n_broken:,} cells it is NaN or infinite for some game, and so is the mean."
            )
        if np.isnan(self.source):
            return text
        if not self._has_gap:
            return (
                f"{text} The source run's {self.source:.4g} differs from it by no more than noise, "
                "so there is no share."
            )
        return f"{text} share is 1 for a change all the way to the source run's {self.source:.4g}."

    @property
    def _cells(self) -> str:
        return f"{self.site} [{', '.join(f'{axis}: {len(v)}' for axis, v in self.axes.items())}]"

    def _figure(self) -> Panel:
        table, (rows, *columns) = self.df.assign(site=self.site), self.axes
        if "name" in table:
            table["unit"] = table["name"] + " (" + table["unit"] + ")"
        if len(columns) == 2:
            rows = f"layer.{columns[1]}"
            table[rows] = table["layer"].astype(str) + "." + table[columns[1]].astype(str)
        x, about = columns[0] if columns else "site", "The metric; white is its value with no edit."
        title = "metric" if self.method == "exact" else "estimated metric"
        return results.grid("figure", about, table, x=x, y=rows, centre=self.before, title=title)

    def _summary(self) -> pd.DataFrame:
        largest = self.df.sort_values("change", key=abs, ascending=False, na_position="first").head(
            10
        )
        return largest.dropna(axis=1, how="all")
