"""An ordinary pre-LayerNorm GPT, its parameters held under TransformerLens's names and shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from mwi.models.config import EPS, Config

_EMBED = 0.5
_MATCH = 5.0
"""The attention logit, at the start, between tokens that are alike."""


class _SquaredReLU(torch.autograd.Function):
    """Autograd would take four passes over the widest tensor in the model, where two will do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive.square()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient * ctx.saved_tensors[0]).mul_(2)


class PlainGPT(nn.Module):
    """With `parts`, tokens that have a part in common share a vector for it, in and out."""

    def __init__(
        self,
        cfg: Config,
        rng: torch.Generator,
        parts: Sequence[Float[np.ndarray, "vocab _"]] = (),
    ) -> None:
        super().__init__()
        self.cfg = cfg
        self.weights: dict[str, nn.Parameter] = {}
        for name, shape in cfg.shapes().items():
            start = torch.ones(shape) if name.endswith(".w") else torch.zeros(shape)
            if ".W_" in name and not name.endswith("W_pos"):
                start.normal_(std=0.02, generator=rng)
            self.weights[name] = nn.Parameter(start)
            self.register_parameter(name.replace(".", "/"), self.weights[name])
        self.shared = None
        if parts:
            self.parts: Tensor
            self.register_buffer("parts", torch.from_numpy(np.hstack(parts)), persistent=False)
            self.shared = nn.Parameter(self._start_alike([part.shape[1] for part in parts], rng))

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

    def matrices(self) -> list[nn.Parameter]:
        return [
            w for name, w in self.weights.items() if name.startswith("blocks") and ".W_" in name
        ]

    def _normalise(self, x: Float[Tensor, "game pos d"], name: str) -> Float[Tensor, "game pos d"]:
        if self.cfg.normalization_type == "RMSPre":
            return F.rms_norm(x, x.shape[-1:], eps=EPS)
        gain, bias = self.weights[f"{name}.w"], self.weights[f"{name}.b"]
        return F.layer_norm(x, x.shape[-1:], gain, bias, EPS)

    def _attend(self, x: Float[Tensor, "game pos d"], name: str) -> Float[Tensor, "game pos d"]:
        w = self.weights
        weight = rearrange([w[f"{name}.W_{part}"] for part in "QKV"], "part h d c -> (part h c) d")
        bias = rearrange([w[f"{name}.b_{part}"] for part in "QKV"], "part h c -> (part h c)")
        qkv = F.linear(x, weight, bias)
        q, k, v = rearrange(qkv, "b t (part h c) -> part b h t c", part=3, h=self.cfg.n_heads)
        z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return F.linear(
            z.transpose(1, 2).flatten(2), w[f"{name}.W_O"].flatten(0, 1).T, w[f"{name}.b_O"]
        )

    def _mlp(self, x: Float[Tensor, "game pos d"], name: str) -> Float[Tensor, "game pos d"]:
        w = self.weights
        hidden = F.linear(x, w[f"{name}.W_in"].T, w[f"{name}.b_in"])
        hidden = F.gelu(hidden) if self.cfg.act_fn == "gelu" else _SquaredReLU.apply(hidden)
        return F.linear(hidden, w[f"{name}.W_out"].T, w[f"{name}.b_out"])

    def forward(self, tokens: Int[Tensor, "game pos"]) -> Float[Tensor, "game pos vocab"]:
        w = self._summed()
        x = F.embedding(tokens, w["embed.W_E"]) + w["pos_embed.W_pos"][: tokens.shape[1]]
        for block in (f"blocks.{layer}" for layer in range(self.cfg.n_layers)):
            x = x + self._attend(self._normalise(x, f"{block}.ln1"), f"{block}.attn")
            x = x + self._mlp(self._normalise(x, f"{block}.ln2"), f"{block}.mlp")
        return self._normalise(x, "ln_final") @ w["unembed.W_U"] + w["unembed.b_U"]

    def export(self) -> dict[str, Tensor]:
        """The weights of the equal HookedTransformer."""
        return {name: weight.detach().cpu().clone() for name, weight in self._summed().items()}

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """The inverse of `export`."""
        for name, weight in self.weights.items():
            weight.copy_(weights[name])
        if self.shared is not None:
            self.shared.zero_()
