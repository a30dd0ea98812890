"""A model's untrained twin, which shows how much a probe reads from the tokens alone."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mwi import inputs
from mwi.hooks.core import sites
from mwi.hooks.core.sites import Hookable
from mwi.models import hooked


@contextmanager
def untrained(model: Hookable, seed: int) -> Iterator[Hookable]:
    """A twin keeps any built-in priors. Else each tensor's entries are shuffled, in the block.

    That keeps every scale, and needs neither the model's initialiser nor a copy: a Bridge has none.
    """
    card: Any = getattr(model, "card", None)
    if sites.family(model, "HookedTransformer") and isinstance(card, dict) and _has_priors(model):
        yield hooked.untrained(
            {**card, "seed": card["seed"] + seed}, device=str(inputs.device(model))
        )
        return
    rng = torch.Generator().manual_seed(seed)
    trained = [(weight, weight.data) for _, weight in model.named_parameters()]
    try:
        for weight, data in trained:
            order = torch.randperm(data.numel(), generator=rng).to(data.device)
            weight.data = data.flatten()[order].reshape(data.shape)
        yield model
    finally:
        for weight, data in trained:
            weight.data = data


def _has_priors(model: Any) -> bool:
    world = inputs.world_of(model)
    return model.card.get("tied") or (world is not None and bool(world._token_parts()))
