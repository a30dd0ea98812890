"""One component's share, split further: a head's by source token, and an MLP's by neuron."""

from __future__ import annotations

import re

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.parts import Norm
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.head_inputs import own_block
from mwi.hooks.core import capture
from mwi.hooks.core.units import units_at
from mwi.hooks.engine.block import Block, precise
from mwi.hooks.engine.transformer import transformer_of
from mwi.inputs.batches import Batch

Weights = Float[Tensor, "#n d feature"]


def split(
    model: Hookable, name: str, batch: Batch, at: Bool[Tensor, "batch place"], weights: Weights
) -> tuple[list[str], Float[Tensor, "n part feature"]]:
    """The parts' names, and what each writes along `weights` at the tokens `at`."""
    layer, *head = map(int, re.findall(r"\d+", name))
    block = own_block(transformer_of(model, "splitting a component"), layer)
    if not head:
        (acts,) = capture.record(model, batch, [units_at(model, layer, None, None)], whole=False)
        names = [f"{name}.n{index}" for index in range(acts.shape[2])]
        return names, by_neuron(block, acts[at], weights)
    points = [sites.locate(model, site, layer) for site in ("pattern", "v", "z")]
    pattern, v, z = capture.record(model, batch, points, whole=False)
    own, games = precise(v[:, :, head[0] * v.shape[2] // block.n_heads]), at.nonzero()[:, 0]
    pull = before_output(block, head[0], z[at], weights).expand(len(games), -1, -1)
    read = torch.cat([own[game] @ pull[games == game] for game in range(len(at))])
    shares = precise(pattern[:, :, head[0]][at])[..., None] * read
    longest = int(batch.text._lengths.max())
    shares = torch.nn.functional.pad(shares, (0, 0, 0, longest - batch.width))
    return [f"pos {place}" for place in range(longest)], shares


def by_neuron(
    block: Block, acts: Float[Tensor, "n neuron"], weights: Weights
) -> Float[Tensor, "n neuron feature"]:
    down, after = block.parts.down, block.parts.after_mlp
    assert down is not None
    weights = _through(after, down(acts), weights) if after else weights
    return precise(acts)[..., None] * torch.einsum("ud,ndf->nuf", precise(down.matrix), weights)


def before_output(
    block: Block, head: int, z: Float[Tensor, "n head d_head"], weights: Weights
) -> Float[Tensor, "#n d_head feature"]:
    """What reads from one head's output that which `weights` read from what it writes."""
    o, after = block.parts.o, block.parts.after_attention
    weights = _through(after, o(z.flatten(1)), weights) if after else weights
    return precise(o.matrix.unflatten(0, (block.n_heads, -1))[head]) @ weights


def _through(norm: Norm, given: Float[Tensor, "n d"], weights: Weights) -> Weights:
    return norm.measured.reading(weights.mT).mT * norm.measured.factor(precise(given))[..., None]
