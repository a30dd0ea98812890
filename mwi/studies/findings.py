"""What a study returns: titled tables, each of which draws itself."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from mwi.results import FORMAT, Panel, Tables, as_stored


@dataclass(frozen=True, eq=False, repr=False)
class Study(Tables):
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

    def _save_whole(self, path: Path) -> None:
        FORMAT.require_replaceable(path)
        FORMAT.write_json(path, self._plain())

    def _plain(self) -> dict[str, Any]:
        return as_stored(self.name, self.title, self.settings, self._panels)

    def __repr__(self) -> str:
        return f"<study {self.name}: {', '.join(self.tables)}>"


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
    table = pd.DataFrame(records)
    return table.astype(
        {name: float for name in ("value", "score", "low", "high") if name in table}
    )
