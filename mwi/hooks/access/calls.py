"""What the forward pass at hand was given, whoever called it: its padding, its cache, its beams."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from mwi.cleanup import shadowed
from mwi.hooks.access.hooking import attached
from mwi.hooks.access.kinds import inner, is_a
from mwi.hooks.access.sites import Point
from mwi.hooks.access.wrapping import Wrapped
from mwi.inputs import uncompiled

_BEFORE_THE_BLOCKS = ("hook_embed", "hook_pos_embed", "hook_tokens")


class Calls:
    """The facts of a pass are any of these, read from the arguments of the model and its blocks.

    `given` are the tokens, or `strings` the text; `shape` is theirs, and `mask` their attention
    mask. `growing` says that the model is generating, with `past` tokens in its cache.
    """

    def __init__(self, model: Any) -> None:
        self._model = uncompiled(model)
        self._call: dict[str, Any] = {}
        self._block: dict[str, Any] = {}
        self._latest: nn.Module | None = None
        self._generating: list[tuple[int, dict[str, Tensor]]] = []
        """For each `generate` that is under way, its number of prompts, and their mask."""

    def facts(self, point: Point) -> dict[str, Any]:
        return self._call if point.name in _BEFORE_THE_BLOCKS else self._call | self._block

    def copies(self, n_rows: int) -> int:
        """How many rows in a row stand for each prompt, as beams or as samples of it."""
        n = self._generating[-1][0] if self._generating else 0
        return n_rows // n if n and n_rows % n == 0 else 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        model, own = self._model, inner(self._model)
        # A HookedTransformer generates and caches without calling itself, so its blocks are asked.
        blocks = model.blocks if is_a(model, "HookedTransformer") else ()
        with ExitStack() as stack:
            for module in dict.fromkeys([model, own]):
                stack.enter_context(attached([module], partial(self._watch, module, self._on_call)))
            if isinstance(base := getattr(own, "base_model", own), nn.Module) and base is not own:
                stack.enter_context(attached([base], partial(self._watch, base, self._on_base)))
            for block in blocks:
                watch = partial(block.register_forward_pre_hook, self._on_block, with_kwargs=True)
                stack.enter_context(attached([block], watch))
            if own is not model and hasattr(own, "generate"):
                stack.enter_context(shadowed(own, "generate", self._generate))
            yield

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds"))]
        n_prompts = next((len(x) for x in given if isinstance(x, Tensor)), 0)
        self._generating.append((n_prompts, _mask_of(kwargs)))
        try:
            return generate(*args, **kwargs)
        finally:
            self._generating.pop()

    def _watch(self, module: nn.Module, before: Callable[..., None]) -> None:
        module.register_forward_pre_hook(before, with_kwargs=True)
        module.register_forward_hook(self._after, always_call=True)

    def _after(self, module: nn.Module, *_: Any) -> None:
        if module is self._latest:
            self._call, self._latest = {}, None

    def _on_base(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A model without its head counts only when it is called by itself."""
        if self._latest in (None, module):
            self._on_call(module, args, kwargs)

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module in (self._model, self._latest):
            self._call = {}
        self._latest = module
        if len(args) > 1:
            kwargs = (
                dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
            )
        given = args[0] if args else kwargs.get("input_ids", kwargs.get("input"))
        if module is self._model or hasattr(module, "config"):  # others may put positions first
            if isinstance(given, Tensor) and given.ndim == 2 and not given.is_floating_point():
                self._call |= {"given": given, "shape": given.shape}
            elif isinstance(given, list) and hasattr(module, "to_tokens"):
                self._call["strings"] = given
        self._call |= _mask_of(kwargs)
        for cache in kwargs.values():
            if hasattr(cache, "get_seq_length"):
                self._call |= {"past": int(cache.get_seq_length()), "growing": True}
        if isinstance(self._model, Wrapped) and kwargs.get("use_cache") is not None:
            self._call["growing"] = True  # `generate` says so, also when it uses no cache
        opening = self._generating[-1][1].get("mask") if self._generating else None
        # With a static cache, a pass is given its mask only in a form that holds more than padding.
        if opening is not None and "mask" not in self._call and "shape" in self._call:
            n_rows, n_new = self._call["shape"]
            added = self._call.get("past", 0) + n_new - opening.shape[1]
            mask = nn.functional.pad(opening, (0, added), value=1)
            self._call["mask"] = mask.repeat_interleave(self.copies(n_rows), 0)

    def _on_block(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._block = {"shape": args[0].shape[:2], **_mask_of(kwargs)}
        if (entry := kwargs.get("past_kv_cache_entry")) is not None:
            self._block |= {"past": entry.past_keys.shape[1], "growing": True}


def _mask_of(kwargs: dict[str, Any]) -> dict[str, Tensor]:
    mask = kwargs.get("attention_mask")
    return {"mask": mask} if isinstance(mask, Tensor) and mask.ndim == 2 else {}
