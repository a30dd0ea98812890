"""Worlds by name: the table of built-in ones, and those that a user registers."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import partial
from pkgutil import resolve_name
from typing import Any

from mwi.worlds.base import World

_BUILT_IN = {
    "classic|nomidflip|delflank|iago": "mwi.worlds.othello.names:parse",
    "classic-61": "mwi.worlds.othello.passless:Passless",
    "holdem": "mwi.worlds.poker.world:Holdem",
}
"""A new world takes one line here, and is imported when it is first asked for.

Names joined by `|` are a family, whose function is given any name that starts with one of them.
"""

registered: dict[str, Callable[[], World]] = {}


def names() -> list[str]:
    return [*(name for key in _BUILT_IN for name in key.split("|")), *registered]


def world(name: str) -> Any:
    """Make a world, which samples games and knows the true state behind each of their tokens.

    Args:
        name: One of the Othello variants `"classic"`, `"nomidflip"`, `"delflank"` and `"iago"`,
            `"holdem"` for poker, or a name given to `register_world`. Othello variants joined by
            `+` are a mixture, in equal shares or as in `"classic:0.9+iago:0.1"`, and the suffix
            `-6x6` gives the small board. `"classic-61"` is Classic in the 61 tokens of Li et al.'s
            Othello-GPT.

    Returns:
        A `World`.

    Examples:
        >>> games = mwi.world("classic").sample(10, seed=0)
        >>> games.labels("board").shape  # game, position, square
        (10, 60, 64)

    Guide: [worlds](worlds.md).
    """
    if not isinstance(name, str):
        raise TypeError(f"a world's name is a string such as 'classic', not {name!r}")
    if name in registered:
        return _named(registered[name](), name)
    if (model := re.fullmatch(r"(.+)-(v\d+|plain)", name)) and _built_in(model[1]):
        raise ValueError(f"{name!r} is a name for a model; its world is {model[1]!r}")
    if built_in := _built_in(name):
        return built_in()
    nearest = get_close_matches(name.lower(), names(), n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise ValueError(
        f"unknown world {name!r}; {hint}the worlds are {', '.join(names())}. Othello's variants "
        "are joined by + for a mixture, and take the suffix -6x6 for the small board"
    )


def find(name: str | None) -> World | None:
    """The world of this name, or None for one that is neither built in nor registered."""
    if name in registered:
        return world(name)
    try:
        return None if name is None else world(name)
    except ValueError:
        return None


def of_card(card: Mapping[str, Any]) -> World | None:
    """The world that a model was trained on, or None if it is not known here."""
    return find(card.get("world"))


def is_built_in(made: World) -> bool:
    """Whether the world's name leads to it in any process."""
    return type(made).__module__.startswith("mwi.") and made.name not in registered


def register_world(name: str, factory: Callable[[], World]) -> None:
    """Give your own world a name, so that it works wherever a built-in world's name does.

    That includes `world`, `train_model`, `run_grid`, and the card of a model trained on it, by
    which tools label bare tokens. The registration lasts as long as the Python process. To use the
    world in a command, make this call in a file and pass that file as `--plugin FILE`.

    Args:
        name: Letters, digits, `_` and `-`. It replaces an earlier registration of the same name,
            but may not be that of a built-in world.
        factory: A subclass of `World`, or any function without arguments that returns a world.

    Examples:
        >>> mwi.register_world("mostly-classic", lambda: mwi.world("classic:9+iago:1"))
        >>> mwi.world("mostly-classic")
        <world mostly-classic>

    Guide: [your own world](worlds.md#your-own-world).
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w-]*", name):
        raise ValueError(f"a world's name is made of letters, digits, _ and -, unlike {name!r}")
    if _built_in(name):
        raise ValueError(f"{name!r} names a built-in world; choose another name")
    if not callable(factory):
        raise TypeError(f"pass a class or a function that makes the world, not {factory!r}")
    _named(factory(), name)
    registered[name] = factory


def _built_in(name: str) -> Callable[[], World] | None:
    for key, path in _BUILT_IN.items():
        if "|" not in key and name == key:
            return resolve_name(path)
        if "|" in key and re.fullmatch(rf"({key})(-\d+x\d+)?([+:].*)?", name):
            return partial(resolve_name(path), name)
    return None


def _named(made: World, name: str) -> World:
    """A model's card records `world.name`, so that has to be the name which leads back here."""
    if not isinstance(made, World):
        raise TypeError(f"the factory of {name!r} returned a {type(made).__name__}, not a World")
    made = copy.copy(made)
    vars(made)["name"] = name
    if made.name != name:
        raise ValueError(f"this world calls itself {made.name!r}; register it under that name")
    return made
