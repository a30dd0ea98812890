"""numba's compiler, with its cache wherever one can be written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """With a read-only install and home, as in many containers, each process compiles afresh."""

    def compiled(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(function, cache=True, **options)
        except RuntimeError:  # numba found no folder for its cache
            return numba.njit(function, **options)

    return compiled
