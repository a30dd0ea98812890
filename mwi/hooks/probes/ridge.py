"""Linear maps for every layer at once, fitted in memory that does not grow with the data."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Num
from torch import Tensor

_MAX_NUMBERS = 2**29  # 4 GB of sums


def require_room(n_layers: int, d: int, n_targets: int) -> None:
    if n_layers * d * (d + n_targets) > _MAX_NUMBERS:
        raise ValueError(
            f"{n_layers} layers of width {d:,} with {n_targets:,} outputs need over 4 GB of sums; "
            "take one layer at a time, by its hook's full name"
        )


class RidgeFitter:
    def __init__(
        self, n_layers: int, d: int, n_targets: int, device: torch.device | None = None
    ) -> None:
        require_room(n_layers, d, n_targets)
        # float64: residual streams have large means, and the solve subtracts them back out.
        self._xx = torch.zeros(n_layers, d + 1, d + 1, dtype=torch.float64, device=device)
        self._xy = torch.zeros(n_layers, d + 1, n_targets, dtype=torch.float64, device=device)

    def update(self, acts: Float[Tensor, "layer n d"], targets: Num[Tensor, "n target"]) -> None:
        y, half = targets.double(), acts.shape[2] // 2
        x = y.new_ones(len(y), acts.shape[2] + 1)  # the last column carries the bias
        for layer, xx, xy in zip(acts, self._xx, self._xy, strict=True):
            x[:, :-1] = layer
            xx[:half].addmm_(x[:, :half].T, x)  # it is symmetric, so a quarter is left out
            xx[half:, half:].addmm_(x[:, half:].T, x[:, half:])
            xy.addmm_(x.T, y)

    def solve(
        self, l2: float
    ) -> tuple[Float[Tensor, "layer d target"], Float[Tensor, "layer target"]]:
        """The weights and bias that minimise squared error plus `l2` times the squared weights."""
        penalty = F.pad(self._xx.new_full((self._xx.shape[-1] - 1,), l2), (0, 1)).diag()
        # A layer at a time: with MKL, a batched solve fails after `torch.set_num_threads`.
        solutions = [
            torch.linalg.solve(xx.triu() + xx.triu(1).T + penalty, xy)
            for xx, xy in zip(self._xx, self._xy, strict=True)
        ]
        solution = torch.stack(solutions).float()
        return solution[:, :-1], solution[:, -1]


class PatternFitter:
    """The regression the other way round: of the activations on the label.

    A probe's weights cancel whatever else is in the activations, so they point where little of the
    label's own variation lies. These slopes point along it (Haufe et al., 2014).
    """

    def __init__(self) -> None:
        self._sums: list[Any] = [0.0] * 5

    def update(self, acts: Float[Tensor, "layer n d"], targets: Num[Tensor, "n target"]) -> None:
        require_room(1, targets.shape[1], 0)
        x, y = acts.double(), targets.double()
        new = (len(y), x.sum(1)[..., None], y.sum(0), y.T @ y, x.mT @ y)
        self._sums = [old + each for old, each in zip(self._sums, new, strict=True)]

    def solve(self) -> Float[Tensor, "layer d target"]:
        """A direction in which the label never varies, such as its sum, has the slope 0."""
        n, x, y, yy, xy = self._sums
        spread = yy - y.outer(y) / n
        varies = spread.diag() > 1e-12 * yy.diag()
        units = torch.where(varies, spread.diag().rsqrt(), 0)  # entries may differ in scale
        inverse = torch.linalg.pinv(spread * units.outer(units), rtol=1e-5, hermitian=True)
        return ((xy - x * y / n) @ (inverse * units.outer(units))).float()
