"""One way to hook every family of model, with the differences between them kept here.

A hook sees `[game, pos, d]`, or `[game, pos, head, d]` at a site with heads. That holds for an
attention pattern too, whose last axis is the position attended to.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mwi import inputs
from mwi.cleanup import tool, undoing
from mwi.hooks.access import sites
from mwi.hooks.access.kinds import inner, is_a
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.access.taps import Hook, Tap
from mwi.hooks.access.wrapping import Wrapped
from mwi.inputs import uncompiled

_OWN_HOOKS = ("transformers.", "transformer_lens.model_bridge.", "torch.nn.utils.")
_HOOK_TABLES = (
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
)


@contextmanager
def hooked(model: Hookable, hooks: Mapping[Point, Hook], *, last: bool = False) -> Iterator[None]:
    """Attach `hooks` inside the block. A forward pass that misses one of them is an error.

    Hooks at one point run in the order of their blocks. Those that are `last` also follow any that
    are attached later.
    """
    fired: set[Point] = set()
    own = [
        each
        for point, hook in hooks.items()
        for each in (point.via.hooks(hook) if point.via else [(point, hook)])
    ]

    def call(point: Point, hook: Hook, in_place: bool, acts: Tensor) -> Tensor | None:
        fired.add(point)
        seen = acts.transpose(1, 2) if point.kind in sites.ATTENTION else acts
        seen = torch.atleast_2d(seen)[:, None] if seen.ndim < 3 else seen
        new = hook(seen.clone() if in_place else seen)
        if new is None:
            return None
        if new.shape != seen.shape:
            raise ValueError(f"{point.name} has shape {[*seen.shape]}, not {[*new.shape]}")
        new = new.transpose(1, 2) if point.kind in sites.ATTENTION else new
        new = new.reshape(acts.shape).to(acts)
        return acts.copy_(new) if in_place else new

    def after(_: Any, args: Any, kwargs: dict[str, Any], out: Any) -> None:
        missed = [point.name for point, _ in own if point not in fired]
        fired.clear()
        if missed and kwargs.get("stop_at_layer") is None:
            raise ValueError(f"{missed[0]} never fired: this forward pass does not go through it")

    def move_to_the_end(ours: range, *_: Any) -> None:
        for table in (t for m in touched for t in (m._forward_hooks, m._forward_pre_hooks)):
            for key in [key for key in table if key in ours]:
                table[key] = table.pop(key)

    def attach() -> None:
        first = RemovableHandle.next_id
        for point, hook in own:
            _attach(
                places[point], partial(call, point, hook, _bypassed(model, point, places[point]))
            )
        if last:
            ours = range(first, RemovableHandle.next_id)
            root.register_forward_pre_hook(partial(move_to_the_end, ours))
        root.register_forward_hook(after, with_kwargs=True)

    # A wrapped module is also checked when it is called directly.
    root = uncompiled(model)
    root = inner(root) if isinstance(root, Wrapped) and not root._forward else root
    every = sites.places(model)
    places = {point: every[point.name] for point, _ in own}
    taps = [place for place in places.values() if isinstance(place, Tap)]
    touched = [
        m
        for place in places.values()
        for m in (place.modules if isinstance(place, Tap) else [place])
    ]
    with _eagerly(model), ExitStack() as stack:
        for tap in taps:
            stack.enter_context(tap.ready())
        with attached([root, *touched], attach):
            yield


@contextmanager
def attached(modules: Sequence[Any], attach: Callable[[], object]) -> Iterator[None]:
    """Call `attach`, and after the block remove the hooks that it put on `modules`, and no others.

    They are known by their serial numbers, as an interrupt could lose a handle.
    """
    ours = range(RemovableHandle.next_id, sys.maxsize)

    def remove() -> None:
        for module in modules:
            for hooks in (getattr(module, name, {}) for name in _HOOK_TABLES):
                for key in [key for key in hooks if key in ours]:
                    del hooks[key]
            if hasattr(module, "add_hook") and "fwd_hooks" in vars(module):
                module.fwd_hooks = [h for h in module.fwd_hooks if h.hook.id not in ours]

    with undoing(remove):
        attach()
        ours = range(ours.start, RemovableHandle.next_id)
        yield


def _attach(place: Any, hook: Hook) -> None:
    def on_hook_point(acts: Tensor, **_: Any) -> Tensor | None:
        return hook(acts)

    if isinstance(place, Tap):
        place.attach(hook)
    else:
        # Permanent, or `reset_hooks()` or a Bridge's `run_with_cache` in the block would remove it.
        place.add_hook(on_hook_point, is_permanent=True)


@contextmanager
def _eagerly(model: Hookable) -> Iterator[None]:
    """Compiled code does not notice hooks that come after it was compiled."""
    compiled = "torch._dynamo" in sys.modules and any(
        module._compiled_call_impl or "_orig_mod" in module._modules or "forward" in vars(module)
        for module in model.modules()
    )
    if not compiled:
        yield
        return
    stance = torch.compiler.set_stance("force_eager")
    with undoing(partial(stance.__exit__, None, None, None)):
        yield


def has_hooks(model: Any) -> bool:
    return any(_users_hooks(module) for module in inputs.modules(model))


@contextmanager
def without_hooks(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Inside the block, these modules run as if no edit were open and no hook were on them."""
    tables = [(vars(module), name) for module in modules for name in _users_hooks(module)]
    before = [state[name] for state, name in tables]

    def restore() -> None:
        for (state, name), hooks in zip(tables, before, strict=True):
            state[name] = hooks

    with undoing(restore):
        for state, name in tables:
            state[name] = OrderedDict(item for item in state[name].items() if _inert(item[1]))
        yield


def _users_hooks(module: nn.Module) -> list[str]:
    """The names of the module's tables that hold any."""
    tables = ("_forward_hooks", "_forward_pre_hooks")
    return [name for name in tables if not all(map(_inert, vars(module)[name].values()))]


def _inert(hook: Any) -> bool:
    """Hooks that are part of a model: a Bridge's wiring, pruning, or those for hidden states."""
    owner, name = (str(getattr(hook, key, "")) for key in ("__module__", "__name__"))
    return owner.startswith(_OWN_HOOKS) or "_wire_symbolic_hooks" in name


def _bypassed(model: Hookable, point: Point, place: Any) -> bool:
    """Whether the point is on a branch, so that only an edit in place reaches the skip path."""
    if isinstance(place, Tap):
        on_branch = point.kind == "resid_mid" or next(place.module.children(), None) is None
        return point.kind in sites.STREAM and place.on_input and on_branch
    return point.kind == "resid_mid" and is_a(model, "TransformerBridge")


@tool
def honours_edits(model: Hookable, point: Point, run: Callable[[], Tensor]) -> bool:
    """Tried, not looked up: what a Bridge ignores depends on its version and on what it wraps."""
    point = point.via.hooks(torch.clone)[-1][0] if point.via else point  # where it is written
    with inputs.without_dropout(model):
        before = run()
        with hooked(model, {point: lambda acts: torch.full_like(acts, torch.nan)}):
            return not torch.equal(before, run())


def require_editable(
    model: Hookable, point: Point, run: Callable[[], Tensor] | None = None
) -> None:
    """Without a `run` only attention is tried: it is what models report and then do not use."""
    if is_a(model, "HookedTransformer"):
        return
    if run is None and point.kind in sites.ATTENTION and inputs.vocab_size(model):
        run = partial(model, torch.zeros(1, 2, dtype=torch.long, device=inputs.device(model)))
    if run is not None and not honours_edits(model, point, run):
        raise ValueError(f"this model ignores edits to {point.name}; it can only be read there")
