"""All the blocks of the tied GPT as one autograd function, for the CPU.

Its matrices are so small that torch spends as long between products as in them. Here a few games
go through each layer while its weights are in cache, and other threads are free to take others.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Float32
from torch import Tensor

from mwi.models.config import Config
from mwi.models.symmetry import ORDER
from mwi.models.tied import TiedGPT
from mwi.train.gpt.cpu_kernels.operations import (
    COLUMNS,
    ROWS,
    Stream,
    Weights,
    activate,
    activate_backward,
    add_normalise_backward,
    add_weight_gradient,
    attend,
    attend_backward,
    kernel,
    linear,
    normalise,
)
from mwi.train.gpt.cpu_kernels.simd import WIDTH

Games = Float32[np.ndarray, "game pos d"]


class _Maps(NamedTuple):
    q: Weights
    k: Weights
    v: Weights
    out: Weights
    up: Weights
    down: Weights


class _Tape(NamedTuple):
    """What the forward pass keeps for the backward pass, in a slot for each layer and game."""

    streams: Float32[np.ndarray, "slot 6 pos d"]
    hidden: Float32[np.ndarray, "slot 2 pos d_mlp"]
    patterns: Float32[np.ndarray, "slot pos pos*head"]
    scales: Float32[np.ndarray, "slot 2 pos"]


def supports(cfg: Config) -> bool:
    widths = (cfg.d_model, cfg.d_mlp)
    return cfg.n_heads == WIDTH and all(d and d % (ORDER * COLUMNS) == 0 for d in widths)


@kernel
def _attention(x: Stream, maps: _Maps, layer: int, tape: _Tape, slot: int) -> None:
    s = tape.streams[slot]
    attn_in, q, k, v, z = s[0], s[1], s[2], s[3], s[4]
    normalise(x, tape.scales[slot, 0], attn_in)
    for part in range(3):
        linear(attn_in, maps[part], layer, s[1 + part], False)
    attend(q, k, v, tape.patterns[slot], z)
    linear(z, maps.out, layer, x, True)


@kernel
def _mlp(x: Stream, maps: _Maps, bias: Stream, layer: int, tape: _Tape, slot: int) -> None:
    mlp_in, hidden, activated = tape.streams[slot, 5], tape.hidden[slot, 0], tape.hidden[slot, 1]
    normalise(x, tape.scales[slot, 1], mlp_in)
    linear(mlp_in, maps.up, layer, hidden, False)
    activate(hidden, bias[layer : layer + 1], activated)
    linear(activated, maps.down, layer, x, True)


@kernel
def _forward(x: Games, maps: _Maps, bias: Stream, tape: _Tape) -> None:
    for layer in range(len(bias)):
        for game in range(len(x)):
            _attention(x[game], maps, layer, tape, layer * len(x) + game)
        for game in range(len(x)):
            _mlp(x[game], maps, bias, layer, tape, layer * len(x) + game)


@kernel
def _attention_backward(
    d_x: Stream, transposed: _Maps, d_maps: _Maps, layer: int, tape: _Tape, slot: int, work: _Tape
) -> None:
    s = tape.streams[slot]
    attn_in, q, k, v, z = s[0], s[1], s[2], s[3], s[4]
    d_in, d_z, d_qkv = work.streams[0, 0], work.streams[0, 1], work.streams[0, 2:5]
    add_weight_gradient(z, d_x, d_maps.out, layer)
    linear(d_x, transposed.out, layer, d_z, False)
    attend_backward(q, k, v, tape.patterns[slot], d_z, work.patterns[0], d_qkv)
    for part in range(3):
        add_weight_gradient(attn_in, d_qkv[part], d_maps[part], layer)
        linear(d_qkv[part], transposed[part], layer, d_in, part > 0)
    add_normalise_backward(attn_in, tape.scales[slot, 0], d_in, d_x)


@kernel
def _mlp_backward(
    d_x: Stream,
    transposed: _Maps,
    d_maps: _Maps,
    d_bias: Stream,
    layer: int,
    tape: _Tape,
    slot: int,
    work: _Tape,
) -> None:
    mlp_in, rectified, activated = tape.streams[slot, 5], tape.hidden[slot, 0], tape.hidden[slot, 1]
    d_in, d_hidden = work.streams[0, 0], work.hidden[0, 0]
    add_weight_gradient(activated, d_x, d_maps.down, layer)
    linear(d_x, transposed.down, layer, d_hidden, False)
    activate_backward(rectified, d_hidden, d_bias[layer : layer + 1])
    add_weight_gradient(mlp_in, d_hidden, d_maps.up, layer)
    linear(d_hidden, transposed.up, layer, d_in, False)
    add_normalise_backward(mlp_in, tape.scales[slot, 1], d_in, d_x)


@kernel
def _backward(
    d_x: Games, transposed: _Maps, d_maps: _Maps, d_bias: Stream, tape: _Tape, work: _Tape
) -> None:
    for layer in range(len(d_bias) - 1, -1, -1):
        first = layer * len(d_x)
        for game in range(len(d_x)):
            _mlp_backward(d_x[game], transposed, d_maps, d_bias, layer, tape, first + game, work)
        for game in range(len(d_x)):
            _attention_backward(d_x[game], transposed, d_maps, layer, tape, first + game, work)


def _empty(*shape: int) -> np.ndarray:
    """Rows a cache line further apart than they need be, or they would all share a cache set."""
    return torch.empty(*shape[:-1], shape[-1] + 16, dtype=torch.float32).numpy()[..., : shape[-1]]


def _tape(n_slots: int, n_pos: int, d_model: int, d_mlp: int) -> _Tape:
    return _Tape(
        _empty(n_slots, 6, n_pos, d_model),
        _empty(n_slots, 2, n_pos, d_mlp),
        _empty(n_slots, n_pos, n_pos * WIDTH),
        _empty(n_slots, 2, n_pos),
    )


def _spaced(x: Tensor) -> np.ndarray:
    copy = _empty(*x.shape)
    copy[:] = x.detach().numpy()
    return copy


def _maps(weights: list[Tensor]) -> _Maps:
    arrays = [weight.detach().contiguous().numpy() for weight in weights]
    return _Maps(*zip(arrays[::2], arrays[1::2], strict=True))


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, *weights: Tensor) -> Tensor:
        stream, maps, biases = _spaced(x), _maps(list(weights)), _spaced(bias)
        ctx.sizes = (x.shape[1], x.shape[2], bias.shape[1])
        ctx.tape = _tape(len(bias) * len(x), *ctx.sizes)
        _forward(stream, maps, biases, ctx.tape)
        ctx.save_for_backward(bias, *weights)
        return torch.from_numpy(stream)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        bias, *weights = ctx.saved_tensors
        d_x, d_bias = _spaced(grads[0]), _spaced(torch.zeros_like(bias))
        d_weights = [weight.new_zeros(weight.shape) for weight in weights]
        transposed, d_maps = _maps([weight.mT for weight in weights]), _maps(d_weights)
        _backward(d_x, transposed, d_maps, d_bias, ctx.tape, _tape(1, *ctx.sizes))
        return torch.from_numpy(d_x), torch.from_numpy(d_bias), *d_weights


class KernelGPT(TiedGPT):
    """A `TiedGPT` whose blocks run as the kernels above, wherever those apply."""

    def blocks(self, x: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
        if not (x.is_cpu and x.dtype == torch.float32 and supports(self.cfg)):
            return super().blocks(x)
        padded = F.pad(x, (0, 0, 0, -x.shape[1] % ROWS))  # later positions touch no earlier one
        bias, weights = self.bias.repeat(1, ORDER), self.matrices().values()
        return _Blocks.apply(padded, bias, *weights)[:, : x.shape[1]]
