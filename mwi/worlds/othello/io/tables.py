"""Games in CSV: one in a cell, one along a row, or one down a column."""

from __future__ import annotations

import csv
import io
import re
from dataclasses import replace
from itertools import islice

from mwi.worlds.othello.io.notation import Line, count_squares, parse

_GAME = re.compile(r"(game)?(moves?(list|sequence|string|text)?|transcript|sequence|tokens?)")
_PLY = re.compile(r"(move|ply|token|m|t)\d+")
_ID = re.compile(r"game(id|no|number)?|id")
_HEAD_ROWS = 20


def read(text: str, *, needs_header: bool) -> list[Line] | None:
    """A line for each row. None if this is no table with a known header or a column of games."""
    heads = {d: _rows(text, d, _HEAD_ROWS) for d in ",;\t|"}
    for delimiter in sorted(heads, key=lambda d: -sum(len(row) for _, row in heads[d])):
        for skip, (_, header) in enumerate(heads[delimiter], start=1):
            if (len(header) > 1 or not needs_header) and (columns := _named_columns(header)):
                return _lines(_rows(text, delimiter)[skip:], columns, header)
            if count_squares("".join(header)) > 2:
                break
    if needs_header:
        return None
    for delimiter, head in heads.items():
        cells = [(count_squares(cell), i) for _, row in head for i, cell in enumerate(row)]
        most, column = max(cells, default=(0, 0))
        if most > 2 and any(len(row) > 1 for _, row in head):
            rows = _rows(text, delimiter)
            first = next(i for i, (_, r) in enumerate(rows) if count_squares("".join(r)) > 1)
            return _lines(rows[first:], [column], [])
    return None


def _rows(text: str, delimiter: str, limit: int | None = None) -> list[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, row) for row in reader if "".join(row).strip())
    try:
        return list(islice((r for r in rows if not r[1][0].startswith("# ")), limit))
    except csv.Error as error:
        if limit:
            return []
        raise ValueError(f"line {reader.line_num}: {error}") from error


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _named_columns(header: list[str]) -> list[int]:
    keys = [_key(name) for name in header]
    if named := [i for i, key in enumerate(keys) if _GAME.fullmatch(key)]:
        # Beside a transcript, "moves" is a count; beside moves, tokens may be another model's.
        return [min(named, key=lambda i: (keys[i] != "transcript", "token" in keys[i]))]
    plies = [i for i, key in enumerate(keys) if _PLY.fullmatch(key)]
    numbered = [i for i, key in enumerate(keys) if key.isdecimal()]
    counts_up = [keys[i] for i in numbered] in (
        [str(first + n) for n in range(len(numbered))] for first in (0, 1)
    )
    return plies if len(plies) > 1 else numbered if len(numbered) > 2 and counts_up else []


def _lines(rows: list[tuple[int, list[str]]], columns: list[int], header: list[str]) -> list[Line]:
    game_id = next((i for i, name in enumerate(header) if _ID.fullmatch(_key(name))), None)
    lines, previous = [], None
    for number, row in rows:
        if row == header:  # tables pasted one after another
            continue
        cells = [row[i] for i in columns if i < len(row)]
        if columns[-1] == len(header) - 1:  # a last cell whose commas were not quoted
            cells += row[len(header) :]
        line = parse(" ".join(cells), f"line {number}")
        game = None if game_id is None else row[game_id : game_id + 1]
        if len(columns) > 1 or len(line.moves) + len(line.tokens) != 1:
            line = replace(line, opens="surely")
        elif game is not None:
            line = replace(line, opens="hardly" if game == previous else "surely")
        lines.append(line)
        previous = game
    return lines
