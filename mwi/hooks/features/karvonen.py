"""Coverage and board reconstruction, as in the code of Karvonen et al. (arXiv 2408.00113).

A *property* is one class of one feature, such as "d3 is mine". A *detector* is one unit above a
share t of its own maximum, and one t serves the whole dictionary.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi import stats
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.features.detectors import FEWEST_FIRINGS, THRESHOLDS, TRUSTED_PRECISION, require_room
from mwi.hooks.features.encoders import Encoder
from mwi.hooks.probes.labels import Labelled, Schema

_NUMBERS_AT_ONCE, _MAX_BYTES = 2**21, 4 * 2**30


class Tokens(NamedTuple):
    """The labelled positions of some games."""

    acts: Float[Tensor, "n d"]
    truth: Bool[Tensor, "n property"]
    game: Int[Tensor, " n"]

    @classmethod
    def of(cls, model: Hookable, data: Labelled, point: Point) -> Tokens:
        found, first = [], 0
        for batch in data.batches(model, [point], "reading"):
            (acts,), truth = (batch := batch.cpu()).known(data.schema)
            if batch.acts.nbytes // len(batch.mask) * len(data.rows) > _MAX_BYTES:
                raise ValueError("these activations are over the limit of 4 GB; use fewer games")
            # The first class is the blank one, such as an empty square, and is left out.
            truth = truth.unflatten(1, data.schema.shape)[..., 1:].flatten(1) > 0
            found.append((acts, truth, first + batch.mask.nonzero()[:, 0]))
            first += len(batch.mask)
        if not len((whole := cls(*map(torch.cat, zip(*found, strict=True)))).acts):
            raise ValueError("the label is masked at every position of half of the games")
        return whole

    def encoded(self, encode: Encoder) -> Iterator[tuple[slice, Float[Tensor, "row unit"]]]:
        step = max(_NUMBERS_AT_ONCE // encode(self.acts[:2]).shape[1], 1)
        for start in range(0, len(self.acts), step):
            yield (rows := slice(start, start + step)), encode(self.acts[rows])

    def by_game(self, values: Tensor) -> Float[np.ndarray, "game ..."]:
        sums = torch.zeros(int(self.game[-1]) + 1, *values.shape[1:])
        return sums.index_add_(0, self.game, values.float()).numpy()


def score(
    encode: Encoder, fitting: Tokens, scoring: Tokens, schema: Schema
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The two measures, and each property's best unit."""
    require_room(encode(fitting.acts[:2]).shape[1], fitting.truth.shape[1])
    highest = torch.stack([units.amax(0) for _, units in fitting.encoded(encode)]).amax(0)
    levels = torch.arange(THRESHOLDS)[:, None] / THRESHOLDS * highest
    # The last column is always true, so it counts how often each detector fires.
    counts = torch.zeros(*levels.shape, fitting.truth.shape[1] + 1, dtype=torch.float64)
    for rows, units in fitting.encoded(encode):
        truth = torch.nn.functional.pad(fitting.truth[rows].float(), (0, 1), value=1)
        for level, count in zip(levels, counts, strict=True):
            count += (units > level).float().T @ truth
    hits, fired = counts[..., :-1], counts[..., -1:]

    f1, units = (2 * hits / (fired + fitting.truth.sum(0)).clamp(min=1)).max(1)
    t = int(f1.mean(1).argmax())
    best = units[t]
    said = torch.cat([each[:, best] > levels[t, best] for _, each in fitting.encoded(encode)])
    coverage = stats.bootstrap(
        lambda both, either: (2 * both / either.clip(min=1)).mean(1),
        fitting.by_game(said & fitting.truth),
        fitting.by_game(said) + fitting.by_game(fitting.truth),
    )
    tied = (hits >= TRUSTED_PRECISION * fired) & (hits >= FEWEST_FIRINGS)
    found = np.stack([coverage, _reconstruction(encode, scoring, levels, tied)], 1)

    features = schema.features or range(len(best) // (len(schema.names) - 1))
    names = pd.MultiIndex.from_product([features, schema.names[1:]], names=["feature", "class"])
    columns = {"unit": best, "side": "above", "threshold": levels[t, best], "f1": f1[t]}
    table = stats.tidy(found, {"metric": ["coverage", "reconstruction"]})
    return table, pd.DataFrame(columns, names).reset_index()


def _reconstruction(
    encode: Encoder,
    tokens: Tokens,
    levels: Float[Tensor, "t unit"],
    tied: Bool[Tensor, "t unit property"],
) -> Float[np.ndarray, " 3"]:
    """A property is asserted where any detector that is tied to it fires. All pool into one F1."""
    both, either = torch.zeros(2, len(tokens.acts), len(levels))
    for rows, units in tokens.encoded(encode):
        for t, (level, ties) in enumerate(zip(levels, tied, strict=True)):
            used = ties.any(1).nonzero()[:, 0]
            said = (units[:, used] > level[used]).float() @ ties[used].float() > 0
            both[rows, t] = (said & tokens.truth[rows]).sum(1)
            either[rows, t] = said.sum(1) + tokens.truth[rows].sum(1)
    t = int((both.sum(0) / either.sum(0).clamp(min=1)).argmax())
    return stats.ratio(2 * tokens.by_game(both[:, t]), tokens.by_game(either[:, t]))
