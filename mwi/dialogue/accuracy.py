"""How often a description gets a state that fits it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mwi import stats
from mwi.dialogue.cards import CARDS
from mwi.dialogue.conversation import conversation
from mwi.dialogue.trace import Turn
from mwi.dialogue.turns import talk
from mwi.models.catalogue import DATA
from mwi.reservoirs.tasks.suite import CLASSIC

_CONTROL_DRAWS = 20
_SPEAKER = "weimann2004"
"""It has an agent for every task. A state does not depend on who speaks."""


def descriptions(split: str) -> pd.DataFrame:
    """Model-written and model-labelled. A state fits a message if it passes that row's `check`."""
    table = pd.read_csv(DATA / "talk" / "descriptions.csv")
    return table[table["split"] == split].reset_index(drop=True)


def fits(task: str, check: str, state: Sequence[float] | None) -> bool:
    """A check is inequalities in the observation's own entries, and owes nothing to the reader."""
    if state is None:
        return False
    named = {name.replace(" ", "_"): x for name, x in zip(CARDS[task].fields, state, strict=False)}
    return bool(pd.eval(check, engine="python", local_dict=named))


def answers(table: pd.DataFrame, *, named: bool, **options: Any) -> list[Turn]:
    """Each description's turn through `talk`, with its task `named` or left to be routed."""
    return [
        talk(_SPEAKER, row.message, task=row.task if named else None, seed=seed, **options)
        for seed, row in enumerate(table.itertuples())
    ]


def fitted(table: pd.DataFrame, turns: Sequence[Turn]) -> list[bool]:
    return [
        turn.task == row.task and fits(row.task, row.check, turn.state)
        for row, turn in zip(table.itertuples(), turns, strict=True)
    ]


def in_conversation(table: pd.DataFrame, **options: Any) -> list[Turn]:
    """One conversation hears them all, task by task, and is never told the task."""
    chat, order = conversation(_SPEAKER, **options), table.sort_values("task", kind="stable")
    turns = {index: chat.say(message) for index, message in order["message"].items()}
    return [turns[index] for index in table.index]


def unrelated(table: pd.DataFrame, turns: Sequence[Turn]) -> list[float]:
    """The control: how often a description is fitted by the states of its task's other ones."""
    shares = []
    for index, row in enumerate(table.itertuples()):
        others = [t.state for i, t in enumerate(turns) if t.task == row.task and i != index]
        chosen = np.random.default_rng(index).permutation(len(others))[:_CONTROL_DRAWS]
        found = [fits(row.task, row.check, others[i]) for i in chosen]
        shares.append(float(np.mean(found)) if found else np.nan)
    return shares


def by_task(table: pd.DataFrame, arms: Mapping[str, Sequence[float]]) -> pd.DataFrame:
    """Each arm's mean over all the descriptions, and over those of each task."""
    tasks = table["task"].where(table["task"].isin([*CLASSIC, "PointMaze_UMaze-v3"]), "the others")
    groups = {"all": tasks.notna()} | {task: tasks == task for task in tasks.unique()}
    values = np.array([*arms.values()], dtype=float).T
    return stats.stack(
        {
            name: stats.means(values[rows], {"arm": [*arms]}).assign(n=rows.sum())
            for name, rows in groups.items()
        },
        "task",
    )
