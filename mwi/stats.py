"""Means with intervals. Positions of one game are alike, so games are what is resampled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Num

_RESAMPLES, _CHUNK = 1000, 50
_GROUPS = 1000


def bootstrap(
    statistic: Callable[..., Float[np.ndarray, "draw *cell"]],
    *per_game: Num[np.ndarray, "game ..."],
) -> Float[np.ndarray, "3 *cell"]:
    """A statistic of sums over games, then the ends of its 95% bootstrap interval.

    A cell that counts nothing is NaN, and so is the interval of a single game.
    """
    n, arrays = len(per_game[0]), [array.astype(float) for array in per_game]

    def resampled(times: np.ndarray) -> np.ndarray:
        return statistic(*(np.tensordot(times.astype(float), array, 1) for array in arrays))

    rng, chances = np.random.default_rng(0), np.ones(n) / max(n, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # 0 / 0 is the NaN promised above
        value = resampled(np.ones((1, n)))
        if n < 2:
            return np.concatenate([value, value * np.nan, value * np.nan])
        draws = [
            resampled(rng.multinomial(n, chances, _CHUNK)) for _ in range(_RESAMPLES // _CHUNK)
        ]
        return np.concatenate([value, interval(value[0], np.concatenate(draws))])


def interval(
    value: Float[np.ndarray, "*cell"], draws: Float[np.ndarray, "draw *cell"]
) -> Float[np.ndarray, "2 *cell"]:
    """The middle 95% of the draws, stretched to `value` where resampling is biased past it."""
    percentile = np.nanpercentile if np.isnan(draws).any() else np.percentile  # far quicker
    low, high = percentile(draws, [2.5, 97.5], axis=0)
    return np.stack([np.minimum(low, value), np.maximum(high, value)])


def differ(a: Float[np.ndarray, " game"], b: Float[np.ndarray, " game"]) -> bool:
    """Whether two paired means differ by more than rounding, and than the noise between games."""
    value, low, high = ratio(a - b, np.ones(len(a)))
    return bool(abs(value) > 1e-5 * max(abs(a).mean(), 1e-3) and not low <= 0 <= high)


def ratio(
    totals: Num[np.ndarray, "game *cell"], counts: Num[np.ndarray, "game *#cell"]
) -> Float[np.ndarray, "3 *cell"]:
    """`totals.sum(0) / counts.sum(0)`, with its interval."""
    return bootstrap(np.divide, totals, np.broadcast_to(counts, totals.shape))


def tidy(cells: Float[np.ndarray, "3 *cell"], axes: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    """A column for each of the cells' axes, then value, low and high."""
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    return pd.DataFrame(cells.reshape(3, -1).T, index, ["value", "low", "high"]).reset_index()


def table(
    totals: Num[np.ndarray, "game *cell"],
    counts: Num[np.ndarray, "game *#cell"],
    axes: Mapping[str, Sequence[Any]],
) -> pd.DataFrame:
    return tidy(ratio(totals, counts), axes)


def plain_means(
    values: Num[np.ndarray, "game *cell"], axes: Mapping[str, Sequence[Any]]
) -> pd.DataFrame:
    """The mean over all the games. Where one of them is NaN, so is the mean."""
    return table(values, np.ones(values.shape), axes)


def means(values: Num[np.ndarray, "game *cell"], axes: Mapping[str, Sequence[Any]]) -> pd.DataFrame:
    """The mean over games, where NaN is a game that does not count."""
    return table(np.nan_to_num(values), ~np.isnan(values), axes)


class Tally:
    """Sums for each game, in bounded memory: past a thousand, games share that many rows.

    The rows are independent as the games are, so resampling them gives the same intervals. Games
    that are not independent, such as copies, are put in one row by giving them one of `groups`.
    """

    def __init__(self) -> None:
        self._sums: dict[str, np.ndarray] = {}
        self._used = np.zeros(_GROUPS, dtype=bool)
        self.games = 0

    def add(self, groups: np.ndarray | None = None, /, **per_game: Any) -> None:
        n = len(next(iter(per_game.values())))
        rows = (self.games + np.arange(n) if groups is None else groups) % _GROUPS
        self._used[rows] = True
        for name, given in per_game.items():
            values = np.asarray(given.cpu() if hasattr(given, "cpu") else given)
            if name not in self._sums:
                kind = np.float64 if values.dtype.kind == "f" else np.int32
                self._sums[name] = np.zeros((_GROUPS, *values.shape[1:]), dtype=kind)
            np.add.at(self._sums[name], rows, values)
        self.games += n

    def __getitem__(self, name: str) -> Num[np.ndarray, "game ..."]:
        return self._sums[name][self._used]


def f1_and_balanced_accuracy(
    hits: np.ndarray, said: np.ndarray, true: np.ndarray, n: np.ndarray
) -> Float[np.ndarray, "2 ..."]:
    """Of a detector that `said` yes so often, where yes was `true` in so many of `n` cases."""
    return np.stack([2 * hits / (said + true), (hits / true + 1 - (said - hits) / (n - true)) / 2])


def errors(estimate: Float[np.ndarray, " n"], exact: Float[np.ndarray, " n"]) -> dict[str, float]:
    with np.errstate(all="ignore"):
        return {
            "max": float(abs(estimate - exact).max()),
            "mean": float(abs(estimate - exact).mean()),
            "relative": float(np.linalg.norm(estimate - exact) / np.linalg.norm(exact)),
            "correlation": float(np.corrcoef(estimate, exact)[0, 1]) if len(exact) > 1 else np.nan,
        }


def stack(tables: Mapping[str, pd.DataFrame], column: str) -> pd.DataFrame:
    """One table, with each row's key in a first `column`."""
    return pd.concat(tables, names=[column]).reset_index(column).reset_index(drop=True)
