"""Any torch module, made hookable by naming the inputs and outputs of its submodules."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from mwi.hooks.access import families, generating
from mwi.hooks.access import sites as names
from mwi.hooks.access.kinds import described, inner
from mwi.hooks.access.taps import Place, Tap
from mwi.inputs import uncompiled

_CONFIG_NAMES = {
    "n_heads": ("num_attention_heads", "n_heads", "n_head"),
    "n_key_value_heads": ("num_key_value_heads",),
    "n_ctx": ("max_position_embeddings", "n_ctx", "block_size"),
    "d_vocab": ("vocab_size", "d_vocab"),
}


class Wrapped(nn.Module):
    """Calls `module` and returns its logits. The module itself is shared and left as it was."""

    def __init__(
        self,
        module: nn.Module,
        sites: Mapping[str, Any] | None,
        cfg: SimpleNamespace,
        batch_first: bool,
        forward: Callable[..., Any] | None,
        tokenizer: Any,
    ) -> None:
        super().__init__()
        self.module, self.cfg, self._forward, self.tokenizer = module, cfg, forward, tokenizer
        self._sites, self._batch_first = sites, batch_first
        self._find_taps()

    @property
    def hook_dict(self) -> dict[str, Tap]:
        """Found again once a submodule has been replaced, as adding an adapter does."""
        if any([*parent._modules.values()] != children for parent, children in self._tree):
            self._find_taps()
        return self._taps

    def _find_taps(self) -> None:
        module, cfg, found = self.module, self.cfg, {}
        modules = dict(module.named_modules(remove_duplicate=False))
        named = dict(families.usual_sites(module) if self._sites is None else self._sites)
        if isinstance(gate := named.get("mlp_pre"), str) and gate.endswith(".gate_proj"):
            up = gate.removesuffix("gate_proj") + "up_proj"  # a path into the MLP needs both inputs
            if any(path.endswith(".up_proj") for path in modules):
                named.setdefault("mlp_pre_linear", up)
        for site, places in named.items():
            for name, tap in _taps(modules, site, places):
                point = names.Point.named(name)
                if point.kind in names.HEAD_VECTORS:
                    if cfg.n_heads is None:
                        raise ValueError(f"the site {site!r} is split by head; pass n_heads=")
                    tap = tap.by_head(point.kind, cfg.n_heads, cfg.n_key_value_heads or cfg.n_heads)
                first = self._batch_first or point.kind in names.ATTENTION
                found[name] = replace(tap, batch_first=first)
        if not found:
            raise ValueError("name at least one site, such as {'resid_post': 'blocks.{layer}'}")
        self._taps = found
        self._tree = [(m, [*m._modules.values()]) for m in modules.values() if m._modules]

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
        sites: Leave it out for a Hugging Face model of a [known
            family](models.md#what-works-where), with or without a PEFT adapter. Otherwise it maps
            each site's name to a path in `module.named_modules()`, in which `{layer}` stands for 0,
            1, 2 and so on. A site is that submodule's output, or with the suffix `:input` its
            input. A path or a list in place of the mapping is `resid_post`.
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
    module = uncompiled(module)
    if any(each.is_prompt_learning for each in getattr(module, "peft_config", {}).values()):
        raise ValueError(
            "this adapter adds tokens of its own, so positions would not be the prompt's; adapters "
            "of weights, such as LoRA, can be wrapped"
        )
    known = families.of_hugging_face(module)
    config: Any = getattr(known[1] if known else module, "config", None) or getattr(
        module, "cfg", None
    )
    sizes: dict[str, Any] = {
        size: next(filter(None, (getattr(config, key, None) for key in keys)), None)
        for size, keys in _CONFIG_NAMES.items()
    }
    if "roberta" in getattr(config, "model_type", ""):  # its positions start after the padding's
        sizes["n_ctx"] -= config.pad_token_id + 1
    given = {"n_heads": n_heads, "n_key_value_heads": n_key_value_heads}
    cfg = SimpleNamespace(**sizes | {size: n for size, n in given.items() if n is not None})
    named = sites if sites is None or isinstance(sites, Mapping) else {"resid_post": sites}
    return Wrapped(module, named, cfg, batch_first, forward, tokenizer)


def require_logits(model: Any) -> None:
    """Without its head a model returns its last stream, which has the look of logits."""
    own = uncompiled(model)
    known = isinstance(own, Wrapped) and not own._forward and families.of_hugging_face(inner(own))
    if known and not known[0]:
        raise ValueError(
            f"{described(own)} has no head, and returns no logits; load it with one, such as by "
            "AutoModelForCausalLM, or measure its stream with mwi.activation_metric"
        )


def _taps(
    modules: Mapping[str, nn.Module], site: str, places: Place | Sequence[Place]
) -> Iterator[tuple[str, Tap]]:
    if isinstance(places, str) and re.search(r"\{(layer)?\}|\*", places):
        paths = (re.sub(r"\{(layer)?\}|\*", str(layer), str(places)) for layer in count())
        first = next(paths)
        places = [first, *takewhile(lambda path: path.split(":")[0] in modules, paths)]
    if isinstance(places, Sequence | nn.ModuleList) and not isinstance(places, str):
        layers = list(places)
    elif site in names.KINDS:
        layers = [places]
    else:
        yield site, Tap.at(modules, places)
        return
    for layer, place in enumerate(layers):
        yield names.template(site).replace("{layer}", str(layer)), Tap.at(modules, place)
