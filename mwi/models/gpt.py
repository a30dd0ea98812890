"""An ordinary pre-LayerNorm GPT, its parameters held under TransformerLens's names and shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from mwi.models.config import EPS, Config

_FEW_TOKENS = 512
_LEFT_AT_ZERO = ("b_Q", "b_K", "b_V", "b_O", "b_out")
"""The biases that a model without LayerNorm gains does without too."""
_EMBED = 0.5
_MATCH = 5.0
"""The attention logit, at the start, between tokens that are alike."""


_USUAL_SPREADS = {f"W_{name}": 0.02 for name in ("E", "U", "Q", "K", "V", "O", "in", "out")}


def _unit_spreads(cfg: Config) -> dict[str, float]:
    """With no gains to set a scale, the stream starts at unit size and what writes to it at 0."""
    reading = cfg.d_model**-0.5
    return {"W_E": 1, "W_pos": 0.5, "W_in": reading} | {f"W_{p}": 0.7 * reading for p in "QKV"}


class _SquaredReLU(torch.autograd.Function):
    """Autograd would take four passes over the widest tensor in the model, where two will do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive.square()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient * ctx.saved_tensors[0]).mul_(2)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"gelu": F.gelu, "relu2": _SquaredReLU.apply}


def embedded(
    tokens: Int[Tensor, "game pos"], table: Float[Tensor, "vocab d"]
) -> Float[Tensor, "game pos d"]:
    """On a GPU this is a product: a lookup's gradient is slow when few rows take every update."""
    if table.is_cpu or len(table) > _FEW_TOKENS:
        return F.embedding(tokens, table)
    table = F.pad(table, (0, 0, 0, -len(table) % 8))  # tensor cores want multiples of eight
    return (tokens[..., None] == torch.arange(len(table), device=table.device)).to(table) @ table


def in_precision(x: Tensor, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Inside the block, products on the device of `x` are in `dtype`, if there is one."""
    return nullcontext() if dtype is None else torch.autocast(x.device.type, dtype)


def _normalise(
    x: Float[Tensor, "game pos d"], w: Mapping[str, Tensor], name: str, cfg: Config
) -> Float[Tensor, "game pos d"]:
    if cfg.normalization_type == "RMSPre":
        return F.rms_norm(x, x.shape[-1:], eps=EPS)
    return F.layer_norm(x, x.shape[-1:], w.get(f"{name}.w"), w.get(f"{name}.b"), EPS)


def _block(
    x: Float[Tensor, "game pos d"], w: Mapping[str, Tensor], cfg: Config
) -> Float[Tensor, "game pos d"]:
    """One layer. It is a function of its weights, so that one compiled copy serves them all."""
    weight = torch.stack([w[f"attn.W_{part}"] for part in "QKV"]).mT.flatten(0, 2)
    biases = [w[name] for name in ("attn.b_Q", "attn.b_K", "attn.b_V") if name in w]
    bias = torch.stack(biases).flatten() if biases else None
    qkv = F.linear(_normalise(x, w, "ln1", cfg), weight, bias)
    q, k, v = qkv.unflatten(2, (3, cfg.n_heads, -1)).permute(2, 0, 3, 1, 4)
    z = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
    x = x + F.linear(z, w["attn.W_O"].flatten(0, 1).T, w.get("attn.b_O"))
    if not cfg.d_mlp:
        return x

    hidden = F.linear(_normalise(x, w, "ln2", cfg), w["mlp.W_in"].T, w["mlp.b_in"])
    return x + F.linear(ACTIVATIONS[cfg.act_fn](hidden), w["mlp.W_out"].T, w.get("mlp.b_out"))


class PlainGPT(nn.Module):
    """With `parts`, tokens that have a part in common share a vector for it, in and out.

    A trainer may replace `block` by a compiled one, and set the `precision` of its products.
    """

    def __init__(
        self,
        cfg: Config,
        rng: torch.Generator,
        parts: Sequence[Float[np.ndarray, "vocab _"]] = (),
    ) -> None:
        super().__init__()
        self.cfg, self.block = cfg, _block
        self.precision: torch.dtype | None = None
        folded = cfg.normalization_type == "LNPre"
        spreads = _unit_spreads(cfg) if folded else _USUAL_SPREADS
        for name, shape in cfg.shapes().items():
            if folded and name.endswith(_LEFT_AT_ZERO):
                continue
            start = torch.ones(shape) if name.endswith(".w") else torch.zeros(shape)
            if spread := spreads.get(name.rpartition(".")[2]):
                start.normal_(std=spread, generator=rng)
            self.register_parameter(name.replace(".", "/"), nn.Parameter(start))
        self.shared = None
        if parts:
            self.parts: Tensor
            self.register_buffer("parts", torch.from_numpy(np.hstack(parts)), persistent=False)
            self.shared = nn.Parameter(self._start_alike([part.shape[1] for part in parts], rng))

    @property
    def weights(self) -> dict[str, nn.Parameter]:
        named = self.named_parameters()
        return {name.replace("/", "."): weight for name, weight in named if name != "shared"}

    @torch.no_grad()
    def _start_alike(self, sizes: list[int], rng: torch.Generator) -> Float[Tensor, "2 value d"]:
        """Draw the shared vectors, and start each head of layer 0 matching tokens by one part.

        Keys equal to queries do that (Trockman and Kolter, 2023). From small random weights, a
        poker model stays for long on a plateau where it sees no pair and no flush.
        """
        w, cfg = self.weights, self.cfg
        into, out = torch.randn(2, sum(sizes), cfg.d_model, generator=rng)
        w["embed.W_E"].normal_(std=_EMBED, generator=rng)[self.parts.any(1)] *= 0.1
        w["pos_embed.W_pos"].normal_(std=_EMBED / 2, generator=rng)
        for name, weight in w.items():
            if name.endswith(("W_Q", "W_K", "W_V", "W_in")):
                weight.normal_(std=0.64 / cfg.d_model**0.5, generator=rng)
        # Each reads 1 for its own value and 0 for any other, once the embedding is normalised.
        readers = (torch.linalg.pinv(into) * (len(sizes) + 0.25) ** 0.5).split(sizes, 1)
        for head, reader in zip(range(cfg.n_heads), cycle(readers)):
            codes = nn.init.orthogonal_(torch.empty(reader.shape[1], cfg.d_head), generator=rng)
            for side in ("W_Q", "W_K"):
                w[f"blocks.0.attn.{side}"][head] = (
                    reader @ codes * (_MATCH * cfg.d_head**0.5) ** 0.5
                )
        return torch.stack([_EMBED * into, 0.02 * out])

    def _summed(self) -> Mapping[str, Tensor]:
        if self.shared is None:
            return self.weights
        w, (into, out) = self.weights, self.parts @ self.shared
        return {**w, "embed.W_E": w["embed.W_E"] + into, "unembed.W_U": w["unembed.W_U"] + out.T}

    def matrices(self) -> dict[str, nn.Parameter]:
        return {n: w for n, w in self.weights.items() if n.startswith("blocks") and ".W_" in n}

    def forward(self, tokens: Int[Tensor, "game pos"]) -> Float[Tensor, "game pos vocab"]:
        w = self._summed()
        layers: list[dict[str, Tensor]] = [{} for _ in range(self.cfg.n_layers)]
        for name, weight in w.items():
            if name.startswith("blocks."):
                _, layer, own = name.split(".", 2)
                layers[int(layer)][own] = weight
        x = embedded(tokens, w["embed.W_E"]) + w["pos_embed.W_pos"][: tokens.shape[1]]
        with in_precision(x, self.precision):
            for weights in layers:
                x = self.block(x, weights, self.cfg)
        return _normalise(x, w, "ln_final", self.cfg) @ w["unembed.W_U"] + w["unembed.b_U"]

    def export(self) -> dict[str, Tensor]:
        """The weights of the equal HookedTransformer."""
        zeros = {name: torch.zeros(shape) for name, shape in self.cfg.shapes().items()}
        return zeros | {name: w.detach().cpu().clone() for name, w in self._summed().items()}

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """The inverse of `export`."""
        for name, weight in self.weights.items():
            weight.copy_(weights[name])
        if self.shared is not None:
            self.shared.zero_()
