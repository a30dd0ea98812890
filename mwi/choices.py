"""Finding a name among a few, and the error if it is not there."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from itertools import islice

_MOST_LISTED = 30


def require_one_of(value: object, options: Collection[str], what: str) -> None:
    if value not in options:
        listed = ", ".join(islice(options, _MOST_LISTED))
        if len(options) > _MOST_LISTED:
            listed += ", ..."
        raise ValueError(f"unknown {what} {value!r}; use one of {listed}")


def matches(words: str, *named: Mapping[str, str]) -> list[str]:
    """The ids that `words` fit best. Each mapping is from ids to names; the earlier wins a tie."""

    def plain(text: str) -> str:
        return f" {' '.join(re.findall(r'[^_ ,()/-]+', text))} "

    wanted = plain(words)
    tests: list[Callable[[str, str], bool]] = [
        lambda key, name: words == key,
        lambda key, name: wanted == plain(name),
        lambda key, name: wanted.lower() in (plain(key).lower(), plain(name).lower()),
    ]
    within: list[Callable[[str, str], bool]] = [
        lambda key, name: wanted in plain(name),
        lambda key, name: wanted.lower() in plain(name).lower(),
    ]
    order = [(test, each) for test in tests for each in named]
    order += [(test, each) for each in named for test in within]
    found = ([key for key, name in each.items() if test(key, name)] for test, each in order)
    return next(filter(None, found), [])


def only_match(words: str, species: Mapping[str, str], reactions: Mapping[str, str]) -> str:
    found, names = matches(str(words), species, reactions), {**reactions, **species}
    if len(found) == 1:
        return found[0]
    listed = [key if names[key] == key else f"{key} ({names[key]})" for key in found or species]
    if found:
        raise ValueError(f"{words!r} could be any of {', '.join(listed[:30])}; name one")
    more = ", or one of the reservoir's reactions" if reactions else ""
    raise ValueError(f"unknown species {words!r}; use one of {', '.join(listed[:30])}{more}")
