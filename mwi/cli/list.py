"""`mwi list`."""

from __future__ import annotations

import argparse

from mwi.cli.output import AddFlag, Output, describe
from mwi.models.catalogue import PUBLISHED, locate, shipped, shipped_agents
from mwi.models.checkpoint import read_card
from mwi.reservoirs.networks import PAPER
from mwi.reservoirs.tasks.suite import TASKS

ABOUT = "list the worlds, the reservoirs, and the shipped models and agents"
EXAMPLE = "--json"


def add_flags(add: AddFlag) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> Output:
    from mwi.worlds.registry import names

    cards = {name: read_card(locate(name)) for name in shipped()}
    lines = [
        f"Worlds: {', '.join(names())}. Mix them with +; add -6x6 for Othello's small board.",
        "Models:",
    ]
    lines += [f"  {name:<23}{describe(card)}" for name, card in cards.items()]
    lines += [f"Published, and downloaded on first use: {', '.join(PUBLISHED)}."]
    agents = shipped_agents()
    lines += [
        f"Reservoirs: {', '.join(PAPER)}; also identity-WIDTH, random-WIDTH and clamp-NAME.",
        f"Tasks: {', '.join(TASKS)}; also any that gymnasium registers.",
        "Agents:",
    ]
    for name, tasks in agents.items():
        played = f"all {len(TASKS)} tasks" if len(tasks) == len(TASKS) else ", ".join(tasks)
        lines.append(f"  {name:<23}{played}")
    found = {
        "worlds": names(),
        "models": cards,
        "published": [*PUBLISHED],
        "reservoirs": PAPER,
        "tasks": [*TASKS],
    }
    return {**found, "agents": agents}, lines
