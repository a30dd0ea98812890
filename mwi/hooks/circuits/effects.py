"""What a sweep found: the metric after each edit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mwi import stats

if TYPE_CHECKING:
    from plotly.graph_objects import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Effects:
    _by_game: Float[Tensor, "#game *cell"]
    _axes: Mapping[str, Sequence[Any]]
    site: str
    _before: Float[Tensor, " #game"]
    source: float
    """The metric of the run that the activations come from. NaN for an ablation."""

    @property
    def before(self) -> float:
        """The metric of the run that is edited, with no edit."""
        return float(self._before.mean())

    @property
    def values(self) -> Float[Tensor, "layer *pos_and_head"]:
        """The raw metric, averaged over games if there is one for each."""
        return self._by_game.mean(0).float()

    @cached_property
    def df(self) -> pd.DataFrame:
        """`share` is how far the edit moves the metric from `before` to `source`."""
        table = stats.means(self._by_game.numpy(), self._axes)
        changes = self._by_game.flatten(1) - self._before[:, None]  # paired, so tighter
        paired = stats.means(changes.numpy(), self._axes)[["value", "low", "high"]]
        table[["change", "change_low", "change_high"]] = paired.to_numpy()
        table["share"] = table["change"] / ((self.source - self.before) or np.nan)
        return table

    def error(self, exact: Effects) -> dict[str, float]:
        """How far these values, as from attribution patching, are from those of an exact sweep."""
        if (self.site, self._axes) != (exact.site, exact._axes):
            raise ValueError(f"{self} and {exact} are not sweeps over the same cells")
        ours, theirs = (e._by_game.mean(0).flatten().numpy() - e.before for e in (self, exact))
        with np.errstate(all="ignore"):
            return {
                "max": float(abs(ours - theirs).max()),
                "mean": float(abs(ours - theirs).mean()),
                "relative": float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)),
                "correlation": float(pd.Series(ours).corr(pd.Series(theirs))),
            }

    def plot(self) -> Figure:
        from mwi.viz.charts import signed_heatmap

        table, rows, columns = self.df.assign(site=self.site), "layer", [*self._axes][1:]
        if len(columns) == 2:
            rows = f"layer.{columns[1]}"
            table[rows] = table["layer"].astype(str) + "." + table[columns[1]].astype(str)
        x = columns[0] if columns else "site"
        return signed_heatmap(table, x=x, y=rows, centre=self.before, title="metric")

    def __repr__(self) -> str:
        shape = ", ".join(f"{axis}: {len(values)}" for axis, values in self._axes.items())
        return f"<effects at {self.site} [{shape}]>"

    def _repr_html_(self) -> str:
        largest = self.df.sort_values("change", key=abs, ascending=False).head(10)
        return largest.dropna(axis=1, how="all").to_html(index=False)
