"""Which kind of model this is: a HookedTransformer, a Bridge, or a module that was wrapped."""

from __future__ import annotations

from typing import Any

from einops import rearrange
from torch import Tensor

from mwi import inputs
from mwi.inputs import uncompiled
from mwi.models import builders
from mwi.models.builders import in_bridge
from mwi.models.checkpoint import Checkpoint
from mwi.models.config import Config


def is_a(model: object, name: str) -> bool:
    """Whether the model is of a TransformerLens class, which the installed version may lack."""
    return any(
        parent.__name__ == name and parent.__module__.startswith("transformer_lens")
        for parent in type(uncompiled(model)).__mro__
    )


def has_own_sites(model: object) -> bool:
    return is_a(model, "HookedTransformer") or is_a(model, "TransformerBridge")


def config_of(model: Any) -> Config | None:
    """The shape on the card, if the model was built here."""
    card = getattr(model, "card", None)
    built_here = has_own_sites(model) and isinstance(card, dict) and "config" in card
    return Config(**model.card["config"]) if built_here else None


def weights_of(model: Any, cfg: Config) -> dict[str, Tensor] | None:
    """The model's present weights, under a HookedTransformer's names and shapes.

    None if they are no longer those that `cfg` describes, as after LayerNorm is folded.
    """
    state, shapes = uncompiled(model).state_dict(), cfg.shapes()
    if is_a(model, "HookedTransformer"):
        fits = {
            name: weight.shape for name, weight in uncompiled(model).named_parameters()
        } == shapes
        return {name: state[name] for name in shapes} if fits else None
    layouts = {name: in_bridge(name) for name in shapes}
    if state.keys() != {new for new, _, _ in layouts.values()}:
        return None
    return {
        name: rearrange(state[new], f"{theirs} -> {ours}", **_heads(ours, cfg))
        for name, (new, ours, theirs) in layouts.items()
    }


def _heads(axes: str, cfg: Config) -> dict[str, int]:
    return {"h": cfg.n_heads} if axes.startswith("h ") else {}


def rebuilt(model: Any, stored: Checkpoint) -> Any:
    """Other weights as a model of the same kind, on the same device."""
    build = builders.hooked_transformer if is_a(model, "HookedTransformer") else builders.bridge
    return build(stored, str(inputs.device(model)))


def inner(model: Any) -> Any:
    """The module that a wrapper or a Bridge stands for, under any adapter; or the model itself."""
    model = uncompiled(model)
    held = getattr(model, "module", None) or getattr(model, "original_model", model)
    return held.get_base_model() if hasattr(held, "get_base_model") else held


def described(model: Any) -> str:
    return f"this {type(inner(model)).__name__}"
