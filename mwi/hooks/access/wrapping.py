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

from mwi.hooks.access import families, generating
from mwi.hooks.access import sites as names
from mwi.inputs import uncompiled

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
    in_heads: bool = False
    """Whether each head holds its own parts side by side."""
    flattened_in: nn.Module | None = None
    """The parent that lays games and positions along one axis before this module."""

    @property
    def modules(self) -> list[nn.Module]:
        return [self.module] if self.flattened_in is None else [self.module, self.flattened_in]

    def attach(self, given: Callable[[Tensor], Tensor | None]) -> None:
        n_games = [0]

        def count(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            n_games[0] = len(next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))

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
        if self.on_input:
            self.module.register_forward_pre_hook(before, with_kwargs=True)
        else:
            self.module.register_forward_hook(lambda _, __, out: self._through(hook, out))

    def _through(self, hook: Callable[[Tensor], Tensor | None], value: Any) -> Any:
        if type(value) in (tuple, list) and value:
            return type(value)([self._through(hook, value[0]), *value[1:]])
        if not isinstance(value, Tensor):
            side = "takes" if self.on_input else "returns"
            raise ValueError(
                f"{type(self.module).__name__} {side} a {type(value).__name__}, not a tensor or a "
                "tuple that starts with one; name another module"
            )
        whole = value.unflatten(-1, (self.n_heads, -1)) if self.in_heads and self.n_heads else value
        parts = list(whole.tensor_split(self.n_parts, -1)) if self.n_parts > 1 else [whole]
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
        return (torch.cat(parts, -1) if self.n_parts > 1 else parts[0]).reshape(value.shape)


class Wrapped(nn.Module):
    """Calls `module` and returns its logits. The module itself is shared and left as it was."""

    def __init__(
        self,
        module: nn.Module,
        taps: dict[str, Tap],
        cfg: SimpleNamespace,
        forward: Callable[..., Any] | None,
        tokenizer: Any,
        has_usual_sites: bool,
    ) -> None:
        super().__init__()
        self.module, self.hook_dict, self.cfg, self._forward = module, taps, cfg, forward
        self.tokenizer, self._has_usual_sites = tokenizer, has_usual_sites

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._forward is None:
            out = self.module(*args, **kwargs)
        else:
            out = self._forward(self.module, *args, **kwargs)
        if isinstance(out, Mapping):
            out = out["logits"] if "logits" in out else next(iter(out.values()))
        return out[0] if isinstance(out, tuple | list) else out

    def generate(self, given: Any, **options: Any) -> Any:
        """Continue some prompts with the module's own `generate`, with any edits in force.

        Args:
            given: Anything that `prompts` takes. An edit's `pos` refers to these prompts as they
                were given, and counts on through the new tokens.
            **options: For the module's `generate`, such as `max_new_tokens`.

        Returns:
            For text, each prompt with its continuation, as text. Otherwise what the module returns,
            in which prompts of unequal length are padded on the left.
        """
        return generating.generate(self, given, options)


def wrap(
    module: nn.Module,
    sites: Mapping[str, Place | Sequence[Place]] | Sequence[Place] | str | None = None,
    *,
    n_heads: int | None = None,
    n_key_value_heads: int | None = None,
    batch_first: bool = True,
    forward: Callable[..., Any] | None = None,
    tokenizer: Any = None,
) -> Wrapped:
    """Give any torch module hook points, so that all of mwi's tools work on it.

    The module is shared, not copied, and is left as it was. Use `check_sites` to test sites that
    you have named yourself.

    Args:
        module: Any `torch.nn.Module`.
        sites: Leave it out for a Hugging Face GPT-2, Llama, Mistral, Qwen, Gemma, GPT-NeoX, OPT or
            BERT. Otherwise it maps each site's name to a path in `module.named_modules()`, in which
            `{layer}` stands for 0, 1, 2 and so on. A site is that submodule's output, or with the
            suffix `:input` its input. A path or a list in place of the mapping is `resid_post`.
        n_heads: The number of heads in a layer, if `module.config` does not say.
        n_key_value_heads: The number of keys and values, if heads share them.
        batch_first: False if activations are laid out `[pos, game, d]`.
        forward: A function of `(module, tokens)` that returns the logits, if calling the module
            does not. If it has an argument `attention_mask`, it is given one for padded games.
        tokenizer: A Hugging Face tokenizer, for text. By default a pretrained model's own is loaded
            when it is first needed.

    Returns:
        A module that returns the logits when called, and has `generate` if `module` has.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = mwi.wrap(GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=48)))
        >>> mwi.activations(model, [[464, 3139, 286], [40, 588]], site="z").shape
        torch.Size([2, 2, 3, 12, 4])

    Guide: [your own module](models.md#your-own-module).
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"wrap takes a torch.nn.Module, not a {type(module).__name__}")
    module, usual = uncompiled(module), sites is None
    sites = families.usual_sites(module) if sites is None else sites
    config = getattr(module, "config", None) or getattr(module, "cfg", None)
    sizes = {
        size: next(filter(None, (getattr(config, key, None) for key in keys)), None)
        for size, keys in _CONFIG_NAMES.items()
    }
    given = {"n_heads": n_heads, "n_key_value_heads": n_key_value_heads}
    cfg = SimpleNamespace(**sizes | {size: n for size, n in given.items() if n is not None})
    wrapped = Wrapped(module, {}, cfg, forward, tokenizer, usual)

    named = dict(sites) if isinstance(sites, Mapping) else {"resid_post": sites}
    if isinstance(gate := named.get("mlp_pre"), str) and gate.endswith(".gate_proj"):
        up = gate.removesuffix("gate_proj") + "up_proj"  # a path into the MLP needs both inputs
        if any(path.endswith(".up_proj") for path, _ in module.named_modules()):
            named.setdefault("mlp_pre_linear", up)
    for site, places in named.items():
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
        elif option == "in_heads":
            tap = replace(tap, in_heads=True)
        elif option == "flat":
            tap = replace(tap, flattened_in=modules[path.rpartition(".")[0]])
        elif (match := re.fullmatch(r"(\d+)/(\d+)", option)) and int(match[1]) < int(match[2]):
            tap = replace(tap, part=int(match[1]), n_parts=int(match[2]))
        else:
            raise ValueError(
                f"{place!r}: after a colon write input, output, in_heads, flat or a part like 0/3"
            )
    return tap
