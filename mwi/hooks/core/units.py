"""Neurons and a dictionary's latents alike: their site, and their directions in the stream."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.access.anatomy import Layer, anatomy_of
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core.dictionaries import Dictionary
from mwi.hooks.engine.block import precise
from mwi.hooks.engine.transformer import Transformer
from mwi.worlds.base import FIT_SEED

_SAMPLED_GAMES = 200


def units_at(model: Hookable, layer: int | None, site: str | None, dictionary: Any) -> Point:
    if dictionary is not None:
        return Dictionary(model, dictionary, layer, site).point
    anatomy = anatomy_of(model)
    if site is None and anatomy and anatomy.layer(0).pre is None:
        raise ValueError(
            "this model has no neurons to name: it has no MLP, or one that is a single node, as a "
            "mixture of experts is; pass a dictionary="
        )
    return sites.locate(model, site or "mlp_post", layer)


def units_by_layer(
    model: Hookable, dictionaries: Any, layers: Iterable[int] | None = None, site: str | None = None
) -> dict[int, Point]:
    """Every layer's neurons; or the latents of a dictionary, or of a list or a dict of them."""
    if dictionaries is None:
        units_at(model, 0, site, None)
        return dict(enumerate(sites.resolve(model, site or "mlp_post")))
    if isinstance(dictionaries, Mapping):
        given = [*dictionaries.items()]
    else:
        listed = [*dictionaries] if isinstance(dictionaries, list | tuple) else [dictionaries]
        places: list[Any] = [None] * len(listed) if layers is None else [*dict.fromkeys(layers)]
        if len(places) != len(listed):
            raise ValueError(
                f"{len(listed)} dictionaries for {len(places)} layers; give a dict from each layer "
                "to its own"
            )
        given = [*zip(places, listed, strict=True)]
    points = [units_at(model, layer, site, each) for layer, each in given]
    found = {point.layer or 0: point for point in points}
    if not found or len(found) < len(points):
        raise ValueError("give one dictionary or more, and no two for one layer")
    return dict(sorted(found.items()))


def whose(model: Hookable, point: Point) -> tuple[str, object]:
    """The model and the dictionary that some units belong to, as something to compare."""
    own = point.via
    return sites.fingerprint(model), own.identity if isinstance(own, Dictionary) else None


def unit_weights(model: Hookable, point: Point, index: int) -> tuple[Tensor | None, Tensor | None]:
    """The directions in the stream that a unit reads and writes, but for the scales of norms."""
    anatomy = anatomy_of(model) if point.layer is not None else None
    parts = anatomy.layer(point.layer or 0) if anatomy else None
    w_in = w_out = None
    if isinstance(own := point.via, Dictionary):
        reads, writes = own.weights(index)
        w_in, w_out = _read(parts, own.reads, reads), _written(parts, own.writes, writes, own.head)
    elif parts and parts.pre and point.kind in ("mlp_pre", "mlp_post"):
        one = torch.zeros(len(parts.pre.bias)).index_fill_(0, torch.tensor(index), 1)
        w_in, w_out = (
            _read(parts, point._replace(kind="mlp_pre"), one),
            _written(parts, point._replace(kind="mlp_post"), one),
        )
    first, second = (None if x is None else x.cpu().float().clone() for x in (w_in, w_out))
    return first, second


def to_logits(model: Hookable, written: Float[Tensor, " d"]) -> Float[Tensor, " vocab"] | None:
    """What a vector in the stream adds directly to each logit, where that is known."""
    anatomy = anatomy_of(model)
    if not (anatomy and anatomy.family.sums and anatomy.unembedding):
        return None
    return Transformer(anatomy, []).to_logits(written).cpu()


def live_tokens(model: Hookable) -> Int[Tensor, " n"]:
    """The tokens that can come next: in a world, those that occur in its games.

    One that never occurs has a very low logit, and what a unit adds to that changes nothing.
    """
    if (world := inputs.world_of(model)) is None:
        return torch.arange(inputs.n_logits(model) or 0)
    games = world.sample(_SAMPLED_GAMES, FIT_SEED)
    return torch.from_numpy(np.unique(games.tokens[:, 1:][games.mask[:, 1:]])).long()


def _read(parts: Layer | None, point: Point, w: Tensor | None) -> Tensor | None:
    if (
        w is None
        or point.kind in (*sites.STREAM, "attn_out", "mlp_out")
        or point.name.endswith("hook_normalized")
    ):
        return w
    if parts is None or point.kind not in ("mlp_pre", "mlp_in"):
        return None
    if point.kind == "mlp_pre" and parts.pre:
        w = precise(parts.pre.matrix @ w.to(parts.pre.matrix))
    return parts.before_mlp.measured.reading(w) if parts.before_mlp else w


def _written(
    parts: Layer | None, point: Point, w: Tensor | None, head: int | None = None
) -> Tensor | None:
    if w is None or point.kind in (*sites.STREAM, "attn_out", "mlp_out"):
        return w
    is_sum = point.name == sites.MLP_SUM.format(layer=point.layer)
    if parts is None or not (is_sum or point.kind in ("z", "mlp_post")):
        return None
    projection, after = (
        (parts.o, parts.after_attention) if point.kind == "z" else (parts.down, parts.after_mlp)
    )
    if not is_sum and projection:
        rows = projection.matrix[(head or 0) * len(w) :][: len(w)]
        w = precise(w.to(rows) @ rows)
    return after.measured.centred(w) * after.measured.gain if after else w
