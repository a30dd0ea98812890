"""Users' files as bytes and as text. Every reader of games, hands and models starts here."""

from __future__ import annotations

import gzip
import io
import zlib
from pathlib import Path

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252", "cp437"]


def contents(path: Path, limit: int) -> bytes:
    """Unpacked, if it is gzipped. Errors leave the path for the caller to name."""
    try:
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if zipped else file).read(limit + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"the archive is damaged: {error}") from error
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit % 2**20 == 0 else f"{limit // 10**6} MB"
        raise ValueError(f"it holds more than {size}, which is the limit")
    return data


def text(data: bytes) -> str:
    """With any line ends as newlines."""
    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=1, language_threshold=1).best()
    if found is None or "\0" in str(found):
        raise ValueError("it is not text")
    return io.StringIO(str(found), newline=None).read().rstrip("\x1a")
