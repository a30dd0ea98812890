"""Files of games, as lines of moves or tokens. No rule of the game is known here."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import unicodedata
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mwi.worlds.othello.io import tables
from mwi.worlds.othello.io.notation import MAX_PLIES, Line, is_prose, parse

MAX_BYTES = 32 * 2**20
MAX_LINES = 1_000_000

_TOO_LARGE = f"it holds more than {MAX_BYTES >> 20} MiB; split it"
_PGN_TAG = re.compile(r'\s*\[\s*[A-Za-z]\w*\s+".*\]\s*$')
_HEADING = re.compile(r"\W*(game|round|match)\b", re.IGNORECASE)


def lines(path: Path, size: int) -> list[Line]:
    """Errors leave the path for the caller to name."""
    name = path.name.lower()
    try:
        with (gzip.open if name.endswith(".gz") else open)(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is damaged: {error}") from error
    if len(data) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)

    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix == ".wtb":
        return _wthor(data, size)
    if suffix in (".npy", ".npz"):
        return _arrays(data)
    text = _decode(data)
    if suffix in (".json", ".jsonl"):
        return _json(text, one_a_line=suffix == ".jsonl")
    table = tables.read(text, needs_header=suffix not in (".csv", ".tsv"))
    return _transcripts(text) if table is None else table


def _decode(data: bytes) -> str:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Moves are ASCII, so names in some other encoding can be replaced without loss.
    text = io.TextIOWrapper(io.BytesIO(data), "utf-16" if wide else "utf-8-sig", "replace").read()
    if "\0" in text:
        raise ValueError("it is not text; the binary formats are .wtb, .npy and .npz")
    if text.count("\n") > MAX_LINES:
        raise ValueError(f"it has more than {MAX_LINES:,} lines; split it")
    return unicodedata.normalize("NFKC", text).rstrip("\x1a")


def _transcripts(text: str) -> list[Line]:
    """Plain transcripts and PGN, whose tags only mark where a game starts."""
    rows = text.split("\n")
    tags = {i for i, row in enumerate(rows) if _PGN_TAG.match(row)}
    text = "\n".join("" if i in tags else row for i, row in enumerate(rows))
    text = _blank(r"\{[^{}]*\}|^%.*|(#(?!\d)|//).*", text)
    if tags:
        text = _blank(r";.*|\$\d+|\([^()]*(\([^()]*\)[^()]*)*\)", text)  # notes and side lines

    found: list[Line] = []
    gap: Any = "surely"
    for i, row in enumerate(text.split("\n")):
        line = parse(row, f"line {i + 1}")
        if i in tags or (line.fault and is_prose(row) and (gap or _HEADING.match(row))):
            gap = "surely"
        elif not re.search(r"[^\W_]", row) and row.strip() != "--":
            gap = gap or "probably"
        elif line.moves or line.tokens or line.fault:
            opens = gap or ("hardly" if tags else line.opens)
            found.append(line if line.tokens else replace(line, opens=opens))
            gap = None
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


def _arrays(data: bytes) -> list[Line]:
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_BYTES:
                raise ValueError(_TOO_LARGE)
            if len(loaded) != 1 and "tokens" not in loaded:
                raise ValueError(f"it holds {', '.join(loaded)}; name the games 'tokens'")
            loaded = loaded["tokens" if "tokens" in loaded else loaded.files[0]]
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


def _json(text: str, *, one_a_line: bool) -> list[Line]:
    def load(source: str, first_line: int) -> Any:
        try:
            return json.loads(source)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {first_line + error.lineno - 1}: {error.msg}") from error
        except RecursionError as error:
            raise ValueError("its lists are nested too deeply") from error

    def unwrap(value: Any) -> Any:
        keys = ("games", "moves", "transcript", "tokens") if isinstance(value, dict) else ()
        return next((value[key] for key in keys if key in value), value)

    if one_a_line:
        rows = enumerate(text.split("\n"), start=1)
        games = {f"line {n}": load(row, n) for n, row in rows if row.strip()}
    else:
        found = unwrap(load(text, 1))
        items = found if isinstance(found, list) else [found]
        is_one_game = all(len(str(item)) <= 2 or item == "pass" for item in items)
        games = {f"game {n}": g for n, g in enumerate([items] if is_one_game else items, start=1)}
    return [replace(parse(str(unwrap(g)), place), opens="surely") for place, g in games.items()]
