"""A transformer's parts, found by its family's record, whatever kind of model holds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from mwi import inputs
from mwi.hooks.access import families, kinds, sites
from mwi.hooks.access.families import Family
from mwi.hooks.access.hooking import attached
from mwi.hooks.access.parts import (
    Call,
    Linear,
    Norm,
    OwnAttention,
    Projection,
    StopError,
    by_rows,
    undisturbed,
)
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.access.taps import Tap, first_tensor

Function = Callable[[Tensor], Tensor]
_UNFUSED_SETTINGS = ("clip_qkv", "use_dynamic_ntk_rope", "use_logn_attn", "use_attention_sinks")


class AttentionSettings(NamedTuple):
    """All that the fused pass needs to know of a layer's attention, up to some length."""

    scale: float
    seen: Bool[Tensor, "query key"] | None = None
    """None if each query sees every key up to its own."""
    angles: Sequence[Float[Tensor, "pos rotated"]] | None = None
    """The cosines and the sines of a rotary embedding."""
    adjacent_pairs: bool = False
    cap: float | None = None
    norms: Sequence[Norm] = ()
    """On each head's query and key."""


@dataclass(frozen=True)
class Layer:
    """The parts that `Family` names. Without `pre`, `mlp` is the whole MLP, if there is one."""

    n_heads: int
    n_shared: int
    parallel: bool
    q: Projection
    k: Projection
    v: Projection
    o: Projection
    attention: Any
    before_attention: Norm | None
    after_attention: Norm | None
    before_mlp: Norm | None
    after_mlp: Norm | None
    mlp: Function | None
    pre: Projection | None = None
    pre_linear: Projection | None = None
    activation: Function | None = None
    shift: Tensor | None = None
    """What a gated HookedTransformer adds to its neurons."""
    down: Projection | None = None


class Anatomy:
    """The parts of a Hugging Face model. The two kinds of TransformerLens model differ a little."""

    def __init__(self, model: Any, base: Any, family: Family) -> None:
        self.model, self.family, self._base = model, family, base
        self._blocks = base.get_submodule(family.layers)
        self.n_heads: int = model.cfg.n_heads
        self.n_shared: int = sites.n_heads(model, Point("", "k", 0)) or self.n_heads
        self.d_model: int = inputs.size(model, "d_model") or base.config.hidden_size
        weight = next(x for x in self._blocks.parameters() if x.is_floating_point())
        self.like = weight.new_zeros(self.d_model)
        self._calls = lru_cache(8)(self._attention_calls)

    @cached_property
    def layers(self) -> list[Layer]:
        return [self.layer(index) for index in range(len(self._blocks))]

    def layer(self, index: int) -> Layer:
        family, block = self.family, self._blocks[index]
        modules = self._modules(block)

        def tap(path: str | None) -> Tap | None:
            return Tap.at(modules, path) if path and path.partition(":")[0] in modules else None

        names = ("q", "k", "v", "o", "pre", "pre_linear", "down")
        taps = {name: found for name in names if (found := tap(getattr(family, name)))}
        if not taps.keys() >= {*"qkvo"}:
            raise ValueError(
                f"layer {index} of {kinds.described(self.model)} has no attention heads"
            )
        taps |= {name: taps[name].by_head(name, self.n_heads, self.n_shared) for name in "qkv"}
        z = replace(taps["o"], on_input=True, n_heads=self.n_heads)
        norms: dict[str, Any] = {
            name: self._norm(found.module) if (found := tap(getattr(family, name))) else None
            for name in ("before_attention", "after_attention", "before_mlp", "after_mlp")
        }
        call = partial(lambda index, n_pos: self._calls(n_pos)[index], index)
        return Layer(
            self.n_heads,
            self.n_shared,
            family.parallel,
            attention=OwnAttention(modules[family.attention], taps | {"z": z}, call),
            mlp=by_rows(mlp.module, self.like.dtype) if (mlp := tap(family.mlp)) else None,
            **norms,
            **self._maps(block, taps),
        )

    @cached_property
    def final_norm(self) -> Norm | None:
        return self._norm(self._modules(self._base).get(self.family.final_norm or ""))

    @cached_property
    def unembedding(self) -> Projection | None:
        head = getattr(kinds.inner(self.model), "get_output_embeddings", lambda: None)()
        reads_the_stream = head and getattr(head, "in_features", self.d_model) == self.d_model
        return Projection.of(Tap(head), self.like) if head and reads_the_stream else None

    @property
    def cap(self) -> float | None:
        """The logits are `cap * tanh(logits / cap)`."""
        return getattr(self._base.config, "final_logit_softcapping", None)

    @property
    def is_causal(self) -> bool:
        attention = self._blocks[0].get_submodule(self.family.attention)
        return getattr(getattr(attention, "original_component", attention), "is_causal", True)

    def embedded(self, tokens: Int[Tensor, "game pos"]) -> Float[Tensor, "game pos d"]:
        return first_tensor(*self._calls_of(self._blocks[:1], tokens)[0])

    def attention_settings(self, index: int, n_pos: int) -> AttentionSettings | None:
        """None unless the fused pass knows this very module, with these settings."""
        own, config = self.layers[index].attention, self._base.config
        module, kernel = own.module, config._attn_implementation
        rope = str(getattr(config, "rope_parameters", None))
        known = self.family.fused and type(module).__module__.startswith("transformers.models.")
        if not known or kernel not in ("sdpa", "eager") or "dynamic" in rope or "longrope" in rope:
            return None
        given = own.call(n_pos)[1]
        mask, angles = given.get("attention_mask"), given.get("position_embeddings")
        return AttentionSettings(
            module.scaling,
            None if mask is None else mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0,
            angles and [table[0] for table in angles],
            cap=getattr(module, "attn_logit_softcapping", None) if kernel == "eager" else None,
            norms=self._head_norms(module, getattr(module, "head_dim", 0)),
        )

    def _maps(self, block: Any, taps: dict[str, Tap]) -> dict[str, Any]:
        found: dict[str, Any] = {name: Projection.of(tap, self.like) for name, tap in taps.items()}
        if "pre" in found:
            found["activation"] = by_rows(self._activation(block), self.like.dtype)
        return found

    def _activation(self, block: Any) -> Any:
        return block.get_submodule(self.family.activation)

    def _modules(self, root: Any) -> dict[str, nn.Module]:
        return dict(root.named_modules(remove_duplicate=False))

    def _norm(self, module: nn.Module | None) -> Norm | None:
        return None if module is None or type(module) is nn.Identity else Norm(module, self.like)

    def _head_norms(self, attention: Any, d_head: int) -> list[Norm]:
        found = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        return [Norm(norm, self.like.new_zeros(d_head)) for norm in found if norm is not None]

    def _attention_calls(self, n_pos: int) -> list[Call]:
        """Masks and angles depend on the length alone, so any tokens will do."""
        modules = [self._modules(block)[self.family.attention] for block in self._blocks]
        return [
            (args, {k: None if hasattr(x, "get_seq_length") else x for k, x in kwargs.items()})
            for args, kwargs in self._calls_of(modules, torch.ones(1, n_pos, dtype=torch.long))
        ]

    @torch.no_grad()
    def _calls_of(self, modules: Sequence[nn.Module], tokens: Tensor) -> list[Call]:
        """What these modules are given in the model's own pass, which ends at the last of them."""
        found = []

        def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found.append((args, kwargs))
            if len(found) == len(modules):
                raise StopError

        def attach() -> None:
            for module in modules:
                module.register_forward_pre_hook(keep, with_kwargs=True)

        with undisturbed(self.model), attached(modules, attach), suppress(StopError):
            self.model(tokens.to(inputs.device(self.model)))
        return found


class _OfBridge(Anatomy):
    @cached_property
    def unembedding(self) -> Projection | None:
        head = getattr(self.model, "unembed", None)
        return head and Projection.of(Tap(head.original_component), self.like)

    @property
    def cap(self) -> float | None:
        return max(getattr(self.model.cfg, "output_logits_soft_cap", None) or 0, 0) or None

    def attention_settings(self, index: int, n_pos: int) -> AttentionSettings | None:
        built_here = kinds.config_of(self.model)
        return AttentionSettings(built_here.d_head**-0.5) if built_here else None

    def _maps(self, block: Any, taps: dict[str, Tap]) -> dict[str, Any]:
        if "down" not in taps or self._activation(block) is None:
            return super()._maps(block, {name: taps[name] for name in "qkvo"})
        if "pre" not in taps:  # it is not gated
            taps = taps | {"pre": taps["pre_linear"]}
            del taps["pre_linear"]
        return super()._maps(block, taps)

    def _activation(self, block: Any) -> Any:
        owners = (block.mlp.original_component, block.original_component)
        found = (
            getattr(x, name, None) for x in owners for name in ("act", "act_fn", "activation_fn")
        )
        return next(filter(callable, found), None)


class _OfHookedTransformer(_OfBridge):
    """Its projections are no submodules but weights, which no adapter can wrap."""

    @cached_property
    def unembedding(self) -> Projection | None:
        return Linear(self.model.unembed.W_U, self.model.unembed.b_U)

    @property
    def is_causal(self) -> bool:
        return self.model.cfg.attention_dir == "causal"

    def attention_settings(self, index: int, n_pos: int) -> AttentionSettings | None:
        cfg, module = self.model.cfg, self._blocks[index].attn
        known = cfg.positional_embedding_type in ("standard", "rotary") and self.family.fused
        if not known or any(getattr(cfg, name, None) for name in _UNFUSED_SETTINGS):
            return None
        seen, rotary = None, cfg.positional_embedding_type == "rotary"
        if module.attn_type == "local":
            seen = self.like.new_ones(n_pos, n_pos).tril().triu(1 - cfg.window_size).bool()
        return AttentionSettings(
            1 / float(module.attn_scale),
            seen,
            (module.rotary_cos, module.rotary_sin) if rotary else None,
            cfg.rotary_adjacent_pairs,
            max(cfg.attn_scores_soft_cap, 0) or None,
            self._head_norms(module, cfg.d_head),
        )

    def _maps(self, block: Any, taps: dict[str, Tap]) -> dict[str, Any]:
        attn, mlp, stored = block.attn, getattr(block, "mlp", None), dict(block.named_parameters())
        found: dict[str, Any] = {"o": Linear(attn.W_O.flatten(0, 1), attn.b_O)}
        for part in "QKV":
            # Keys and values that heads share are kept under names with an underscore.
            shared = "_" if f"attn._W_{part}" in stored and self.n_shared < self.n_heads else ""
            weight, bias = (getattr(attn, f"{shared}{name}_{part}") for name in "Wb")
            found[part.lower()] = Linear(rearrange(weight.detach(), "h d c -> d (h c)"), bias)
        if (
            type(mlp).__name__ not in ("MLP", "GatedMLP")
            or self.model.cfg.is_layer_norm_activation()
        ):
            return found
        assert mlp is not None
        found |= {"activation": mlp.act_fn, "down": Linear(mlp.W_out, mlp.b_out)}
        if not hasattr(mlp, "W_gate"):
            return found | {"pre": Linear(mlp.W_in, mlp.b_in)}
        shift = mlp.b_in.detach() if mlp.b_in.any() else None
        return found | {"pre": Linear(mlp.W_gate), "pre_linear": Linear(mlp.W_in), "shift": shift}


def anatomy_of(model: Hookable) -> Anatomy | None:
    """None for a model of no known family."""
    own = inputs.uncompiled(model)
    if not kinds.has_own_sites(own):
        found = families.of_hugging_face(kinds.inner(own))
        return found and Anatomy(own, *found[1:])
    if not hasattr(own, "blocks"):
        return None
    cfg = own.cfg
    family = replace(families.BRIDGE, parallel=bool(cfg.parallel_attn_mlp), fused=True)
    architecture = str(getattr(cfg, "architecture", None) or cfg.original_architecture)
    if architecture.startswith(("Olmo2", "Olmo3")):
        family = replace(family, before_attention=None, before_mlp=None, fused=False)
        if "ln1_post" not in own.blocks[0]._modules:  # version 3 names them as if they came before
            family = replace(family, after_attention="ln1", after_mlp="ln2")
    if kinds.is_a(own, "TransformerBridge"):
        return _OfBridge(own, own, family)
    points: Any = {part: f"attn.hook_{part}" for part in "qkv"}
    return _OfHookedTransformer(own, own, replace(family, **points, o="attn.hook_z"))


def head_matrices(model: Hookable, z: Point) -> Float[Tensor, "head d_head d_model"] | None:
    """What turns each head's output at `z` into a vector in the stream, if the model shows it."""
    tap = sites.places(model)[z.name]
    if (
        isinstance(tap, Tap)
        and tap.on_input
        and any(map(partial(hasattr, tap.module), ("in_features", "nx")))
    ):
        own = Projection.of(Tap(tap.module), next(tap.module.parameters()))
        return own.matrix.unflatten(0, (tap.n_heads, -1))
    if kinds.is_a(model, "TransformerBridge") and (anatomy := anatomy_of(model)):
        return anatomy.layer(z.layer or 0).o.matrix.unflatten(0, (anatomy.n_heads, -1))
    with suppress(AttributeError, IndexError):
        return model.blocks[z.layer].attn.W_O.detach()  # type: ignore[attr-defined]
    return None
