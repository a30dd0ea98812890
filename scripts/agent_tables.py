"""The tables of docs/language-game.md, as Markdown: python scripts/agent_tables.py"""

from collections.abc import Iterable
from typing import Any

import pandas as pd

import mwi
from mwi.reservoirs import networks
from mwi.reservoirs.tasks.suite import TASKS


def show(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [[*header], ["---"] * len([*header]), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n")


def with_interval(row: Any, spec: str) -> str:
    return f"{row.value:{spec}} ({row.low:{spec}} to {row.high:{spec}})"


def wide(table: pd.DataFrame, rows: str, columns: str, digits: int) -> None:
    cells = [with_interval(row, f"z.{digits}f") for row in table.itertuples()]
    grid = table.assign(cell=cells).pivot(index=rows, columns=columns, values="cell")
    grid = grid.loc[table[rows].unique(), table[columns].unique()]
    show(["", *grid.columns], grid.itertuples())


tables = mwi.study("reservoirs").tables
returns = tables["returns"]
wide(returns[returns["reservoir"].isin(networks.PAPER)], "reservoir", "task", 0)
wide(returns[~returns["reservoir"].isin(networks.PAPER)], "reservoir", "task", 0)
wide(tables["biology"], "control", "task", 0)
wide(tables["tuned biology"], "control", "policy", 0)
print(tables["tuned returns"].round(3).to_string(index=False), end="\n\n")
print(tables["controls"].groupby("control")["verdict"].value_counts(), end="\n\n")
for _, agreement in tables["agreement"].groupby("measure"):
    wide(agreement, "pairs", "task", 2)
for name in ("properties", "sign test", "contingency", "primitives"):
    print(tables[name].nsmallest(4, "p").round(3).to_string(index=False), end="\n\n")
lost = tables["knock-outs"].query("task == 'CartPole-v1'")
print((lost["value"] > 100).groupby(lost["hold"]).agg(["sum", "size"]), end="\n\n")


def returns_of(runs: pd.DataFrame) -> list[str]:
    """Those of the one run, by its likeliest action and by sampling."""
    (run,) = runs.itertuples()
    return [with_interval(run, "z,.0f"), f"{run.sampled:z,.0f}"]


at_budget, short = [], []
for task, runs in tables["agents"].groupby("task", sort=False):
    budget, random = TASKS[task].budget, f"{runs['random'].iloc[0]:z,.0f}"
    is_whole = runs["steps"] >= budget
    own, control = (runs["reservoir"] == name for name in ("weimann2004", "mlp"))
    found = [*returns_of(runs[own & is_whole]), *returns_of(runs[control & is_whole])]
    at_budget.append([task, *found, random])
    for steps, run in runs[own & ~is_whole].groupby("steps"):
        short.append([task, f"{steps / budget:.0%}", *returns_of(run), random])
show(["Task", "Gene network", "Sampling", "MLP", "Sampling", "Random policy"], at_budget)
show(["Task", "Of the paper's budget", "Gene network", "Sampling", "Random policy"], short)
