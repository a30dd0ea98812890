"""The tables of docs/language-game.md, as Markdown: python scripts/agent_tables.py"""

from collections.abc import Iterable

import pandas as pd

import mwi
from mwi.reservoirs import networks


def show(header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    lines = [[*header], ["---"] * len([*header]), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n")


def wide(table: pd.DataFrame, rows: str, columns: str, digits: int) -> None:
    cells = [
        f"{row.value:z.{digits}f} ({row.low:z.{digits}f} to {row.high:z.{digits}f})"
        for row in table.itertuples()
    ]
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
show(
    ["Task", "Agent", "Steps", "Held-out return", "Sampling", "Random"],
    (
        [
            r.task,
            r.agent,
            f"{r.steps:,}",
            f"{r.value:z,.0f} ({r.low:z,.0f} to {r.high:z,.0f})",
            f"{r.sampled:z,.0f}",
            f"{r.random:z,.0f}",
        ]
        for r in tables["agents"].itertuples()
    ),
)
