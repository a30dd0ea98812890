"""How well a label is decoded, by layer and street, with intervals over hands."""

from __future__ import annotations

from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy.special import rel_entr

from mwi import stats
from mwi.studies.poker.cases import STREETS, Cases

FEWEST_CASES = 100
"""That a class needs among all streets' cases, to count in balanced accuracy."""


def balanced_accuracy(cases: Cases, guesses: Int[np.ndarray, "case layer"]) -> pd.DataFrame:
    """On a street, it is over those of the counted classes that occur there."""
    truth, counts = cases.truth, np.bincount(cases.truth)
    counted = np.flatnonzero(counts >= min(FEWEST_CASES, np.sort(counts)[-2]))
    where = (cases.by_street()[:, :, None] & (truth[:, None, None] == counted))[:, None]
    hits = (guesses == truth[:, None])[:, :, None, None] & where
    cells = stats.bootstrap(
        lambda hit, total: np.nanmean(hit / total, axis=-1),
        cases.by_hand(hits),
        cases.by_hand(where),
    )
    return _tidy(cells)


def correlation(cases: Cases, guesses: Float[np.ndarray, "case layer"]) -> pd.DataFrame:
    axes = {"layer": range(guesses.shape[1]), "street": STREETS}
    x, y = guesses[:, :, None].astype(float), cases.truth[:, None, None]
    return cases.correlation(x, y, cases.by_street()[:, None], axes)


def gap_closed(cases: Cases, guesses: Float[np.ndarray, "case layer bucket"]) -> pd.DataFrame:
    """`1 - KL(posterior, guess) / KL(posterior, prior)`; the prior knows only the cards seen."""
    prior = cases.hands.labels("belief_buckets", betting=False, multiway=True)[cases.mask]
    kl, where = partial(_kl, cases.truth[:, None]), cases.by_street()[:, None]
    left, gap = (cases.by_hand(kl(q)[:, :, None] * where) for q in (guesses, prior[:, None]))
    return _tidy(stats.bootstrap(lambda a, b: 1 - a / np.where(b > 1e-6, b, np.nan), left, gap))


def _kl(p: np.ndarray, q: np.ndarray) -> np.ndarray:
    return rel_entr(p.astype(float), np.maximum(q, 1e-30)).sum(-1)


def _tidy(cells: Float[np.ndarray, "3 layer street"]) -> pd.DataFrame:
    table = stats.tidy(cells, {"layer": range(cells.shape[1]), "street": STREETS})
    return table[table["value"].notna() | (table["street"] == "all")]


def confusion(cases: Cases, guesses: Int[np.ndarray, " case"]) -> pd.DataFrame:
    """The share of each true class that is given each guess."""
    names = cases.target.names
    true, guessed = (np.eye(len(names))[classes] for classes in (cases.truth, guesses))
    pairs, totals = cases.by_hand(true[:, :, None] * guessed[:, None]), cases.by_hand(true)
    table = stats.table(pairs, totals[:, :, None], {"true": names, "guessed": names})
    table.insert(2, "cases", totals.sum(0).astype(int).repeat(len(names)))
    return table[table["cases"] > 0]
