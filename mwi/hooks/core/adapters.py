"""One way to hook every family of model, with the differences between them kept here.

A hook sees `[game, pos, d]`, or `[game, pos, head, d]` at a site with heads. That holds for an
attention pattern too, whose last axis is the position attended to.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.core import sites
from mwi.hooks.core.sites import Hookable, Point
from mwi.hooks.core.wrapping import Tap, Wrapped
from mwi.models.lens import is_a

Hook: TypeAlias = Callable[[Tensor], Tensor | None]
"""Returns new activations, or None to leave them. It never changes its argument."""


@contextmanager
def hooked(model: Hookable, hooks: Mapping[Point, Hook]) -> Iterator[None]:
    """Attach `hooks` inside the block. A forward pass that misses one of them is an error."""
    fired: set[Point] = set()

    def call(point: Point, in_place: bool, acts: Tensor) -> Tensor | None:
        fired.add(point)
        seen = acts.transpose(1, 2) if point.kind in sites.ATTENTION else acts
        seen = torch.atleast_2d(seen)[:, None] if seen.ndim < 3 else seen
        new = hooks[point](seen.clone() if in_place else seen)
        if new is None:
            return None
        if new.shape != seen.shape:
            raise ValueError(f"{point.name} has shape {[*seen.shape]}, not {[*new.shape]}")
        new = new.transpose(1, 2) if point.kind in sites.ATTENTION else new
        new = new.reshape(acts.shape).to(acts)
        return acts.copy_(new) if in_place else new

    def after(_: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        missed = [point.name for point in hooks if point not in fired]
        fired.clear()
        if missed and kwargs.get("stop_at_layer") is None:
            raise ValueError(f"{missed[0]} never fired: this forward pass does not go through it")

    with ExitStack() as stack:
        for point in hooks:
            hook = partial(call, point, _bypassed(model, point))
            stack.callback(_attach(model.hook_dict[point.name], hook))
        # A wrapped module is also checked when it is called directly.
        root: Any = model.module if isinstance(model, Wrapped) and not model._forward else model
        stack.callback(root.register_forward_hook(after, with_kwargs=True).remove)
        yield


def _attach(place: Any, hook: Hook) -> Callable[[], None]:
    """Returns what removes this hook and no other."""
    if isinstance(place, Tap):
        return place.attach(hook).remove

    def on_hook_point(acts: Tensor, **_: Any) -> Tensor | None:
        return hook(acts)

    # Permanent, or a `reset_hooks()` or a Bridge's `run_with_cache` in the block would remove it.
    place.add_hook(on_hook_point, is_permanent=True)
    ours = place.fwd_hooks[-1]

    def remove() -> None:
        ours.hook.remove()
        place.fwd_hooks = [handle for handle in place.fwd_hooks if handle is not ours]

    return remove


def _bypassed(model: Hookable, point: Point) -> bool:
    """Whether the point is a norm's input, so that only an edit in place reaches the skip path."""
    if isinstance(tap := model.hook_dict[point.name], Tap):
        is_leaf = next(tap.module.children(), None) is None
        return point.kind in sites.STREAM and tap.on_input and is_leaf
    return point.kind == "resid_mid" and is_a(model, "TransformerBridge")


@torch.no_grad()
def honours_edits(model: Hookable, point: Point, tokens: Int[Tensor, "game pos"]) -> bool:
    """Tried, not looked up: what a Bridge ignores depends on its version and on what it wraps."""
    with inputs.without_dropout(model):
        before = model(tokens)
        with hooked(model, {point: lambda acts: torch.full_like(acts, torch.nan)}):
            return not torch.equal(before, model(tokens))


def require_editable(
    model: Hookable, point: Point, tokens: Int[Tensor, "game pos"] | None = None
) -> None:
    """Without `tokens` only attention is tried: it is what models report and then do not use."""
    if is_a(model, "HookedTransformer"):
        return
    if tokens is None and point.kind in sites.ATTENTION and inputs.vocab_size(model):
        tokens = torch.zeros(1, 2, dtype=torch.long, device=inputs.device(model))
    if tokens is not None and not honours_edits(model, point, tokens):
        raise ValueError(f"this model ignores edits to {point.name}; it can only be read there")


@torch.no_grad()
def output_matrix(model: Hookable, z: Point) -> Float[Tensor, "head d_head d_model"] | None:
    """`W_O` of the layer whose heads' outputs are at `z`, where the model shows it."""
    if not isinstance(model, Wrapped):
        try:
            return model.blocks[z.layer].attn.W_O.detach()  # type: ignore[attr-defined]
        except (AttributeError, IndexError):
            return None
    tap = model.hook_dict[z.name]
    weight = getattr(tap.module, "weight", None)
    if not (tap.on_input and tap.n_heads and isinstance(weight, Tensor) and weight.ndim == 2):
        return None
    # A Linear holds [out, in], and the Conv1D of Hugging Face's GPT-2 holds [in, out].
    matrix = weight if type(tap.module).__name__ == "Conv1D" else weight.T
    return matrix.detach().unflatten(0, (tap.n_heads, -1))
