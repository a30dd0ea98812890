"""Single units of a dictionary, read through a threshold as detectors of a label's classes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import stats
from mwi.hooks.features.encoders import Encoder
from mwi.hooks.probes.labels import Batch, Schema

THRESHOLDS = 10
TRUSTED_PRECISION, FEWEST_FIRINGS = 0.95, 10
_NUMBERS_AT_ONCE, _MAX_COUNTS = 2**24, 2**26


def require_room(n_units: int, n_variables: int) -> int:
    if n_units * THRESHOLDS * n_variables > _MAX_COUNTS:
        raise ValueError(
            f"{n_units:,} units by {n_variables:,} variables is over the limit of "
            f"{_MAX_COUNTS // THRESHOLDS:,} pairs"
        )
    return n_units


class Detectors:
    """Each unit above each of its thresholds and then, in the second half, not above it.

    Call `count` on the games to fit on, then `choose`, then `score` on the held-out games.
    """

    def __init__(
        self,
        schema: Schema,
        encode: Encoder,
        low: Float[Tensor, " unit"],
        high: Float[Tensor, " unit"],
    ) -> None:
        self._schema, self._encode, self._tally = schema, encode, stats.Tally()
        self._thresholds = low.lerp(high, torch.arange(THRESHOLDS)[:, None] / THRESHOLDS)
        n_detectors, n_variables = self._thresholds.numel(), int(np.prod(schema.shape))
        self._hits = torch.zeros(n_detectors, n_variables, dtype=torch.float64)
        self._fired = torch.zeros(n_detectors, dtype=torch.float64)
        self._totals, self._n = torch.zeros(n_variables, dtype=torch.float64), 0

    def _above(
        self, acts: Float[Tensor, "n d"]
    ) -> Iterator[tuple[slice, Float[Tensor, "row detector"]]]:
        step = max(_NUMBERS_AT_ONCE // self._thresholds.numel(), 1)
        for rows in (slice(start, start + step) for start in range(0, len(acts), step)):
            yield rows, (self._encode(acts[rows])[:, None] > self._thresholds).flatten(1).float()

    def count(self, acts: Float[Tensor, "n d"], truth: Float[Tensor, "n variable"]) -> None:
        for rows, above in self._above(acts):
            self._hits += above.T @ truth[rows]
            self._fired += above.sum(0)
        self._totals += truth.sum(0)
        self._n += len(truth)

    def choose(self) -> None:
        self._varies = (self._totals > 0) & (self._totals < self._n)
        if not self._varies.any():
            raise ValueError("the label is the same at every position")
        hits = torch.cat([self._hits, self._totals - self._hits])
        fired = torch.cat([self._fired, self._n - self._fired])[:, None]
        f1 = 2 * hits / (fired + self._totals).clamp(min=1)
        self._best = f1.argmax(0)[self._varies]

        trusted = (hits >= TRUSTED_PRECISION * fired) & (fired >= FEWEST_FIRINGS)
        when_above, otherwise = trusted.float().chunk(2)
        self._votes = when_above - otherwise
        # Less than one vote: the commoner class wins a tie, as where nothing fires.
        self._standing_votes = otherwise.sum(0) + (self._totals / (self._n + 1)).float()

    def score(self, batch: Batch) -> None:
        (acts,), truth = batch.known(self._schema)
        classes = batch.values[batch.mask]
        said, right = torch.zeros(len(truth), len(self._best)), torch.zeros(len(truth))
        n = self._thresholds.numel()
        for rows, above in self._above(acts):
            said[rows] = (above[:, self._best % n] > 0) ^ (self._best >= n)
            votes = (above @ self._votes + self._standing_votes).unflatten(1, self._schema.shape)
            right[rows] = (
                (votes.argmax(-1) == classes[rows]).reshape(len(votes), -1).float().mean(1)
            )
        by_game = torch.eye(len(batch.mask))[:, batch.mask.nonzero()[:, 0]]
        self._tally.add(
            batch.groups,
            hits=by_game @ (said * truth[:, self._varies]),
            either=by_game @ (said + truth[:, self._varies]),
            right=by_game @ right,
            n=by_game.sum(1),
        )

    def table(self, min_f1: float) -> pd.DataFrame:
        def measures(*sums: np.ndarray) -> np.ndarray:
            hits, either, right, n = sums
            f1 = 2 * hits / either
            return np.stack([(f1 >= min_f1).sum(1), np.nanmean(f1, 1), right / n], 1)

        if not self._tally["n"].any():
            raise ValueError("nothing to score: the label is masked in every held-out game")
        sums = (self._tally[name] for name in ("hits", "either", "right", "n"))
        axes = {"metric": ["recovered", "coverage", "rebuilt"]}
        return stats.tidy(stats.bootstrap(measures, *sums), axes)

    def variables(self) -> pd.DataFrame:
        classes, best, n = self._schema.names, self._best.numpy(), self._thresholds.numel()
        features = self._schema.features or range(len(self._varies) // len(classes))
        names = pd.MultiIndex.from_product([features, classes], names=["feature", "class"])
        columns = {
            "unit": best % self._thresholds.shape[1],
            "side": np.where(best < n, "above", "below"),
            "threshold": self._thresholds.numpy().ravel()[best % n],
            "f1": stats.ratio(2 * self._tally["hits"], self._tally["either"])[0],
        }
        return pd.DataFrame(columns, names[self._varies.numpy()]).reset_index()
