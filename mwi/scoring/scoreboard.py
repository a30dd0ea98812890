"""The scoreboard: a user's method on fixed tasks, beside rows that were computed beforehand."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from mwi import inputs
from mwi.choices import require_one_of
from mwi.hooks.core.controls import untrained
from mwi.results import FORMAT, Panel, Result
from mwi.scoring import TRACKS
from mwi.scoring.costs import measured
from mwi.scoring.tracks import stored
from mwi.scoring.tracks.stored import Entry, Stored

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

ROLES = ("floor", "control", "built in", "yours", "ceiling")
_COLUMNS = ["task", "method", "role", "metric", "value", "low", "high", "seconds", "megabytes"]


@dataclass(frozen=True, eq=False, repr=False)
class Scoreboard(Result):
    """How near some methods come to the truth, on one track's tasks. `scoreboard` returns it.

    Attributes:
        track: The track's name.
        df: A row for each `task`, `method` and `metric`. `role` says whether the method is a floor,
            a control, built in, yours or the ceiling. `seconds` and `megabytes` are what it took.
            If it failed, it has one row with no value, and `problem` says why.

    Examples:
        >>> board = mwi.scoreboard("circuits", tasks=["planted"])
        >>> board.df["metric"].unique().tolist()
        ['agreement', 'cpr', 'cmd', 'auroc']

    Guide: [the scoreboard](scoreboard.md).
    """

    track: str
    df: pd.DataFrame

    @property
    def caption(self) -> str:
        rules, shown = rules_of(self.track), {*self.df["metric"]}
        scores = (f"{name} is {text}" for name, text in rules.MEANINGS.items() if name in shown)
        return f"{rules.ABOUT} Here {'; '.join(scores)}. The intervals are in .df."

    def plot(self, metric: str | None = None) -> Figure:
        """Draw one score of every method on every task, and return the plotly figure.

        Args:
            metric: Which score. The default is the track's first.
        """
        return self._figure(metric).plot()

    def _figure(self, metric: str | None = None) -> Panel:
        metrics = self.df["metric"].unique().tolist()
        require_one_of(metric := metric or metrics[0], metrics, "metric")
        shown, about = self.df[self.df["metric"] == metric], rules_of(self.track).MEANINGS[metric]
        return Panel("figure", about, shown, "standings", {"title": metric})

    def _summary(self) -> pd.DataFrame:
        keys = ["task", "method"]
        scores = self.df.pivot(index=keys, columns="metric", values="value")
        scores = scores[self.df["metric"].unique()].round(3).rename_axis(columns=None)
        rest = self.df.drop_duplicates(keys).set_index(keys)
        costs = ["seconds", "megabytes", *(["problem"] if any(rest["problem"]) else [])]
        return rest[["role"]].join(scores).join(rest[costs]).reset_index()


def scoreboard(
    track: str,
    methods: Mapping[str, Callable[[Any], Any]] | None = None,
    *,
    tasks: Iterable[str] | None = None,
) -> Scoreboard:
    """Score your own interpretability methods against the truth, beside the built-in ones.

    A method is a function of one *task*, which holds a model and the data to fit on. What it
    returns is scored on other data. Only your methods are run, as the other rows ship with mwi.

    Args:
        track: `"circuits"`, where a method returns a score for each edge; `"variables"`, where it
            returns a subspace; or `"dictionaries"`, where it returns a dictionary.
        methods: Your functions, by the names that their rows should have. One that raises, or
            returns the wrong thing, gets a row that says so.
        tasks: The names of the tasks to run. The default is all of the track's.

    Returns:
        A `Scoreboard`.

    Examples:
        >>> def guess(task):
        ...     return {"m2->logits": 1.0}
        >>> board = mwi.scoreboard("circuits", methods={"mine": guess}, tasks=["planted"])
        >>> board.df.query("method == 'mine' and metric == 'auroc'")["value"].round(2).item()
        0.54

    Guide: [the scoreboard](scoreboard.md).
    """
    rules, methods = rules_of(track), {} if methods is None else methods
    if not isinstance(methods, Mapping) or not all(map(callable, methods.values())):
        raise TypeError('methods is a dict of functions, such as {"mine": my_method}')
    for name in methods:
        if not isinstance(name, str) or not name or name in rules.BUILT_IN:
            raise ValueError(f"a method needs a name of its own, and {name!r} is taken or no name")
    chosen, entries = _chosen(track, tasks), {n: Entry(f, "yours") for n, f in methods.items()}
    shipped = pd.DataFrame(FORMAT.read_json(stored.FOLDER / f"{track}.json")["panels"][0]["df"])
    own = [row for each in chosen.values() for row in rows(rules, each, entries)]
    return ordered(track, [*chosen], [shipped[shipped["task"].isin(chosen)], *own])


def scoreboard_tasks(track: str) -> dict[str, Any]:
    """Return a track's tasks as a method is given them, so that you can try one out.

    Args:
        track: `"circuits"`, `"variables"` or `"dictionaries"`.

    Returns:
        The tasks by name. Each has a `model` and the data to fit on, under the names that the guide
        lists for its track.

    Examples:
        >>> mwi.scoreboard_tasks("circuits")["planted"]
        <task planted: 262 edges, 64 pairs>

    Guide: [the scoreboard](scoreboard.md).
    """
    rules, tasks = rules_of(track), stored.read(track)
    return {name: rules.task(each, each.model(), stored.FITTING) for name, each in tasks.items()}


def rules_of(track: str) -> ModuleType:
    require_one_of(track, TRACKS, "track")
    return import_module(f"mwi.scoring.tracks.{track}")


def rows(rules: ModuleType, task: Stored, entries: Mapping[str, Entry]) -> Iterator[pd.DataFrame]:
    """Run each method on one task, and score what it returns."""

    def model(blank: bool) -> Any:
        return untrained(task.model()) if blank else task.model()

    judge = cache(lambda blank: rules.Judge(task, model(blank)))
    for name, entry in entries.items():
        cost, gradients = dict[str, float](), torch.is_grad_enabled()
        with inputs.progress(f"{name} on {task.name}", 1, "method"):
            given = rules.task(task, model(entry.untrained), entry.split)
            try:
                with measured(cost), torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(0)
                    answer = entry.method(given)
                with torch.no_grad():
                    table, problem = judge(entry.untrained)(answer), ""
            except (Exception, SystemExit) as error:
                table = pd.DataFrame({"metric": [next(iter(rules.MEANINGS))]})
                problem = _described(error)
            finally:
                torch.set_grad_enabled(gradients)
        yield table.assign(task=task.name, method=name, role=entry.role, problem=problem, **cost)


def ordered(track: str, tasks: list[str], tables: list[pd.DataFrame]) -> Scoreboard:
    ranks = {"task": tasks.index, "role": ROLES.index}
    table = pd.concat(tables).reindex(columns=[*_COLUMNS, "problem"])
    table = table.sort_values([*ranks], key=lambda column: column.map(ranks[column.name]))
    return Scoreboard(track, table.reset_index(drop=True))


def _chosen(track: str, names: Iterable[str] | None) -> dict[str, Stored]:
    tasks = stored.read(track)
    names = [*tasks] if names is None else [names] if isinstance(names, str) else [*names]
    for name in names or [""]:
        require_one_of(name, [*tasks], "task")
    return {name: tasks[name] for name in names}


def _described(error: BaseException) -> str:
    """With the line of the method's own at which it happened, if there is one."""
    frames, package = traceback.extract_tb(error.__traceback__), Path(__file__).parents[1]
    own = [frame for frame in frames if not Path(frame.filename).is_relative_to(package)]
    place = f" ({Path(own[0].filename).name}, line {own[0].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}{place}"
