"""From a name such as `classic:0.9+iago:0.1-6x6`, or from weights, to an Othello world."""

from __future__ import annotations

import math
from collections.abc import Mapping
from difflib import get_close_matches
from numbers import Real

from mwi.worlds.othello.variants import EFFECTS
from mwi.worlds.othello.world import SMALL, Othello

VARIANTS = tuple(EFFECTS)


def parse(name: str) -> Othello:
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


def mixture(weights: Mapping[str, float]) -> Othello:
    """Make an Othello world that draws each game from one of several variants.

    Nothing in a game's tokens names its variant, so a model has to infer it from the moves.

    Args:
        weights: Each variant's name, with a number to which its chance is proportional. Give every
            name the suffix `-6x6` for the small board.

    Returns:
        A `World`, whose label `posterior` is the exact probability of each variant so far.

    Examples:
        >>> world = mwi.mixture({"classic": 9, "nomidflip": 1})
        >>> world.prior.tolist()
        [0.9, 0.1]

    Guide: [mixtures](worlds.md#mixtures).
    """
    for name, weight in weights.items():
        if str(name).removesuffix(SMALL) not in VARIANTS:
            nearest = get_close_matches(str(name).lower(), VARIANTS, n=1)
            hint = f"did you mean {nearest[0]!r}? " if nearest else ""
            raise ValueError(
                f"unknown world {name!r} for a mixture; {hint}only {', '.join(VARIANTS)} mix, "
                f"with the suffix {SMALL} for the small board"
            )
        if not isinstance(weight, Real) or not 0 <= weight < math.inf:
            raise ValueError(f"{name} has weight {weight!r}; it must be finite and not negative")
    if not any(weights.values()):
        raise ValueError("a mixture needs at least one variant with a positive weight")
    sizes = {6 if name.endswith(SMALL) else 8 for name in weights}
    if len(sizes) > 1:
        raise ValueError(f"cannot mix 8x8 and 6x6 boards: {', '.join(weights)}")
    return Othello({name.removesuffix(SMALL): float(w) for name, w in weights.items()}, sizes.pop())
