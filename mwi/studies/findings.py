"""What a study returns: titled tables, each of which draws itself."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from mwi import stats
from mwi.store import Format
from mwi.viz import charts

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_ROWS_SHOWN = 100
_FORMAT = Format("mwi-study", version=1, fields={"name": str, "title": str, "panels": list})


@dataclass(frozen=True, eq=False)
class Panel:
    """A tidy table with the columns value, low and high."""

    key: str
    about: str
    df: pd.DataFrame
    chart: str = "table"
    """Or the name of a function in `viz.charts`, which takes `axes`."""
    axes: dict[str, Any] | None = None

    def plot(self) -> Figure | None:
        return None if self.axes is None else _CHARTS[self.chart](self.df, **self.axes)


_CHARTS: dict[str, Any] = {
    draw.__name__: draw
    for draw in (charts.curves, charts.bars, charts.points, charts.heatmap, charts.signed_heatmap)
}


def curves(key: str, about: str, df: pd.DataFrame, *, x: str, by: str, y: str) -> Panel:
    return Panel(key, about, df, "curves", {"x": x, "by": by, "y_title": y})


def bars(key: str, about: str, df: pd.DataFrame, *, x: str, by: str, y: str) -> Panel:
    return Panel(key, about, df, "bars", {"x": x, "by": by, "y_title": y})


def grid(key: str, about: str, df: pd.DataFrame, *, x: str, title: str, centre: float = 0) -> Panel:
    axes = {"x": x, "y": "layer", "centre": centre, "title": title}
    return Panel(key, about, df, "signed_heatmap", axes)


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    name: str
    title: str
    settings: dict[str, Any]
    """The model, its fingerprint, and the options that it was studied with."""
    _panels: Sequence[Panel]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        return {panel.key: panel.df for panel in self._panels}

    @property
    def df(self) -> pd.DataFrame:
        """All the tables in one, told apart by the column `table`."""
        return stats.stack(self.tables, "table")

    def plot(self, table: str | None = None) -> Figure:
        """The figure of one table; by default, the first that has one."""
        drawn = {panel.key: panel for panel in self._panels if panel.axes}
        if not drawn or table not in (None, *drawn):
            raise ValueError(f"no figure for {table!r}; there are figures for {', '.join(drawn)}")
        return drawn[table or next(iter(drawn))].plot()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one JSON file, for `load_study(path)`."""
        _FORMAT.write_json(Path(path), self._plain())

    def _plain(self) -> dict[str, Any]:
        panels = [
            vars(panel)
            | {"df": json.loads(panel.df.to_json(orient="records", double_precision=15))}
            for panel in self._panels
        ]
        return {"name": self.name, "title": self.title, "settings": self.settings, "panels": panels}

    def __repr__(self) -> str:
        return f"<study {self.name}: {', '.join(self.tables)}>"

    def _repr_html_(self) -> str:
        """The summaries; the tables behind figures are long."""
        short = [p for p in self._panels if not p.axes and len(p.df) <= _MOST_ROWS_SHOWN]
        shown = short or self._panels
        parts = (f"<p>{escape(panel.about)}</p>{panel.df.to_html(index=False)}" for panel in shown)
        return f"<h4>{escape(self.title)}</h4>{''.join(parts)}"


def load_study(path: str | os.PathLike[str]) -> Study:
    stored = _FORMAT.read_json(Path(path))
    try:
        panels = [Panel(**panel) for panel in stored["panels"]]
        panels = [replace(panel, df=_table(panel.df)) for panel in panels]
        return Study(stored["name"], stored["title"], stored["settings"], panels)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _table(records: Any) -> pd.DataFrame:
    return pd.DataFrame(records).astype(dict.fromkeys(["value", "low", "high"], float))
