"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

`torch.optim.Muon` takes single matrices only and works in bfloat16, which most CPUs emulate.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

_HEADS_JOIN = {"W_Q": "columns", "W_K": "columns", "W_V": "columns", "W_O": "rows"}


def orthogonalise(
    x: Float[Tensor, "n rows columns"], precision: torch.dtype | None = None
) -> Float[Tensor, "n rows columns"]:
    """Move every singular value close to 1, by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, precision).mT
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)).to(precision or x.dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """For named stacks of matrices laid out `[..., d_in, d_out]`.

    Unless `by_head`, the heads of an attention weight are joined into one matrix. With `together`,
    all the weights of one shape take a single call, which saves a GPU many small launches.
    """

    def __init__(
        self,
        matrices: Mapping[str, Tensor],
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
        by_head: bool = True,
        together: bool = False,
        precision: torch.dtype | None = None,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__([*matrices.values()], settings)
        self._together, self._precision = together, precision
        self._stacks: dict[tuple[str | None, Any], list[Tensor]] = defaultdict(list)
        for name, weight in matrices.items():
            heads = None if by_head else _HEADS_JOIN.get(name.rpartition(".")[2])
            self._stacks[heads, weight.shape if together else name].append(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for (heads, _), weights in self._stacks.items():
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            gradients: list[Any] = [weight.grad for weight in weights]
            torch._foreach_lerp_(velocities, gradients, 1 - group["momentum"])
            ahead = torch.stack(torch._foreach_lerp(gradients, velocities, group["momentum"]))
            updates, scale = self._orthogonalised(ahead, heads)
            updates = updates.contiguous() if self._together else updates
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_sub_(weights, updates.unbind(), alpha=group["lr"] * scale)

    def _orthogonalised(self, stack: Tensor, heads: str | None) -> tuple[Tensor, float]:
        """The updates, and the factor that keeps a wide matrix's outputs the size of a square's."""
        laid_out = stack.transpose(1, 2) if heads == "columns" else stack
        if heads is None:
            matrices = stack.flatten(0, -3)
        else:
            matrices = laid_out.flatten(2) if heads == "columns" else laid_out.flatten(1, 2)
        updates = orthogonalise(matrices, self._precision).to(stack).reshape(laid_out.shape)
        scale = max(1, matrices.shape[2] / matrices.shape[1]) ** 0.5
        return updates.transpose(1, 2) if heads == "columns" else updates, scale
