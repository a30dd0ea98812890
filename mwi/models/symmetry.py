"""Linear maps that commute with the eight symmetries of a square.

A stream of width `8 * m` is read as `m` functions on the symmetries. The trainer holds it in their
Fourier basis, as `[component, channel]`: four components that a symmetry at most negates, then the
two rows of a 2x2 matrix that it turns. A map that commutes with the symmetries is block-diagonal
there, with one block for each of the four and one shared by the two rows: 1/8 of the weights of a
dense map and 3/16 of its arithmetic. Checkpoints use the plain basis, `[symmetry, channel]`.
"""

from __future__ import annotations

import numpy as np
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from mwi.worlds.square import KEEPS_DIAGONALS, MATRICES, QUOTIENT

ORDER = len(MATRICES)

_KEEPS_AXES = 2 * abs(MATRICES[:, 0, 0]) - 1
_SIGNS = [np.ones(ORDER), KEEPS_DIAGONALS, _KEEPS_AXES, KEEPS_DIAGONALS * _KEEPS_AXES]

FOURIER = (np.vstack([*_SIGNS, 2**0.5 * MATRICES.reshape(ORDER, 4).T]) / ORDER**0.5).astype("f4")
"""[component, symmetry], orthogonal."""

_BLOCKS = np.einsum("ag,bh,ghq->abq", FOURIER, FOURIER, np.eye(ORDER)[QUOTIENT])
"""What each of a tied matrix's distinct blocks adds to each block in the Fourier basis."""


def change_basis(x: Float[Tensor, "*batch d"], basis: Float[Tensor, "8 8"]) -> Tensor:
    return (basis @ x.unflatten(-1, (ORDER, -1))).flatten(-2)


def to_fourier(x: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
    return change_basis(x, x.new_tensor(FOURIER))


def from_fourier(x: Float[Tensor, "*batch d"]) -> Float[Tensor, "*batch d"]:
    return change_basis(x, x.new_tensor(FOURIER.T))


def to_dense(
    signs: Float[Tensor, "4 m n"], plane: Float[Tensor, "2*m 2*n"]
) -> Float[Tensor, "8*m 8*n"]:
    """The matrix of a tied map, in the plain basis."""
    matrix = from_fourier(from_fourier(torch.block_diag(*signs, plane, plane)).T).T
    return unpack(pack(matrix))  # makes tied entries equal to the last bit


def from_dense(
    matrix: Float[Tensor, "8*m 8*n"],
) -> tuple[Float[Tensor, "4 m n"], Float[Tensor, "2*m 2*n"]]:
    distinct = pack(matrix).unflatten(1, (ORDER, -1))
    blocks = einsum(matrix.new_tensor(_BLOCKS), distinct, "a b g, m g n -> a b m n")
    plane = rearrange(blocks[4:6, 4:6], "a b m n -> (a m) (b n)")
    return einsum(blocks[:4, :4], "a a m n -> a m n"), plane


def pack(matrix: Float[Tensor, "*batch 8*m 8*n"]) -> Float[Tensor, "*batch m 8*n"]:
    """The first eighth of a tied matrix's rows. The others are rearranged copies."""
    return matrix[..., : matrix.shape[-2] // ORDER, :]


def unpack(rows: Float[Tensor, "*batch m 8*n"]) -> Float[Tensor, "*batch 8*m 8*n"]:
    blocks = rows.unflatten(-1, (ORDER, -1))[..., torch.from_numpy(QUOTIENT), :]
    return rearrange(blocks, "... m g h n -> ... (g m) (h n)")
