"""The eight symmetries of a square, in the order that worlds, the trainer and checkpoints share."""

import numpy as np
from jaxtyping import Int

_SIGNS = [(1, 1), (1, -1), (-1, 1), (-1, -1)]

MATRICES = np.array([[[a, 0], [0, b]] for a, b in _SIGNS] + [[[0, a], [b, 0]] for a, b in _SIGNS])
"""[8, 2, 2]: how each symmetry moves a (row, column) offset from the centre. The first is none."""

KEEPS_DIAGONALS = MATRICES.sum(2).prod(1)
"""[8]: 1 where a symmetry maps each diagonal onto itself, and -1 where it exchanges the two."""

QUOTIENT = np.array(
    [[MATRICES.tolist().index((g.T @ h).tolist()) for h in MATRICES] for g in MATRICES]
)
"""[8, 8]: the index of `inverse(g) @ h`."""


def images(size: int) -> Int[np.ndarray, "8 square"]:
    """Where each symmetry sends each square of a board, numbered row by row."""
    doubled_offsets = 2 * np.indices((size, size)).reshape(2, -1) - (size - 1)
    moved = (MATRICES @ doubled_offsets + size - 1) // 2
    return moved[:, 0] * size + moved[:, 1]
