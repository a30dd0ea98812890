"""What the reservoirs report opens with: its conclusion, and each network beside its controls."""

from __future__ import annotations

from typing import Any

import pandas as pd

from mwi.dialogue.cards import CARDS
from mwi.reservoirs import networks
from mwi.studies.findings import Study
from mwi.viz import theme

CONTROLS = {
    "identity": "no equations at all",
    "clamp": "its own ranges and clamp, without its equations",
    "random": "a frozen random network",
}
_FAIR_HOLD = "input at its mean"
_NEGLIGIBLE = 0.01


def of(study: Study) -> dict[str, Any]:
    tables = study.tables
    grids = {"tuned ": "tuned, ", "": ""}
    grids = {key: word for key, word in grids.items() if f"{key}knock-outs" in tables}
    return {
        "answers": [a for key in grids if f"{key}biology" in tables for a in _answers(tables, key)],
        "cases": [case for key, word in grids.items() for case in _cases(tables, key, word)],
        "layout": theme.LAYOUT,
    }


def _answers(tables: dict[str, pd.DataFrame], grid: str) -> list[dict[str, Any]]:
    """For each task, how the gene networks together stand to each kind of control."""
    table = tables[f"{grid}biology"]
    table = table.query("policy == 'likeliest action'") if "policy" in table else table
    steps, found = tables[f"{grid}returns"].groupby("task")["steps"].max(), []
    for task, rows in table.groupby("task", sort=False):
        verdicts = {*rows["verdict"]}
        if verdicts == {"system better"}:
            answer = "Yes: the gene networks beat every kind of control."
        elif "control better" in verdicts:
            answer = "No: a control beats the gene networks."
        else:
            answer = "Not clearly: a control does about as well."
        leads = rows.assign(control=rows["control"].map(CONTROLS)).to_dict("records")
        found.append(
            {
                "task": task,
                "tuned": bool(grid),
                "steps": steps[task],
                "answer": answer,
                "leads": leads,
            }
        )
    return found


def _cases(tables: dict[str, pd.DataFrame], grid: str, word: str) -> list[dict[str, Any]]:
    returns, found = tables[f"{grid}returns"].set_index(["task", "reservoir"]), []
    for (task, name), lost in tables[f"{grid}knock-outs"].groupby(
        ["task", "reservoir"], sort=False
    ):
        controls = networks.controls(name, lost["species"].nunique())
        arms = {name: name} | {control: CONTROLS[kind] for kind, control in controls.items()}
        rows = returns.loc[task].reindex([*arms]).dropna(subset="value")
        genes = lost[lost["hold"] == _FAIR_HOLD].sort_values("value", ascending=False)[:30]
        labels = [
            k if k == n else f"{n} ({k})"
            for k, n in zip(genes["species"], genes["name"], strict=True)
        ]
        paper = networks.SYSTEMS.get(name)
        about = f"{name} is a {paper['family']} model, from {paper['paper']}. " if paper else ""
        about += f"The task is to {CARDS[task].about}. " if task in CARDS else ""
        random, best = rows["random"].mean(), returns.loc[task]["value"].max()
        lead = abs(best - random)  # one scale for all the task's agents, however little each learnt
        found.append(
            {
                "network": name,
                "task": f"{task}, {word}{rows['steps'].max():,.0f} steps",
                "about": f"{about}A random policy's return is {random:,.0f}.",
                "random": random,
                "warning": _warning(rows.loc[name], genes, lead),
                "returns": _chart([arms[arm] for arm in rows.index], rows, random, best),
                "genes": _chart(labels, genes, 0, lead),
            }
        )
    return found


def _warning(agent: pd.Series, genes: pd.DataFrame, lead: float) -> str:
    if genes["value"].max() < _NEGLIGIBLE * lead:
        return (
            f"No knock-out costs even {_NEGLIGIBLE:.0%} of the best agent's lead over a random "
            "policy, as happens when an agent never learnt the task. The genes' order says nothing."
        )
    if min(agent["value"], agent["low"]) <= agent["random"]:
        return "This agent is not clear of a random policy, so read its knock-outs with care."
    return ""


def _chart(names: list[str], rows: pd.DataFrame, *spanned: float) -> dict[str, list[Any]]:
    """Values with their intervals, on an axis that also takes in the `spanned` numbers."""
    ends = pd.concat([rows["value"], rows["low"], rows["high"], pd.Series(spanned)])
    margin = 0.04 * (ends.max() - ends.min())
    spread = {"above": rows["high"] - rows["value"], "below": rows["value"] - rows["low"]}
    numbers = {
        key: column.fillna(0).tolist()
        for key, column in (spread | {"value": rows["value"]}).items()
    }
    axis = [ends.min() - margin, ends.max() + margin]
    return {"names": [*map(theme.as_text, names)], "range": axis, **numbers}
