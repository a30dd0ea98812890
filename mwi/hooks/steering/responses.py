"""A metric under an edit, beside the same edit along a random direction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs, results, stats
from mwi.hooks.core import edits
from mwi.hooks.core.edits import Positions
from mwi.hooks.core.metrics import Metric, MetricFunction
from mwi.hooks.core.sites import Hookable, point_of
from mwi.hooks.probes.probe import Choice, Probe
from mwi.hooks.steering.directions import direction_at, steer
from mwi.hooks.steering.interventions import run_arms, towards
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


@torch.no_grad()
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
    """`steer` at each strength, and with a random direction of the same length for each game."""
    doses = edits.finite(strengths, "strengths").flatten().tolist()
    tokens, mask = inputs.prompts(model, games)
    vector = direction_at(model, point_of(model, site, layer, head), head, direction).vector[:, 0]
    noise = np.random.default_rng(seed).standard_normal((len(tokens), vector.shape[1]))
    random = F.normalize(torch.from_numpy(noise), dim=1) * vector.cpu().norm(dim=1, keepdim=True)
    arms = {"direction": direction, "random direction": random}

    values, place = [], {"layer": layer, "head": head, "site": site, **options}
    with inputs.without_dropout(model):
        measure = Metric(metric, mask, [model(tokens)])
        for along in arms.values():
            for dose in doses:
                with steer(model, direction=along, strength=dose, **place):
                    values.append(measure(model(tokens)))
    return Response(
        stats.means(torch.stack(values, 1).numpy(), {"arm": [*arms], "strength": doses})
    )


@torch.no_grad()
def cross_probe(
    model: Hookable,
    games: inputs.Games,
    metric: MetricFunction,
    *,
    matched: Probe,
    cross: Probe,
    rotation: Tensor | ArrayLike | None = None,
    feature: Choice | None = None,
    to: Choice | float,
    pos: Positions = None,
    layers: Iterable[int] | None = None,
    strength: float | None = None,
    seed: int = 0,
) -> Response:
    """One `intervene`, driven by the model's own probe, by another, and by a random direction.

    With `rotation`, from the other probe's space to this model's, that probe also runs aligned.
    `pos` is each game's last by default.
    """
    others = {"cross probe": cross}
    if rotation is not None:
        others = others if cross._width == matched._width else {}
        others["aligned cross probe"] = cross.rotated(rotation)
    check_comparable(model, matched, others)
    probes = {"matched probe": matched, **others}
    shifts = {name: towards(probe, feature, to, strength) for name, probe in probes.items()}
    tokens, mask = inputs.prompts(model, games)
    where = mask.sum(1) - 1 if pos is None else pos
    chosen = None if layers is None else list(layers)
    with inputs.without_dropout(model):
        rng = np.random.default_rng(seed)
        arms = run_arms(model, tokens, matched.site, shifts, where, chosen, rng)
        measure = Metric(metric, mask, [arms["no edit"]])
        values = torch.stack([measure(logits) for logits in arms.values()], 1)
    return Response(stats.means(values.numpy(), {"arm": [*arms]}))


def check_comparable(model: Hookable, matched: Probe, others: Mapping[str, Probe]) -> None:
    for name, probe in {"matched probe": matched, **others}.items():
        probe._check(model, expect_same=False)
        if (probe.site, probe._schema) != (matched.site, matched._schema):
            raise ValueError(f"the {name}, {probe}, reads another site or label than {matched}")
