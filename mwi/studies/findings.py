"""What a study returns: titled tables, each of which draws itself."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from mwi import stats
from mwi.results import FORMAT, Panel, Result, as_stored

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_ROWS_SHOWN = 100


@dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """The answer to one question about a model, as several named tables. `study` returns it.

    Attributes:
        name: The study's name, such as `"routing"`.
        title: The question that it asks.
        settings: The model, its fingerprint, and the options that it was studied with.

    Examples:
        >>> found = mwi.study("quality", "classic-6x6", n=12)
        >>> list(found.tables)
        ['overall', 'alpha', 'legal']

    Guide: [studies](studies.md).
    """

    name: str
    title: str
    settings: dict[str, Any]
    _panels: Sequence[Panel]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Each of the study's tables, by its name."""
        return {panel.key: panel.df for panel in self._panels}

    @property
    def df(self) -> pd.DataFrame:
        """All the tables in one, told apart by the column `table`."""
        return stats.stack(self.tables, "table")

    @property
    def caption(self) -> str:
        """The study's question, and a sentence on each of its tables."""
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole study as JSON, which `load_study` opens.

        Args:
            path: The file. It is JSON whatever its suffix; for CSV, use `df.to_csv`.
        """
        FORMAT.write_json(Path(path).expanduser(), self._plain())

    def _plain(self) -> dict[str, Any]:
        return as_stored(self.name, self.title, self.settings, self._panels)

    def __repr__(self) -> str:
        return f"<study {self.name}: {', '.join(self.tables)}>"

    def _repr_html_(self) -> str:
        """The summaries; the tables behind figures are long."""
        short = [p for p in self._panels if not p.axes and len(p.df) <= _MOST_ROWS_SHOWN]
        shown = short or self._panels
        parts = (f"<p>{escape(panel.about)}</p>{panel.df.to_html(index=False)}" for panel in shown)
        return f"<h4>{escape(self.title)}</h4>{''.join(parts)}"


def load_study(path: str | os.PathLike[str]) -> Study:
    """Open a study, or any other result, that was saved as JSON.

    Args:
        path: The file that `save` wrote.

    Returns:
        A `Study` with the same tables and figures.

    Examples:
        >>> mwi.study("quality", "classic-6x6", n=12).save("quality.json")
        >>> mwi.load_study("quality.json").settings["n"]
        12

    Guide: [studies](studies.md).
    """
    stored = FORMAT.read_json(Path(path).expanduser())
    try:
        panels = [Panel(**panel) for panel in stored["panels"]]
        panels = [replace(panel, df=_table(panel.df)) for panel in panels]
        return Study(stored["name"], stored["title"], stored["settings"], panels)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _table(records: Any) -> pd.DataFrame:
    return pd.DataFrame(records).astype(dict.fromkeys(["value", "low", "high"], float))
