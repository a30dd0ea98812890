"""Places in a plain torch module at which a hook can read and replace a tensor."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from mwi.hooks.access import patterns

Place: TypeAlias = str | nn.Module
Hook: TypeAlias = Callable[[Tensor], Tensor | None]
"""Returns new activations, or None to leave them. It never changes its argument."""


@dataclass(frozen=True)
class Tap:
    """The first tensor that enters or leaves `module`, or one part of its last axis."""

    module: nn.Module
    on_input: bool = False
    part: int = 0
    shares: tuple[int, ...] = (1,)
    """The relative widths of the parts."""
    n_heads: int | None = None
    batch_first: bool = True
    in_heads: bool = False
    """Whether each head holds its own parts side by side."""
    flattened_in: nn.Module | None = None
    """The parent that lays games and positions along one axis before this module."""
    inside: str | None = None
    """`"attn_scores"` or `"pattern"`, for that step within an attention module."""

    @classmethod
    def at(cls, modules: Mapping[str, nn.Module], place: Place) -> Tap:
        if not isinstance(place, str):
            if not any(place is module for module in modules.values()):
                raise ValueError(f"this {type(place).__name__} is not a submodule of the model")
            return cls(place)
        path, *options = place.split(":")
        if path not in modules:
            nearest = get_close_matches(path, modules, cutoff=0)
            raise ValueError(f"unknown submodule {path!r}; the nearest are {', '.join(nearest)}")
        tap = cls(modules[path])
        for option in options:
            if option in ("input", "output"):
                tap = replace(tap, on_input=option == "input")
            elif option in ("attn_scores", "pattern"):
                tap = replace(tap, inside=option)
            elif option == "in_heads":
                tap = replace(tap, in_heads=True)
            elif option == "flat":
                tap = replace(tap, flattened_in=modules[path.rpartition(".")[0]])
            elif (match := re.fullmatch(r"(\d+)/(\d+)", option)) and int(match[1]) < int(match[2]):
                tap = replace(tap, part=int(match[1]), shares=(1,) * int(match[2]))
            else:
                raise ValueError(
                    f"{place!r}: after a colon write input, output, pattern, attn_scores, "
                    "in_heads, flat or a part like 0/3"
                )
        return tap

    def by_head(self, kind: str, n_heads: int, n_shared: int) -> Tap:
        """At q, k, v or z. In a projection of all three, shared keys and values are narrower."""
        shares = (n_heads, n_shared, n_shared) if len(self.shares) == 3 else self.shares
        return replace(self, n_heads=n_shared if kind in "kv" else n_heads, shares=shares)

    @property
    def modules(self) -> list[nn.Module]:
        return [self.module] if self.flattened_in is None else [self.module, self.flattened_in]

    def ready(self) -> AbstractContextManager[None]:
        """The block within which a hook that is attached will be called."""
        return patterns.exposed(self.module) if self.inside else nullcontext()

    def attach(self, given: Hook) -> None:
        n_games = [0]

        def count(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            n_games[0] = len(first_tensor(args, kwargs))

        def hook(acts: Tensor) -> Tensor | None:
            flat = self.flattened_in is not None and acts.ndim == 2
            return given(acts.unflatten(0, (n_games[0], -1)) if flat else acts)

        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args and isinstance(args[0], Tensor):
                return self._through(hook, args), kwargs
            first = next((key for key in kwargs if isinstance(kwargs[key], Tensor)), "")
            return args, {**kwargs, first: self._through(hook, kwargs.get(first))}

        if self.flattened_in is not None:
            self.flattened_in.register_forward_pre_hook(count, with_kwargs=True)
        if self.inside:
            self.module.register_forward_pre_hook(partial(patterns.expect, self.inside, given))
        elif self.on_input:
            self.module.register_forward_pre_hook(before, with_kwargs=True)
        else:
            self.module.register_forward_hook(lambda _, __, out: self._through(hook, out))

    def parts(self, value: Tensor) -> list[Tensor]:
        if len(self.shares) == 1:
            return [value]
        whole = value.unflatten(-1, (self.n_heads, -1)) if self.in_heads and self.n_heads else value
        ends = [whole.shape[-1] * end // sum(self.shares) for end in accumulate(self.shares[:-1])]
        return list(whole.tensor_split(ends, -1))

    def _through(self, hook: Hook, value: Any) -> Any:
        if type(value) in (tuple, list) and value:
            return type(value)([self._through(hook, value[0]), *value[1:]])
        if not isinstance(value, Tensor):
            side = "takes" if self.on_input else "returns"
            raise ValueError(
                f"{type(self.module).__name__} {side} a {type(value).__name__}, not a tensor or a "
                "tuple that starts with one; name another module"
            )
        parts = self.parts(value)
        acts = parts[self.part] if self.batch_first else parts[self.part].transpose(0, 1)
        if self.n_heads and acts.ndim == 3:
            if acts.shape[-1] % self.n_heads:
                raise ValueError(f"a width of {acts.shape[-1]} is not that of {self.n_heads} heads")
            new = hook(acts.unflatten(-1, (self.n_heads, -1)))
        else:
            new = hook(acts)
        if new is None:
            return value
        new = new.reshape(acts.shape)
        parts[self.part] = new if self.batch_first else new.transpose(0, 1)
        return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).reshape(value.shape)


def first_tensor(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    return next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
