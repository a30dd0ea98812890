"""`mwi score`."""

from __future__ import annotations

import argparse
import json
import pkgutil
import runpy
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import mwi
from mwi.cli.output import AddFlag, Output, check_page, path
from mwi.scoring import TRACKS
from mwi.store import write_bytes

ABOUT = "score an interpretability method against the truth, beside the built-in ones"
EXAMPLE = "circuits --method my_package.my_module:my_function"


def add_flags(add: AddFlag) -> None:
    add("track", choices=TRACKS, metavar="TRACK", help=", ".join(TRACKS))
    several = {"action": "extend", "nargs": "+"}
    about = "a function of yours, as package.module:function or file.py:function"
    add("--method", dest="methods", metavar="NAME", help=about, **several)
    add("--task", dest="tasks", metavar="NAME", help="(all of the track's)", **several)
    add("--out", type=path, metavar="FILE", help="a page with every track (scoreboard.html)")


def run(args: argparse.Namespace) -> Output:
    check_page(out := args.out or Path("scoreboard.html"))

    from mwi.studies.html import pages

    with redirect_stdout(sys.stderr):  # what a method prints is no part of the result
        methods = {name: _function(name) for name in args.methods or ()}
        board = mwi.scoreboard(args.track, methods, tasks=args.tasks)
    boards = [board, *(mwi.scoreboard(track) for track in TRACKS if track != args.track)]
    write_bytes(out, pages.scoreboard(boards).encode(errors="replace"))
    found = {"track": args.track, "rows": json.loads(board.df.to_json(orient="records"))}
    return {**found, "out": str(out)}, [repr(board), f"Page: {out}"]


def _function(name: str) -> Callable[[Any], Any]:
    place, _, function = name.rpartition(":")
    if not (place and function):
        raise ValueError(f"--method {name} is not of the form package.module:function")
    if "" not in sys.path:  # as under python -m, a module may be in the present folder
        sys.path.append("")
    try:
        if place.endswith(".py"):
            found = runpy.run_path(str(Path(place).expanduser())).get(function)
        else:
            found = pkgutil.resolve_name(name)
    except Exception as error:  # the user's module runs here, and may raise anything
        raise ValueError(f"cannot import --method {name}: {error!r}") from error
    if not callable(found):
        raise ValueError(f"--method {name} is no function")
    return found
