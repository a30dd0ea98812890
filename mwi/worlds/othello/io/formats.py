"""Files of games, as lines of moves or tokens. No rule of the game is known here."""

from __future__ import annotations

import io
import json
import re
import unicodedata
import warnings
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mwi import reading
from mwi.choices import require_one_of
from mwi.worlds.othello.io import tables
from mwi.worlds.othello.io.notation import MAX_PLIES, Line, count_squares, is_prose, parse

MAX_BYTES = 32 * 2**20
MAX_LINES = 1_000_000

_TOO_LARGE = f"it holds more than {MAX_BYTES >> 20} MiB; split it"
_PGN_TAG = re.compile(r'\s*\[\s*[A-Za-z]\w*\s+".*\]\s*$')
_MOVES = re.compile(r"(?:[a-h][1-8][\s,;-]*(?:\d+\.\s*)?){4}", re.IGNORECASE)
_KEYS = ("games", "moves", "transcript", "tokens")
_HEADING = re.compile(r"\W*(game|round|match)\b", re.IGNORECASE)


def lines(path: Path, size: int, column: str | int | None = None) -> list[Line]:
    """Errors leave the path for the caller to name."""
    data, suffix = reading.contents(path, MAX_BYTES), suffix_of(path)
    if suffix == ".wtb":
        return _wthor(data, size)
    if suffix in (".npy", ".npz"):
        return _arrays(data, column)
    text = unicodedata.normalize("NFKC", reading.text(data))
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"it has more than {MAX_LINES:,} lines; split it")
    if suffix in (".json", ".jsonl"):
        return _json(text, column, one_a_line=suffix == ".jsonl")
    if re.match(r"[\s\d]*\(\s*;", text):
        return _ggf(text, size)
    table = tables.read(text, column, needs_header=suffix not in (".csv", ".tsv"))
    return _transcripts(text, path) if table is None else table


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _ggf(text: str, size: int) -> list[Line]:
    """The Generic Game Format of the GGS server. SGF looks alike, and numbers its games."""
    found, middle = [], size // 2 - 1
    start = "".join(["-" * (size * middle + middle), "O*", "-" * (size - 2), "*O"]).ljust(
        size**2, "-"
    )
    for number, game in enumerate(re.split(r"\(\s*;(?=\s*[A-Z]{2}\[)", text)[1:] or [""], start=1):
        pairs = re.findall(r"\b([A-Z]+)\[([^\]]*)\]", game)
        if (tags := dict(pairs)).get("GM", "").lower() not in ("othello", "reversi"):
            raise ValueError("it is SGF, or of another game, which mwi does not read; export PGN")
        moves = " ".join(value.partition("/")[0] for key, value in pairs if key in ("B", "W"))
        line = replace(parse(moves, f"game {number}"), opens="surely")
        if "".join(tags.get("BO", f"{size}{start}*").split()) != f"{size}{start}*":
            line = Line(line.place, fault=f"it does not start from the usual {size}x{size} board")
        found.append(line)
    return found


def _transcripts(text: str, path: Path) -> list[Line]:
    """Plain transcripts and PGN, whose tags only mark where a game starts."""
    rows = text.split("\n")
    tags = {i for i, row in enumerate(rows) if _PGN_TAG.match(row)}
    text = "\n".join("" if i in tags else row for i, row in enumerate(rows))
    before, text = text.split("\n"), _blank(r"\{[^{}]*\}|^%.*|(#(?!\d)|//).*", text)
    if tags:
        text = _blank(r";.*|\$\d+|\([^()]*(\([^()]*\)[^()]*)*\)", text)  # notes and side lines

    found: list[Line] = []
    remarks: list[int] = []
    gap: Any = "surely"
    for i, row in enumerate(text.split("\n")):
        line = parse(row, f"line {i + 1}")
        if not line.moves and i not in tags and _MOVES.search(before[i]) and not _MOVES.search(row):
            if re.match(r"\s*([#%{]|//)", before[i]):
                remarks.append(i + 1)
            elif re.search("#|//", before[i]) and not tags:
                why = "its moves follow # or //, as in a comment or a link; put them on their own"
                found.append(Line(line.place, fault=why))
                gap = "surely"
                continue
        if i in tags or (line.fault and is_prose(row) and (gap or _HEADING.match(row))):
            gap = "surely"
        elif not re.search(r"[^\W_]", row) and row.strip() != "--":
            gap = gap or "probably"
        elif line.moves or line.tokens or line.fault:
            opens = gap or ("hardly" if tags else line.opens)
            found.append(line if line.tokens else replace(line, opens=opens))
            gap = None
    if remarks:
        warnings.warn(
            f"{path}: {len(remarks)} comments hold moves, which are not read; the first is line "
            f"{remarks[0]}",
            stacklevel=2,
        )
    if any(line.moves for line in found):  # a lone number among moves is a year or a score
        return [line for line in found if len(line.tokens) not in (1, 2)]
    return found


def _blank(pattern: str, text: str) -> str:
    """Remove the matches and keep the line numbers."""
    return re.sub(pattern, lambda match: " " + "\n" * match[0].count("\n"), text, flags=re.M)


def _wthor(data: bytes, size: int) -> list[Line]:
    if len(data) < 16:
        raise ValueError("it is shorter than a WTHOR header")
    count, board = int.from_bytes(data[4:8], "little"), data[12] or 8
    if board != size or size != 8:
        raise ValueError(f"it holds {board}x{board} WTHOR games and the world is {size}x{size}")
    if len(data) != 16 + 68 * count:
        raise ValueError(
            f"its header counts {count} games, which take {16 + 68 * count} bytes, "
            f"but it has {len(data)}"
        )
    names = [f"{chr(ord('a') - 1 + code % 10)}{code // 10}" for code in range(256)]
    records = (data[24 + 68 * i : 84 + 68 * i].rstrip(b"\0") for i in range(count))
    return [
        Line(f"game {number}", tuple(names[code] for code in record))
        for number, record in enumerate(records, start=1)
    ]


def _arrays(data: bytes, column: str | int | None) -> list[Line]:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_BYTES:
                raise ValueError(_TOO_LARGE)
            name = column or (loaded.files[0] if len(loaded) == 1 else "tokens")
            if name not in loaded.files:
                raise ValueError(f"it holds {', '.join(loaded)}; name the games with column=")
            loaded = loaded[name]
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"cannot read it as an array of numbers: {error}") from error
    games = np.atleast_2d(loaded)
    if games.ndim != 2 or games.dtype.kind not in "iuf" or len(games) > MAX_LINES:
        raise ValueError(
            f"it holds {games.dtype} of shape {games.shape}; "
            f"expected tokens as [game, pos], for up to {MAX_LINES:,} games"
        )
    rows = games[:, : MAX_PLIES + 1].tolist()
    return [Line(f"game {number}", tokens=tuple(row)) for number, row in enumerate(rows, start=1)]


def _json(text: str, column: str | int | None, *, one_a_line: bool) -> list[Line]:
    def load(source: str, first_line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {first_line + error.lineno - 1}: {error.msg}") from error
        except RecursionError as error:
            raise ValueError("its lists are nested too deeply") from error

    def unwrap(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if column is not None and (column in value or "games" not in value):
            require_one_of(column, [*value], "column")
            return value[column]
        # Beside a transcript, "moves" may be a count, or the opening alone.
        named = [value[key] for key in _KEYS if isinstance(value.get(key), str | list)]
        best = max(named, key=lambda held: count_squares(str(held)), default=value)
        for key, held in value.items() if "games" not in value else ():
            line, own = parse(str(held), ""), parse(str(best), "")
            if len(line.moves) > max(2, len(own.moves), len(own.tokens)) and not line.fault:
                raise ValueError(f"the key {key!r} holds moves too; choose one with column=")
        return best

    if one_a_line:
        rows = enumerate(text.split("\n"), start=1)
        games = {f"line {n}": load(row, n) for n, row in rows if row.strip()}
    else:
        found = unwrap(load(text, 1))
        items = found if isinstance(found, list) else [found]
        is_one_game = all(len(str(item)) <= 2 or item == "pass" for item in items)
        games = {f"game {n}": g for n, g in enumerate([items] if is_one_game else items, start=1)}
    return [replace(parse(str(unwrap(g)), place), opens="surely") for place, g in games.items()]
