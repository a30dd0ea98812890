"""How alike two sets of vectors are, whatever their bases."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy.linalg import subspace_angles
from torch import Tensor

from mwi.hooks.core import edits
from mwi.hooks.probes.probe import Probe

Rows: TypeAlias = Tensor | ArrayLike | Probe


def paired_rows(
    a: Rows, b: Rows
) -> tuple[list[Float[Tensor, "layer game pos d"]], int, torch.dtype]:
    """Both in four axes, how many they came with, and the precision for what is made of them.

    A probe's "game" is a feature and its "positions" are the classes, centred. They are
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
    return pair, x.ndim, torch.float64 if double else torch.float32


def cka(a: Rows, b: Rows) -> float | list[float]:
    """Linear centred kernel alignment (Kornblith et al., 2019); by layer, if there are layers."""
    pair, n_axes, _ = paired_rows(a, b)
    x, y = (part.flatten(1, 2).double() for part in pair)
    moments = x.sum(1), y.sum(1), x.mT @ x, y.mT @ y, x.mT @ y
    values = cka_from_moments(torch.tensor(x.shape[1]), *moments).tolist()
    return values[0] if n_axes == 2 else values


def cka_from_moments(
    n: Tensor, a: Tensor, b: Tensor, aa: Tensor, bb: Tensor, ab: Tensor
) -> Float[Tensor, " layer"]:
    def size(products: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return torch.linalg.matrix_norm(products - left[:, :, None] * right[:, None] / n)

    return size(ab, a, b) ** 2 / (size(aa, a, a) * size(bb, b, b))


def principal_angles(a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> Float[np.ndarray, " angle"]:
    """In radians, smallest first, between the spans of the rows of `a` and of `b`."""
    x, y = (np.atleast_2d(edits.finite(v, name).detach().cpu()) for name, v in (("a", a), ("b", b)))
    if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
        raise ValueError(f"a has shape {[*x.shape]} and b {[*y.shape]}; give [n, d] and [m, d]")
    return subspace_angles(x.T, y.T)[::-1].copy()
