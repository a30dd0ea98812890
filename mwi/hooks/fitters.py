"""Linear maps for every layer at once, fitted in memory that does not grow with the data."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor


def _with_ones(acts: Float[Tensor, "layer n d"]) -> Float[Tensor, "layer n d+1"]:
    return F.pad(acts, (0, 1), value=1.0)  # the ones carry the bias


class RidgeFitter:
    """Least squares from running sums."""

    def __init__(self, n_layers: int, d: int, n_targets: int) -> None:
        # float64: residual streams have large means, and the solve subtracts them back out.
        self.xx = torch.zeros(n_layers, d + 1, d + 1, dtype=torch.float64)
        self.xy = torch.zeros(n_layers, d + 1, n_targets, dtype=torch.float64)

    def update(self, acts: Float[Tensor, "layer n d"], targets: Float[Tensor, "n target"]) -> None:
        x = _with_ones(acts).double()
        self.xx.baddbmm_(x.mT, x)
        self.xy += x.mT @ targets.double()

    def gram(self, l2: float) -> Float[Tensor, "layer d+1 d+1"]:
        return self.xx + F.pad(self.xx.new_full((self.xx.shape[-1] - 1,), l2), (0, 1)).diag()

    def solve(self, l2: float) -> Float[Tensor, "layer d+1 target"]:
        """Minimise summed squared error plus `l2` times the squared weights. The bias is free."""
        return torch.linalg.solve(self.gram(l2), self.xy).float()
