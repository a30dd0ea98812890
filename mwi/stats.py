"""Means with intervals. Positions of one game are alike, so games are what is resampled."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Num

_RESAMPLES, _CHUNK = 1000, 50


def ratio(
    totals: Num[np.ndarray, "game *cell"], counts: Num[np.ndarray, "game *#cell"]
) -> Float[np.ndarray, "3 *cell"]:
    """`totals.sum(0) / counts.sum(0)`, then the ends of its 95% bootstrap interval.

    A cell that counts nothing is NaN, and so is the interval of a single game.
    """
    n, cells = len(totals), totals.shape[1:]
    above = totals.reshape(n, -1).astype(float)
    below = np.broadcast_to(counts, totals.shape).reshape(n, -1).astype(float)
    rng = np.random.default_rng(0)
    draws = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # 0 / 0 is the NaN promised above
        for _ in range(_RESAMPLES // _CHUNK):
            times = rng.multinomial(n, np.full(n, 1 / n), size=_CHUNK).astype(float)
            draws.append((times @ above) / (times @ below))
        ends = np.nanpercentile(np.concatenate(draws), [2.5, 97.5], axis=0)
        value = above.sum(0) / below.sum(0)
    return np.vstack([value, ends if n > 1 else ends * np.nan]).reshape(3, *cells)


def table(
    totals: Num[np.ndarray, "game *cell"],
    counts: Num[np.ndarray, "game *#cell"],
    axes: Mapping[str, Sequence[Any]],
) -> pd.DataFrame:
    """`ratio` as a tidy table: a column for each of the cells' axes, then value, low and high."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    cells = ratio(totals, counts).reshape(3, -1).T
    return pd.DataFrame(cells, index=index, columns=["value", "low", "high"]).reset_index()


def stack(tables: Mapping[str, pd.DataFrame], column: str) -> pd.DataFrame:
    """One table, with each row's key in a first `column`."""
    return pd.concat(tables, names=[column]).reset_index(column).reset_index(drop=True)
