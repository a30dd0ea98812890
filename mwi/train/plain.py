"""An ordinary pre-LayerNorm GPT, its parameters held under TransformerLens's names and shapes."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from mwi.train.config import EPS, Config


class PlainGPT(nn.Module):
    def __init__(self, cfg: Config, rng: torch.Generator) -> None:
        super().__init__()
        self.cfg = cfg
        self.weights: dict[str, nn.Parameter] = {}
        for name, shape in cfg.shapes().items():
            start = torch.ones(shape) if name.endswith(".w") else torch.zeros(shape)
            if ".W_" in name and not name.endswith("W_pos"):
                start.normal_(std=0.02, generator=rng)
            self.weights[name] = nn.Parameter(start)
            self.register_parameter(name.replace(".", "/"), self.weights[name])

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
        hidden = F.gelu(hidden) if self.cfg.act_fn == "gelu" else hidden.relu().square()
        return F.linear(hidden, w[f"{name}.W_out"].T, w[f"{name}.b_out"])

    def forward(self, tokens: Int[Tensor, "game pos"]) -> Float[Tensor, "game pos vocab"]:
        w = self.weights
        x = F.embedding(tokens, w["embed.W_E"]) + w["pos_embed.W_pos"][: tokens.shape[1]]
        for block in (f"blocks.{layer}" for layer in range(self.cfg.n_layers)):
            x = x + self._attend(self._normalise(x, f"{block}.ln1"), f"{block}.attn")
            x = x + self._mlp(self._normalise(x, f"{block}.ln2"), f"{block}.mlp")
        return self._normalise(x, "ln_final") @ w["unembed.W_U"] + w["unembed.b_U"]

    def export(self) -> dict[str, Tensor]:
        """The weights of the equal HookedTransformer."""
        return {name: weight.detach().cpu().clone() for name, weight in self.weights.items()}

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """The inverse of `export`."""
        for name, weight in self.weights.items():
            weight.copy_(weights[name])
