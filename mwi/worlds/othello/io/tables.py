"""Games in CSV: one in a cell, one along a row, or one down a column."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from mwi.worlds.othello.io.notation import Line, count_squares, parse

_GAME = re.compile(r"(game)?(moves?(list|sequence|string|text)?|transcript|sequence|tokens?)")
_PLY = re.compile(r"(move|ply|token|m|t)\d+")
_ID = re.compile(r"game(id|no|number)?|id")
_HEAD_ROWS = 20

Rows = list[tuple[int, list[str]]]


def read(text: str, column: str | int | None, *, needs_header: bool) -> list[Line] | None:
    """A line for each row. None if this is no table with a known header or a column of games."""
    heads = {d: _rows(text, d, _HEAD_ROWS) for d in ",;\t|"}
    delimiters = sorted(heads, key=lambda d: -sum(len(row) for _, row in heads[d]))
    for delimiter in delimiters:
        for skip, (_, header) in enumerate(heads[delimiter], start=1):
            if isinstance(column, str):
                named = [i for i, name in enumerate(header) if name.strip() == column][:1]
            else:
                named = _named_columns(header) if len(header) > 1 or not needs_header else []
            if named:
                rows = _rows(text, delimiter)[skip:]
                return _lines(rows, _chosen(rows, header, named, column), header)
            if count_squares("".join(header)) > 2:
                break
    if isinstance(column, str):
        raise ValueError(f"it has no column {column!r}")
    for delimiter in delimiters if column is not None or not needs_header else ():
        cells = [cell for _, row in heads[delimiter] if len(row) > 1 for cell in row]
        if max(map(count_squares, cells), default=0) > 2:
            rows = _rows(text, delimiter)
            first = next(i for i, (_, r) in enumerate(rows) if count_squares("".join(r)) > 1)
            above = rows[first - 1][1] if first else []
            return _lines(rows[first:], _chosen(rows[first:], above, [], column), [])
    if column is not None:
        raise ValueError("it is no table, so it has no column to choose")
    return None


def _chosen(rows: Rows, header: list[str], named: list[int], given: str | int | None) -> list[int]:
    """The column that holds all the moves. Any other may hold only their start, as an opening."""
    width = max((len(row) for _, row in rows), default=0)
    if isinstance(given, int):
        if not 1 <= given <= width:
            raise ValueError(f"column is {given}, and it has the columns 1 to {width}")
        return [given - 1]
    if given is not None or len(named) > 1:
        return named
    cells: dict[int, dict[int, Line]] = defaultdict(dict)
    for number, row in rows:
        for i, cell in enumerate(row):
            if i in named or count_squares(cell) > 2:
                cells[i][number] = parse(cell, "")
    held = [i for i, own in cells.items() if any(x.moves[2:] and not x.fault for x in own.values())]
    if not {*held} - {*named}:
        return named or [max(cells, key=lambda i: len(cells[i]))]
    own = cells[named[0]].values() if named else ()
    if any(line.tokens[1:] for line in own):
        return named
    held = sorted({*held, *named}) if any(line.moves for line in own) else held
    for i in held:
        others = (pair for j in held if j != i for pair in cells[j].items())
        if all(cells[i].get(n, Line("")).moves[: len(x.moves)] == x.moves for n, x in others):
            return [i]
    names = [repr(header[i]) if i < len(header) else str(i + 1) for i in held]
    raise ValueError(
        f"the columns {', '.join(names[:6])} hold different moves; choose one with column=, "
        "or put each game on a line of its own"
    )


def _rows(text: str, delimiter: str, limit: int | None = None) -> Rows:
    """The rows that hold anything, each with the number of its last line."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, row) for row in reader if "".join(row).strip())
    try:
        return list(islice((row for row in rows if not _is_comment(row[1])), limit))
    except csv.Error as error:
        if limit:
            return []
        raise ValueError(f"line {reader.line_num}: {error}") from error


def _is_comment(row: list[str]) -> bool:
    """A row such as `# 12,f5d6c3` is a numbered game."""
    return row[0].startswith("# ") and count_squares("".join(row[1:])) < 3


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


def _lines(rows: Rows, columns: list[int], header: list[str]) -> list[Line]:
    ids = [i for i, name in enumerate(header) if _ID.fullmatch(_key(name))]
    game_id = min(ids, key=lambda i: _key(header[i]) == "id", default=None)  # that may be the row's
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
