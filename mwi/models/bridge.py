"""Checkpoints as TransformerBridges, which both transformer-lens 3 and 4 have."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

import torch
from einops import rearrange
from torch import Tensor, nn

from mwi.models import importers
from mwi.models.config import EPS
from mwi.store import fingerprint

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge

_TO_BRIDGE = {
    **{f"W_{part}": (f"{part.lower()}.weight", "h d c -> (h c) d") for part in "QKV"},
    **{f"b_{part}": (f"{part.lower()}.bias", "h c -> (h c)") for part in "QKV"},
    "W_O": ("o.weight", "h c d -> d (h c)"),
    "b_O": ("o.bias", "d -> d"),
    **{f"W_{part}": (f"{part}.weight", "a b -> b a") for part in ("in", "out")},
    **{f"b_{part}": (f"{part}.bias", "d -> d") for part in ("in", "out")},
    **dict.fromkeys(("W_E", "W_pos", "w"), ("weight", "... -> ...")),
    **dict.fromkeys(("b", "b_U"), ("bias", "d -> d")),
    "W_U": ("weight", "d vocab -> vocab d"),
}


def load_bridge(
    model: str | os.PathLike[str],
    *,
    device: str = "cpu",
    world: str | None = None,
    n_heads: int | None = None,
) -> TransformerBridge:
    """What `load` loads, as a TransformerBridge with the same logits and activations."""
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    stored = importers.read(model, world, n_heads)
    cfg = stored.cfg
    options = {**asdict(cfg), "act_fn": "gelu", "d_head": cfg.d_head, "eps": EPS}
    with torch.random.fork_rng(devices=[]):
        bridge = TransformerBridge.boot_native(TransformerBridgeConfig(**options), device=device)

    # The native model has no squared ReLU, and no bias on its logits.
    if cfg.act_fn == "relu2":
        bridge.cfg.act_fn = cfg.act_fn
        for block in bridge.blocks:
            block.mlp.original_component.act = _relu2
    bridge.unembed.original_component.bias = nn.Parameter(torch.zeros(cfg.d_vocab, device=device))

    bridge.load_state_dict(_renamed(stored.weights), strict=True)
    bridge.card = dict(stored.card)
    # The same weights under other names, so the model's probes are still its own.
    bridge.same_weights = {fingerprint(dict(bridge.named_parameters())): stored.card["fingerprint"]}
    return bridge.eval()


def _relu2(x: Tensor) -> Tensor:
    return x.relu().square()


def _renamed(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, weight in weights.items():
        module, _, key = name.rpartition(".")
        new, pattern = _TO_BRIDGE[key]
        renamed[f"{module}.{new}"] = rearrange(weight, pattern)
    return renamed
