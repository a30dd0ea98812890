"""A regression tree for every unit of a layer, all grown at once.

1. Every token starts in the root of each unit's tree.
2. For one node, two matrix products give every unit's count and sum of activations under every
   condition: who is in the node, and their activations, against the conditions.
3. Each unit splits the node by the condition that removes most squared error.
4. Only the child where it holds needs products. Its sibling has what is left of their parent.

Node 0 is the root, and the children of node `i` are `2i + 1`, for no, and `2i + 2`, for yes.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

_UNITS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Trees:
    asks: Int[Tensor, "node unit"]
    """The condition at each inner node, or -1 where the node is not split and all go on as no."""
    means: Float[Tensor, "leaf unit"]
    counts: Float[Tensor, "leaf unit"]

    @property
    def depth(self) -> int:
        return len(self.asks).bit_length()

    def leaves(self, holds: Bool[Tensor, "n condition"]) -> Int[Tensor, "n unit"]:
        node = self.asks.new_zeros(len(holds), self.asks.shape[1])
        for _ in range(self.depth):
            node = 2 * node + 1 + _answers(holds, self.asks.gather(0, node))
        return node - len(self.asks)

    def __call__(self, holds: Bool[Tensor, "n condition"]) -> Float[Tensor, "n unit"]:
        return self.means.gather(0, self.leaves(holds))

    @property
    def under(self) -> Float[Tensor, "node leaf"]:
        """1 where a leaf is a node itself, or lies under it."""
        levels = (torch.eye(2**level) for level in range(self.depth + 1))
        return torch.cat([x.repeat_interleave(len(self.means) // len(x), 1) for x in levels])

    def path(self, unit: int, node: int) -> list[tuple[int, bool]]:
        """The conditions on the way from the root to a node, each with its answer."""
        found = []
        while node:
            node, answer = divmod(node - 1, 2)
            found.append((int(self.asks[node, unit]), bool(answer)))
        return [step for step in reversed(found) if step[0] >= 0]


def grown(
    holds: Bool[Tensor, "n condition"], acts: Float[Tensor, "n unit"], depth: int, least: int
) -> Trees:
    """A leaf has at least `least` tokens."""
    # One more condition that always holds gives each node's own count and sum.
    inputs = torch.cat([holds, holds.new_ones(len(holds), 1)], 1).T.contiguous().float()
    parts = [_grown(holds, inputs, some, depth, least) for some in acts.split(_UNITS_AT_ONCE, 1)]
    return Trees(*(torch.cat(each, 1) for each in zip(*parts, strict=True)))


def _grown(
    holds: Tensor, inputs: Tensor, acts: Tensor, depth: int, least: int
) -> tuple[Tensor, Tensor, Tensor]:
    mean = acts.mean(0)
    acts, place = acts - mean, torch.zeros_like(acts, dtype=torch.long)
    noise = 1e-9 * acts.square().sum(0) + 1e-10 * len(acts) * mean.square()
    counts = inputs.sum(1, keepdim=True).expand(-1, acts.shape[1])
    level, asks = torch.stack([counts, inputs @ acts])[None].double(), []
    for below in reversed(range(depth)):
        asks.append(best := _best(level, least, noise))
        place = 2 * place + _answers(holds, best.gather(0, place))
        if below:
            inside = ((place == 2 * node + 1).float() for node in range(len(level)))
            yes = torch.stack([torch.stack([inputs @ x, inputs @ (x * acts)]) for x in inside])
            level = torch.stack([level - yes, yes], 1).flatten(0, 1)
    blank = acts.new_zeros(2**depth, acts.shape[1])
    counts, sums = (blank.scatter_add(0, place, x) for x in (torch.ones_like(acts), acts))
    return torch.cat(asks), mean + sums / counts.clamp(min=1), counts


def _best(level: Float[Tensor, "node 2 condition unit"], least: int, noise: Tensor) -> Tensor:
    (n, total), (n_all, total_all) = level[:, :, :-1].unbind(1), level[:, :, -1:].unbind(1)
    gain = total**2 / n + (total_all - total) ** 2 / (n_all - n) - total_all**2 / n_all
    most, which = gain.where((n >= least) & (n_all - n >= least), 0).max(1)
    return which.where(most > noise, -1)


def _answers(holds: Tensor, asked: Int[Tensor, "n unit"]) -> Bool[Tensor, "n unit"]:
    return holds.gather(1, asked.clamp(min=0)) & (asked >= 0)
