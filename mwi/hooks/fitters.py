"""Linear maps for every layer at once, fitted in memory that does not grow with the data."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from jaxtyping import Float, Num
from torch import Tensor


class RidgeFitter:
    def __init__(self, n_layers: int, d: int, n_targets: int) -> None:
        # float64: residual streams have large means, and the solve subtracts them back out.
        self._xx = torch.zeros(n_layers, d + 1, d + 1, dtype=torch.float64)
        self._xy = torch.zeros(n_layers, d + 1, n_targets, dtype=torch.float64)

    def update(self, acts: Float[Tensor, "layer n d"], targets: Num[Tensor, "n target"]) -> None:
        x = F.pad(acts, (0, 1), value=1.0).double()  # the ones carry the bias
        self._xx.baddbmm_(x.mT, x)
        self._xy += x.mT @ targets.double()

    def solve(
        self, l2: float
    ) -> tuple[Float[Tensor, "layer d target"], Float[Tensor, "layer target"]]:
        """The weights and bias that minimise squared error plus `l2` times the squared weights."""
        penalty = F.pad(self._xx.new_full((self._xx.shape[-1] - 1,), l2), (0, 1))
        # A layer at a time: with MKL, a batched solve fails after `torch.set_num_threads`.
        systems = zip(self._xx + penalty.diag(), self._xy, strict=True)
        solution = torch.stack([torch.linalg.solve(xx, xy) for xx, xy in systems]).float()
        return solution[:, :-1], solution[:, -1]
