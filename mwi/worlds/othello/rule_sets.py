"""A variant's rules as checked data, whatever the size of the board, and the four built-in ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from jaxtyping import Bool

from mwi.choices import require_one_of
from mwi.worlds.othello import engine

COMPASS = ("n", "ne", "e", "se", "s", "sw", "w", "nw")
USUAL_START = ("e4 d5", "d4 e5")
_N_MOVES = (65, 37)  # the squares and the pass, on each board
_MOST_DISCS = 24
_TITLES = {"classic": "Classic", "nomidflip": "NoMidFlip", "delflank": "DelFlank", "iago": "Iago"}


@dataclass(frozen=True)
class RuleSet:
    """The arguments of `othello_variant`, in a form in which equal rules compare equal."""

    name: str
    directions: tuple[str, ...]
    legal: str | Callable[..., Any]
    effect: str | Callable[..., Any]
    start: tuple[tuple[str, ...], ...]
    tokens: tuple[tuple[int, ...], ...]
    """Each move's place among the tokens, on the large board and on the small one."""

    @property
    def title(self) -> str:
        """Its name in a sentence."""
        return _TITLES.get(self.name, self.name)

    @property
    def is_composed(self) -> bool:
        return not (callable(self.legal) or callable(self.effect))

    def places(self, size: int) -> tuple[int, ...]:
        return self.tokens[_N_MOVES.index(size**2 + 1)]

    def start_grids(self) -> Bool[np.ndarray, "2 8 8"]:
        squares = np.array([[f"{column}{row}" for column in "abcdefgh"] for row in range(1, 9)])
        return np.stack([np.isin(squares, side) for side in self.start])

    def plays_as(self, other: RuleSet) -> bool:
        """Whether the two differ in nothing but their names and tokens."""
        return replace(self, name=other.name, tokens=other.tokens) == other

    def looks_every_way_alike(self) -> bool:
        """Whether turning or mirroring the board leaves the directions as they are."""
        return self.directions in (COMPASS, COMPASS[::2], COMPASS[1::2])

    def as_json(self) -> dict[str, Any]:
        in_order = all([*places] == sorted(places) for places in self.tokens)
        return {
            "directions": [*self.directions],
            "legal": self.legal,
            "effect": self.effect,
            "start": [" ".join(side) for side in self.start],
            "tokens": None if in_order else [[*places] for places in self.tokens],
        }


def from_json(name: str, *, tokens: list[list[int]] | None, **parts: Any) -> RuleSet:
    if tokens is None:
        return compose(name, **parts)
    return compose(name, **parts, tokens=lambda move, n: tokens[_N_MOVES.index(n)][move])


def compose(
    name: str,
    *,
    directions: Iterable[str] = COMPASS,
    legal: str | Callable[..., Any] = "run",
    effect: str | Callable[..., Any] = "flip",
    start: Sequence[str | Sequence[str]] = USUAL_START,
    tokens: Callable[[int, int], int] | None = None,
) -> RuleSet:
    chosen = _words(directions)
    for direction in chosen or [None]:
        require_one_of(direction, COMPASS, "direction")
    if not callable(legal):
        require_one_of(legal, engine.LEGAL, "rule for legal squares")
    if not callable(effect):
        require_one_of(effect, engine.EFFECTS, "effect")
    in_order = tuple(direction for direction in COMPASS if direction in chosen)
    places = tuple(_places(tokens, n) for n in _N_MOVES)
    return RuleSet(name, in_order, legal, effect, _start(start), places)


def _words(given: Iterable[Any]) -> list[Any]:
    return given.split() if isinstance(given, str) else [*given]


def _start(given: Sequence[str | Sequence[str]]) -> tuple[tuple[str, ...], ...]:
    sides = [] if isinstance(given, str) else [_words(side) for side in given]
    squares = [square for side in sides for square in side]
    if (
        len(sides) != 2
        or not all(re.fullmatch("[a-h][1-8]", str(square)) for square in squares)
        or not len({*squares}) == len(squares) <= _MOST_DISCS
    ):
        raise ValueError(
            f"start is {given!r}; give Black's squares and then White's, as in {USUAL_START}, "
            f"with no square twice and at most {_MOST_DISCS} in all"
        )
    return tuple(tuple(sorted(side)) for side in sides)


def _places(tokens: Callable[[int, int], int] | None, n: int) -> tuple[int, ...]:
    if tokens is None:
        return tuple(range(n))
    if not callable(tokens):
        raise TypeError(f"tokens takes a function of a move and the number of moves, not {tokens}")
    places = [tokens(move, n) for move in range(n)]
    if not all(isinstance(place, Integral) for place in places) or {*places} != {*range(n)}:
        raise ValueError(f"tokens(move, {n}) must give each whole number from 0 to {n - 1} once")
    return tuple(map(int, places))


BUILT_IN = {
    rules.name: rules
    for rules in (
        compose("classic"),
        compose("nomidflip", effect="flip_ends"),
        compose("delflank", legal="touch", effect="remove", start=("c3 f6", "f3 c6")),
        compose("iago", tokens=lambda move, n: (47 * move + 13) % n),
    )
}
