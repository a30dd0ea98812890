"""Places in a model, and reading what passes through them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from difflib import get_close_matches
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import store

SITES = ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")


class Hookable(Protocol):
    """What the hooks ask of a model."""

    cfg: Any
    hook_dict: dict[str, Any]

    def __call__(self, tokens: Tensor, /) -> Any: ...
    def hooks(self, fwd_hooks: list[Any]) -> AbstractContextManager[Any]: ...
    def named_parameters(self) -> Iterator[tuple[str, Tensor]]: ...


def hook_names(model: Hookable, site: str) -> list[str]:
    """The site's hook point in each layer."""
    if site not in SITES:
        nearest = get_close_matches(site, SITES, cutoff=0)
        raise ValueError(f"unknown site {site!r}; the nearest are {', '.join(nearest)}")
    names = [f"blocks.{layer}.hook_{site}" for layer in range(model.cfg.n_layers)]
    if missing := [name for name in names if name not in model.hook_dict]:
        raise ValueError(f"the model has no hook point {missing[0]}")
    return names


@torch.no_grad()
def capture(
    model: Hookable, tokens: Int[Tensor, "game pos"], site: str
) -> Float[Tensor, "layer game pos d"]:
    seen: list[Tensor] = []

    def keep(acts: Tensor, hook: Any) -> None:
        seen.append(acts.to("cpu", torch.float32, copy=True))  # a later hook may edit in place

    with model.hooks(fwd_hooks=[(name, keep) for name in hook_names(model, site)]):
        model(tokens)
    return torch.stack(seen)


def fingerprint(model: Hookable) -> str:
    return store.fingerprint(dict(model.named_parameters()))
