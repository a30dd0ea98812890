"""Rewriting what a model represents, until a probe reads another value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import edits
from mwi.hooks.probes.probe import Choice, Probe
from mwi.inputs.positions import Positions, refuse_one_for_each
from mwi.worlds.base import as_array

STRENGTH = 1.5  # the best on average over the shipped models: scripts/tune_strength.py
_LEAST_CHANCE = 0.01  # of a uniform one. No finite logit gives a chance of 0

Shift = Callable[[Float[Tensor, "game pos d"], int], Float[Tensor, "game pos d"]]
"""From activations and their layer, to what is added to them."""


@contextmanager
def intervene(
    model: Hookable,
    probe: Probe,
    *,
    feature: Choice | None = None,
    to: Choice | ArrayLike,
    pos: Positions = -1,
    layers: Iterable[int] | None = None,
    strength: float | None = None,
) -> Iterator[None]:
    """Inside a `with` block, make a model represent another value of what a probe reads.

    Each layer's activation is moved until the probe reads `to`. If the model's output then follows,
    the model uses that representation. A class is set by the shortest such move, which lies along
    the probe's weights. For numbers and distributions, that would change little but the reading, so
    the activation first moves along the probe's `pattern`: the way in which it varies with them.

    Args:
        model: Any model that mwi's tools take.
        probe: A linear or logistic `Probe` of this model, or `probe.crossed()` of another.
        feature: Which of the label's features to change, such as the square `"d3"`, by name or
            index. A list gives one for each game.
        to: The class or the number that it should read, or one for each game. A distribution, and
            numbers with no `feature` named, also take a whole vector, or one for each game.
        pos: The [positions](hooks.md#positions) to change. The default is each game's last.
        layers: The layers to change. The default is all of them.
        strength: At 1 the probe reads exactly `to`, which is the default for numbers and
            distributions. For classes the default is 1.5, as the model also reads earlier positions
            that were not changed.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> with mwi.intervene(model, probe, feature="a1", to="mine"):
        ...     guesses = probe.predict(model, "c2 b2")  # layer, game, position, square
        >>> [probe.names[guess] for guess in guesses[5, 0, :, 0]]
        ['empty', 'mine']

    Guide: [interventions](steering.md#interventions).
    """
    probe._check(model)
    with shifted(model, probe.site, towards(probe, feature, to, strength), pos, layers):
        yield


def towards(probe: Probe, feature: Choice | None, to: Any, strength: float | None) -> Shift:
    """The move along the pattern, if the label has one, and then what is left along the weights."""
    classes = probe.predicts == "classes"
    strength = (STRENGTH if classes else 1) if strength is None else strength
    if not math.isfinite(strength):
        raise ValueError(f"strength is {strength}; it must be finite")
    probe._require_directions()
    if not classes and probe.pattern is None:
        raise ValueError(
            f"{probe} has no pattern, so a move would change its reading and hardly the model; fit "
            "it again with mwi.train_probe or mwi.fit_probe"
        )
    features, wanted = _wanted(probe, feature, to, strength)
    centring = probe._centring()[features]
    in_logits = probe.kind == "logistic" and not classes
    goal = wanted.clamp(min=_LEAST_CHANCE / wanted.shape[2]).log() if in_logits else wanted

    def chosen(values: Tensor) -> Float[Tensor, "layer game d score"]:
        """Only differences between the scores of a feature's classes count."""
        by_feature = values.reshape(*values.shape[:2], *probe._seen.shape)[:, :, features].double()
        return einsum(by_feature, centring, "l d g f c, g f c k -> l g d f k").flatten(3)

    goal = einsum(goal, centring, "g f c, g f c k -> g f k").flatten(1)[:, None]
    weights, biases = chosen(probe.weight), chosen(probe.bias[:, None])
    shortest = torch.linalg.pinv(weights, rtol=1e-6)
    patterns = None if probe.pattern is None else chosen(probe.pattern).mT

    def shift(acts: Float[Tensor, "game pos d"], layer: int) -> Float[Tensor, "game pos d"]:
        probe._require_shape(len(weights), acts.shape[2])
        if _is_one_hot(probe, to) and len(to) == edits.n_games(acts):
            raise ValueError(
                f"to={to} could be one distribution or an outcome for each game; write floats for "
                "the first, and the outcomes' names for the second"
            )
        own = partial(edits.own_rows, acts=acts, what="edits")
        scores = acts @ own(weights[layer]) + own(biases[layer])
        left = own(goal) * _lead(probe, acts, layer) - scores
        if patterns is None:
            return left @ own(shortest[layer])
        gap = own(wanted) - scores.softmax(2) if in_logits else left
        move = gap @ own(patterns[layer])
        return move + (left - move @ own(weights[layer])) @ own(shortest[layer])

    return shift


def _wanted(
    probe: Probe, feature: Choice | None, to: Any, strength: float
) -> tuple[Int[Tensor, "#game feature"], Float[Tensor, "#game feature class"]]:
    """The features that change, and what the probe should read of them."""
    (n_features, n_classes), given = probe._seen.shape, as_array(to)
    mean = probe.mean.reshape(n_features, n_classes).nan_to_num()
    if probe.predicts == "numbers":
        whole = feature is None and n_features > 1 and given.ndim > 0
        features = torch.arange(n_features)[None] if whole else probe._features(feature)[:, None]
        values = _vectors(given, probe.mean.shape if whole else (), "number")[..., None]
    elif probe.predicts == "distributions" and (
        given.dtype.kind == "f" or given.ndim > 1 or _is_one_hot(probe, to)
    ):
        features = probe._features(feature)[:, None]
        values = _vectors(given, (n_classes,), "outcome")[:, None]
        if (values < 0).any() or (abs(values.sum(2) - 1) > 1e-2).any():
            raise ValueError("to is no distribution, which sums to 1 with no part negative")
    else:
        features, classes = (x[:, None] for x in probe._choose(feature, to))
        values = F.one_hot(classes, n_classes).double()
    if len({len(features), len(values)} - {1}) > 1:
        raise ValueError(f"{len(features)} features do not pair with {len(values)} values of to")
    if probe.predicts == "classes":
        return features, strength * values
    return features, mean[features] + strength * (values - mean[features])


def _vectors(given: np.ndarray, shape: tuple[int, ...], what: str) -> Float[Tensor, "#game entry"]:
    if given.dtype.kind not in "biuf" or shape not in (given.shape, given.shape[1:]):
        wanted = f"{[*shape]} values, one for each {what}" if shape else "a number"
        raise ValueError(
            f"to holds {given.dtype} in the shape {[*given.shape]}; give {wanted}, or that for "
            "each game"
        )
    return edits.finite(given, "to").double().reshape(-1, math.prod(shape))


def _is_one_hot(probe: Probe, to: Any) -> bool:
    """Whether `to` is a certain outcome that is written in whole numbers, such as [1, 0, 0]."""
    given = as_array(to)
    fits = probe.predicts == "distributions" and given.shape == probe.mean.shape[-1:]
    return fits and given.dtype.kind in "iu" and given.min() >= 0 and given.sum() == 1


def _lead(probe: Probe, acts: Float[Tensor, "game pos d"], layer: int) -> Tensor | float:
    """How far a class's score usually leads: 1 in ridge regression, and otherwise in logits."""
    if (probe.predicts, probe.kind) != ("classes", "logistic"):
        return 1
    if probe.margin is not None:
        return float(probe.margin[layer])
    best = probe._scores(acts[None], slice(layer, layer + 1))[0].topk(2).values
    return -best.diff().flatten(2).mean(2, keepdim=True)


@contextmanager
def shifted(
    model: Hookable, site: str, shift: Shift, pos: Positions, layers: Iterable[int] | None = None
) -> Iterator[None]:
    """Add `shift` to the activations at `site`, inside the block."""
    points = sites.resolve(model, site)
    chosen = sites.chosen_layers(points, layers)

    def change(layer: int, acts: Tensor) -> Tensor:
        refuse_one_for_each(pos, edits.n_games(acts))
        return acts + shift(acts, layer)

    changes = {points[layer]: partial(change, layer) for layer in chosen}
    with edits.changed(model, changes, pos):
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
