"""How much of a world's true state a dictionary of features holds, one feature at a time.

Reading units as thresholded classifiers of a board follows Karvonen et al.'s SAE_BoardGameEval.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs, results, stats
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.dictionaries import Dictionary
from mwi.hooks.features import karvonen, splicing
from mwi.hooks.features.detectors import Detectors, require_room
from mwi.hooks.features.encoders import ByToken, Encoder, constant, random_directions
from mwi.hooks.probes.labels import Label, Labelled, Schema
from mwi.hooks.probes.ridge import RidgeFitter
from mwi.results import Panel, Result

Tables = tuple[dict[str, pd.DataFrame], pd.DataFrame]
"""The measures of each arm, and the dictionary's best unit for each variable."""
_MEANINGS = {
    "mwi": "on held-out games: how many are recovered by a single unit, the best units' mean F1 "
    "(coverage), and the share of the state that reliable units rebuild",
    "karvonen": "by the protocol of Karvonen et al.: the best units' mean F1 (coverage), and the "
    "F1 of the state that reliable units assert in other games (reconstruction)",
}


@dataclass(frozen=True, eq=False, repr=False)
class DictionaryScore(Result):
    """How much of the true state a dictionary's units hold. `score_dictionary` returns it.

    A *variable* is one class of one feature of the label, such as "d3 is mine".

    Attributes:
        df: For the dictionary, two floors and the supervised probe: how many variables are
            `recovered` by a single unit, those units' mean F1 as `coverage`, and the share of the
            state that is `rebuilt` from the units that are reliable. Karvonen's protocol has
            `coverage` and `reconstruction`. The dictionary also has its `l0` and, if it decodes,
            its `explained_variance` and the model's `spliced_loss`.
        variables: Each variable's best `unit` in the dictionary, its threshold, and its F1.
        protocol: How it was scored.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(10)
        >>> score = mwi.score_dictionary(model, games, "board", "neurons", layer=1)
        >>> list(score.variables.columns)
        ['feature', 'class', 'unit', 'side', 'threshold', 'f1']

    Guide: [dictionaries](dictionaries.md).
    """

    df: pd.DataFrame
    variables: pd.DataFrame
    protocol: str = "mwi"

    @property
    def caption(self) -> str:
        if self.variables.empty:
            return (
                "The games are all copies of one, so none is held out and nothing is scored "
                "against the label. l0 is the number of units that are active at a token."
            )
        return (
            f"Of {len(self.variables)} true-or-false variables, {_MEANINGS[self.protocol]}. A "
            "random dictionary and a constant one are floors, and the probe, which saw the labels, "
            "is the ceiling. l0 is the number of units that are active at a token."
        )

    def _figure(self) -> Panel:
        if self.variables.empty:
            return results.bars("figure", self.caption, self.df, x="metric", by="arm", y="value")
        scored = self.df.loc[self.df["arm"] == "probe", "metric"]
        shares = self.df[self.df["metric"].isin(scored)].copy()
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
    groups: ArrayLike | None = None,
    seed: int = 0,
    protocol: str = "mwi",
) -> DictionaryScore:
    """Measure how much of a world's true state the single units of a dictionary hold.

    A *dictionary*, such as a sparse autoencoder, turns an activation into many units. A *variable*
    is one class of one feature of the label, such as "d3 is mine". Each variable's best unit and
    threshold are chosen on some games, and scored on the others. A random dictionary of the same
    size and a constant one are floors, and a linear probe, which sees the labels, is the ceiling.

    Args:
        model: Any model that mwi's tools take.
        games: The games, which are split in two.
        label: A label of classes: its name, a `Target`, or a function from `Episodes` to one.
        dictionary: An object with `encode`, such as an SAE or a transcoder of SAELens or sparsify;
            one with `transform`, such as a PCA; a function of `[n, d]` activations; a `[unit, d]`
            matrix; or `"neurons"`, for the site's own axes.
        layer: The layer whose activations the dictionary reads, unless it names its own site.
        site: The place in that layer. For a transcoder the default stands for `"mlp_in"`.
        variant: In a mixture, label every game by this variant's rules.
        min_f1: The F1 score from which a variable counts as recovered.
        holdout: The share of the games to score on.
        groups: A name or a number for each game. Games that share one stay on one side of the
            split, as copies of a game always do.
        seed: Of the split and of the random dictionary.
        protocol: `"karvonen"` scores as Karvonen et al. (2024) do, for figures that can be set
            beside published ones. It splits the games in half, so give it 2,000, and it has no use
            for `min_f1` and `holdout`.

    Returns:
        A `DictionaryScore`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(10)
        >>> mwi.score_dictionary(model, games, "board", layer=5).df["arm"].unique().tolist()
        ['random dictionary', 'dictionary', 'probe', 'constant']

    Guide: [dictionaries](dictionaries.md).
    """
    encode = ByToken(own := Dictionary(model, dictionary, layer, site))
    data = Labelled.of(model, games, label, variant)
    if (schema := data.schema).kind != "classes":
        raise ValueError(f"a dictionary is scored on classes, and this label holds {schema.kind}")
    if not 0 < min_f1 <= 1:
        raise ValueError(f"min_f1 is {min_f1}; it must be above 0 and at most 1")
    require_one_of(protocol, [*_MEANINGS], "protocol")
    if protocol == "karvonen":
        if (min_f1, holdout) not in ((0.9, 0.2), (0.9, 0.5)):
            raise ValueError(
                "Karvonen's protocol fixes its own split; leave out min_f1 and holdout"
            )
        holdout = 0.5
    fitted, held_out = data.split(holdout, seed, groups)
    assert data.text is not None
    if not len(held_out.rows):  # copies of one game, of which none can be held out
        tables = {"dictionary": splicing.measures(model, data.text, own)}
        return DictionaryScore(stats.stack(tables, "arm"), pd.DataFrame(), protocol)
    if protocol == "karvonen":
        tables, variables = _as_published(model, encode, fitted, held_out, seed)
    else:
        tables, variables = _held_out(model, encode, fitted, held_out, min_f1, seed)
    quality = splicing.measures(model, data.text[held_out.rows], own)
    tables["dictionary"] = pd.concat([tables["dictionary"], quality])
    return DictionaryScore(stats.stack(tables, "arm"), variables, protocol)


def _held_out(
    model: Hookable,
    encode: ByToken,
    fitted: Labelled,
    held_out: Labelled,
    min_f1: float,
    seed: int,
) -> Tables:
    schema = fitted.schema

    def known(task: str) -> Iterator[tuple[Tensor, Tensor]]:
        for batch in fitted.batches(model, [encode.point], task):
            acts, truth = batch.cpu().known(schema)
            if len(truth):
                yield acts[0], truth

    arms = _arms(encode, known("finding ranges"), schema, seed)
    for acts, truth in known("choosing units"):
        for arm in arms.values():
            arm.count(acts, truth)
    for arm in arms.values():
        arm.choose()
    for batch in held_out.batches(model, [encode.point], "scoring"):
        for arm in arms.values():
            arm.score(batch.cpu())
    return {name: arm.table(min_f1) for name, arm in arms.items()}, arms["dictionary"].variables()


def _as_published(
    model: Hookable, encode: ByToken, fitted: Labelled, held_out: Labelled, seed: int
) -> Tables:
    fitting, scoring = (
        karvonen.Tokens.of(model, half, encode.point) for half in (fitted, held_out)
    )
    n_units = require_room(encode(fitting.acts[:2]).shape[1], fitting.truth.shape[1])
    ridge = RidgeFitter(1, (acts := encode.acts(fitting.acts)).shape[1], fitting.truth.shape[1])
    ridge.update(acts[None], fitting.truth.float())
    encoders: dict[str, Encoder] = {
        "random dictionary": random_directions(n_units, acts.shape[1], seed),
        "dictionary": encode,
        "probe": _reader(ridge),
        "constant": constant,
    }
    found = {
        name: karvonen.score(each, fitting, scoring, fitted.schema)
        for name, each in encoders.items()
    }
    return {name: table for name, (table, _) in found.items()}, found["dictionary"][1]


def _arms(
    encode: ByToken, known: Iterator[tuple[Tensor, Tensor]], schema: Schema, seed: int
) -> dict[str, Detectors]:
    ridge, encoders, ranges = None, list[Encoder]([encode]), torch.empty(0)
    for rows, truth in known:
        acts = encode.acts(rows)
        if ridge is None:
            n_units = require_room(encode(rows).shape[1], truth.shape[1])
            ridge = RidgeFitter(1, acts.shape[1], truth.shape[1])
            encoders.append(random_directions(n_units, acts.shape[1], seed))
        ridge.update(acts[None], truth)
        seen = torch.cat([ranges, torch.stack([each(rows) for each in encoders])], 1)
        ranges = torch.stack(seen.aminmax(dim=1), 1)
    if ridge is None:
        raise ValueError("nothing to fit: the label is masked at every position")
    n_variables = int(np.prod(schema.shape))
    return {
        "random dictionary": Detectors(schema, encoders[1], *ranges[1]),
        "dictionary": Detectors(schema, encode, *ranges[0]),
        "probe": Detectors(
            schema, _reader(ridge), torch.zeros(n_variables), torch.ones(n_variables)
        ),
        "constant": Detectors(schema, constant, torch.zeros(1), torch.ones(1)),
    }


def _reader(ridge: RidgeFitter) -> Encoder:
    (weight,), (bias,) = ridge.solve(1.0)
    return lambda acts: acts[:, : len(weight)] @ weight + bias
