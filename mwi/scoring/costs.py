"""The time and the memory that a method takes."""

from __future__ import annotations

import ctypes
import gc
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_SECONDS_BETWEEN_LOOKS = 0.01


@contextmanager
def measured(cost: dict[str, float]) -> Iterator[None]:
    """Put the block's CPU `seconds` in `cost`, and the `megabytes` by which the process grew."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory, which would then come for free
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    start = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            peak = max(peak, process.memory_info().rss)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    began = time.process_time()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        cost["seconds"] = round(time.process_time() - began, 2)
        cost["megabytes"] = round((max(peak, process.memory_info().rss) - start) / 2**20)
