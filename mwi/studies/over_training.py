"""Any analysis, run on each checkpoint that a training run kept."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mwi import inputs, results
from mwi.models import checkpoint
from mwi.models.loading import load
from mwi.results import Panel, Result
from mwi.worlds.base import as_array

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_CURVES = 8
_NUMBERS = ("value", "score")


@dataclass(frozen=True, eq=False, repr=False)
class OverTraining(Result):
    """What `over_training` returns. Its `df` has each step's rows, with a first column `step`."""

    df: pd.DataFrame
    _about: str = ""

    @property
    def caption(self) -> str:
        return f"At each of {self.df['step'].nunique()} steps of one training run. {self._about}"

    def plot(self, **where: Any) -> Figure:
        """Draw a curve by step for each row of the analysis, and return the plotly figure.

        Of more than eight rows, it draws those whose values change most over the run.

        Args:
            **where: Draw only the rows with these values, as in `metric="accuracy", layer=5`. A
                list stands for any of its values.
        """
        return self._figure(**where).plot()

    def _curves(self, **where: Any) -> pd.DataFrame:
        """The columns step, series, value, low and high."""
        table = self.df
        for column, wanted in where.items():
            if column not in table or not (rows := table[column].isin(np.atleast_1d(wanted))).any():
                columns = ", ".join(map(str, table.columns))
                raise ValueError(f"no row has {column}={wanted!r}; the columns are {columns}")
            table = table[rows]
        numbers = [*table.drop(columns="step").select_dtypes("floating")]
        if (y := next((name for name in (*_NUMBERS, *numbers) if name in table), None)) is None:
            raise ValueError("the analysis gave no column of numbers to draw; see .df")
        # A row is named by the columns before its number, as far as it takes to tell rows apart.
        keys: list[str] = []
        for name in table.columns[1 : table.columns.get_loc(y)]:
            if table[name].nunique(dropna=False) > 1 and table.duplicated(["step", *keys]).any():
                keys.append(name)
        if table.duplicated(["step", *keys]).any():
            table, keys = table.assign(row=table.groupby("step").cumcount()), [*keys, "row"]
        names = [", ".join(map(_said, keys, row)) or y for row in table[keys].to_numpy(object)]
        ends = {end: table.get(end, table[y]) for end in ("low", "high")}
        return pd.DataFrame({"step": table["step"], "series": names, "value": table[y], **ends})

    def _shown_curves(self, **where: Any) -> tuple[pd.DataFrame, str]:
        curves = self._curves(**where)
        values = curves.groupby("series", sort=False)["value"]
        most = (values.max() - values.min()).nlargest(_MOST_CURVES).index
        note = f"the {len(most)} of {values.ngroups:,} rows that change most"
        return curves[curves["series"].isin(most)], note if len(most) < values.ngroups else ""

    def _figure(self, **where: Any) -> Panel:
        curves, note = self._shown_curves(**where)
        return results.curves(
            "figure", self.caption, curves, x="step", by="series", y=note or "value"
        )

    def _summary(self) -> pd.DataFrame:
        curves, note = self._shown_curves()
        table = curves.pivot(index="step", columns="series", values="value")
        return table[curves["series"].unique()].rename_axis(columns=note or None)


def _said(column: str, value: Any) -> str:
    return value if isinstance(value, str) else f"{column} {value}"


def over_training(
    run: str | os.PathLike[str], analysis: Callable[[Any], Any], *, device: str = "cpu"
) -> OverTraining:
    """Run an analysis on each checkpoint of a training run, to see when something is learnt.

    Args:
        run: The folder of a run that `train_model` was given `keep` for. If it is still going,
            the checkpoints so far are used.
        analysis: A function of a model. It returns a number, a dict of numbers, a pandas table, or
            any of mwi's results. The model's `card["step"]` says how far it has been trained.
        device: Where to load each model.

    Returns:
        A `Result`. Its `df` has what the analysis gave, after a column `step`; numbers are in the
        column `value`, and a dict's keys in `metric`. Its `plot` draws them by step, and takes
        keywords that choose rows, as in `plot(layer=5)`.

    Examples:
        >>> card = mwi.train_model("mess3", "runs/kept", preset="tiny", steps=20, keep=4)
        >>> games = mwi.world("mess3").sample(50)
        >>> found = mwi.over_training("runs/kept", lambda model: mwi.evaluate(model, games).kl)
        >>> found.df["step"].tolist()
        [0, 3, 10, 20]

    Guide: [watching a model learn](training.md#watching-a-model-learn).
    """
    if not callable(analysis):
        raise TypeError(f"the analysis is a function of a model, not {analysis!r:.80}")
    if not (folders := checkpoint.kept(path := Path(run).expanduser())):
        raise ValueError(f"{run} is no folder of a run that kept checkpoints; train it with keep=")
    if (path / checkpoint.CARD_FILE).exists():
        folders[checkpoint.read_card(path)["recipe"]["steps"]] = path

    tables, about = {}, ""
    with inputs.progress("checkpoints", len(folders), "model") as bar:
        for step, folder in folders.items():
            try:
                found = analysis(load(folder, device=device))
                tables[step] = _table(found)
            except Exception as error:
                error.add_note(f"This was at the checkpoint of step {step}, in {folder}.")
                raise
            about = found.caption if isinstance(found, Result) else ""
            bar.update()
    table = pd.concat(tables, names=["step"]).reset_index("step").reset_index(drop=True)
    return OverTraining(table, about)


def _table(found: Any) -> pd.DataFrame:
    found = found.df if isinstance(found, Result) else found
    if isinstance(found, pd.DataFrame):
        table = found.reset_index(drop=not any(found.index.names))
        return table.rename(columns={"step": "own step"})
    if isinstance(found, Mapping | pd.Series):
        return pd.DataFrame(
            [(k, _number(x)) for k, x in found.items()], columns=["metric", "value"]
        )
    return pd.DataFrame({"value": [_number(found)]})


def _number(found: Any) -> float:
    array = as_array(found)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise TypeError(
            "the analysis must return a number, a dict of numbers, a table or a result, "
            f"not {found!r:.80}"
        )
    return float(array.item())
