"""What any model says of itself: its sizes, its device and its world."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from mwi.cleanup import undoing
from mwi.worlds import registry
from mwi.worlds.base import World


def uncompiled(model: Any) -> Any:
    """The module that `torch.compile` was given, if this is what it returned."""
    return getattr(model, "_orig_mod", model)


def size(model: Any, name: str) -> int | None:
    """One of the sizes in a TransformerLens config, if the model says."""
    value = getattr(getattr(model, "cfg", None), name, None)
    return value if isinstance(value, int) and value > 0 else None


def vocab_size(model: Any) -> int | None:
    """Without a config, no token can be past the end of the model's largest embedding."""
    tables = (m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding))
    return size(model, "d_vocab") or max(tables, default=None)


def n_logits(model: Any) -> int | None:
    """A model of arithmetic often reads a token, such as "=", that it never predicts."""
    return size(model, "d_vocab_out") or vocab_size(model)


def device(model: Any) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def world_of(model: Any) -> World | None:
    """The world that the model's card names or defines, if it is known here."""
    card = getattr(model, "card", None)
    return registry.of_card(card) if isinstance(card, dict) else None


def modules(model: Any) -> list[nn.Module]:
    """A Bridge does not list all of the model that it wraps."""
    inner = getattr(model, "original_model", None)
    return [
        *{id(m): m for root in (model, inner) if root is not None for m in root.modules()}.values()
    ]


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Evaluation mode inside the block. Each module then gets its own mode back."""
    training = [module for module in modules(model) if module.training]

    def set_mode(mode: bool) -> None:
        for module in training:
            module.training = mode

    with undoing(partial(set_mode, True)):
        set_mode(False)
        yield


def usable_device(name: str | torch.device, purpose: str) -> torch.device:
    """The device of this name, once a tensor has been made on it."""
    try:
        found = torch.device(name)
        torch.zeros(1, device=found).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"cannot {purpose} on device {name!r}: {reason}") from error
    return found
