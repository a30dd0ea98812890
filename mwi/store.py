"""Versioned files, written atomically and checked when read. Nothing here unpickles."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_DIGEST = "digest"
_SNIFFED = 2**20


def write_bytes(path: Path, data: bytes) -> None:
    """Replace `path` in one step: a reader, or a crash, finds the old file or the new one."""
    path = path.expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Refuse, before any long work, a file that could not be written after it."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ValueError(f"cannot write {path}: {nearest} is not a writable folder")


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """A hash of names, shapes and values that ignores the device and the storage precision."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{list(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]


@contextmanager
def _opened(path: Path, framework: str) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    try:
        with safe_open(path, framework=framework) as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a safetensors file: {error}") from error


def _laid_out(value: Any, indent: str = "") -> str:
    """Indented JSON in which each row of a table takes one line, so that a diff can be read."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        table = all(map(_is_row, value.values()))
        items = (_compact(item) if table else _laid_out(item, inner) for item in value.values())
        lines = [f"{json.dumps(str(key))}: {item}" for key, item in zip(value, items, strict=True)]
        ends = "{}"
    elif isinstance(value, list) and value and not all(isinstance(x, Real) for x in value):
        lines = [_compact(item) if _is_row(item) else _laid_out(item, inner) for item in value]
        ends = "[]"
    else:
        return _compact(value)
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"


def _is_row(item: Any) -> bool:
    return isinstance(item, dict) and not any(isinstance(x, dict | list) for x in item.values())


def _compact(value: Any) -> str:
    return json.dumps(value, allow_nan=False)


@dataclass(frozen=True)
class Format:
    """One kind of stored thing. Its JSON header is a file, or the metadata of its tensors."""

    name: str
    version: int
    fields: Mapping[str, type]
    sealed: bool = True
    """Whether the header gets a digest. A file that other programs may edit has none."""

    def require_replaceable(self, path: Path) -> None:
        """A slip in a name must not cost the user their weights, or a file of another kind."""
        if not (path := path.expanduser()).is_file():
            return
        with path.open("rb") as file:
            start = file.read(_SNIFFED)
        named = re.search(rb'"format\\?": ?\\?"(mwi-[\w-]+)', start)
        if named[1].decode() != self.name if named else b"\0" in start:
            kind = f"an {named[1].decode()} file" if named else "a binary file of another kind"
            raise ValueError(f"{path} is {kind}, and is not replaced; choose another name")

    def write_json(self, path: Path, header: Mapping[str, Any]) -> None:
        write_bytes(path, self._dump(header).encode())

    def read_json(self, path: Path) -> dict[str, Any]:
        return self._parse(path, path.read_bytes())

    def write_tensors(
        self, path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]
    ) -> None:
        from safetensors.torch import save

        copies = {name: t.detach().cpu().contiguous().clone() for name, t in tensors.items()}
        text = self._dump({**header, "checksum": fingerprint(copies)})
        write_bytes(path, save(copies, metadata={"mwi": text}))

    def read_header(self, path: Path) -> dict[str, Any]:
        """Of a file of tensors, without loading them or torch."""
        with _opened(path, "numpy") as file:
            return self._parse(path, (file.metadata() or {}).get("mwi", "{}"))

    def read_tensors(self, path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
        with _opened(path := path.expanduser(), "pt") as file:
            header = self._parse(path, (file.metadata() or {}).get("mwi", "{}"))
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if header.get("checksum") != fingerprint(tensors):
            raise ValueError(f"{path} is damaged: its tensors do not match their checksum")
        return tensors, header

    def _dump(self, header: Mapping[str, Any]) -> str:
        stamped = {"format": self.name, "format_version": self.version, **header}
        if self.sealed:
            stamped[_DIGEST] = _digest(json.loads(_compact(stamped)))
        return _laid_out(stamped) + "\n"

    def _parse(self, path: Path, text: str | bytes) -> dict[str, Any]:
        try:
            header = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: it is not valid JSON ({error})") from error
        if not isinstance(header, dict) or header.get("format") != self.name:
            raise ValueError(f"{path} is not an {self.name} file")
        version = header.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise ValueError(f"{path} is damaged: its format version is {version!r}")
        if version > self.version:
            raise ValueError(
                f"{path} has format version {version}, newer than the {self.version} "
                "that this mwi reads; upgrade mwi"
            )
        for field, kind in self.fields.items():
            if not isinstance(header.get(field), kind):
                raise ValueError(f"{path} is damaged: {field!r} is missing or malformed")
        if _DIGEST in header and header.pop(_DIGEST) != _digest(header):  # older files have none
            raise ValueError(
                f"{path} is damaged: it has changed since it was written. If you edited it on "
                f"purpose, remove its field {_DIGEST!r}"
            )
        return header


def _digest(header: Mapping[str, Any]) -> str:
    """Of what the header says, however it is laid out."""
    said = {key: value for key, value in header.items() if key != _DIGEST}
    return hashlib.sha256(json.dumps(said, sort_keys=True).encode()).hexdigest()[:16]
