"""What the largest directions of variation are about."""

from __future__ import annotations

import numpy as np
import pandas as pd

from mwi import stats
from mwi.hooks.access.sites import Hookable
from mwi.results import Panel, curves
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import MODEL, RAW, UNTRAINED, Decoded, vectors
from mwi.worlds.base import TEST_SEED, TUNE_SEED
from mwi.worlds.poker import vocab
from mwi.worlds.poker.cards import CATEGORIES
from mwi.worlds.poker.world import Holdem

_COMPONENTS, _POINTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), 600


def panels(model: Hookable, equity: Decoded, n: int) -> list[Panel]:
    fit, test = (_after_the_flop(5 * n, seed) for seed in (TUNE_SEED, TEST_SEED))
    tables, clouds = {}, {}
    for arm in (MODEL, UNTRAINED, RAW):
        layer = equity.readers["linear", arm].layer
        fitted, tested = (vectors(model, arm, c)[layer].double().numpy() for c in (fit, test))
        centre = fitted.mean(0)
        left, sizes, axes = np.linalg.svd(fitted - centre, full_matrices=False)
        clouds[arm] = (tested - centre) @ axes.T
        # The components are uncorrelated, so each has its own slope whatever the others are.
        slopes = left.T @ fit.truth / np.maximum(sizes, 1e-9)
        counts = [count for count in _COMPONENTS if count <= len(sizes)]
        guesses = (clouds[arm] * slopes).cumsum(1)[:, np.subtract(counts, 1)]
        tables[arm] = test.correlation(
            guesses, test.truth[:, None], np.array(True), {"components": counts}
        )

    category = test.hands.labels("category")[test.mask]
    points = pd.DataFrame({"category": np.take(CATEGORIES, category), "first": clouds[MODEL][:, 0]})
    points = points.assign(value=clouds[MODEL][:, 1], low=np.nan, high=np.nan)[:_POINTS]
    return [
        curves(
            "principal components",
            "Equity from the leading principal components alone, at ME from the flop on, in the "
            "layer chosen for equity.",
            stats.stack(tables, "arm"),
            x="components",
            by="arm",
            y="r",
        ),
        Panel(
            "cloud",
            "The model's first two components there, for some held-out decisions.",
            points.iloc[category[:_POINTS].argsort(kind="stable")].round(3),
            "points",
            {"x": "first", "by": "category", "y_title": "second"},
        ),
    ]


def _after_the_flop(n: int, seed: int) -> Cases:
    hands = Holdem().sample(n, seed)
    return Cases.of(hands, "equity").only(vocab.streets(hands.tokens) > 0)
