"""`mwi train`: a GPT on a world, or an agent on a task."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import fmean

import mwi
from mwi.cli.output import (
    AddFlag,
    Output,
    column,
    describe,
    path,
    read_games,
    skipped,
    whole_number,
)
from mwi.reservoirs.tasks.suite import slug
from mwi.train.gpt.recipe import PRESETS

_OF_A_MODEL = (
    "world",
    "preset",
    "games",
    "column",
    "skip_invalid",
    "init",
    "rate",
    "device",
    "half",
    "test_games",
    "keep",
)
_OF_A_SYSTEM = ("ignore_events", "mean", "deviation", "signed")

ABOUT = "train a GPT on a world, or an agent on a task; run it again to resume"
EXAMPLE = "classic --preset tiny, or mwi train --reservoir lorenz --task Acrobot-v1"


def add_flags(add: AddFlag) -> None:
    add("world", nargs="?", help="such as classic, holdem, iago-6x6 or classic:0.9+nomidflip:0.1")
    add(
        "--preset",
        metavar="NAME",
        help=f"{', '.join(PRESETS)}. tiny takes a minute, and laptop, the default, an hour or two",
    )
    add("--games", type=path, metavar="PATH", help="train on these, in place of fresh games")
    add("--column", type=column, metavar="NAME", help="of a table of games, or its number from 1")
    add("--skip-invalid", action="store_true", help="count invalid games and go on")
    add(
        "--steps",
        type=whole_number,
        metavar="N",
        help="in place of the preset's, or of the task's budget",
    )
    add("--seed", type=int, default=0, metavar="N", help="(%(default)s)")
    add("--out", type=path, metavar="DIR", help="(runs/WORLD-PRESET, or runs/RESERVOIR-TASK)")
    add("--init", metavar="MODEL", help="go on from these weights, with a new seed")
    add("--rate", type=float, metavar="X", help="multiply the learning rates (1)")
    add("--device", help="such as cpu or cuda:1 (a GPU if there is one)")
    add("--test-games", type=whole_number, metavar="N", help="held out, for the card (1000)")
    add("--keep", type=whole_number, metavar="N", help="store checkpoints at N steps of the run")
    add("--half", action="store_true", help="store the weights in half precision")
    add("--reservoir", metavar="NAME", help="for an agent: a built-in name, or an SBML file")
    add("--task", metavar="ID", help="and a gymnasium id, such as CartPole-v1")
    add("--ignore-events", action="store_true", help="leave out an SBML file's events")
    several = {"type": float, "nargs": "+", "metavar": "X"}
    add("--mean", help="each species' usual level (found by simulation)", **several)
    add("--deviation", help="and how far an agent moves it from there", **several)
    add("--signed", action="store_true", help="with those two: species may be negative")
    add(
        "--set",
        dest="settings",
        type=_setting,
        action="append",
        metavar="NAME=X",
        help="change a setting of PPO, such as learning_rate=0.002 or freeze_after=5",
    )


def _setting(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    try:
        return name, int(value) if value.isdecimal() else float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=NUMBER") from None


def run(args: argparse.Namespace) -> Output:
    if any(getattr(args, name) for name in ("reservoir", "task", "settings", *_OF_A_SYSTEM)):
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
    changes = {name: value for name in _OF_A_SYSTEM if (value := getattr(args, name))}
    system = mwi.reservoir(args.reservoir, **changes)
    out = args.out or Path("runs", slug(f"{system.name}-{args.task}"))
    options = {"steps": args.steps, "seed": args.seed, "settings": dict(args.settings or ())}
    card = mwi.train_agent(system if changes else args.reservoir, args.task, out, **options)
    sampled = card.get("sampled_returns")
    return {**card, "out": str(out)}, [
        f"{card['reservoir']} on {card['task']} after {card['steps']:,} steps: mean return "
        f"{fmean(card['returns']):.1f} on {len(card['returns'])} held-out episodes "
        f"(random policy: {fmean(card['random_returns']):.1f})",
        *([f"Sampling its actions: {fmean(sampled):.1f}"] if sampled else []),
        f"Agent: {out}",
    ]


def _model(args: argparse.Namespace) -> Output:
    world, args.preset = mwi.world(args.world), args.preset or "laptop"
    out = args.out or Path("runs", f"{world.name}-{args.preset}".replace(":", "_"))
    given = ("preset", "steps", "seed", "init", "device", "half", "rate", "test_games", "keep")
    options = {key: getattr(args, key) for key in given if getattr(args, key) is not None}
    games = None
    if args.games:
        games = read_games(world, args, world.read_for_training)
    card = mwi.train_model(world, out, games=games, **options)
    found = {**card, "out": str(out)}
    if games is not None:
        found |= {"skipped": len(games.skipped), "skipped_reasons": games.skipped}
    return found, [describe(card), *skipped(games), f"Checkpoint: {out}"]
