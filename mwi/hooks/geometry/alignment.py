"""Orthogonal Procrustes: is one representation another, turned?"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture, edits
from mwi.hooks.geometry.similarity import Rows, cka_from_moments, paired_rows
from mwi.hooks.probes.ridge import require_room
from mwi.inputs import prompts, splits
from mwi.inputs.batches import games_per_batch
from mwi.inputs.positions import Positions
from mwi.results import Panel, Result
from mwi.worlds.base import Episodes

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Acts: TypeAlias = Float[Tensor, "layer game pos d"]
Pair: TypeAlias = tuple[Acts, Acts, Bool[Tensor, "game pos"]]

_ARMS = ("aligned", "unaligned", "shuffled")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Alignment(Result):
    """The rotation that best turns one representation into another, and how well it does.

    `procrustes` and `align` return it. Below, a and b are the two sets of vectors.

    Attributes:
        rotation: The orthogonal matrix R that minimises `|a @ R - b|` over all the data, with
            nothing centred. It is `[layer, d_a, d_b]`, or `[d_a, d_b]` if the layers share one.
        cka: The linear centred kernel alignment of a and b in each layer, from 0 to 1. No rotation
            changes it.

    Examples:
        >>> a = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
        >>> found = mwi.procrustes(a, a.roll(1, dims=1))
        >>> found.rotation.round().int().tolist()[0], round(found.cka[0], 3)
        ([0, 1, 0, 0], 1.0)

    Guide: [alignment](alignment.md).
    """

    rotation: Float[Tensor, "*layer d_a d_b"]
    cka: list[float]
    _held_out: stats.Tally | None
    _first_layer: int = 0

    @cached_property
    def df(self) -> pd.DataFrame:
        """Held-out `cosine` of a R and b, and `explained`, 1 - |a R - b|² / |b|², by arm and layer.

        R is fitted without the held-out games: to the true pairs, or to `shuffled` ones.
        """
        if (tally := self._held_out) is None:
            raise ValueError("it takes two or more different rows to hold some out")
        axes = {"arm": _ARMS, "layer": range(self._first_layer, self._first_layer + len(self.cka))}
        tables = {
            "cosine": stats.table(tally["cosine"], tally["n"][:, None, None], axes),
            "explained": stats.table(tally["explained"], tally["size"][:, None], axes),
        }
        return stats.stack(tables, "metric").dropna(subset="value").reset_index(drop=True)

    @property
    def caption(self) -> str:
        return (
            "How close a @ R comes to b on held-out rows, as their mean cosine and as the share of "
            "b's squared length that is explained. R is fitted to the true pairs (aligned), left "
            "out (unaligned), or fitted to mismatched pairs (shuffled). cka needs no R."
        )

    def _figure(self) -> Panel:
        shown, about = self.df.query("metric == 'cosine'"), "The held-out cosine in each layer."
        return results.curves("figure", about, shown, x="layer", by="arm", y="cosine")

    def _summary(self) -> pd.DataFrame:
        if self._held_out is None:
            return pd.DataFrame({"cka": self.cka}).rename_axis("layer")
        wide = self.df.pivot_table("value", "layer", ["metric", "arm"], sort=False)
        wide["cka", ""] = self.cka
        return wide


def procrustes(
    a: Rows,
    b: Rows,
    *,
    shared: bool = False,
    holdout: float = 0.2,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> Alignment:
    """Find the rotation that brings one set of vectors closest to another (orthogonal Procrustes).

    It is the orthogonal matrix R that minimises `|a @ R - b|`, with nothing centred. Few rows in
    many dimensions always align well, so the result's table scores an R that is fitted without some
    rows.

    Args:
        a: The vectors to rotate: an array `[n, d]`, `[layer, n, d]` or `[layer, game, pos, d]`, or
            a linear `Probe`, whose rows are then used.
        b: The vectors to reach, paired with those of `a`. Their width may differ.
        shared: Fit one rotation for all layers, in place of one for each.
        holdout: The share of the rows, games or features to score on.
        groups: A name or a number for each game. Games that share one stay on one side of the
            split, as copies of a game always do.
        seed: Of that split.

    Returns:
        An `Alignment`.

    Examples:
        >>> a = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
        >>> rotation = mwi.procrustes(a, -a).rotation
        >>> torch.allclose(a @ rotation, -a, atol=1e-5)
        True

    Guide: [alignment](alignment.md).
    """
    x, y, kept, n_axes, dtype = paired_rows(a, b)
    same = splits.numbered(
        hash(x[:, row].cpu().double().numpy().tobytes()) for row in range(x.shape[1])
    )
    parts = splits.split(splits.joined(same, groups), holdout, seed)

    def pairs(rows: np.ndarray) -> Iterator[Pair]:
        step = max(_ROWS_AT_ONCE // x.shape[2], 2)
        for chunk in (rows[start : start + step] for start in range(0, len(rows), step)):
            yield x[:, chunk], y[:, chunk], kept[chunk]

    return _fit(pairs(parts[0]), pairs(parts[1]), shared or n_axes == 2, dtype)


@tool
def align(
    model: Hookable,
    games: inputs.Games,
    other_model: Hookable,
    other_games: inputs.Games | None = None,
    *,
    site: str = "resid_post",
    shared: bool = False,
    holdout: float = 0.2,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> Alignment:
    """Find the rotation from one run's activations to another's, without keeping either in memory.

    It is `procrustes` on the two runs' activations, paired position by position. The runs may be
    two models on the same games, or one model on two versions of them.

    Args:
        model: The model whose activations are rotated.
        games: What it is run on.
        other_model: The model whose activations are to be reached. It may be `model` again.
        other_games: What that is run on, with the same lengths as `games`. The default is `games`.
        site: The place in each layer to compare, or one hook's full name.
        shared: Fit one rotation for all layers, in place of one for each.
        holdout: The share of the games to score the rotation on.
        groups: A name or a number for each game. Games that share one stay on one side of the
            split, as copies of a game always do.
        seed: Of that split.

    Returns:
        An `Alignment`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(5)
        >>> mwi.align(model, games, mwi.load("classic+nomidflip-6x6")).rotation.shape
        torch.Size([8, 256, 256])

    Guide: [alignment](alignment.md).
    """
    text = prompts.fitted(model, games)._right_padded()
    others = prompts.fitted(
        other_model, games if other_games is None else other_games
    )._right_padded()
    mask, known = text.mask, others.mask
    points, other_points = sites.resolve(model, site), sites.resolve(other_model, site)
    if len(points) != len(other_points):
        raise ValueError(
            f"the models have {len(points)} and {len(other_points)} layers; name one, such as "
            f"site={points[0].name!r}"
        )
    if mask.shape != known.shape:
        raise ValueError(f"games of shapes {[*mask.shape]} and {[*known.shape]} do not pair up")

    def pairs(rows: np.ndarray) -> Iterator[Pair]:
        size = min(games_per_batch(each, mask.shape[1]) for each in (model, other_model))
        ours = _in_batches_of(size, capture.stream(model, text, points, "aligning", rows, size))
        theirs = _in_batches_of(
            size, capture.stream(other_model, others, other_points, "aligning", rows, size)
        )
        for (chunk, a), (_, b) in zip(ours, theirs, strict=True):
            a, b, real = a.flatten(3), b.to(a).flatten(3), mask[rows[chunk]] & known[rows[chunk]]
            for acts in (a, b):
                capture.require_finite(acts[:, real], site, rows[chunk].min())
            yield a, b, capture.ordinary(real, *a, *b).to(a.device)

    same = splits.copies(games if isinstance(games, Episodes) else text)
    fitted, held_out = splits.split(splits.joined(same, groups), holdout, seed)
    splits.require_held_out(held_out)
    found = _fit(pairs(fitted), pairs(held_out), shared, torch.float32)
    return replace(found, _first_layer=sites.layers_of(points)[0])


@contextmanager
def rotate(
    model: Hookable,
    rotation: Tensor | ArrayLike,
    *,
    layer: int | None = None,
    site: str = "resid_post",
    pos: Positions = None,
) -> Iterator[None]:
    """Inside a `with` block, replace one layer's activations by `acts @ rotation`.

    Args:
        model: Any model that mwi's tools take.
        rotation: A matrix `[d, d]`; or `[layer, d, d]` as `align` returns it, in which case
            `rotation[layer]` is used.
        layer: The layer, counted from 0.
        site: The place in that layer.
        pos: The [positions](hooks.md#positions) to rotate. The default is all of them.

    Examples:
        >>> model, tokens = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(1).tensor()
        >>> with mwi.rotate(model, -torch.eye(256), layer=7):
        ...     turned = model(tokens)
        >>> torch.allclose(turned, -model(tokens), atol=1e-4)
        True

    Guide: [alignment](alignment.md).
    """
    point, matrix = sites.locate(model, site, layer), edits.finite(rotation, "the rotation")
    points = sites.resolve(model, site)
    if matrix.shape[:-2] not in ((), (len(points),)) or matrix.shape[-2:] != matrix.shape[-1:] * 2:
        raise ValueError(
            f"the rotation has shape {[*matrix.shape]}; give [d, d] or [{len(points)}, d, d]"
        )
    matrix = matrix if matrix.ndim == 2 else matrix[points.index(point)]
    edits.require_width(len(matrix), sites.width(model, point), "rotation", point)

    def change(acts: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
        edits.require_width(len(matrix), acts.shape[2], "rotation", point)
        return acts @ matrix.to(acts)

    with edits.changed(model, {point: change}, pos):
        yield


def _in_batches_of(size: int, stream: Iterable[tuple[slice, Acts]]) -> Iterator[tuple[slice, Acts]]:
    """A model that takes no padding gets smaller batches, which are joined again here."""
    for index, parts in groupby(stream, lambda part: part[0].start // size):
        acts = torch.cat([acts for _, acts in parts], 1)
        yield slice(index * size, (index + 1) * size), acts


def _fit(
    fitted: Iterable[Pair], held_out: Iterable[Pair], shared: bool, dtype: torch.dtype
) -> Alignment:
    """One pass: the held-out pairs are scored on the rest, and then join them."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64))

    def add(a: Acts, b: Acts, mask: Bool[Tensor, "game pos"]) -> None:
        require_room(len(a), a.shape[3] + b.shape[3], 0)
        x, y = a.flatten(1, 2), b.flatten(1, 2)
        new = {"n": mask.sum(), "a": x.sum(1), "b": y.sum(1)}
        for name, value in (new | {"aa": x.mT @ x, "bb": y.mT @ y, "ab": x.mT @ y}).items():
            sums[name] = sums[name] + value

    previous = None
    for a, b, mask in map(_masked, fitted):
        add(a, b, mask)
        # The games come in random order. Each is paired with the one before, position by position.
        wrong = torch.cat([b[:, -1:] if previous is None else previous, b[:, :-1]], 1)
        sums["shuffled"] = sums["shuffled"] + a.flatten(1, 2).mT @ wrong.flatten(1, 2)
        previous = b[:, -1:]

    aligned, shuffled = _solve(sums["ab"], shared), _solve(sums["shuffled"], shared)
    tally = stats.Tally()
    for a, b, mask in map(_masked, held_out):
        same = a if a.shape == b.shape else b * torch.nan
        arms = (a @ aligned[:, None], same, a @ shuffled[:, None])
        size = b.square().sum((2, 3)).T
        tally.add(
            n=mask.sum(1),
            size=size,
            cosine=torch.stack([F.cosine_similarity(x, b, 3).sum(2).T for x in arms], 1),
            explained=torch.stack([size - (x - b).square().sum((2, 3)).T for x in arms], 1),
        )
        add(a, b, mask)

    rotation = _solve(sums["ab"], shared).to("cpu", dtype)
    cka = cka_from_moments(*(sums[name] for name in ("n", "a", "b", "aa", "bb", "ab")))
    return Alignment(
        rotation[0] if shared else rotation, cka.tolist(), tally if tally.games else None
    )


def _masked(pair: Pair) -> Pair:
    a, b, mask = pair
    return a.double().where(mask[..., None], 0), b.double().where(mask[..., None], 0), mask


def _solve(
    products: Float[Tensor, "layer d_a d_b"], shared: bool
) -> Float[Tensor, "#layer d_a d_b"]:
    rotations = []
    for product in products.sum(0, keepdim=True) if shared else products:
        u, values, vh = torch.linalg.svd(product, full_matrices=False)
        # Where the data leave the rotation free, a second Procrustes picks the nearest to none.
        free = values <= 1e-13 * values[0]
        left, _, right = torch.linalg.svd(
            u[:, free].T @ torch.eye(*product.shape).to(u) @ vh[free].T
        )
        rotations.append(u[:, ~free] @ vh[~free] + u[:, free] @ left @ right @ vh[free])
    return torch.stack(rotations)
