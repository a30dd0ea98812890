"""How much of a world's true state a dictionary of features holds, one feature at a time.

Reading units as thresholded classifiers of a board follows Karvonen et al.'s SAE_BoardGameEval.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs, results, stats
from mwi.hooks.core import edits, sites
from mwi.hooks.core.sites import Hookable
from mwi.hooks.features.detectors import THRESHOLDS, Detectors, Encoder
from mwi.hooks.probes.labels import Label, Labelled, Schema
from mwi.hooks.probes.ridge import RidgeFitter
from mwi.results import Panel, Result
from mwi.undo import tool

_MAX_COUNTS = 2**26


@dataclass(frozen=True, eq=False, repr=False)
class DictionaryScore(Result):
    """How much of the true state a dictionary's units hold. `score_dictionary` returns it.

    A *variable* is one class of one feature of the label, such as "d3 is mine".

    Attributes:
        df: For the dictionary, a random one and the supervised probe: how many variables are
            `recovered` by a single unit, those units' mean F1 as `coverage`, and the share of the
            state that is `rebuilt` from the units that are reliable.
        variables: Each variable's best `unit` in the dictionary, its threshold, and its F1 on
            held-out games.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(10)
        >>> score = mwi.score_dictionary(model, games, "board", "neurons", layer=1)
        >>> list(score.variables.columns)
        ['feature', 'class', 'unit', 'side', 'threshold', 'f1']

    Guide: [dictionaries](probes.md#dictionaries).
    """

    df: pd.DataFrame
    variables: pd.DataFrame

    @property
    def caption(self) -> str:
        return (
            f"Of {len(self.variables)} true-or-false variables, on held-out games: how many are "
            "recovered by a single unit, the best units' mean F1 (coverage), and the share of the "
            "state that reliable units rebuild. A random dictionary is the floor, and the probe, "
            "which saw the labels, is the ceiling."
        )

    def _figure(self) -> Panel:
        shares = self.df.copy()
        shares.loc[shares["metric"] == "recovered", ["value", "low", "high"]] /= len(self.variables)
        return results.bars("figure", "Each as a share.", shares, x="metric", by="arm", y="share")


@tool
def score_dictionary(
    model: Hookable,
    games: inputs.Games,
    label: Label,
    dictionary: Any = "neurons",
    *,
    layer: int | None = None,
    site: str = "resid_post",
    variant: str | None = None,
    min_f1: float = 0.9,
    holdout: float = 0.2,
    seed: int = 0,
) -> DictionaryScore:
    """Measure how much of a world's true state the single units of a dictionary hold.

    A *dictionary*, such as a sparse autoencoder, turns an activation into many units. A *variable*
    is one class of one feature of the label, such as "d3 is mine". Each variable's best unit and
    threshold are chosen on some games, and scored on the others. A random dictionary of the same
    size is the floor, and a linear probe, which sees the labels, is the ceiling.

    Args:
        model: Any model that mwi's tools take.
        games: The games, which are split in two.
        label: A label of classes: its name, a `Target`, or a function from `Episodes` to one.
        dictionary: An object with `encode`, such as an SAELens SAE, or with `transform`, such as a
            PCA; a function of `[n, d]` activations; a `[unit, d]` matrix; or `"neurons"`, for the
            site's own axes.
        layer: The layer whose activations the dictionary reads.
        site: The place in that layer.
        variant: In a mixture, label every game by this variant's rules.
        min_f1: The F1 score from which a variable counts as recovered.
        holdout: The share of the games to score on.
        seed: Of the split and of the random dictionary.

    Returns:
        A `DictionaryScore`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(10)
        >>> mwi.score_dictionary(model, games, "board", layer=5).df["arm"].unique().tolist()
        ['random dictionary', 'dictionary', 'probe']

    Guide: [dictionaries](probes.md#dictionaries).
    """
    points, encode = [sites.locate(model, site, layer)], encoder_of(dictionary)
    data = Labelled.of(model, games, label, variant)
    if (schema := data.schema).kind != "classes":
        raise ValueError(f"a dictionary is scored on classes, and this label holds {schema.kind}")
    if not 0 < min_f1 <= 1:
        raise ValueError(f"min_f1 is {min_f1}; it must be above 0 and at most 1")
    fitted, held_out = (data.only(rows) for rows in inputs.split(len(data.rows), holdout, seed))

    def known(task: str) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in fitted.batches(model, points, task):
            acts, truth = batch.cpu().known(schema)
            if len(truth):
                yield acts[0], truth

    arms = _arms(encode, known("finding ranges"), schema, seed)
    for acts, truth in known("choosing units"):
        for arm in arms.values():
            arm.count(acts, truth)
    for arm in arms.values():
        arm.choose()
    for batch in held_out.batches(model, points, "scoring"):
        for arm in arms.values():
            arm.score(batch.cpu())
    tables = {name: arm.table(min_f1) for name, arm in arms.items()}
    return DictionaryScore(stats.stack(tables, "arm"), arms["dictionary"].variables())


def encoder_of(dictionary: Any) -> Encoder:
    if isinstance(dictionary, str):
        if dictionary != "neurons":
            raise ValueError(f"unknown dictionary {dictionary!r}; the only name is 'neurons'")
        return torch.clone
    method = getattr(dictionary, "encode", None) or getattr(dictionary, "transform", dictionary)
    if not callable(method):
        method = partial(_project, edits.finite(dictionary, "the dictionary").cpu().float())

    is_module = isinstance(dictionary, torch.nn.Module)

    def encode(acts: Tensor) -> Tensor:
        like = next(dictionary.parameters(), acts) if is_module else acts
        given = acts.numpy() if hasattr(dictionary, "fit") else acts.to(like)
        units = edits.finite(method(given), "the dictionary's output").cpu().float()
        if units.ndim != 2 or len(units) != len(acts):
            raise ValueError(
                f"the dictionary made {[*acts.shape]} into {[*units.shape]}, not [n, unit]"
            )
        return units

    return encode


def _project(matrix: Float[Tensor, "unit d"], acts: Float[Tensor, "n d"]) -> Tensor:
    if matrix.shape[1:] != acts.shape[1:]:
        raise ValueError(
            f"the dictionary has shape {[*matrix.shape]}; give [unit, {acts.shape[1]}]"
        )
    return acts @ matrix.T


def _arms(
    encode: Encoder, known: Iterator[tuple[Tensor, Tensor]], schema: Schema, seed: int
) -> dict[str, Detectors]:
    ridge, encoders, ranges = None, [encode], torch.empty(0)
    for acts, truth in known:
        if ridge is None:
            n_units, ridge = encode(acts).shape[1], RidgeFitter(1, acts.shape[1], truth.shape[1])
            if n_units * THRESHOLDS * truth.shape[1] > _MAX_COUNTS:
                raise ValueError(
                    f"{n_units:,} units by {truth.shape[1]:,} variables is over the limit of "
                    f"{_MAX_COUNTS // THRESHOLDS:,} pairs"
                )
            # Not torch's generator: with a model's own seed it would draw that model's embedding.
            noise = np.random.default_rng(seed).standard_normal(
                (n_units, acts.shape[1]), np.float32
            )
            encoders.append(partial(_project, torch.from_numpy(noise)))
        ridge.update(acts[None], truth)
        seen = torch.cat([ranges, torch.stack([each(acts) for each in encoders])], 1)
        ranges = torch.stack(seen.aminmax(dim=1), 1)
    if ridge is None:
        raise ValueError("nothing to fit: the label is masked at every position")
    (weight,), (bias,) = ridge.solve(1.0)
    unit_range = torch.zeros_like(bias), torch.ones_like(bias)
    return {
        "random dictionary": Detectors(schema, encoders[1], *ranges[1]),
        "dictionary": Detectors(schema, encode, *ranges[0]),
        "probe": Detectors(schema, lambda acts: acts @ weight + bias, *unit_range),
    }
