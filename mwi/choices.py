"""The error for a name that is not among a few."""

from __future__ import annotations

from collections.abc import Collection
from itertools import islice

_MOST_LISTED = 30


def require_one_of(value: object, options: Collection[str], what: str) -> None:
    if value not in options:
        listed = ", ".join(islice(options, _MOST_LISTED))
        if len(options) > _MOST_LISTED:
            listed += ", ..."
        raise ValueError(f"unknown {what} {value!r}; use one of {listed}")
