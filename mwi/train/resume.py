"""A run's folder, in which both trainers keep the snapshot that a stopped run goes on from."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from mwi.store import Format
from mwi.viz.progress import Bar

SNAPSHOT_FILE = "resume.safetensors"
_LOCK_FILE = ".lock"
_SECONDS_BETWEEN_SNAPSHOTS = 5

Settings = Mapping[str, Any]


class RunFolder:
    """`run` is all that decides the result. `compared` picks what must agree in a stored run."""

    def __init__(
        self, path: Path, kind: Format, run: Settings, compared: Callable[[Settings], Settings]
    ) -> None:
        self.path, self.run, self._kind, self._compared = path, run, kind, compared
        self._due = 0.0

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Only one process trains into a folder. The system lets go if that process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / _LOCK_FILE).acquire(timeout=0)
        except Timeout:
            raise ValueError(
                f"another run is being trained in {self.path}; wait, or choose another folder"
            ) from None
        with held:
            yield
            # The run's result is there by now, and whoever comes next looks for that first.
            with suppress(OSError):
                (self.path / _LOCK_FILE).unlink()

    def require_same_run(self, found: Settings) -> None:
        theirs = self._compared(found)
        for key, value in self._compared(self.run).items():
            if theirs.get(key) != value:
                raise ValueError(
                    f"{self.path} holds another run, whose {key} is {theirs.get(key)}, not "
                    f"{value}; choose another folder, or remove that one"
                )

    def restore(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """The tensors and the header of the latest snapshot, if there is one."""
        if not (self.path / SNAPSHOT_FILE).exists():
            return None
        state, header = self._kind.read_tensors(self.path / SNAPSHOT_FILE)
        self.require_same_run(header["run"])
        return state, header

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, state: Mapping[str, Tensor], **header: Any) -> None:
        began = time.monotonic()
        self._kind.write_tensors(self.path / SNAPSHOT_FILE, state, {"run": self.run, **header})
        # However large the model, saving takes at most 1% of the time.
        self._due = began + max(_SECONDS_BETWEEN_SNAPSHOTS, 100 * (time.monotonic() - began))

    def remove_snapshot(self) -> None:
        """Remove the snapshot, and any draft of it that a kill left, but no copy of the user's."""
        drafts = self.path.glob(f".{SNAPSHOT_FILE}.{'[0-9a-f]' * 8}.part")
        for own in (self.path / SNAPSHOT_FILE, *drafts):
            own.unlink(missing_ok=True)


def progress_bar(title: str, total: int, done: int, **options: Any) -> Bar:
    title = f"{title}, resuming" if done else title
    seconds = 1 if os.isatty(2) else 5
    return Bar(desc=title, total=total, initial=done, mininterval=seconds, **options)
