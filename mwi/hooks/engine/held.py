"""A block made linear around one run, as attribution graphs and RelP make it.

The values stay the model's own. Only gradients differ, since three things are *held* as they were:

1. the scale of every norm, and the attention pattern;
2. the gain of every activation function, which is its output over its input;
3. in a gated MLP, each factor of the product in turn, so that the two share its relevance equally.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial

import torch
from torch import Tensor

from mwi.hooks.access.parts import Heads, Norm
from mwi.hooks.engine.block import Block, Stream, precise
from mwi.hooks.engine.transformer import Transformer


def held(block: Block) -> Block:
    parts, new = block.parts, copy(block)
    norms = {
        "attn_in": parts.before_attention,
        "attn_out": parts.after_attention,
        "mlp_in": parts.before_mlp,
        "mlp_out": parts.after_mlp,
    }
    steps: dict[str, Callable[..., Tensor]] = {
        site: partial(_with_scale_held, norm) for site, norm in norms.items() if norm
    }

    def mixed(q: Heads, k: Heads, v: Heads, _: None) -> Heads:
        return block.mixed(parts.attention.pattern(q.detach(), k.detach()).detach(), v)

    steps["z"] = mixed
    if parts.activation is not None:
        steps["activated"] = partial(_with_gain_held, parts.activation)
    if parts.pre_linear is not None:
        steps["mlp_post"] = partial(_halved, block.steps["mlp_post"][0])
    new.steps = {site: (steps.get(site, f), given) for site, (f, given) in block.steps.items()}
    return new


def held_logits(engine: Transformer, x: Stream) -> Tensor:
    """The last norm's scale is held, and so is the gain of a cap on the logits."""
    norm, unembedding, cap = (
        getattr(engine.anatomy, name) for name in ("final_norm", "unembedding", "cap")
    )
    logits = precise(unembedding(_with_scale_held(norm, x) if norm else x))
    return _with_gain_held(lambda raw: cap * (raw / cap).tanh(), logits) if cap else logits


def _with_scale_held(norm: Norm, x: Tensor) -> Tensor:
    x = precise(x)
    return norm.measured.held(x.detach(), x) + norm.measured.bias


def _with_gain_held(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    given = x.detach()
    out = function(given).detach()
    return out + torch.where(given == 0, 0, out / given) * (x - given)


def _halved(product: Callable[..., Tensor], *factors: Tensor) -> Tensor:
    whole = product(*factors)
    return (whole + whole.detach()) / 2
