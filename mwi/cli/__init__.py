"""The `mwi` command: parse, call, print. Imports wait until they are needed, so help is instant."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import mwi
from mwi.cli.output import say
from mwi.studies.names import OF_AGENTS, STUDIES, SUITES
from mwi.train.gpt.recipe import PRESETS

_SAMPLED_GAMES = 500


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.splitlines())}\n")


def _parser() -> _Parser:
    parser = _Parser(
        prog="mwi",
        description="Interpretability on worlds whose hidden state is known exactly.",
        epilog="example: mwi report classic",
        allow_abbrev=False,  # a shortened flag would break when a new one shares its start
    )
    parser.add_argument("--version", action="version", version=f"mwi {mwi.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, about: str, example: str) -> Callable[..., Any]:
        epilog = f"example: mwi {name} {example}"
        sub = commands.add_parser(
            name, help=about, description=about, epilog=epilog, allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.set_defaults(command=name)
        return sub.add_argument

    command("list", "list the worlds, the reservoirs, and the shipped models and agents", "--json")

    add = command(
        "report",
        "read a model's board or its poker beliefs, in an HTML report",
        "classic --games games.pgn",
    )
    add("model", help="a shipped model's name, or a checkpoint's folder")
    add("--games", type=Path, metavar="PATH", help="transcripts, PGN, .wtb, CSV, tokens, or PHH")
    add(
        "--seat", type=_count, metavar="N", help="in poker, whose view (the first with known cards)"
    )
    add("--skip-invalid", action="store_true", help="count invalid games and go on")
    add(
        "--sample",
        type=_count,
        default=_SAMPLED_GAMES,
        metavar="N",
        help="how many sampled games, without --games (%(default)s)",
    )
    add("--show", type=_count, metavar="N", help="the game to draw (1; in poker, the longest)")
    add("--out", type=Path, default=Path("report.html"), metavar="FILE", help="(%(default)s)")

    add = command(
        "train",
        "train a GPT on a world, or an agent on a task; run it again to resume",
        "classic --preset tiny, or mwi train --reservoir lorenz --task Acrobot-v1",
    )
    add("world", nargs="?", help="such as classic, holdem, iago-6x6 or classic:0.9+nomidflip:0.1")
    add(
        "--preset",
        choices=PRESETS,
        help="tiny takes a minute, short twenty, and laptop (the default) an hour or two",
    )
    add("--games", type=Path, metavar="PATH", help="train on these, in place of fresh games")
    add("--skip-invalid", action="store_true", help="count invalid games and go on")
    add(
        "--steps",
        type=_count,
        metavar="N",
        help="in place of the preset's, or of the task's budget",
    )
    add("--seed", type=int, default=0, metavar="N", help="(%(default)s)")
    add("--out", type=Path, metavar="DIR", help="(runs/WORLD-PRESET, or runs/RESERVOIR-TASK)")
    add("--init", metavar="MODEL", help="go on from these weights, with another seed")
    add("--rate", type=float, metavar="X", help="multiply the learning rates (1)")
    add("--device", help="such as cpu or cuda:1 (a GPU if there is one)")
    add("--half", action="store_true", help="store the weights in half precision")
    add("--reservoir", metavar="NAME", help="for an agent: a built-in name, or an SBML file")
    add("--task", metavar="ID", help="and a gymnasium id, such as CartPole-v1")
    add("--ignore-events", action="store_true", help="leave out an SBML file's events")

    add = command(
        "study", "ask a question of a model, in an HTML report", "routing --layer 6 --head 2"
    )
    names = [*STUDIES, *OF_AGENTS, *SUITES]
    add("name", choices=names, metavar="NAME", help=", ".join(names))
    add("--model", help="a shipped name, a checkpoint, or a file to import (the study's own)")
    add("--world", help="of an imported file")
    add("--sample", dest="n", type=_count, metavar="N", help="games behind each figure (300)")
    add("--layer", type=int, metavar="N", help="with --head: in routing, steer this head")
    add("--head", type=int, metavar="N", help="counted from 0, as layers are")
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="for metaothello, beyond and reservoirs: store and reuse results",
    )
    add("--address", help="run those on Ray: local, or a cluster's address")
    several = {"action": "extend", "nargs": "+"}
    add("--reservoir", dest="reservoirs", metavar="NAME", help="or SBML files (all 43)", **several)
    add("--task", dest="tasks", metavar="ID", help="(the four of classic control)", **several)
    add("--seeds", type=_count, metavar="N", help="for each reservoir and task (3)")
    add("--steps", type=_count, metavar="N", help="of each run (as in the shipped grid)")
    add("--paper", action="store_true", default=None, help="the paper's grid, at its budgets")
    add("--out", type=Path, metavar="FILE", help="(NAME.html)")

    add = command(
        "talk",
        "say something to an agent, and see how it comes to its reply",
        'weimann2004 "I am about to fall over"',
    )
    add("agent", help="a reservoir with shipped agents, or the folder of a run")
    add("message", nargs="?", help="without one, each line of standard input is a message")
    add("--task", metavar="ID", help="in place of routing")
    add("--seed", type=int, default=0, metavar="N", help="of the state and the wording (0)")
    add("--router", choices=["embedding", "words"], help="words needs no download (embedding)")
    add("--base-url", metavar="URL", help="an OpenAI-compatible server; its key is OPENAI_API_KEY")
    add("--model", help="on that server (gpt-4o-mini)")
    add("--timeout", type=float, metavar="SECONDS", help="of each request to it (30)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        output = import_module(f"mwi.cli.{args.command}").run(args)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, FloatingPointError, ModuleNotFoundError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        hint = "; the same command resumes" if args.command == "train" else ""
        print(f"mwi: stopped{hint}", file=sys.stderr)
        return 130
    if output and not ("TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"):
        found, lines = output
        say(json.dumps(found, indent=2) if args.json else "\n".join(lines))
    return 0
