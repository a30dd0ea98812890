"""Rewriting what a model represents, along a probe's directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import edits
from mwi.hooks.probes.probe import Choice, Probe
from mwi.inputs.positions import Positions

STRENGTH = 1.5  # the best on average over the shipped models: scripts/tune_strength.py

Shift = Callable[[Float[Tensor, "game pos d"], int], Float[Tensor, "game pos d"]]
"""From activations and their layer, to what is added to them."""


@contextmanager
def intervene(
    model: Hookable,
    probe: Probe,
    *,
    feature: Choice | None = None,
    to: Choice | float,
    pos: Positions = -1,
    layers: Iterable[int] | None = None,
    strength: float | None = None,
) -> Iterator[None]:
    """Inside a `with` block, make a model represent another value of what a probe reads.

    Each layer's activation gets the smallest change after which the probe reads `to`. If the
    model's output then follows, the model uses that representation.

    Args:
        model: Any model that mwi's tools take.
        probe: A linear or logistic `Probe` of this model's shape.
        feature: Which of the label's features to change, such as the square `"d3"`, by name or
            index. A list gives one for each game.
        to: The class or the number that it should read, or one for each game.
        pos: The [positions](hooks.md#positions) to change. The default is each game's last. A flat
            list here has one position for each game.
        layers: The layers to change. The default is all of them.
        strength: At 1 the probe reads exactly `to`, which is the default for numbers. For classes
            the default is 1.5, as the model also reads earlier positions that were not changed.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> with mwi.intervene(model, probe, feature="a1", to="mine"):
        ...     guesses = probe.predict(model, "c2 b2")  # layer, game, position, square
        >>> [probe.names[guess] for guess in guesses[5, 0, :, 0]]
        ['empty', 'mine']

    Guide: [interventions](steering.md#interventions).
    """
    probe._check(model, expect_same=False)
    with shifted(model, probe.site, towards(probe, feature, to, strength), pos, layers):
        yield


def towards(
    probe: Probe, feature: Choice | None, to: Choice | float, strength: float | None
) -> Shift:
    numbers = probe.predicts == "numbers"
    strength = (1 if numbers else STRENGTH) if strength is None else strength
    if not math.isfinite(strength):
        raise ValueError(f"strength is {strength}; it must be finite")
    features, classes = probe._choose(feature, cast(Choice, to))
    if numbers:
        mean = probe.mean.reshape(-1, 1)[features]
        wanted = mean + strength * (edits.finite(to, "to").cpu().reshape(-1, 1) - mean)
    else:
        wanted = strength * F.one_hot(classes, probe._seen.shape[1])
    if probe.margin is not None:
        wanted = wanted * probe.margin[:, None, None]

    rows = probe._rows(features).mT
    goal = wanted - probe.bias.reshape(-1, *probe._seen.shape)[:, features].double()
    centring = probe._centring()[features]
    goal = einsum(goal, centring, "layer game c, game c k -> layer game k")[:, :, None]
    inverse = torch.linalg.pinv(rows, rtol=1e-6)

    def shift(acts: Float[Tensor, "game pos d"], layer: int) -> Float[Tensor, "game pos d"]:
        probe._require_shape(len(rows), acts.shape[2])
        wanted, read, write = (
            edits.own_rows(x[layer], acts, "edits") for x in (goal, rows, inverse)
        )
        return (wanted - acts @ read) @ write

    return shift


@contextmanager
def shifted(
    model: Hookable, site: str, shift: Shift, pos: Positions, layers: Iterable[int] | None = None
) -> Iterator[None]:
    """Add `shift` to the activations at `site`, inside the block."""
    points = sites.resolve(model, site)
    chosen = list(range(len(points)) if layers is None else layers)
    if not chosen or not all(0 <= layer < len(points) for layer in chosen):
        raise ValueError(f"layers are {chosen}; name one or more from 0 to {len(points) - 1}")

    def change(layer: int, acts: Tensor) -> Tensor:
        return acts + shift(acts, layer)

    changes = {points[layer]: partial(change, layer) for layer in chosen}
    with edits.changed(model, changes, pos, one_each=True):
        yield


def run_arms(
    model: Hookable,
    output: Callable[[], Tensor],
    site: str,
    shifts: Mapping[str, Shift],
    pos: Positions,
    layers: Sequence[int] | None,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """The `output` with no edit, with a random direction as long as the first shift, and each."""
    (name, first), *others = shifts.items()
    lengths: dict[int, Tensor] = {}
    noise: list[Tensor] = []

    def measured(acts: Tensor, layer: int) -> Tensor:
        shift = first(acts, layer)
        lengths[layer] = shift.norm(dim=-1, keepdim=True)
        return shift

    def random(acts: Tensor, layer: int) -> Tensor:
        if not noise:  # one direction for all layers, as a probe's rows are alike across them
            noise.append(torch.from_numpy(rng.standard_normal(acts[:, :1].shape, np.float32)))
        return F.normalize(noise[0], dim=-1).to(acts) * lengths[layer]

    def run(shift: Shift) -> Tensor:
        with shifted(model, site, shift, pos, layers):
            return output()

    edited = {name: run(measured), **{other: run(shift) for other, shift in others}}
    control = run(random)
    return {"no edit": output(), "random direction": control, **edited}
