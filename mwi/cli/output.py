"""What commands return, and the lines and checks that several share."""

from __future__ import annotations

import argparse
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mwi
from mwi.store import check_writable

AddFlag = Callable[..., Any]
"""A parser's `add_argument`."""
Output = tuple[dict[str, Any], list[str]]
"""What a command found, for `--json` and as lines of text."""


def path(text: str) -> Path:
    """A shell leaves the tilde of `--out=~/page.html` as it is."""
    return Path(text).expanduser()


def column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def read_games(
    world: mwi.World, args: argparse.Namespace, read: Any, **options: Any
) -> mwi.Episodes:
    """By one of the world's readers, which is given only the flags that were used."""
    options |= {"column": args.column, "skip_invalid": args.skip_invalid or None}
    options = {name: value for name, value in options.items() if value is not None}
    taken = inspect.signature(world.read).parameters
    for name in sorted(options.keys() - taken.keys()):
        if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            raise ValueError(f"--{name.replace('_', '-')} does not go with files of {world.name}")
    return (world.read if "column" in options else read)(args.games, **options)


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


def skipped(games: mwi.Episodes | None) -> list[str]:
    if games is None or not games.skipped:
        return []
    return [f"Skipped {len(games.skipped)} invalid; the first: {games.skipped[0]}"]


def check_page(out: Path) -> None:
    check_writable(out)
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out {out} would replace a file that is not HTML")


def describe(card: dict[str, Any]) -> str:
    scores = "alpha {alpha:.3f}, top move legal {top1_legal:.2%}"
    if "alpha" not in card["metrics"]:
        scores = "loss {loss:.3f} on {games:,} held-out games"
    shape = "{n_layers} layers, width {d_model}".format_map(card["config"])
    return f"{shape}: {scores.format_map(card['metrics'])}"


def say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # which may lack the letters of a file's name
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
