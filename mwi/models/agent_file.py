"""A trained agent as one file: its weights, its statistics, its equations and its card."""

from __future__ import annotations

import os
from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from mwi.models.catalogue import AGENT_FILE, AGENTS, shipped_agents
from mwi.reservoirs.catalogue import restore
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.envs import Spaces
from mwi.reservoirs.tasks.suite import slug
from mwi.store import Format

_AGENT = Format("mwi-agent", version=1, fields={"card": dict, "reservoir": dict, "spaces": dict})

P = TypeVar("P", bound=Policy)


def write(path: Path, policy: Policy, card: dict[str, Any]) -> None:
    header = {"card": card, "reservoir": policy.reservoir.plain(), "spaces": policy.spaces.plain()}
    _AGENT.write_tensors(path, policy.state_dict(), header)


def read(path: Path, kind: type[P], function: Callable[..., Tensor] | None = None) -> P:
    weights, header = _AGENT.read_tensors(path)
    try:
        policy = kind(restore(header["reservoir"], function), Spaces.from_plain(header["spaces"]))
        policy.load_state_dict(weights)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except LookupError as error:
        raise ValueError(f"{path}: {error}") from error
    policy.card = header["card"]
    return policy


def read_card(path: Path) -> dict[str, Any]:
    return _AGENT.read_header(path)["card"]


def versions(name: str, task: str) -> list[str]:
    """The shipped agents `name`, `name-v2`, `name-v3` and so on for `task`, the oldest first.

    A shipped name keeps its weights for good, so new weights are shipped as the next version.
    """
    names = (name if n == 1 else f"{name}-v{n}" for n in count(1))
    return [*takewhile(lambda each: shipped_path(each, task).exists(), names)]


def best_version(name: str, task: str) -> str:
    """The newest version that did better than those before it, on episodes kept for that choice."""
    first, *later = versions(name, task)
    better = (each for each in reversed(later) if read_card(shipped_path(each, task))["improves"])
    return next(better, first)


def shipped_path(name: str, task: str) -> Path:
    return AGENTS / slug(task) / f"{name}.safetensors"


def locate(agent: str | os.PathLike[str], task: str | None = None) -> Path:
    """An agent's file. A shipped name wins over a folder of that name; write `./name`."""
    agents = shipped_agents()
    if isinstance(agent, str) and agent in agents:
        task = agents[agent][0] if task is None and len(agents[agent]) == 1 else task
        if task not in agents[agent]:
            asked = "name a task" if task is None else f"no agent is shipped for {task!r}"
            raise ValueError(f"{asked}: {agent} plays {', '.join(agents[agent])}")
        return shipped_path(agent, str(task))
    path = Path(agent).expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f"no agent {str(agent)!r}: give the folder of a run, or one of {', '.join(agents)}"
        )
    path = path / AGENT_FILE if path.is_dir() else path
    if task is not None and (played := read_card(path)["task"]) != task:
        raise ValueError(f"{path} plays {played}, not {task}")
    return path
