"""Worlds by name: the built-in ones, those that a user registers, and mixtures of them."""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from numbers import Real
from pkgutil import resolve_name
from typing import Any

from mwi.worlds.base import World
from mwi.worlds.mixtures import Mixture

SMALL = "-6x6"

_BUILT_IN = {
    **dict.fromkeys(("classic", "nomidflip", "delflank", "iago"), "othello.world:built_in"),
    "classic-61": "othello.passless:built_in",
    "holdem": "poker.world:built_in",
    **dict.fromkeys(("mess3", "rrxor"), "markov:built_in"),
}
"""A new world takes one line here. Its function is imported when needed, and given its name."""
_DEFINED = {"othello": "othello.world:restored", "hidden_markov": "markov:restored"}
"""The kinds of world that a card can define."""
_NAME = re.compile(r"\w[\w-]*")

Factories = Mapping[str, Callable[[], World]]
registered: dict[str, Callable[[], World]] = {}


class _UnknownWorldError(ValueError):
    pass


def names() -> list[str]:
    return [*_BUILT_IN, *registered]


def world(name: str) -> Any:
    """Make a world, which samples games and knows the true state behind each of their tokens.

    Args:
        name: One of the Othello variants `"classic"`, `"nomidflip"`, `"delflank"` and `"iago"`,
            `"holdem"` for poker, the hidden Markov models `"mess3"` and `"rrxor"`, or a name given
            to `othello_variant` or `register_world`. Names joined by `+` are a `mixture`, in equal
            shares or as in `"classic:0.9+iago:0.1"`, and the suffix `-6x6` gives Othello's small
            board. `"classic-61"` is Classic in the 61 tokens of Li et al.'s Othello-GPT.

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
    try:
        return _made(name, registered)
    except ValueError:
        if (model := re.fullmatch(r"(.+)-(v\d+|plain)", name)) and find(model[1]):
            raise ValueError(f"{name!r} is a name for a model; its world is {model[1]!r}") from None
        raise


def mixture(weights: Mapping[Any, float]) -> Any:
    """Make a world that draws each game from one of several others, which are its *variants*.

    Nothing in a game's tokens names its variant, so a model has to infer it from the moves.

    Args:
        weights: Each variant, as a name or a `World`, with a number to which its chance is
            proportional. They are variants of Othello on one size of board, or else any worlds
            that have the same `vocab` and define `next_token_probs`.

    Returns:
        A `World`, whose label `posterior` is the exact probability of each variant so far.

    Examples:
        >>> world = mwi.mixture({"classic": 9, "nomidflip": 1})
        >>> world.prior.tolist()
        [0.9, 0.1]

    Guide: [mixtures](worlds.md#mixtures).
    """
    parts = {key if isinstance(key, World) else world(key): x for key, x in weights.items()}
    for part, weight in parts.items():
        if not isinstance(weight, Real) or not 0 <= weight < math.inf:
            raise ValueError(
                f"{part.name} has weight {weight!r}; it must be finite and not negative"
            )
    if not any(parts.values()):
        raise ValueError("a mixture needs at least one variant with a positive weight")
    if own_kind := next(iter(parts))._mixed(parts):
        return own_kind
    named: dict[str, tuple[World, float]] = {}
    for number, (part, weight) in enumerate(parts.items(), start=1):
        if re.search("[+:]", part.name):
            raise ValueError(f"{part.name} is a mixture already; give its variants one by one")
        own = _named(part, f"{part.name}-{number}") if part.name in named else part
        named[own.name] = own, weight
    return Mixture(dict(named.values()))


def find(name: str | None) -> World | None:
    """The world of this name, or None for one that is neither built in nor registered."""
    if name in registered:
        return world(name)
    try:
        return None if name is None else _made(name, registered)
    except ValueError:
        return None


def of_card(card: Mapping[str, Any]) -> World | None:
    """The world that a model was trained on, or None if it is not known here.

    What the card defines counts, and not what those names may mean in this process.
    """
    name, command = card.get("world"), str(card.get("command"))
    if name is None or (name in _BUILT_IN and command.startswith("mwi.train_model(world,")):
        return None  # the second is a user's own class, which only happens to have that name
    try:
        made = _made(name, registered | _defined_by(card))
    except _UnknownWorldError:
        return None
    if "definition" in card and made.definition() != card["definition"]:
        raise ValueError(
            f"the rules of {made.name} are no longer those that this model was trained on; "
            "define them as they were, and give the new ones another name"
        )
    return made


def learn(card: Mapping[str, Any]) -> None:
    """Let the names that a card defines work in this process, unless the user has taken them."""
    for name, defined in _defined_by(card).items():
        known = registered.setdefault(name, defined)
        if isinstance(known, _Defined) and known != defined:
            registered[name] = _Defined(name, None)


def is_built_in(made: World) -> bool:
    """Whether the world's name leads to it in any process."""
    parts = (re.sub(f":.*|{SMALL}", "", part) for part in made.name.split("+"))
    return type(made).__module__.startswith("mwi.") and all(part in _BUILT_IN for part in parts)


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
    require_free(name)
    if not callable(factory):
        raise TypeError(f"pass a class or a function that makes the world, not {factory!r}")
    _named(factory(), name)
    registered[name] = factory


def require_free(name: str) -> None:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"a world's name is made of letters, digits, _ and -, unlike {name!r}")
    if re.sub(r"-\d+x\d+$", "", name) in _BUILT_IN:
        raise ValueError(f"{name!r} names a built-in world; choose another name")


@dataclass(frozen=True)
class _Defined:
    """The factory of a world that a card defines. It runs none of the card's text as code."""

    name: str
    stored: dict[str, Any] | None
    """None once two cards have defined the name differently."""

    def __call__(self) -> World:
        if self.stored is None:
            raise ValueError(
                f"two models that were loaded have different rules under the name {self.name!r}; "
                "define the one that you mean"
            )
        parts = {key: value for key, value in self.stored.items() if key != "kind"}
        try:
            return resolve_name(f"mwi.worlds.{_DEFINED[self.stored['kind']]}")(self.name, **parts)
        except (TypeError, ValueError, LookupError) as error:
            raise ValueError(f"a card's definition of {self.name} is damaged: {error}") from error


def _defined_by(card: Mapping[str, Any]) -> dict[str, Callable[[], World]]:
    definition, found = card.get("definition", {}), dict[str, Callable[[], World]]()
    if not isinstance(definition, dict) or not all(
        isinstance(x, dict) for x in definition.values()
    ):
        raise ValueError("a card's definition is damaged: it does not map names to rules")
    for name, stored in definition.items():
        require_free(name)
        if str(stored.get("kind")) in _DEFINED:
            found[name] = _Defined(name, stored)
    return found


def _made(name: str, factories: Factories) -> World:
    if not re.search("[+:]", name):
        return _single(name, factories)
    small, weights, seen = name.endswith(SMALL), dict[World, float](), set[str]()
    for part in name.removesuffix(SMALL).split("+"):
        own, colon, weight = part.partition(":")
        made = _single(own + SMALL * (small and own + SMALL in factories), factories)
        made = (made._on_the_small_board() or made) if small else made
        if made.name in seen:
            raise ValueError(f"{name!r} names {made.name} twice")
        try:
            weights[made], seen = float(weight) if colon else 1.0, {*seen, made.name}
        except ValueError:
            raise ValueError(f"{name!r}: the weight {weight!r} is not a number") from None
    return mixture(weights)


def _single(name: str, factories: Factories) -> World:
    if name in factories:
        return _named(factories[name](), name)
    if name in _BUILT_IN:
        return resolve_name(f"mwi.worlds.{_BUILT_IN[name]}")(name)
    if (large := name.removesuffix(SMALL)) != name and (large in factories or large in _BUILT_IN):
        if small := _single(large, factories)._on_the_small_board():
            return small
        raise _UnknownWorldError(f"unknown world {name!r}: {large} has no small board")
    nearest = get_close_matches(name.lower(), names(), n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    raise _UnknownWorldError(
        f"unknown world {name!r}; {hint}the worlds are {', '.join(names())}. They are joined by + "
        f"for a mixture, and Othello's take the suffix {SMALL} for the small board"
    )


def _named(made: World, name: str) -> World:
    """A model's card records `world.name`, so that has to be the name which leads back here."""
    if not isinstance(made, World):
        raise TypeError(f"the factory of {name!r} returned a {type(made).__name__}, not a World")
    made = copy.copy(made)
    vars(made)["name"] = name
    if made.name != name:
        raise ValueError(f"this world calls itself {made.name!r}; register it under that name")
    return made
