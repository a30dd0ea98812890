"""`.phh` and `.phhs` files, and folders of them, as views of their hands."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int, Shaped

from mwi import reading
from mwi.viz.progress import Bar
from mwi.worlds.base import padded
from mwi.worlds.poker.io import history, viewing
from mwi.worlds.poker.vocab import MAX_SEATS

SUFFIXES = (".phh", ".phhs")
MAX_BYTES = 256 * 2**20
"""In all the files together."""


def read(
    path: Path, seat: Any, skip_invalid: bool
) -> tuple[
    Int[np.ndarray, "game pos"],
    Shaped[np.ndarray, " game"],
    Shaped[np.ndarray, " game"],
    tuple[str, ...],
]:
    """Each view's tokens, where its hand stands, the hand's fields, and why others were skipped."""
    if seat not in (None, "all", *range(1, MAX_SEATS + 1)) or isinstance(seat, bool | float):
        raise ValueError(f"seat is {seat!r}; use 1 to {MAX_SEATS}, as in p1, or 'all'")
    views, origins, sources, skipped = [], [], [], []
    root = path if path.is_dir() else path.parent
    for file, place, fields in Bar(_hands(path), "reading", unit="hand", delay=2, leave=False):
        try:
            if isinstance(fields, ValueError):
                raise fields
            hand = history.replay(fields)
            for hero in _heroes(hand, fields, seat):
                views.append(viewing.view(hand, hero))
                origins.append(f"{file.relative_to(root)}{place}")
                sources.append(fields)
        except ValueError as error:
            if not skip_invalid:
                raise ValueError(f"{file}{place}: {error}") from None
            skipped.append(f"{file}{place}: {error}")
    if not views:
        raise ValueError(f"no valid hand in {skipped[0]}" if skipped else f"{path} holds no hands")
    return padded(views), np.array(origins), np.array(sources, dtype=object), tuple(skipped)


def _hands(path: Path) -> Iterator[tuple[Path, str, Any]]:
    """Each hand's fields, or the error that stands in their place."""
    room = MAX_BYTES
    for file in _files(path):
        try:
            data = reading.contents(file, MAX_BYTES)
            text = reading.text(data)
        except ValueError as error:
            yield file, "", error
            continue
        if (room := room - len(data)) < 0:
            raise ValueError(f"{path} unpacks to more than {MAX_BYTES >> 20} MiB; read it in parts")
        try:
            tables = tomllib.loads(text, parse_float=Decimal)
        except (ValueError, RecursionError, ArithmeticError) as error:
            yield file, "", ValueError(f"it is not PHH, which is TOML: {error}")
            continue
        if not tables:
            yield file, "", ValueError("it holds no hands")
        elif all(isinstance(table, dict) for table in tables.values()):
            yield from ((file, f", hand {key}", table) for key, table in tables.items())
        elif any(isinstance(table, dict) and "actions" in table for table in tables.values()):
            yield file, "", ValueError("it has fields above its first hand's header, such as [1]")
        else:
            yield file, "", tables


def _files(path: Path) -> list[Path]:
    files = [path]
    if path.is_dir():
        files = sorted(
            file
            for file in path.rglob("*")
            if file.name.lower().removesuffix(".gz").endswith(SUFFIXES)
            and file.is_file()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
        if not files:
            raise ValueError(f"{path} holds no {' or '.join(SUFFIXES)} files")
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise ValueError(f"{path} holds more than {MAX_BYTES >> 20} MiB of hands; read it in parts")
    return files


def _heroes(hand: history.History, fields: dict[str, Any], seat: Any) -> list[int]:
    seats = range(1, len(hand.stacks) + 1)
    known = [index for index, hole in enumerate(hand.holes) if None not in hole] or [0]
    if seat == "all":
        return known
    if seat is None:
        return [int(fields["_hero"]) - 1] if fields.get("_hero") in seats else known[:1]
    if seat not in seats:
        raise ValueError(f"the table has {len(seats)} seats, and so no p{seat}")
    return [int(seat) - 1]
