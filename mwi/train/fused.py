"""The operations of `ops.py` for the CPU: autograd around `kernels.py` and block-wise products."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from mwi.train import kernels
from mwi.train.lanes import WIDTH
from mwi.train.config import EPS
from mwi.train.symmetry import ORDER


def supports(n_heads: int, d_mlp: int) -> bool:
    return n_heads == WIDTH and d_mlp % (ORDER * WIDTH) == 0


def _rows(x: Tensor) -> np.ndarray:
    return x.detach().contiguous().numpy().reshape(-1, x.shape[-1])


def _lanes(x: Tensor) -> np.ndarray:
    return _rows(x).reshape(-1, x.shape[-1] // WIDTH, WIDTH)


def _heads(x: Tensor) -> np.ndarray:
    return _rows(x).reshape(*x.shape[:2], -1, WIDTH)


def _blocks(x: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a stream: its four sign components, and the two rows of its plane."""
    width = x.shape[-1]
    m, n = width // ORDER, x.numel() // width
    signs = x.as_strided((4, n, m), (m, width, 1))
    return signs, x.as_strided((2, n, 2 * m), (2 * m, width, 1), x.storage_offset() + 4 * m)


def _multiply(x: Tensor, signs: Tensor, plane: Tensor) -> Tensor:
    out = x.new_empty(*x.shape[:-1], ORDER * signs.shape[-1])
    (x_signs, x_plane), (out_signs, out_plane) = _blocks(x), _blocks(out)
    torch.bmm(x_signs, signs, out=out_signs)
    torch.bmm(x_plane, plane.expand(2, -1, -1), out=out_plane)
    return out


class _Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, signs: Tensor, plane: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, signs, plane)
        return _multiply(x, signs, plane)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (x, signs, plane), d_out = ctx.saved_tensors, grads[0].contiguous()
        (x_signs, x_plane), (d_signs, d_plane) = _blocks(x), _blocks(d_out)
        d_x = _multiply(d_out, signs.mT, plane.mT)
        return d_x, torch.bmm(x_signs.mT, d_signs), torch.bmm(x_plane.mT, d_plane).sum(0)


class _Normalise(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, scales = x.new_empty(x.shape), x.new_empty(x.numel() // x.shape[-1])
        kernels.normalise(_rows(x), EPS, _rows(out), scales.numpy())
        ctx.save_for_backward(out, scales)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        out, scales = ctx.saved_tensors
        d_x = torch.empty_like(out)
        kernels.normalise_backward(_rows(out), scales.numpy(), _rows(grads[0]), _rows(d_x))
        return d_x


class _Attend(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, n_heads: int) -> Tensor:
        n_games, n_pos, width = qkv.shape
        z = qkv.new_empty(n_games, n_pos, width // 3)
        patterns = qkv.new_empty(n_games, kernels.padded(n_pos), kernels.padded(n_pos), n_heads)
        kernels.attend(_heads(qkv), _heads(z), patterns.numpy())
        ctx.save_for_backward(qkv, patterns)
        return z

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        qkv, patterns = ctx.saved_tensors
        d_qkv = qkv.new_empty(qkv.shape)
        kernels.attend_backward(_heads(qkv), patterns.numpy(), _heads(grads[0]), _heads(d_qkv))
        return d_qkv, None


class _Activate(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor) -> Tensor:
        rectified, out = x.new_empty(x.shape), x.new_empty(x.shape)
        kernels.activate(_lanes(x), _lanes(bias), _lanes(rectified), _lanes(out))
        ctx.save_for_backward(rectified)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        (rectified,) = ctx.saved_tensors
        d_x, d_bias = torch.empty_like(rectified), rectified.new_zeros(rectified.shape[-1] // ORDER)
        kernels.activate_backward(_lanes(rectified), _lanes(grads[0]), _lanes(d_x), _lanes(d_bias))
        return d_x, d_bias


normalise = _Normalise.apply
linear = _Linear.apply
attend = _Attend.apply
activate = _Activate.apply
