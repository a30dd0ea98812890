"""What one head reads, as directions in the stream before its layer.

With the norm's scale held, a query, a key and a value are linear in that stream, and an attention
score is linear in either of the first two. So a number that is read from them is a dot product with
the stream at each token, which `Writers` can split.
"""

from __future__ import annotations

import torch
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.engine.block import Block, Stream, precise
from mwi.hooks.engine.transformer import Transformer

ByPair = Float[Tensor, "game query key"]
Vectors = Float[Tensor, "game pos d_head"]


class HeadRun:
    """One head on a batch, from the stream before its layer."""

    def __init__(self, engine: Transformer, layer: int, head: int, stream: Stream) -> None:
        self.block, self.head, self.stream = own_block(engine, layer), head, precise(stream)
        state = self.block.state(resid_pre=stream)
        self._given = {side: self.block.for_each_head(state[side]) for side in "qkv"}
        self.vectors = {side: precise(x[:, :, head]) for side, x in self._given.items()}
        self.pattern: ByPair = precise(state["pattern"][:, :, head])
        self.written: Stream = self.block.written(state["z"], slice(head, head + 1))[:, :, 0]
        self.z = state["z"]

    def scores(self, q: Vectors, k: Vectors) -> ByPair:
        """By the model's own attention, so with its rotations and norms. A masked one is -inf."""
        whole = (
            self._given[side].select_scatter(new.to(self._given[side]), 2, self.head)
            for side, new in zip("qk", (q, k), strict=True)
        )
        return precise(self.block.parts.attention.scores(*whole)[:, :, self.head])

    def weighed(self, weights: ByPair, q: Vectors, k: Vectors) -> ByPair:
        return self.scores(q, k).where(weights != 0, 0) * weights

    def pulls(self, weights: ByPair) -> dict[str, Vectors]:
        """Vectors whose products with the queries, or the keys, sum to the weighted scores."""
        with torch.enable_grad(), OrdinaryTensors():
            given = [self.vectors[side].clone().requires_grad_() for side in "qk"]
            terms = self.weighed(weights, *given)
            slopes = torch.autograd.grad(terms.sum(), given)
        found = {}
        for side, slope, own in zip("qk", slopes, (terms.sum(2), terms.sum(1)), strict=True):
            # A norm on the vector hides its own direction from the gradient. That is put back.
            x = self.vectors[side]
            hidden = (own.detach() - (slope * x).sum(2)) / x.square().sum(2).clamp(min=1e-30)
            found[side] = slope + hidden[..., None] * x
        return found

    def in_stream(self, side: str, pull: Vectors) -> tuple[Stream, Float[Tensor, "game pos"]]:
        """The direction in the stream and the constant that give `pull` times a side's vector."""
        matrix, bias = (precise(x[0]) for x in self.block.by_head(side, [self.head]))
        direction, constant = pull @ matrix.T, pull @ bias
        if norm := self.block.parts.before_attention:
            constant = constant + direction @ norm.measured.bias
            direction = norm.measured.reading(direction) * norm.measured.factor(self.stream)
        return direction, constant


def own_block(engine: Transformer, layer: int) -> Block:
    """Of the general path, whose attention can show its scores."""
    return Block(engine.anatomy.layers[sites.index(layer, len(engine.blocks), "layer")])
