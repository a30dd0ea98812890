"""The scoreboard: a user's method on fixed tasks, beside rows that were computed beforehand."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from mwi import inputs
from mwi.choices import require_one_of
from mwi.hooks.core.controls import untrained
from mwi.inputs import splits
from mwi.inputs.prompts import Prompts
from mwi.models.loading import load
from mwi.results import FORMAT, Panel, Result
from mwi.scoring import TRACKS
from mwi.scoring.costs import measured
from mwi.scoring.tracks import stored
from mwi.scoring.tracks.stored import Entry, Stored
from mwi.worlds.base import Episodes

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

ROLES = ("floor", "control", "built in", "yours", "ceiling")
_FEWEST_CASES = 8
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
    tasks: Iterable[str | Stored] | None = None,
) -> Scoreboard:
    """Score your own interpretability methods against the truth, beside the built-in ones.

    A method is a function of one *task*, which holds a model and the data to fit on. What it
    returns is scored on other data. On the shipped tasks only your methods are run, as the other
    rows ship with mwi. On a task of your own, the built-in methods are run too.

    Args:
        track: `"circuits"`, where a method returns a score for each edge; `"variables"`, where it
            returns a subspace; `"dictionaries"`, where it returns a dictionary; or
            `"explanations"`, where it returns a function that ranks the units behind a move.
        methods: Your functions, by the names that their rows should have. One that raises, or
            returns the wrong thing, gets a row that says so.
        tasks: The names of shipped tasks, and any that `scoreboard_task` made. The default is all
            of the track's shipped ones.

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
    tables = []
    for task in chosen.values():
        if not task.built_in_rows:
            task.built_in_rows.extend([*rows(rules, task, rules.BUILT_IN)])
        tables += [*task.built_in_rows, *rows(rules, task, entries)]
    return ordered(track, [*chosen], tables)


def scoreboard_task(
    track: str, model: Any, *, name: str = "mine", seed: int = 0, **data: Any
) -> Stored:
    """Make a scoreboard task of your own, which `scoreboard` takes among its `tasks`.

    Half of the games or pairs are given to a method, and it is scored on the other half. Copies
    stay on one side.

    Args:
        track: `"circuits"`, `"variables"`, `"dictionaries"` or `"explanations"`.
        model: A model, or anything that `load` takes. Each method gets a copy.
        name: The task's name in the table.
        seed: Of the split.
        **data: For circuits, the pairs `clean` and `corrupt`; the tokens `right` and `wrong`, as
            for `logit_difference`; and the `planted` edges, if you know the true circuit. For
            variables, the pairs `base` and `source`; the source's `value` of the variable; the
            `target` distribution `[pair, vocab]` of the base once it has that value; `layer`,
            `site` and `k`; and whether each pair's answer is `changed`, if no world can tell. For
            dictionaries, `games`, the name of a `label` of classes, `layer` and `site`. For
            explanations, `games`; the predicted `token`, and a mask of those it is held `against`;
            and `others`, games in which it is predicted for another reason.

    Returns:
        The task. It keeps the built-in methods' rows, so they are run only once.

    Examples:
        >>> games = mwi.world("rrxor").sample(100)
        >>> mwi.scoreboard_task("dictionaries", "rrxor", games=games, label="state", layer=2)
        <task mine, for the track dictionaries>

    Guide: [a task of your own](scoreboard.md#a-task-of-your-own).
    """
    rules = rules_of(track)
    if not isinstance(name, str) or not name:
        raise ValueError(f"a task's name is a string, not {name!r}")
    own = load(model) if isinstance(model, str | os.PathLike) else deepcopy(model)
    try:
        inspect.signature(rules.from_data).bind(own, **data)
    except TypeError as error:
        raise TypeError(f"a task of the track {track}: {error}") from None
    settings, parts = rules.from_data(own, **data)
    games = [part for part in parts.values() if isinstance(part, Episodes | Prompts)]
    if len({len(each) for each in games}) > 1:
        raise ValueError(f"{' and '.join(str(len(each)) for each in games)} games do not pair")
    groups = splits.numbered(zip(*map(splits.copies, games), strict=True))
    if groups.max() < _FEWEST_CASES - 1:
        raise ValueError(f"a task needs {_FEWEST_CASES} or more different games or pairs")
    # Copies stay side by side, as the judge of a dictionary halves its games again.
    halves = (rows[groups[rows].argsort()] for rows in splits.split(groups, 0.5, seed))
    by_split = {
        split: {key: part[rows] for key, part in parts.items()}
        for split, rows in zip((stored.FITTING, stored.SCORING), halves, strict=True)
    }
    return Stored(track, name, settings, partial(deepcopy, own), by_split)


def scoreboard_tasks(track: str) -> dict[str, Any]:
    """Return a track's tasks as a method is given them, so that you can try one out.

    Args:
        track: `"circuits"`, `"variables"`, `"dictionaries"` or `"explanations"`.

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
                    if hasattr(rules.Judge, "asked"):
                        answer = judge(entry.untrained).asked(answer)
                with torch.no_grad():
                    table, problem = judge(entry.untrained)(answer), ""
            except (Exception, SystemExit) as error:
                table = pd.DataFrame({"metric": [next(iter(rules.MEANINGS))]})
                problem = _described(error)
            finally:
                torch.set_grad_enabled(gradients)
        role = entry.roles.get(task.name, entry.role)
        yield table.assign(task=task.name, method=name, role=role, problem=problem, **cost)


def ordered(track: str, tasks: list[str], tables: list[pd.DataFrame]) -> Scoreboard:
    ranks = {"task": tasks.index, "role": ROLES.index}
    table = pd.concat(tables).reindex(columns=[*_COLUMNS, "problem"])
    table = table.sort_values([*ranks], key=lambda column: column.map(ranks[column.name]))
    return Scoreboard(track, table.reset_index(drop=True))


def _chosen(track: str, given: Iterable[str | Stored] | None) -> dict[str, Stored]:
    shipped, chosen = stored.read(track), dict[str, Stored]()
    table = pd.DataFrame(FORMAT.read_json(stored.FOLDER / f"{track}.json")["panels"][0]["df"])
    for name, task in shipped.items():
        task.built_in_rows.append(table[table["task"] == name])
    listed = shipped if given is None else [given] if isinstance(given, str | Stored) else given
    for each in [*listed] or [""]:
        if not isinstance(each, Stored):
            require_one_of(each, [*shipped], "task")
        task = each if isinstance(each, Stored) else shipped[each]
        if task.track != track:
            raise ValueError(f"the task {task.name} is of the track {task.track}, not {track}")
        if chosen.setdefault(task.name, task) is not task:
            raise ValueError(f"two tasks are named {task.name!r}; give each its own name=")
    return chosen


def _described(error: BaseException) -> str:
    """With the line of the method's own at which it happened, if there is one."""
    frames, package = traceback.extract_tb(error.__traceback__), Path(__file__).parents[1]
    own = [frame for frame in frames if not Path(frame.filename).is_relative_to(package)]
    place = f" ({Path(own[0].filename).name}, line {own[0].lineno})" if own else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}{place}"
