"""From wishes to an observation that grants them.

1. Each wish becomes a band that its quantity must lie in, and an aim inside that band.
2. Least squares finds the state that keeps to the bands first, comes near the aims second, and is
   otherwise like an ordinary state. It starts from the best few of many random states.
3. Wishes are added one at a time. One that cannot hold with those before it is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

from mwi.dialogue.quantities import Quantity, Rows, Values, Wish
from mwi.dialogue.scenes import Scene

_CANDIDATES, _STARTS = 2000, 4
_BAND_WEIGHT, _AIM_WEIGHT, _USUAL_WEIGHT = 100.0, 1.0, 0.02
_TOLERANCE = 1e-3
"""How far outside its band a quantity may end, as a share of its last cut."""


class Design(NamedTuple):
    seen: Float[np.ndarray, " n"]
    granted: dict[str, Wish]
    refused: dict[str, Wish]


def design(scene: Scene, wishes: Mapping[str, Wish], seed: int) -> Design:
    """An observation that grants as many of `wishes` as can hold. The earlier ones come first."""
    if (seen := _solved(scene, wishes, seed)) is not None:
        return Design(seen, dict(wishes), {})
    granted, refused, seen = dict[str, Wish](), {}, _solved(scene, {}, seed)
    for name, wish in wishes.items():
        if (found := _solved(scene, granted | {name: wish}, seed)) is None:
            refused[name] = wish
        else:
            granted[name], seen = wish, found
    assert seen is not None
    return Design(seen, granted, refused)


def other_way(scene: Scene, seen: Rows, seed: int) -> Rows:
    """The mirror image of an observation, or else a like one with left and right exchanged."""
    if scene.symmetric:
        return scene.observed(-scene.state(seen))
    wishes = {}
    for name in (name for names in scene.told.values() for name in names):
        quantity = scene.quantities[name]
        side, size, *_ = quantity.found(seen)
        if not quantity.signed:
            wishes[name] = Wish(0, size)
        elif side or quantity.is_rate:
            wishes[name] = Wish(-side, size)
        else:
            wishes[name] = Wish(-1 if quantity.offset(seen) > 0 else 1, "small")
    return design(scene, wishes, seed).seen


def _solved(scene: Scene, wishes: Mapping[str, Wish], seed: int) -> Rows | None:
    rng, (low, high) = np.random.default_rng(seed), scene.limits.astype(float)
    usual, rest = np.split(rng.choice(scene.usual).astype(float), [len(low)])
    usual, aims = usual.clip(low, high), _aims(scene, wishes, rng)

    def whole(free: Rows) -> Rows:
        return np.concatenate([free, np.broadcast_to(rest, (*free.shape[:-1], len(rest)))], -1)

    def outside(free: Rows) -> Rows:
        seen = scene.observed(whole(free))
        bands = [_outside(scene.quantities[name], wish, seen) for name, wish in wishes.items()]
        return np.stack([scene.blocked(whole(free)), *bands], -1)

    def residuals(free: Rows) -> Rows:
        seen = scene.observed(whole(free))
        misses = [
            _miss(scene.quantities[name], *aim, seen)[..., None] for name, aim in aims.items()
        ]
        strangeness = _USUAL_WEIGHT * (free - usual) / (high - low)
        return np.concatenate([_BAND_WEIGHT * outside(free), *misses, strangeness], -1)

    anywhere = rng.uniform(low, high, (_CANDIDATES, len(low)))
    moved = rng.random(anywhere.shape) ** 2 * (rng.random(anywhere.shape) < 0.5)
    candidates = usual + moved * (anywhere - usual)
    candidates[::2] = np.where(moved[::2] > 0, anywhere[::2], usual)
    starts = candidates[np.square(residuals(candidates)).sum(1).argsort()[:_STARTS]]
    fits = [
        least_squares(residuals, start, bounds=(low, high), x_scale=high - low, max_nfev=60)
        for start in starts
    ]
    best = min(fits, key=lambda fit: fit.cost).x
    return scene.observed(whole(best)) if abs(outside(best)).max() < _TOLERANCE else None


def _outside(quantity: Quantity, wish: Wish, seen: Rows) -> Values:
    """How far the quantity is from the band that `wish` allows."""
    if wish.number is None:
        offset = quantity.offset(seen)
        value, band = wish.side * offset if wish.side else abs(offset), quantity.band(wish.size)
    else:
        # "More than" a number is clearly more, and not the number itself.
        value, margin = quantity.measure(seen), max(abs(wish.number) / 10, quantity.cuts[0] / 2)
        near, far = (wish.number + wish.beyond * times * margin for times in (1, 4))
        band = min(near, far), max(near, far)
    return (value - np.clip(value, *band)) / quantity.cuts[-1]


def _miss(quantity: Quantity, side: int, distance: float, seen: Rows) -> Values:
    offset = quantity.offset(seen)
    return _AIM_WEIGHT * ((side * offset if side else abs(offset)) - distance) / quantity.cuts[-1]


def _aims(
    scene: Scene, wishes: Mapping[str, Wish], rng: np.random.Generator
) -> dict[str, tuple[int, float]]:
    """The side, and the distance from the centre, at which each wish is granted most clearly."""
    levels = {name: wish for name, wish in wishes.items() if wish.number is None}
    sides = {name: wish.side or int(np.sign(wish.number or 0)) for name, wish in wishes.items()}
    for place, rate in scene.together:
        if any(wishes[name].size != "zero" for name in (place, rate) if name in wishes):
            side = sides.get(place) or sides.get(rate) or int(rng.choice([-1, 1]))
            for name in (place, rate):
                sides[name] = sides.get(name) or side
                if name not in wishes:
                    levels[name] = Wish(size="small")
    aims = {}
    for name, wish in levels.items():
        quantity, side = scene.quantities[name], sides[name]
        low, high = quantity.band(wish.size)
        if wish.size is None:
            distance = quantity.cuts[2] * rng.uniform(0.8, 0.95)
        elif wish.size == "zero":
            distance = 0.0
        else:
            distance = low + (high - low) * rng.uniform(0.4, 0.7)
        if quantity.is_rate and quantity.signed and not side:
            side = -1 if wish.size == "small" else 1  # so "low" is below "high" in either sense
        aims[name] = side, distance
    return aims
