"""How alike two sets of vectors are, whatever their bases."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.linalg import subspace_angles
from torch import Tensor

from mwi.hooks.core import capture, edits
from mwi.hooks.probes.probe import Probe

Rows: TypeAlias = Tensor | ArrayLike | Probe


class Paired(NamedTuple):
    a: Float[Tensor, "layer game pos d_a"]
    b: Float[Tensor, "layer game pos d_b"]
    kept: Bool[Tensor, "game pos"]
    n_axes: int
    """How many they came with."""
    dtype: torch.dtype
    """For what is made of them."""


def paired_rows(a: Rows, b: Rows) -> Paired:
    """A probe's "game" is a feature and its "positions" are the classes, centred. They are
    dependent, so they have to be held out together.
    """
    pair = [
        x._rows() if isinstance(x, Probe) else edits.finite(x, name).detach().cpu()
        for name, x in (("a", a), ("b", b))
    ]
    x, y = pair
    if x.shape[:-1] != y.shape[:-1] or not 2 <= x.ndim <= 4:
        raise ValueError(
            f"a has shape {[*x.shape]} and b {[*y.shape]}; they must pair up as [n, d], "
            "[layer, n, d] or [layer, game, pos, d]"
        )
    double = not isinstance(a, Probe) and torch.float64 in (x.dtype, y.dtype)
    pair = [part[None] if x.ndim == 2 else part for part in pair]
    pair = [part[:, :, None] if x.ndim < 4 else part for part in pair]
    kept = torch.ones(pair[0].shape[1:3], dtype=torch.bool)
    if not (isinstance(a, Probe) or isinstance(b, Probe)):
        kept = capture.ordinary(kept, *pair[0], *pair[1])
    return Paired(pair[0], pair[1], kept, x.ndim, torch.float64 if double else torch.float32)


def cka(a: Rows, b: Rows) -> float | list[float]:
    """Measure how alike two representations are, by linear centred kernel alignment (CKA).

    It is 1 if one set of vectors is the other rotated, shifted or scaled, and near 0 for many
    unrelated rows. It is from Kornblith et al. (2019). Of activations by game and position, it
    leaves out [huge ones](hooks.md#huge-activations).

    Args:
        a: An array `[n, d]`, `[layer, n, d]` or `[layer, game, pos, d]`, or a linear `Probe`.
        b: The same, paired with `a` row by row. Its width may differ.

    Returns:
        A number, or a list with one for each layer.

    Examples:
        >>> a = torch.randn(100, 4, generator=torch.Generator().manual_seed(0))
        >>> round(mwi.cka(a, 3 * a.flip(1) + 1), 6)
        1.0

    Guide: [without a rotation](alignment.md#without-a-rotation).
    """
    pair = paired_rows(a, b)
    x, y = (part[:, pair.kept].double() for part in (pair.a, pair.b))
    moments = x.sum(1), y.sum(1), x.mT @ x, y.mT @ y, x.mT @ y
    values = cka_from_moments(torch.tensor(x.shape[1]), *moments).tolist()
    return values[0] if pair.n_axes == 2 else values


def cka_from_moments(
    n: Tensor, a: Tensor, b: Tensor, aa: Tensor, bb: Tensor, ab: Tensor
) -> Float[Tensor, " layer"]:
    def size(products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return torch.linalg.matrix_norm(products - left[:, :, None] * right[:, None] / n)

    return size(ab, a, b) ** 2 / (size(aa, a, a) * size(bb, b, b))


def principal_angles(a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> Float[np.ndarray, " angle"]:
    """Measure the angles between two subspaces. An angle of 0 is a direction that they share.

    Args:
        a: An array `[n, d]`, whose rows span the first subspace.
        b: An array `[m, d]`, whose rows span the second.

    Returns:
        The angles in radians, smallest first. There are as many as the smaller subspace has
        dimensions.

    Examples:
        >>> axes = np.eye(3)
        >>> np.degrees(mwi.principal_angles(axes[:2], axes[1:])).round().tolist()
        [0.0, 90.0]

    Guide: [without a rotation](alignment.md#without-a-rotation).
    """
    x, y = (np.atleast_2d(edits.finite(v, name).detach().cpu()) for name, v in (("a", a), ("b", b)))
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(f"a has shape {[*x.shape]} and b {[*y.shape]}; give [n, d] and [m, d]")
    return subspace_angles(x.T, y.T)[::-1].copy()
