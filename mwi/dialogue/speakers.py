"""Who speaks: finding a speaker's agents, and an agent's part in a turn."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike

from mwi.dialogue import frames, states
from mwi.dialogue.cards import CARDS
from mwi.models import agent_file
from mwi.models.catalogue import shipped_agents
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.envs import as_given

Speaker: TypeAlias = str | os.PathLike[str] | Policy


@torch.no_grad()
def respond(agent: Policy, state: ArrayLike) -> dict[str, Any]:
    """The agent's whole part in a turn. It never sees the message."""
    task = agent.card["task"]
    given = as_given(task, agent.spaces.n_observations, state)
    if given.ndim != 1:
        raise ValueError(f"a turn takes one state, and this has shape {[*given.shape]}")
    action, value = agent.act(given), float(agent.value(torch.tensor(given)))
    usual = agent.value(torch.tensor(states.bank(task).visited))
    advantage = (value - float(usual.mean())) / (float(usual.std()) or 1)
    return {
        "state": given.tolist(),
        "action": np.asarray(action).tolist(),
        "move": CARDS[task].move(action, agent.spaces),
        "value": value,
        "advantage": advantage,
        "tone": frames.tone(advantage),
    }


def agents_of(speaker: Speaker, task: str | None) -> Mapping[str, Callable[..., Policy]]:
    """What loads the speaker's agent for each task, or for the one that is named, as a `kind`."""
    agents: dict[str, Callable[..., Policy]]
    if isinstance(speaker, Policy):
        agents = {speaker.card["task"]: lambda kind=None: speaker}
    else:
        shipped = shipped_agents().get(speaker, []) if isinstance(speaker, str) else []
        best = {each: agent_file.best_version(str(speaker), each) for each in shipped}
        paths = [agent_file.shipped_path(name, each) for each, name in best.items()]
        agents = {
            agent_file.read_card(path)["task"]: partial(agent_file.read, path, kind=Policy)
            for path in paths or [agent_file.locate(speaker)]
        }
    if task is not None and task not in agents:
        raise ValueError(f"there is no agent for {task!r}; this one plays {', '.join(agents)}")
    if unknown := agents.keys() - CARDS.keys():
        raise ValueError(f"there are no words for {unknown.pop()}, only for {', '.join(CARDS)}")
    return agents if task is None else {task: agents[task]}
