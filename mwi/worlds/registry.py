"""Worlds by name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from difflib import get_close_matches
from numbers import Real

from mwi.worlds.othello.passless import Passless
from mwi.worlds.othello.variants import EFFECTS
from mwi.worlds.othello.world import SMALL, Othello
from mwi.worlds.poker.world import Holdem

VARIANTS = tuple(EFFECTS)
NAMES = (*VARIANTS, Holdem.name)


def world(name: str) -> Othello | Passless | Holdem:
    """`"holdem"`, or Othello: `"classic"`, `"nomidflip"`, `"delflank"`, `"iago"` or a mixture.

    `"classic+iago"` mixes equally and `"classic:0.9+iago:0.1"` in those proportions. Each takes
    the suffix `-6x6`. `"classic-61"` is Classic in the 61 tokens of Li et al.'s Othello-GPT.
    """
    if not isinstance(name, str):
        raise TypeError(f"a world's name is a string such as 'classic', not {name!r}")
    if name == Passless.name:
        return Passless()
    if name == Holdem.name:
        return Holdem()
    suffix = SMALL if name.endswith(SMALL) else ""
    weights: dict[str, float] = {}
    for part in name.removesuffix(SMALL).split("+"):
        variant, colon, weight = part.partition(":")
        variant = variant.removesuffix(suffix) + suffix
        if variant in weights:
            raise ValueError(f"{name!r} names {variant} twice")
        try:
            weights[variant] = float(weight) if colon else 1.0
        except ValueError:
            raise ValueError(f"{name!r}: the weight {weight!r} is not a number") from None
    return mixture(weights)


def is_only(variant: str, name: str) -> bool:
    """Whether the world `name` is that one variant, on any board."""
    return name.removesuffix(SMALL) == variant.removesuffix(SMALL)


def mixture(weights: Mapping[str, float]) -> Othello:
    """A world that draws each game from one variant, with chances in proportion to `weights`."""
    for name, weight in weights.items():
        if str(name).removesuffix(SMALL) == Holdem.name:
            raise ValueError(f"{Holdem.name} has no board, and mixes with no other world")
        if str(name).removesuffix(SMALL) not in VARIANTS:
            nearest = get_close_matches(str(name).lower(), NAMES, n=1)
            hint = f"did you mean {nearest[0]!r}? " if nearest else ""
            raise ValueError(
                f"unknown world {name!r}; {hint}the worlds are {Holdem.name} and "
                f"{', '.join(VARIANTS)}, "
                f"joined by + for a mixture, with the suffix {SMALL} for the small board"
            )
        if not isinstance(weight, Real) or not 0 <= weight < math.inf:
            raise ValueError(f"{name} has weight {weight!r}; it must be finite and not negative")
    if not any(weights.values()):
        raise ValueError("a mixture needs at least one variant with a positive weight")
    sizes = {6 if name.endswith(SMALL) else 8 for name in weights}
    if len(sizes) > 1:
        raise ValueError(f"cannot mix 8x8 and 6x6 boards: {', '.join(weights)}")
    return Othello({name.removesuffix(SMALL): float(w) for name, w in weights.items()}, sizes.pop())
