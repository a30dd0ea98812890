"""Are messages routed rightly, and does the agent then make the move that they ask for?"""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from mwi import stats
from mwi.dialogue import accuracy, routing, states
from mwi.dialogue.cards import CARDS
from mwi.dialogue.speakers import Speaker, agents_of
from mwi.models.catalogue import DATA
from mwi.reservoirs.policy import Policy
from mwi.results import Panel, bars

_CONTROL_DRAWS = 20


def messages(split: str) -> pd.DataFrame:
    """Model-labelled. `task` is empty where none fits, and `move` where none is asked for."""
    table = pd.read_csv(DATA / "talk" / "messages.csv", keep_default_na=False)
    return table[table["split"] == split].reset_index(drop=True)


def panels(speaker: Speaker) -> list[Panel]:
    agents = {task: load() for task, load in agents_of(speaker, None).items()}
    agreement = {task: _agreement(agent) for task, agent in agents.items()}
    arms = {"arm": ["trained", "untrained", "shuffled decoder"]}
    tables = {task: stats.means(moves, arms) for task, moves in agreement.items()}
    every_move = np.concatenate([*agreement.values()])
    return [
        Panel(
            "routing",
            "The share of model-labelled messages, none used in tuning, that reach the right task "
            "among all 16; and of those that name a move, the share that reach task and move.",
            _routing(),
        ),
        bars(
            "situations",
            "The share of model-labelled descriptions, none used in tuning, that get a state which "
            "fits all that they say. The control gives each the state of another description.",
            _situations(),
            x="task",
            by="arm",
            y="states that fit",
        ),
        Panel(
            "intended",
            "How often the agent makes the move that a recorded state was chosen for. Every move "
            f"counts alike, and moves are resampled. A control is the mean of {_CONTROL_DRAWS}.",
            stats.means(every_move, arms),
        ),
        bars(
            "intended by task",
            "The same for each task. With so few moves in each, the intervals are rough.",
            stats.stack(tables, "task"),
            x="task",
            by="arm",
            y="intended moves",
        ),
    ]


def _routing() -> pd.DataFrame:
    held_out, tables = messages("test"), {}
    for route in {
        router.embed.name: router for router in map(routing.router, routing.ROUTERS)
    }.values():
        found = [route(message, CARDS) for message in held_out["message"]]
        task = held_out["task"] == [r.task or "" for r in found]
        move = task & (held_out["move"] == [r.move for r in found])
        kind = held_out["kind"]
        groups = {
            "all": task,
            "in the game's words": task[kind == "literal"],
            "in everyday words": task[kind == "everyday"],
            "fits no task": task[kind == "none"],
            "names a move": move[kind == "move"],
            "negates a move": move[kind == "negated"],
        }
        rows = [
            stats.means(right.to_numpy(float), {"messages": [name]}).assign(n=len(right))
            for name, right in groups.items()
        ]
        tables[route.embed.name] = pd.concat(rows)
    return stats.stack(tables, "router")


def _situations() -> pd.DataFrame:
    table = accuracy.descriptions("test")
    named = accuracy.answers(table, named=True)
    arms: dict[str, Sequence[float]] = {
        "task routed": accuracy.fitted(table, accuracy.answers(table, named=False)),
        "task named": accuracy.fitted(table, named),
        "another's state": accuracy.unrelated(table, named),
    }
    return accuracy.by_task(table, arms)


def _agreement(agent: Policy) -> np.ndarray:
    """`[move, arm]`: the share of a move's recorded states in which the agent makes it."""
    card, by_move = CARDS[agent.card["task"]], states.bank(agent.card["task"]).by_move

    def shares(policy: Policy) -> list[float]:
        found = (card.scores(policy._outputs(seen), agent.spaces) for seen in by_move.values())
        return [
            np.mean(scores.argmax(1) == list(card.moves).index(move))
            for move, scores in zip(by_move, found, strict=True)
        ]

    draws = range(_CONTROL_DRAWS)
    untrained = [shares(Policy(agent.reservoir, agent.spaces, seed=seed)) for seed in draws]
    shuffled = [shares(_shuffled(agent, seed)) for seed in draws]
    return np.transpose([shares(agent), np.mean(untrained, 0), np.mean(shuffled, 0)])


def _shuffled(agent: Policy, seed: int) -> Policy:
    twin = copy.deepcopy(agent)
    weight = twin.get_parameter("decoder.1.weight").data
    order = torch.randperm(weight.numel(), generator=torch.Generator().manual_seed(seed))
    weight.copy_(weight.flatten()[order].view_as(weight))
    return twin
