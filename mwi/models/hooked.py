"""Checkpoints as HookedTransformers. No other module builds one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mwi.models import importers
from mwi.models.config import EPS, Config
from mwi.models.gpt import PlainGPT
from mwi.models.tied import TiedGPT
from mwi.worlds import registry

if TYPE_CHECKING:
    from transformer_lens import HookedTransformer


def load(
    model: str | os.PathLike[str],
    *,
    device: str = "cpu",
    world: str | None = None,
    n_heads: int | None = None,
) -> HookedTransformer:
    """A shipped model by name, or a checkpoint by path. Its card is `model.card`.

    The weights are as stored: nothing is folded or centred. The path may also be a state dict from
    MetaOthello or Othello-GPT, for which `world` and `n_heads` say what the file does not.
    """
    stored = importers.read(model, world, n_heads)
    return hooked(stored.cfg, stored.weights, stored.card, device)


def untrained(card: Mapping[str, Any], *, device: str = "cpu") -> HookedTransformer:
    """A control: random weights of the same shape as the card's model, with the same priors."""
    cfg, rng = Config(**card["config"]), torch.Generator().manual_seed(card["seed"])
    try:
        world = registry.world(card["world"])
    except ValueError:  # a user's own
        return hooked(cfg, PlainGPT(cfg, rng).export(), card, device)
    images = world._symmetries() if card["tied"] else None
    if images is None:
        return hooked(cfg, PlainGPT(cfg, rng, world._token_parts()).export(), card, device)
    model = TiedGPT(cfg, torch.from_numpy(images), rng)
    # Training starts these at zero. Left so, the control would see only its last token.
    for weight in (*model.out.parameters(), *model.down.parameters()):
        weight.data.normal_(std=weight.shape[-2] ** -0.5, generator=rng)
    model.unembed.data.normal_(generator=rng)
    return hooked(cfg, model.export(), card, device)


def hooked(
    cfg: Config, weights: Mapping[str, Tensor], card: Mapping[str, Any], device: str
) -> HookedTransformer:
    try:
        from transformer_lens import HookedTransformer, HookedTransformerConfig
    except ImportError as error:
        raise ImportError(
            "a HookedTransformer needs transformer-lens 3; with version 4, use mwi.load_bridge"
        ) from error

    config = HookedTransformerConfig(
        **asdict(cfg),
        d_head=cfg.d_head,
        eps=EPS,
        model_name=card.get("world", "custom"),
        device=device,
        init_weights=False,  # which would draw on the global generator
        default_prepend_bos=False,
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "HookedTransformer is deprecated", DeprecationWarning)
        model = HookedTransformer(config)
    model.load_state_dict({**dict(model.named_buffers()), **weights})
    model.card = dict(card)
    return model.eval()
