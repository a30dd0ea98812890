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
        self._n_prompts: list[int] = []

    def facts(self, point: Point) -> dict[str, Any]:
        return self._call if point.name in _BEFORE_THE_BLOCKS else self._call | self._block

    def copies(self, n_rows: int) -> int:
        """How many rows in a row stand for each prompt, as beams or as samples of it."""
        n = self._n_prompts[-1] if self._n_prompts else 0
        return n_rows // n if n and n_rows % n == 0 else 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        model, own = self._model, inner(self._model)
        # A HookedTransformer generates and caches without calling itself, so its blocks are asked.
        blocks = model.blocks if is_a(model, "HookedTransformer") else ()
        with ExitStack() as stack:
            for module in dict.fromkeys([model, own]):
                stack.enter_context(attached([module], partial(self._watch, module)))
            for block in blocks:
                watch = partial(block.register_forward_pre_hook, self._on_block, with_kwargs=True)
                stack.enter_context(attached([block], watch))
            if own is not model and hasattr(own, "generate"):
                stack.enter_context(shadowed(own, "generate", self._generate))
            yield

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [*args[:1], *map(kwargs.get, ("inputs", "input_ids", "inputs_embeds"))]
        self._n_prompts.append(next((len(x) for x in given if isinstance(x, Tensor)), 0))
        try:
            return generate(*args, **kwargs)
        finally:
            self._n_prompts.pop()

    def _watch(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._on_call, with_kwargs=True)
        module.register_forward_hook(lambda *_: self._call.clear(), always_call=True)

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module is self._model:
            self._call.clear()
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

    def _on_block(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._block = {"shape": args[0].shape[:2], **_mask_of(kwargs)}
        if (entry := kwargs.get("past_kv_cache_entry")) is not None:
            self._block |= {"past": entry.past_keys.shape[1], "growing": True}


def _mask_of(kwargs: dict[str, Any]) -> dict[str, Tensor]:
    mask = kwargs.get("attention_mask")
    return {"mask": mask} if isinstance(mask, Tensor) and mask.ndim == 2 else {}
