"""The `mwi` command: parse, call, print. Imports wait until they are needed, so help is instant."""

from __future__ import annotations

import argparse
import json
import os
import re
import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import mwi
from mwi.cli.output import path, say

_COMMANDS = ("list", "report", "train", "study", "score", "talk")
"""Each is a module here, with `ABOUT`, `EXAMPLE`, `add_flags` and `run`."""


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
    for name in _COMMANDS:
        module = import_module(f"mwi.cli.{name}")
        epilog, about = f"example: mwi {name} {module.EXAMPLE}", module.ABOUT
        command = commands.add_parser(
            name, help=about, description=about, epilog=epilog, allow_abbrev=False
        )
        command.set_defaults(command=name, run=module.run)
        module.add_flags(command.add_argument)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.add_argument(
            "--plugin",
            type=path,
            action="append",
            metavar="FILE",
            help="first run this Python file, for the worlds that it registers",
        )
    return parser


def _with_flags(message: str, args: argparse.Namespace) -> str:
    """The library's advice names keywords, which are this command's flags or Python's alone."""

    def flag(match: re.Match[str]) -> str:
        if hasattr(args, match[1]):
            return f"--{match[1].replace('_', '-')}"
        return f"{match[0]} (in Python)"

    return re.sub(r"(?<![\w'\"/?&=-])([a-z][a-z_]+)=(?=[\s,;.]|$)", flag, message)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        for plugin in args.plugin or ():
            runpy.run_path(str(plugin))
        output = args.run(args)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, FloatingPointError, ModuleNotFoundError, NotImplementedError) as error:
        parser.error(_with_flags(str(error), args))
    except KeyboardInterrupt:
        hint = "; the same command resumes" if args.command == "train" else ""
        print(f"mwi: stopped{hint}", file=sys.stderr)
        return 130
    if output and not ("TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0"):
        found, lines = output
        say(json.dumps(found, indent=2) if args.json else "\n".join(lines))
    return 0
