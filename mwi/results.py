"""What every analysis returns: a table that explains, draws and saves itself."""

from __future__ import annotations

import json
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from mwi import stats
from mwi.choices import require_one_of
from mwi.store import Format, write_bytes

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

FORMAT = Format("mwi-study", version=1, fields={"name": str, "title": str, "panels": list})
_CHARTS = (
    "curves",
    "bars",
    "points",
    "heatmap",
    "signed_heatmap",
    "boards",
    "circuit",
    "standings",
    "simplex",
    "attribution_graph",
)
_ESCAPING_CHARTS = ("boards", "circuit", "standings", "attribution_graph")
_MOST_ROWS_SHOWN = 100
_INTERVALS = " The columns low and high are a 95% interval over games."


@dataclass(frozen=True, eq=False)
class Panel:
    """A tidy table with the columns value, low and high, and a sentence `about` it."""

    key: str
    about: str
    df: pd.DataFrame
    chart: str = "table"
    """Or the name of a function in `viz.charts`, which takes `axes`."""
    axes: dict[str, Any] | None = None

    def plot(self) -> Figure | None:
        from mwi.viz import charts, theme

        if self.axes is None:
            return None
        require_one_of(self.chart, _CHARTS, "chart")
        if self.chart in _ESCAPING_CHARTS:
            return getattr(charts, self.chart)(self.df, **self.axes)
        words = self.df.select_dtypes(exclude=["number", "bool"])
        table = self.df.assign(**{name: words[name].map(theme.as_text) for name in words})
        titles = {key: theme.as_text(text) for key, text in self.axes.items() if "title" in key}
        return getattr(charts, self.chart)(table, **self.axes | titles)


def curves(key: str, about: str, df: pd.DataFrame, *, x: str, by: str, y: str) -> Panel:
    return Panel(key, about, df, "curves", {"x": x, "by": by, "y_title": y})


def bars(key: str, about: str, df: pd.DataFrame, *, x: str, by: str, y: str) -> Panel:
    return Panel(key, about, df, "bars", {"x": x, "by": by, "y_title": y})


def grid(
    key: str,
    about: str,
    df: pd.DataFrame,
    *,
    x: str,
    title: str,
    y: str = "layer",
    centre: float = 0,
) -> Panel:
    axes = {"x": x, "y": y, "centre": centre, "title": title}
    return Panel(key, about, df, "signed_heatmap", axes)


def by_feature(key: str, about: str, df: pd.DataFrame, *, by: str, title: str) -> Panel:
    """As boards if the features are named as squares, such as d3, and otherwise as a grid."""
    if df["feature"].str.fullmatch("[a-h][1-8]").mean() > 0.9 and df["feature"].nunique() > 30:
        return Panel(key, about, df, "boards", {"by": by, "title": title})
    # A grid takes one value for each name, and two tokens may read alike.
    df = df.assign(feature=df["feature"] + df.groupby([by, "feature"]).cumcount().map(" ".__mul__))
    return grid(key, about, df, x="feature", y=by, title=title)


def as_stored(
    name: str, title: str, settings: dict[str, Any], panels: Sequence[Panel]
) -> dict[str, Any]:
    tables = [
        vars(panel) | {"df": json.loads(panel.df.to_json(orient="records", double_precision=15))}
        for panel in panels
    ]
    return {"name": name, "title": title, "settings": settings, "panels": tables}


class Result(ABC):
    """What every analysis returns: a table of numbers that explains, draws and saves itself.

    A notebook shows a result as its `caption` above a short table. The subclasses, such as
    `Effects` and `ProbeScore`, add attributes of their own.

    Attributes:
        df: All the numbers, as a pandas table with one row for each. The column `value` holds the
            number, and `low` and `high` are the ends of its 95% bootstrap interval over games.
        caption: A few sentences that say what the numbers are.

    Examples:
        >>> result = mwi.evaluate(mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(5))
        >>> list(result.df.columns)
        ['metric', 'move', 'value', 'low', 'high']
        >>> figure = result.plot()
        >>> result.save("scores.csv")

    Guide: [results](hooks.md#results).
    """

    if TYPE_CHECKING:

        @property
        def df(self) -> pd.DataFrame: ...

    @property
    @abstractmethod
    def caption(self) -> str:
        """A few sentences that say what the numbers are."""

    def plot(self) -> Figure:
        """Draw the main numbers, and return the plotly figure."""
        return self._figure().plot()

    def save(self, path: str | os.PathLike[str], *which: Any) -> None:
        """Write the table or the figure to a file. Tensors, such as a probe, are not included.

        Args:
            path: A `.csv` file holds `df` alone. A `.json` file also holds the caption and the
                figure, and `load_study` opens it, with `df` as its table `"all"`. A `.pdf`, `.svg`,
                `.png` or `.html` file holds the figure. The first three need the extra `figures`.
            *which: For a figure, what `plot` takes, such as the name of a table.
        """
        from mwi.viz import files

        path = Path(path).expanduser()
        if (kind := path.suffix.lower()) in files.KINDS:
            write_bytes(path, files.drawn(self.plot(*which), kind))
        elif which:
            raise ValueError(f"{path.name} is no figure, so it cannot hold {which[0]!r} alone")
        elif kind == ".csv":
            write_bytes(path, self.df.map(_as_text).to_csv(index=False).encode())
        else:
            self._save_whole(path)

    def _save_whole(self, path: Path) -> None:
        from mwi.viz import files

        require_one_of(path.suffix.lower(), (".csv", ".json", *files.KINDS), "kind of file")
        name, panels = type(self).__name__, [Panel("all", self.caption, self.df), self._figure()]
        FORMAT.require_replaceable(path)
        FORMAT.write_json(path, as_stored(name, name, {}, panels))

    def _figure(self) -> Panel:
        raise NotImplementedError

    def _summary(self) -> pd.DataFrame:
        """The short table that is displayed."""
        return self.df

    def _shown(self) -> tuple[str, pd.DataFrame, dict[str, Any]]:
        table = self._summary()
        options = {"index": table.index.name is not None, "float_format": "{:.4g}".format}
        return self.caption + (_INTERVALS if "low" in table else ""), table, options

    def __repr__(self) -> str:
        caption, table, options = self._shown()
        return f"{textwrap.fill(caption, 88)}\n{table.to_string(**options)}"

    def _repr_html_(self) -> str:
        caption, table, options = self._shown()
        return f'<p style="max-width: 48em">{escape(caption)}</p>{table.to_html(**options)}'


class Tables(Result):
    """A result that has several named tables, each with a sentence and perhaps a figure."""

    title: str
    _panels: Sequence[Panel]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each of the tables, by its name."""
        return {panel.key: panel.df for panel in self._panels}

    @property
    def df(self) -> pd.DataFrame:
        """All the tables in one, told apart by the column `table`."""
        return stats.stack(self.tables, "table")

    @property
    def caption(self) -> str:
        """The title, and a sentence on each of its tables."""
        return "\n".join([self.title, *(f"{p.key}: {p.about}" for p in self._panels)])

    def plot(self, table: str | None = None) -> Figure:
        """Draw one of the tables, and return the plotly figure.

        Args:
            table: A key of `tables`. The default is the first table that has a figure.
        """
        drawn = {panel.key: panel for panel in self._panels if panel.axes}
        if not drawn or table not in (None, *drawn):
            raise ValueError(f"no figure for {table!r}; there are figures for {', '.join(drawn)}")
        return drawn[table or next(iter(drawn))].plot()

    def _figure(self) -> Panel:
        return next((panel for panel in self._panels if panel.axes), self._panels[0])

    def __repr__(self) -> str:
        return f"<{self.title}: {', '.join(self.tables)}>"

    def _repr_html_(self) -> str:
        """The summaries; the tables behind figures are long."""
        short = [p for p in self._panels if not p.axes and len(p.df) <= _MOST_ROWS_SHOWN]
        shown = short or self._panels
        parts = (f"<p>{escape(panel.about)}</p>{panel.df.to_html(index=False)}" for panel in shown)
        return f"<h4>{escape(self.title)}</h4>{''.join(parts)}"


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
