"""A tied HookedTransformer's streams by the trainer's kernels, in 3/16 of the arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi.models import symmetry
from mwi.models.config import Config
from mwi.models.tied import TiedGPT
from mwi.train.gpt.cpu_kernels import blocks

Pass = Callable[[Float[Tensor, "game pos d"], slice, bool], Float[Tensor, "layer game pos d"]]
"""From the stream that enters a range of layers, to the stream after each of them.

The flag says that it enters at the first one's MLP.
"""

WORTH_COMPILING = 5000
"""Tokens through the model. The kernels take some seconds to compile, once for an installation."""


@torch.no_grad()
def compiled_pass(model: Any, tokens: Int[Tensor, "game pos"]) -> Pass | None:
    """None unless the weights are still tied, and the first game's logits come out the same."""
    card, weights = getattr(model, "card", None), dict(model.named_parameters())
    if not (isinstance(card, dict) and card.get("tied") and tokens.is_cpu):
        return None
    cfg = Config(**card["config"])
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    if not (
        blocks.supports(cfg) and shapes == cfg.shapes() and all(map(_is_tied, weights.items()))
    ):
        return None
    # The embeddings are read from the model, so any table of images will do.
    twin = TiedGPT(cfg, torch.arange(cfg.d_vocab).expand(1, symmetry.ORDER, -1), torch.Generator())
    twin.restore(weights)

    def run(x: Tensor, layers: slice, from_mid: bool) -> Tensor:
        matrices = [matrix[layers] for matrix in twin.matrices()]
        return blocks.streams(symmetry.to_fourier(x), twin.bias[layers], matrices, from_mid)

    expected, x = model(tokens[:1]), model.embed(tokens[:1]) + model.pos_embed(tokens[:1])
    error = model.unembed(model.ln_final(run(x, slice(None), False)[-1])) - expected
    return run if error.abs().max() <= 1e-4 * expected.abs().max() else None


def _is_tied(named: tuple[str, Tensor]) -> bool:
    name, weight = named
    if weight.dtype != torch.float32 or not name.startswith("blocks."):
        return weight.dtype == torch.float32
    if ".W_" in name:
        return torch.equal(weight, symmetry.unpack(symmetry.pack(weight)))
    if name.endswith("b_in"):
        return torch.equal(weight, weight.roll(len(weight) // symmetry.ORDER))
    return not weight.any()
