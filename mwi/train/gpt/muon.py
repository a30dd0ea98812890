"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` takes single matrices only and works in bfloat16, which most CPUs emulate.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


def orthogonalise(x: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    """Move every singular value close to 1, by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """For stacks of matrices laid out `[..., d_in, d_out]`."""

    def __init__(
        self, params: Iterable[Tensor], *, lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
                velocity = self.state[weight]["velocity"].lerp_(weight.grad, 1 - group["momentum"])
                ahead = weight.grad.lerp(velocity, group["momentum"])
                d_in, d_out = weight.shape[-2:]
                update = orthogonalise(ahead.reshape(-1, d_in, d_out)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * max(1, d_out / d_in) ** 0.5)
