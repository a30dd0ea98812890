"""How alike are two variants' board probes, as they are and after a rotation?"""

from __future__ import annotations

from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi import results, stats
from mwi.hooks.geometry.alignment import procrustes
from mwi.hooks.geometry.similarity import principal_angles
from mwi.results import Panel
from mwi.studies.context import means, only
from mwi.studies.othello.context import OthelloContext
from mwi.worlds.base import TEST_SEED
from mwi.worlds.othello.ambiguous_prefixes import TooFewPrefixesError
from mwi.worlds.othello.variants import EMPTY

Rows = Float[Tensor, "layer square class d"]


def geometry(context: OthelloContext) -> list[Panel]:
    first, second = context.require_two()
    probes = [context.board_probe(variant) for variant in context.variants]
    a, b = (probe._rows() for probe in probes)
    seen = probes[0]._seen & probes[1]._seen
    rng = torch.Generator().manual_seed(0)
    noise = torch.randn(2, *a.shape, generator=rng, dtype=a.dtype)
    noise = noise - noise.mean(3, keepdim=True)
    pairs = {
        "raw": (a, b),
        "aligned": _aligned(a, b),
        "shuffled squares, aligned": _aligned(a[:, torch.randperm(len(seen), generator=rng)], b),
        "random rows, aligned": _aligned(*noise),
    }
    cosines = {
        arm: (F.cosine_similarity(*pair, 3) * seen).sum(2) / seen.sum(1)
        for arm, pair in pairs.items()
    }
    fitted = means({arm: values.T for arm, values in cosines.items()}, layer=context.layers)
    held_out = only(procrustes(*probes).df, metric="cosine")
    panels = [
        results.curves(
            "similarity",
            "Mean cosine of the two probes' centred rows, with the rotation fitted on those same "
            "rows, as in the paper. Intervals are over squares.",
            fitted,
            x="layer",
            by="arm",
            y="cosine",
        ),
        results.curves(
            "held out",
            "The same on squares that the rotation was not fitted on.",
            held_out,
            x="layer",
            by="arm",
            y="cosine",
        ),
    ]
    # Boards are compared on the prefixes that both variants allow, if they share enough.
    if first.vocab == second.vocab and (first.start == second.start).all():
        with suppress(TooFewPrefixesError):
            panels.append(_disagreement(context, a, b, cosines["raw"]))
    return panels


def _aligned(a: Rows, b: Rows) -> tuple[Rows, Rows]:
    return a @ procrustes(a, b).rotation[:, None], b


def _disagreement(
    context: OthelloContext, a: Rows, b: Rows, cosines: Float[Tensor, "layer square"]
) -> Panel:
    games = context.ambiguous_prefixes(
        TEST_SEED, range(6, context.world.n_ctx - 4), 10 * context.n
    ).games
    one, other = (games.labels("board", variant=v)[games.mask] for v in context.variants)
    rate = (one != other).sum(0) / np.maximum((one != EMPTY).sum(0), 1)
    angles = torch.zeros_like(cosines)
    for layer, square in product(*map(range, cosines.shape)):
        angles[layer, square] = principal_angles(a[layer, square, 1:], b[layer, square, 1:])[0]
    measures = {"cosine": cosines, "smallest principal angle": angles}
    return results.curves(
        "disagreement",
        "Correlation, over squares, of how often a square's colour differs between the variants "
        "with how its two probes compare.",
        stats.stack(
            {name: _correlation(rate, y.T.numpy()) for name, y in measures.items()}, "measure"
        ),
        x="layer",
        by="measure",
        y="correlation",
    )


def _correlation(
    x: Float[np.ndarray, " square"], y: Float[np.ndarray, "square layer"]
) -> pd.DataFrame:
    def pearson(n: np.ndarray, *sums: np.ndarray) -> np.ndarray:
        mx, my, xx, yy, xy = (total / n for total in sums)
        return (xy - mx * my) / np.sqrt((xx - mx**2) * (yy - my**2))

    x = x[:, None]
    cells = stats.bootstrap(pearson, np.ones_like(x), x, y, x * x, y * y, x * y)
    return stats.tidy(cells, {"layer": range(y.shape[1])})
