"""Weights and a card, built into a TransformerLens model. No other module builds one."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mwi.models.checkpoint import Checkpoint
from mwi.models.config import EPS
from mwi.store import fingerprint

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer
    from transformer_lens.model_bridge import TransformerBridge


def _relu2(x: Tensor) -> Tensor:
    positive = x.relu()
    return positive.square() if x.requires_grad else positive.mul_(positive)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu2": _relu2,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}
_TO_BRIDGE = {
    **{f"W_{part}": (f"{part.lower()}.weight", "h d c", "(h c) d") for part in "QKV"},
    **{f"b_{part}": (f"{part.lower()}.bias", "h c", "(h c)") for part in "QKV"},
    "W_O": ("o.weight", "h c d", "d (h c)"),
    **{f"W_{part}": (f"{part}.weight", "a b", "b a") for part in ("in", "out")},
    **{f"b_{part}": (f"{part.lower()}.bias", "d", "d") for part in ("O", "in", "out")},
    **dict.fromkeys(("W_E", "W_pos", "w"), ("weight", "...", "...")),
    **dict.fromkeys(("b", "b_U"), ("bias", "d", "d")),
    "W_U": ("weight", "d vocab", "vocab d"),
}
"""For each of a HookedTransformer's weights: its name in a Bridge, and its axes in each."""


def has_hooked_transformer() -> bool:
    """transformer-lens 4 has only the Bridge."""
    return int(version("transformer-lens").split(".")[0]) < 4


def built(stored: Checkpoint, device: str) -> Any:
    return (hooked_transformer if has_hooked_transformer() else bridge)(stored, device)


def hooked_transformer(stored: Checkpoint, device: str) -> HookedTransformer:
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    config = HookedTransformerConfig(
        **asdict(stored.cfg),
        d_head=stored.cfg.d_head,
        attn_only=not stored.cfg.d_mlp,
        eps=EPS,
        model_name=stored.card.get("world", "custom"),
        device=device,
        init_weights=False,  # which would draw on the global generator
        default_prepend_bos=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated", DeprecationWarning)
        model = HookedTransformer(config)
    model.load_state_dict({**dict(model.named_buffers()), **stored.weights})
    model.card = dict(stored.card)
    return model.eval()


def bridge(stored: Checkpoint, device: str) -> TransformerBridge:
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    cfg = stored.cfg
    options = {**asdict(cfg), "act_fn": "gelu", "d_head": cfg.d_head, "eps": EPS}
    options["attn_only"] = not cfg.d_mlp
    with torch.random.fork_rng(devices=[]):
        model = TransformerBridge.boot_native(TransformerBridgeConfig(**options), device=device)

    # The native model lacks some of our activations, and a bias on its logits.
    model.cfg.act_fn = cfg.act_fn
    for block in model.blocks if cfg.d_mlp else ():
        block.mlp.original_component.act = ACTIVATIONS[cfg.act_fn]
    model.unembed.original_component.bias = nn.Parameter(torch.zeros(cfg.d_vocab, device=device))

    renamed = {}
    for name, weight in stored.weights.items():
        new, ours, theirs = in_bridge(name)
        renamed[new] = rearrange(weight, f"{ours} -> {theirs}")
    model.load_state_dict(renamed, strict=True)
    model.card = dict(stored.card)
    # The same weights under other names, so the model's probes are still its own.
    model.same_weights = {fingerprint(dict(model.named_parameters())): fingerprint(stored.weights)}
    return model.eval()


def in_bridge(name: str) -> tuple[str, str, str]:
    module, _, key = name.rpartition(".")
    new, ours, theirs = _TO_BRIDGE[key]
    return f"{module}.{new}", ours, theirs
