"""Places in a model, under TransformerLens's names."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from itertools import count, takewhile
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from mwi import inputs, store
from mwi.hooks.access.kinds import has_own_sites, inner, is_a
from mwi.hooks.access.taps import Hook, Tap
from mwi.inputs import uncompiled

KINDS = {
    "resid_pre": "blocks.{layer}.hook_resid_pre",
    "q": "blocks.{layer}.attn.hook_q",
    "k": "blocks.{layer}.attn.hook_k",
    "v": "blocks.{layer}.attn.hook_v",
    "attn_scores": "blocks.{layer}.attn.hook_attn_scores",
    "pattern": "blocks.{layer}.attn.hook_pattern",
    "z": "blocks.{layer}.attn.hook_z",
    "attn_out": "blocks.{layer}.hook_attn_out",
    "resid_mid": "blocks.{layer}.hook_resid_mid",
    "mlp_in": "blocks.{layer}.mlp.hook_in",
    "mlp_pre": "blocks.{layer}.mlp.hook_pre",
    "mlp_pre_linear": "blocks.{layer}.mlp.hook_pre_linear",
    "mlp_post": "blocks.{layer}.mlp.hook_post",
    "mlp_out": "blocks.{layer}.hook_mlp_out",
    "resid_post": "blocks.{layer}.hook_resid_post",
}
"""In the order in which a block computes them."""

MLP_SUM = "blocks.{layer}.mlp.hook_out"
"""What the MLP itself returns. It is `mlp_out`, unless a norm comes between."""

STREAM = ("resid_pre", "resid_mid", "resid_post")
HEAD_VECTORS = ("q", "k", "v", "z")
ATTENTION = ("attn_scores", "pattern")

_KIND_OF_TEMPLATE = {template: kind for kind, template in KINDS.items()}
_FLAGS = {
    "hook_result": "use_attn_result",
    "hook_attn_in": "use_attn_in",
    "hook_mlp_in": "use_hook_mlp_in",
    **{f"hook_{part}_input": "use_split_qkv_input" for part in "qkv"},
}


class Hookable(Protocol):
    """A HookedTransformer, a TransformerBridge, a HookedRootModule, or what `wrap` returns."""

    @property
    def hook_dict(self) -> dict[str, Any]: ...
    def __call__(self, tokens: Tensor, /) -> Any: ...
    def modules(self) -> Iterator[Any]: ...
    def named_parameters(self) -> Iterator[tuple[str, Any]]: ...


class Derived(Protocol):
    """What makes a site of something that the model does not compute, such as an SAE's latents."""

    def hooks(self, hook: Hook) -> list[tuple[Point, Hook]]:
        """Hooks at the model's own sites, by which `hook` reads and replaces those values."""


class Point(NamedTuple):
    """A site in one layer. `name` is its key in `hook_dict`, unlike a Bridge's `hook.name`."""

    name: str
    kind: str | None
    layer: int | None
    via: Derived | None = None

    @classmethod
    def named(cls, name: str) -> Point:
        if not (match := re.fullmatch(r"blocks\.(\d+)\.(.+)", name)):
            return cls(name, None, None)
        return cls(name, _KIND_OF_TEMPLATE.get(f"blocks.{{layer}}.{match[2]}"), int(match[1]))


def template(site: str) -> str:
    return KINDS.get(site, site if "{layer}" in site else f"{site}.{{layer}}")


def resolve(model: Hookable, site: str) -> list[Point]:
    """A site's point in each layer; or the one point, given a hook's full name."""
    names = hook_names(model)
    if not isinstance(site, str):
        raise TypeError(f"a site is a name such as 'resid_post', not {site!r}")
    layered = (template(site).replace("{layer}", str(layer)) for layer in count())
    found = [site] if site in names else list(takewhile(names.__contains__, layered))
    if not found:
        raise ValueError(_unknown(site, names))
    flag = _FLAGS.get(found[0].rpartition(".")[2])
    if flag and not getattr(getattr(model, "cfg", None), flag, True):
        raise ValueError(f"{found[0]} never fires while the model's {flag} is off")
    return [Point.named(name) for name in found]


def locate(model: Hookable, site: str, layer: int | None) -> Point:
    points = resolve(model, site)
    if len(points) == 1 and layer in (None, points[0].layer):
        return points[0]
    if layer is None:
        raise ValueError(f"name a layer of {site}, from 0 to {len(points) - 1}")
    return points[place_among(layers_of(points), layer)]


def index(value: Any, size: int, what: str) -> int:
    try:
        if 0 <= operator.index(value) < size:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"there is no {what} {value!r}; use a whole number from 0 to {size - 1}")


def n_heads(model: Hookable, point: Point) -> int | None:
    """Keys and values have fewer where heads share them."""
    ungrouped = getattr(getattr(model, "cfg", None), "ungroup_grouped_query_attention", False)
    shared = point.kind in ("k", "v") and not ungrouped and inputs.size(model, "n_key_value_heads")
    return shared or inputs.size(model, "n_heads")


def width(model: Hookable, point: Point) -> int | None:
    """The size of one position's activation, where the model tells without a run."""
    if named := units(model, point):
        return len(named)
    return inputs.size(model, "d_model") if point.kind in (*STREAM, "attn_out", "mlp_out") else None


def units(model: Hookable, point: Point) -> tuple[str, ...]:
    """The name of each entry of an activation, where the model gives them, as an agent does."""
    return getattr(model, "hook_units", {}).get(point.name, ())


def point_of(model: Hookable, site: str | None, layer: int | None, head: int | None) -> Point:
    """Without a site, that is the stream after the layer or, with a head, the heads' outputs."""
    point = locate(model, site or ("resid_post" if head is None else "z"), layer)
    if head is not None:
        if point.kind not in (None, *HEAD_VECTORS, *ATTENTION):
            raise ValueError(f"{point.name} has no heads; leave out head=, or use site='z'")
        if size := n_heads(model, point):
            index(head, size, "head")
    return point


def layers_of(points: Sequence[Point]) -> list[int]:
    """The layers' numbers. A hook's full name is a site of one layer, which keeps its number."""
    return [points[0].layer or 0] if len(points) == 1 else [*range(len(points))]


def place_among(layers: Sequence[int], layer: Any) -> int:
    """Where a layer comes among those of a site. The only layer of a site is also its layer 0."""
    if len(layers) > 1 or not layers[0]:
        return index(layer, len(layers), "layer")
    if layer not in (0, layers[0]):
        raise ValueError(f"there is no layer {layer!r} here, but only layer {layers[0]}")
    return 0


def chosen_layers(points: list[Point], layers: Iterable[int] | None) -> list[int]:
    """Indices into `points`."""
    own = layers_of(points)
    if not (chosen := [place_among(own, layer) for layer in (own if layers is None else layers)]):
        raise ValueError(f"layers is empty; name one or more from {own[0]} to {own[-1]}")
    return chosen


def fingerprint(model: Hookable) -> str:
    """Of the weights, and of which PEFT adapters among them are switched on."""
    own = store.fingerprint(dict(uncompiled(model).named_parameters()))
    adapted: Any = (m for m in inputs.modules(model) if hasattr(m, "adapter_layer_names"))
    if (layer := next(adapted, None)) is not None:
        used = [] if layer.disable_adapters else layer.active_adapters
        return own if used == ["default"] else f"{own}+{'+'.join(used)}"
    return getattr(model, "same_weights", {}).get(own, own)


def processing(model: Hookable) -> str:
    """Folding and centring keep a model's predictions, but move its activations."""
    norm = getattr(getattr(model, "cfg", None), "normalization_type", None) or ""
    folded = norm.endswith("Pre") or getattr(model, "compatibility_mode", False)
    return "folded" if folded else "unfolded"


def hook_names(model: Hookable) -> set[str]:
    if is_a(model, "HookedRootModule") and not hasattr(model, "hook_dict"):
        raise TypeError("a HookedRootModule must call self.setup() at the end of its __init__")
    if not hasattr(model, "hook_dict"):
        raise TypeError(
            f"a {type(model).__name__} has no hook points; give it some with mwi.wrap(model)"
        )
    return set(places(model))


def places(model: Any) -> dict[str, Any]:
    """By name, each of the model's hook points, and a `Tap` where it lacks one that works."""
    found = dict(model.hook_dict)
    if has_own_sites(model):
        for layer, block in enumerate(getattr(model, "blocks", ())):
            if (mlp := getattr(block, "mlp", None)) is not None:
                found.setdefault(KINDS["mlp_in"].format(layer=layer), Tap(mlp, on_input=True))
                if type(block).__name__ == "_OptBlockBridge":  # whose MLP is never called as one
                    found[KINDS["mlp_in"].format(layer=layer)] = getattr(mlp, "in").hook_in
                found.setdefault(MLP_SUM.format(layer=layer), Tap(mlp))
            # This kind of Bridge leaves attention to the module inside it, and only reports it.
            if type(attention := getattr(block, "attn", None)).__name__ == "AttentionBridge":
                own = attention.original_component  # type: ignore[union-attr]
                for kind in ATTENTION if hasattr(own, "config") else ():
                    found[KINDS[kind].format(layer=layer)] = Tap(own, inside=kind)
    return found


def at_module(model: Any, path: str) -> Point | None:
    """The site that is the output of a wrapped module's submodule, by that one's own path."""
    module = dict(inner(model).named_modules()).get(path)
    for name, tap in places(model).items():
        whole = isinstance(tap, Tap) and len(tap.shares) == 1 and not (tap.on_input or tap.inside)
        if whole and tap.module is module:
            return Point.named(name)
    return None


def has_usual_sites(model: Any) -> bool:
    """False if the user named them, as a name may then stand for another place."""
    return getattr(model, "_sites", None) is None


def is_wrapped(model: Any) -> bool:
    """Whether its sites are those that the user or its family named, and no internals."""
    return all(isinstance(place, Tap) for place in model.hook_dict.values())


def _unknown(site: str, names: set[str]) -> str:
    if site in ATTENTION:
        return f"the model has no site {site!r}; in wrap, name its attention as 'path:{site}'"

    kinds = [kind for kind, layered in KINDS.items() if layered.format(layer=0) in names]
    layered = [name.removesuffix(".0") for name in names if name.endswith(".0")]
    nearest = get_close_matches(site, [*kinds, *layered, *names], cutoff=0)
    return f"unknown site {site!r}; the nearest are {', '.join(nearest)}"


def unit_names(model: Hookable) -> dict[str, str]:
    """What people call those units, where that is not their id, as with genes."""
    return getattr(model, "unit_names", {})
