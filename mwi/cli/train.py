"""`mwi train`: a GPT on a world, or an agent on a task."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any

import mwi
from mwi.cli.output import Output, describe, skipped
from mwi.reservoirs.tasks.suite import slug

_OF_A_MODEL = ("world", "preset", "games", "skip_invalid", "init", "rate", "device", "half")


def run(args: argparse.Namespace) -> Output:
    if args.reservoir or args.task or args.ignore_events:
        return _agent(args)
    if args.world is None:
        raise ValueError("name a world to train a GPT on, or give --reservoir and --task")
    return _model(args)


def _agent(args: argparse.Namespace) -> Output:
    if not (args.reservoir and args.task):
        raise ValueError("an agent needs both --reservoir and --task")
    for name in _OF_A_MODEL:
        if getattr(args, name) not in (None, False):
            given = "a world" if name == "world" else f"--{name.replace('_', '-')}"
            raise ValueError(f"{given} does not go with --reservoir")
    source = args.reservoir
    system = mwi.reservoir(source, ignore_events=args.ignore_events)
    out = args.out or Path("runs", slug(f"{system.name}-{args.task}"))
    options = {"steps": args.steps, "seed": args.seed}
    card = mwi.train_agent(system if args.ignore_events else source, args.task, out, **options)
    return {**card, "out": str(out)}, [
        f"{card['reservoir']} on {card['task']} after {card['steps']:,} steps: mean return "
        f"{fmean(card['returns']):.1f} on {len(card['returns'])} held-out episodes "
        f"(random policy: {fmean(card['random_returns']):.1f})",
        f"Agent: {out}",
    ]


def _model(args: argparse.Namespace) -> Output:
    from mwi.worlds.poker.world import Holdem

    world, args.preset = mwi.world(args.world), args.preset or "laptop"
    out = args.out or Path("runs", f"{world.name}-{args.preset}".replace(":", "_"))
    given = ("preset", "steps", "seed", "init", "device", "half", "rate")
    options = {key: getattr(args, key) for key in given if getattr(args, key) is not None}
    games = None
    if args.games:
        every_view: dict[str, Any] = {"seat": "all"} if isinstance(world, Holdem) else {}
        games = world.read(args.games, skip_invalid=args.skip_invalid, **every_view)
    card = mwi.train_model(world, out, games=games, **options)
    found = {**card, "out": str(out)}
    if games is not None:
        found |= {"skipped": len(games.skipped), "skipped_reasons": games.skipped}
    return found, [describe(card), *skipped(games), f"Checkpoint: {out}"]
