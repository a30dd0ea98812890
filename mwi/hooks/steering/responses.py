"""A metric under an edit, beside the same edit along a random direction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable, point_of
from mwi.hooks.core import edits
from mwi.hooks.core.metrics import Metric, MetricFunction, count_aloud
from mwi.hooks.probes.probe import Choice, Probe
from mwi.hooks.steering.directions import direction_at, steer
from mwi.hooks.steering.interventions import run_arms, towards
from mwi.inputs import positions, prompts
from mwi.inputs.positions import Positions
from mwi.results import Panel, Result


@dataclass(frozen=True, eq=False, repr=False)
class Response(Result):
    """A metric under an edit, beside its controls. `dose_response` and `cross_probe` return it.

    Attributes:
        df: The metric for each `arm`, which is the condition, and for each `strength` if there are
            several. It has intervals where the metric gives a value for each game.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(2)
        >>> steering = {"direction": torch.ones(256), "layer": 5, "strengths": [0, 1]}
        >>> response = mwi.dose_response(model, games, lambda logits: logits[:, -1, 9], **steering)
        >>> response.df["arm"].unique().tolist()
        ['direction', 'random direction']

    Guide: [steering](steering.md).
    """

    df: pd.DataFrame

    @property
    def caption(self) -> str:
        return (
            "The metric's mean over games under each edit, which the column arm names. The random "
            "direction is a control of the same length as the real one."
        )

    def _figure(self) -> Panel:
        x, draw = ("strength", results.curves) if "strength" in self.df else ("edit", results.bars)
        return draw("figure", self.caption, self.df.assign(edit=""), x=x, by="arm", y="metric")


@tool
def dose_response(
    model: Hookable,
    games: inputs.Games,
    metric: MetricFunction,
    *,
    direction: Tensor | ArrayLike,
    strengths: ArrayLike = (-4, -2, -1, 0, 1, 2, 4),
    layer: int | None = None,
    head: int | None = None,
    site: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Response:
    """Measure a metric while steering at several strengths, beside a random direction as a control.

    Args:
        model: Any model that mwi's tools take.
        games: Games or prompts, in any form that `prompts` takes.
        metric: A function from logits to a number for each game, as for `patch`.
        direction: The vector to steer along, or one for each game.
        strengths: The factors on it to try.
        layer: The layer to steer, counted from 0.
        head: The head to steer, if any.
        site: The place in that layer, as for `steer`.
        seed: Of the control, which gives each game a random direction of the same length.
        **options: The other options of `steer`, which are `pos` and `mode`.

    Returns:
        A `Response`.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> steering = {"direction": probe.direction(4, feature="b2", to="yours"), "layer": 4}
        >>> metric = mwi.logit_difference(model, "b3", "a1")
        >>> len(mwi.dose_response(model, ["c2 b2"], metric, strengths=[0, 10], **steering).df)
        4

    Guide: [steering](steering.md).
    """
    doses = edits.finite(strengths, "strengths").flatten().tolist()
    text = prompts.whole(model, games)
    vector = direction_at(model, point_of(model, site, layer, head), head, direction).vector[:, 0]
    noise = np.random.default_rng(seed).standard_normal((len(text), vector.shape[1]))
    random = F.normalize(torch.from_numpy(noise), dim=1) * vector.detach().cpu().norm(
        dim=1, keepdim=True
    )
    arms = {"direction": direction, "random direction": random}

    values, place = [], {"layer": layer, "head": head, "site": site, **options}
    measure = Metric(model, text, metric)
    measure.baseline(map(measure.output, measure.batches))
    for along in arms.values():
        for dose in doses:
            with steer(model, direction=along, strength=dose, **place):
                values.append(measure.measure())
    return _response(values, {"arm": [*arms], "strength": doses})


@tool
def cross_probe(
    model: Hookable,
    games: inputs.Games,
    metric: MetricFunction,
    *,
    matched: Probe,
    cross: Probe,
    rotation: Tensor | ArrayLike | None = None,
    feature: Choice | None = None,
    to: Choice | ArrayLike,
    pos: Positions = None,
    layers: Iterable[int] | None = None,
    strength: float | None = None,
    seed: int = 0,
) -> Response:
    """Test whether two probes read the same representation, by making the same edit with each.

    It runs `intervene` with the model's own probe, with the other, and with a random direction as
    long as the first one's edit. If the other probe moves the metric as far, its directions work
    here.

    Args:
        model: Any model that mwi's tools take.
        games: Games or prompts, in any form that `prompts` takes.
        metric: A function from logits to a number for each game, as for `patch`.
        matched: The probe that was fitted on this model and on games like these.
        cross: A probe of the same label, fitted on another model or on other games.
        rotation: A matrix from the space of `cross` to this model's, as `align` finds. With it,
            that probe is also tried after the rotation.
        feature: The feature to change, as for `intervene`.
        to: The class or the number that it should read.
        pos: The [positions](hooks.md#positions) to change. The default is each game's last.
        layers: The layers to change. The default is all of them.
        strength: As for `intervene`.
        seed: Of the random direction.

    Returns:
        A `Response`.

    Examples:
        >>> model, own = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> other = mwi.load_probe("classic+nomidflip-6x6", "board")
        >>> edit = {"matched": own, "cross": other, "feature": "b2", "to": "empty"}
        >>> metric = mwi.logit_difference(model, "b2", "a1")
        >>> mwi.cross_probe(model, "c2 b2", metric, **edit).df["arm"].tolist()
        ['no edit', 'random direction', 'matched probe', 'cross probe']

    Guide: [cross-probe interventions](steering.md#cross-probe-interventions).
    """
    others = {"cross probe": cross}
    if rotation is not None:
        others = others if cross._width == matched._width else {}
        others["aligned cross probe"] = cross.rotated(rotation)
    check_comparable(model, matched, others)
    probes = {"matched probe": matched, **others}
    shifts = {name: towards(probe, feature, to, strength) for name, probe in probes.items()}
    measure = Metric(model, text := prompts.whole(model, games), metric)
    positions.refuse_one_for_each(pos, len(text))
    where = text.last() if pos is None else positions.in_text(pos, text)
    chosen, rng = None if layers is None else list(layers), np.random.default_rng(seed)
    by_batch = [
        run_arms(model, partial(measure.output, batch), matched.site, shifts, where, chosen, rng)
        for batch in measure.batches
    ]
    measure.baseline(arms["no edit"] for arms in by_batch)
    values = [measure(arms[arm] for arms in by_batch) for arm in by_batch[0]]
    return _response(values, {"arm": [*by_batch[0]]})


def _response(values: list[Tensor], axes: dict[str, Any]) -> Response:
    count_aloud(by_game := torch.stack(values, 1))
    return Response(stats.plain_means(by_game.numpy(), axes))


def check_comparable(model: Hookable, matched: Probe, others: Mapping[str, Probe]) -> None:
    matched._check(model)
    for name, probe in others.items():
        probe.crossed()._check(model)
        if (probe.site, probe._schema) != (matched.site, matched._schema):
            raise ValueError(f"the {name}, {probe}, reads another site or label than {matched}")
