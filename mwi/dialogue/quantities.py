"""What a sentence can set in a state, and to what.

A *quantity* is a number that is measured on an observation: one of its named entries, or something
that follows from them, such as the height of a chain's tip. A *wish* asks for a quantity to be on
one side of its centre, or of some size, or both; or to be a number.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Rows = Float[np.ndarray, "*batch n"]
Values = Float[np.ndarray, "*batch"]

SIZES = ("zero", "small", "medium", "large")
"""How far from its centre a quantity is, on either side."""


class Wish(NamedTuple):
    side: int = 0
    """-1 is below the quantity's centre and 1 is above it. 0 leaves that open."""
    size: str | None = None
    number: float | None = None
    beyond: int = 0
    """1 asks for more than `number` and -1 for less, in place of that number itself."""


class Wording(NamedTuple):
    """How wishes are put into words. A side takes the place of the `{}` in a size."""

    sides: tuple[str, str, str]
    """Below the centre, on either side of it, and above it."""
    sizes: tuple[str, str, str, str] = ("zero", "slightly {}", "moderately {}", "very {}")
    any_size: str = "{}"


@dataclass(frozen=True)
class Quantity:
    measure: Callable[[Rows], Values]
    cuts: tuple[float, float, float, float]
    """The distance from the centre at which each of `SIZES` ends."""
    wording: Wording
    centre: float = 0.0
    below: float = 1.0
    """Below the centre, the cuts are this many times as wide."""
    unit: str = ""
    """`"rad"`, `"rad/s"` or `"m"`, if other units can be converted into it."""
    is_rate: bool = False
    signed: bool = True
    """False for a distance or a speed, which has no sides."""

    def offset(self, seen: Rows) -> Values:
        """From the centre, in the units of `cuts`."""
        offset = self.measure(seen) - self.centre
        return np.where(offset < 0, offset / self.below, offset)

    def band(self, size: str | None) -> tuple[float, float]:
        """The distances from the centre that have this size. With none, all but those of zero."""
        if size is None:
            return self.cuts[0], self.cuts[-1]
        index = SIZES.index(size)
        return (0, *self.cuts)[index], self.cuts[index]

    def found(self, seen: Rows) -> Wish:
        """The side and the size that the quantity has in one observation."""
        offset = float(self.offset(seen))
        size = SIZES[np.searchsorted(self.cuts[:-1], abs(offset))]
        return Wish(0 if size == "zero" else int(math.copysign(1, offset)), size)

    def worded(self, wish: Wish) -> str:
        if wish.number is not None:
            return f"{('', 'over ', 'under ')[wish.beyond]}{wish.number:.4g}"
        sides, sizes, any_size = self.wording
        size = any_size if wish.size is None else sizes[SIZES.index(wish.size)]
        return " ".join(size.format(sides[wish.side + 1]).split())

    def choices(self) -> dict[str, Wish]:
        """Every wish but a number, by its words."""
        sides = (-1, 1, 0) if self.signed else (0,)
        wishes = [Wish(side, size) for side in sides for size in (None, *SIZES[1:]) if side or size]
        return {self.worded(wish): wish for wish in [Wish(0, "zero"), *wishes]}
