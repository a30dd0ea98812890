"""Any torch module, made hookable by naming the inputs and outputs of its submodules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mwi.hooks.core import sites as names

Place: TypeAlias = str | nn.Module

_CONFIG_NAMES = {
    "n_heads": ("num_attention_heads", "n_heads", "n_head"),
    "n_key_value_heads": ("num_key_value_heads",),
    "n_ctx": ("max_position_embeddings", "n_ctx", "block_size"),
    "d_vocab": ("vocab_size", "d_vocab"),
}


@dataclass(frozen=True)
class Tap:
    """The first tensor that enters or leaves `module`, or one equal part of its last axis."""

    module: nn.Module
    on_input: bool = False
    part: int = 0
    n_parts: int = 1
    n_heads: int | None = None
    batch_first: bool = True

    def attach(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        def before(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if args and isinstance(args[0], Tensor):
                return self._through(hook, args), kwargs
            first = next((key for key in kwargs if isinstance(kwargs[key], Tensor)), "")
            return args, {**kwargs, first: self._through(hook, kwargs.get(first))}

        if self.on_input:
            return self.module.register_forward_pre_hook(before, with_kwargs=True)
        return self.module.register_forward_hook(lambda _, __, out: self._through(hook, out))

    def _through(self, hook: Callable[[Tensor], Tensor | None], value: Any) -> Any:
        if type(value) in (tuple, list) and value:
            return type(value)([self._through(hook, value[0]), *value[1:]])
        if not isinstance(value, Tensor):
            side = "takes" if self.on_input else "returns"
            raise ValueError(
                f"{type(self.module).__name__} {side} a {type(value).__name__}, not a tensor or a "
                "tuple that starts with one; name another module"
            )
        parts = list(value.tensor_split(self.n_parts, -1)) if self.n_parts > 1 else [value]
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
        return torch.cat(parts, -1) if self.n_parts > 1 else parts[0]


class Wrapped(nn.Module):
    """Calls `module` and returns its logits. The module itself is shared and left as it was."""

    def __init__(
        self,
        module: nn.Module,
        taps: dict[str, Tap],
        cfg: SimpleNamespace,
        forward: Callable[..., Any] | None,
    ) -> None:
        super().__init__()
        self.module, self.hook_dict, self.cfg, self._forward = module, taps, cfg, forward

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._forward is None:
            out = self.module(*args, **kwargs)
        else:
            out = self._forward(self.module, *args, **kwargs)
        if isinstance(out, Mapping):
            out = out["logits"] if "logits" in out else next(iter(out.values()))
        return out[0] if isinstance(out, tuple | list) else out


def wrap(
    module: nn.Module,
    sites: Mapping[str, Place | Sequence[Place]] | Sequence[Place] | str,
    *,
    n_heads: int | None = None,
    n_key_value_heads: int | None = None,
    batch_first: bool = True,
    forward: Callable[..., Any] | None = None,
) -> Wrapped:
    """Make `module` hookable. `sites` maps a site's name to a submodule's path, or to one a layer.

    `{layer}` in a path stands for 0, 1, 2... A site is the submodule's output; with the suffix
    `:input`, its input; with `:1/3`, the middle third. Paths with no name are `resid_post`.
    `forward(module, tokens)` replaces the plain call. Sizes are read from `module.config`.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"wrap takes a torch.nn.Module, not a {type(module).__name__}")
    config = getattr(module, "config", None) or getattr(module, "cfg", None)
    sizes = {
        size: next(filter(None, (getattr(config, key, None) for key in keys)), None)
        for size, keys in _CONFIG_NAMES.items()
    }
    given = {"n_heads": n_heads, "n_key_value_heads": n_key_value_heads}
    cfg = SimpleNamespace(**sizes | {size: n for size, n in given.items() if n is not None})
    wrapped = Wrapped(module, {}, cfg, forward)

    for site, places in (sites if isinstance(sites, Mapping) else {"resid_post": sites}).items():
        for name, tap in _taps(module, site, places):
            point = names.Point.named(name)
            heads = names.n_heads(wrapped, point) if point.kind in names.HEAD_VECTORS else None
            if point.kind in names.HEAD_VECTORS and heads is None:
                raise ValueError(f"the site {site!r} is split by head; pass n_heads=")
            first = batch_first or point.kind in names.ATTENTION
            wrapped.hook_dict[name] = replace(tap, n_heads=heads, batch_first=first)
    if not wrapped.hook_dict:
        raise ValueError("name at least one site, such as sites={'resid_post': 'blocks.{layer}'}")
    return wrapped


def _taps(root: nn.Module, site: str, places: Place | Sequence[Place]) -> Iterator[tuple[str, Tap]]:
    modules = dict(root.named_modules(remove_duplicate=False))
    if isinstance(places, str) and re.search(r"\{(layer)?\}|\*", places):
        paths = (re.sub(r"\{(layer)?\}|\*", str(layer), str(places)) for layer in count())
        first = next(paths)
        places = [first, *takewhile(lambda path: path.split(":")[0] in modules, paths)]
    if isinstance(places, Sequence | nn.ModuleList) and not isinstance(places, str):
        layers = list(places)
    elif site in names.KINDS:
        layers = [places]
    else:
        yield site, _tap(modules, places)
        return
    for layer, place in enumerate(layers):
        yield names.template(site).replace("{layer}", str(layer)), _tap(modules, place)


def _tap(modules: Mapping[str, nn.Module], place: Place) -> Tap:
    if not isinstance(place, str):
        if not any(place is module for module in modules.values()):
            raise ValueError(f"this {type(place).__name__} is not a submodule of the model")
        return Tap(place)
    path, *options = place.split(":")
    if path not in modules:
        nearest = get_close_matches(path, modules, cutoff=0)
        raise ValueError(f"unknown submodule {path!r}; the nearest are {', '.join(nearest)}")
    tap = Tap(modules[path])
    for option in options:
        if option in ("input", "output"):
            tap = replace(tap, on_input=option == "input")
        elif (match := re.fullmatch(r"(\d+)/(\d+)", option)) and int(match[1]) < int(match[2]):
            tap = replace(tap, part=int(match[1]), n_parts=int(match[2]))
        else:
            raise ValueError(f"{place!r}: after a colon write input, output or a part such as 0/3")
    return tap
