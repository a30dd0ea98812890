"""The four operations of the tied GPT in plain torch, on streams in the Fourier basis.

A GPU runs these. The CPU runs `fused.py`, which the tests hold equal to them.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from mwi.train.config import EPS
from mwi.train.symmetry import ORDER, from_fourier, to_fourier


def normalise(x: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


def linear(
    x: Float[Tensor, "game pos 8*m"], signs: Float[Tensor, "4 m n"], plane: Float[Tensor, "2*m 2*n"]
) -> Float[Tensor, "game pos 8*n"]:
    return x @ torch.block_diag(*signs, plane, plane)


def attend(qkv: Float[Tensor, "game pos 3*d"], n_heads: int) -> Float[Tensor, "game pos d"]:
    """Each head reads every component, so a symmetry leaves its pattern as it was."""
    q, k, v = rearrange(qkv, "b t (g part c h) -> part b h t (g c)", g=ORDER, part=3, h=n_heads)
    z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return rearrange(z, "b h t (g c) -> b t (g c h)", g=ORDER)


def activate(
    x: Float[Tensor, "game pos 8*m"], bias: Float[Tensor, " m"]
) -> Float[Tensor, "game pos 8*m"]:
    """Squared ReLU in the plain basis, where a symmetry only permutes the neurons."""
    return to_fourier((from_fourier(x) + bias.repeat(ORDER)).relu().square())
