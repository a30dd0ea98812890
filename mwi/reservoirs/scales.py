"""How a policy's numbers, of order 1, become states of a system, and its rates become numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

FLOOR, CEILING = 1e-5, 1e8
INFINITE_RATE = 1e6

Vector = tuple[float, ...]


@dataclass(frozen=True)
class Scales:
    mean: Vector
    deviation: Vector
    low: Vector
    high: Vector
    rate_mean: Vector
    rate_deviation: Vector
    pools: tuple[tuple[int, int, float], ...] = ()
    """The species from a start up to a stop are rescaled to sum to a total."""

    def __post_init__(self) -> None:
        n = len(self.mean)
        for field in fields(self)[:-1]:
            values = np.asarray(getattr(self, field.name), dtype=float)
            if values.shape != (n,) or not np.isfinite(values).all():
                raise ValueError(f"{field.name} must be {n} finite numbers, one for each species")
            if field.name.endswith("deviation") and values.min() <= 0:
                raise ValueError(f"{field.name} must be above 0 for every species")
            object.__setattr__(self, field.name, tuple(values.tolist()))
        pools = tuple((int(start), int(stop), float(total)) for start, stop, total in self.pools)
        if not all(0 <= start < stop <= n for start, stop, _ in pools):
            raise ValueError(f"a pool reaches past the {n} species")
        object.__setattr__(self, "pools", pools)

    @classmethod
    def published(
        cls,
        mean: Sequence[float],
        deviation: Sequence[float],
        *,
        signed: bool = False,
        pools: Sequence[Any] = (),
    ) -> Scales:
        """As in the paper: one clamp for all, and rates scaled as states are."""
        low, high = (-CEILING if signed else FLOOR,) * len(mean), (CEILING,) * len(mean)
        pair = tuple(mean), tuple(deviation)
        return cls(*pair, low, high, *pair, tuple(pools))

    def plain(self) -> dict[str, Any]:
        return asdict(self)

    def table(self) -> Float[np.ndarray, "6 species"]:
        return np.array([getattr(self, field.name) for field in fields(self)[:-1]])

    def place(self, z: Float[Tensor, "*batch species"]) -> Float[Tensor, "*batch species"]:
        x = _like(self.mean, z) + _like(self.deviation, z) * z
        # In this order the value is exactly the clamp's, however far below it x lies.
        x = x.detach().clamp(_like(self.low, z), _like(self.high, z)) + (x - x.detach())
        for start, stop, total in self.pools:
            pool = x[..., start:stop]
            shares = pool * (total / pool.sum(-1, keepdim=True))
            x = torch.cat([x[..., :start], shares, x[..., stop:]], -1)
        return x

    def read(self, rates: Float[Tensor, "*batch species"]) -> Float[Tensor, "*batch species"]:
        finite = rates.nan_to_num(0.0, INFINITE_RATE, -INFINITE_RATE)
        return (finite - _like(self.rate_mean, rates)) / _like(self.rate_deviation, rates)


def _like(values: ArrayLike, other: Tensor) -> Tensor:
    return torch.tensor(values, dtype=other.dtype, device=other.device)
