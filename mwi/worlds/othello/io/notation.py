"""Moves as people write them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

MAX_PLIES = 256

_PART = re.compile(
    r"""
      (?P<move>[a-z]\d(?!\d+(?![\d.])))            # the digits after a square are a move number
    | (?P<passed>pass|pa|ps|-{2,4})
    | (?:\d+(?:\.5)?\s*[-:/]\s*)+\d+(?![\d.])      # a score
    | (?P<number>\d+)[.):]*
    | [-\s,;.|/*!?\#"'()\[\]\u2010-\u201f\u200b\ufeff]
    """,
    re.VERBOSE,
)
_SQUARE = re.compile(r"[a-h][1-8]")
_LABEL = re.compile(r"[^:\t]*[:\t]")


@dataclass(frozen=True)
class Line:
    """Some moves, or tokens, and where in a file they stand."""

    place: str
    moves: tuple[str, ...] = ()
    tokens: tuple[float, ...] = ()
    fault: str | None = None
    """Why what follows the moves could not be read."""
    opens: Literal["surely", "probably", "unknown", "hardly"] = "surely"
    """Whether the layout of the file says that a game starts here."""


def count_squares(text: str) -> int:
    return len(_SQUARE.findall(text.lower()))


def is_prose(text: str) -> bool:
    """Words such as a title or a column's name, as against a game with a slip in it."""
    line = parse(text, "")
    return bool(line.fault) and not count_squares("".join(line.moves)) and count_squares(text) < 3


def parse(text: str, place: str) -> Line:
    """Read a line as tokens if it holds only numbers, else as moves, up to anything unreadable."""
    words = re.sub(r"""[,;|\[\]()"']""", " ", text).split(maxsplit=MAX_PLIES + 1)[: MAX_PLIES + 1]
    try:
        return Line(place, tokens=tuple(map(float, words)))
    except ValueError:
        text = text.lower()
    if (label := _LABEL.match(text)) and _is_label(label[0], text[label.end() :]):
        text = text[label.end() :]

    moves: list[str] = []
    at, first_number = 0, None
    while at < len(text) and len(moves) <= MAX_PLIES:
        if not (part := _PART.match(text, at)):
            word = text[at : at + 12].split()[0]
            return Line(
                place, tuple(moves), fault=f"cannot read {word!r} as a move", opens="unknown"
            )
        if part["move"] or part["passed"]:
            moves.append(part["move"] or "pass")
        elif part["number"] and not moves:
            first_number = part["number"]
        at = part.end()
    if first_number == "1":
        return Line(place, tuple(moves), opens="probably")
    return Line(
        place, tuple(moves), opens="hardly" if first_number and len(moves) < 3 else "unknown"
    )


def _is_label(head: str, rest: str) -> bool:
    """As in `Round 2: f5d6c3`."""
    return bool(re.search("[a-z]{3}", head)) and count_squares(head) < 2 <= count_squares(rest)
