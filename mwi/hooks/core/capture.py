"""Reading what passes through a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.parts import StopError
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.engine.transformer import shortcut
from mwi.inputs.batches import Batch, batches, with_progress
from mwi.inputs.prompts import Prompts

_WORTH_A_SHORTCUT = 8  # games; it is checked on one
_HUGE_FIRST, _HUGE = 3, 10  # times the length of a usual activation


@tool
def record(
    model: Hookable, given: Batch | Tensor, points: Sequence[Point], *, whole: bool = True
) -> list[Tensor]:
    """The activations at each point, in the order asked. Unless `whole`, stop after the last."""
    tokens = given.tokens if isinstance(given, Batch) else given
    is_observation = tokens.ndim == 2 and inputs.size(model, "d_observation")
    shape = (len(tokens), 1 if is_observation else tokens.shape[1])
    with recording(model, shape, points, whole=whole) as seen, inputs.without_dropout(model):
        if isinstance(given, Batch):
            given.run(model)
        else:
            model(given)
    return [seen[point] for point in points]


@contextmanager
def recording(
    model: Hookable, shape: Sequence[int], points: Sequence[Point], *, whole: bool = True
) -> Iterator[dict[Point, Tensor]]:
    """Yields what will hold the activations of one pass over tokens of this `shape`."""
    seen: dict[Point, Tensor] = {}

    def keep(point: Point, acts: Tensor) -> None:
        if acts.shape[:2] != tuple(shape):
            raise ValueError(
                f"{point.name} has shape {[*acts.shape]}, which does not start with the "
                f"[game, pos] of the tokens, {[*shape]}"
            )
        if point in seen and not torch.allclose(seen[point], acts, 0, 0, equal_nan=True):
            raise ValueError(f"{point.name} fires more than once a pass, with different values")
        seen[point] = acts.clone()  # a later hook may edit in place
        if not whole and len(seen) == len(hooks):
            raise StopError

    hooks = {point: partial(keep, point) for point in points}
    with hooked(model, hooks), suppress(StopError):
        yield seen


def read(
    model: Hookable,
    text: Prompts,
    points: Sequence[Point],
    task: str,
    rows: Any = None,
    batch_size: int | None = None,
) -> Iterator[tuple[slice, Float[Tensor, "layer game pos *d"]]]:
    """The activations at one site, a batch of `rows` at a time, in the user's own layout."""
    served, kind, fused = batches(model, text, rows, batch_size), points[0].kind, None
    if served[-1].span.stop >= _WORTH_A_SHORTCUT:
        fused = shortcut(model, Batch.longest(text).tokens, kind)
    for batch in with_progress(served, task):
        if fused and fused.is_fused and kind:
            layers = fused.read(batch.tokens, kind, [point.layer or 0 for point in points])
        else:
            layers = record(model, batch, points, whole=not batch.span.start)
        if len({layer.shape for layer in layers}) > 1:
            raise ValueError(f"the layers differ in width; name one, as {points[0].name!r}")
        yield batch.span, torch.stack([spread(batch, layer, kind) for layer in layers])


def spread(batch: Batch, acts: Tensor, kind: str | None) -> Tensor:
    if kind in sites.ATTENTION and batch.text._is_padded:
        acts = batch.spread_keys(acts, 0 if kind == "pattern" else -torch.inf)
    return batch.spread(acts)


def stream(
    model: Hookable,
    text: Prompts,
    points: Sequence[Point],
    task: str,
    rows: Any = None,
    batch_size: int | None = None,
) -> Iterator[tuple[slice, Float[Tensor, "layer game pos *d"]]]:
    """The same in float32, for probes and means."""
    for span, acts in read(model, text, points, task, rows, batch_size):
        yield span, for_summing(acts)


def for_summing(acts: Tensor) -> Tensor:
    """Sums are kept in float64 on the activations' own device, unless it has no float64."""
    return acts.to("cpu" if acts.is_mps else acts.device, torch.float32)


def require_finite(acts: Tensor, site: str, first_game: int = 0) -> None:
    if not acts.sum().isfinite():
        raise ValueError(f"the model's {site} is NaN or infinite, from game {first_game} on")


def ordinary(
    real: Bool[Tensor, "game pos"], *layers: Float[Tensor, "game pos *d"]
) -> Bool[Tensor, "game pos"]:
    """The real tokens, but for those that are so large in some layer as to decide any sum.

    A language model parks attention on its first token, and now and then on another, and marks them
    with a huge constant (Sun et al., 2024). To rebuild or to align that is easy, and says nothing.
    """
    kept, first = real, real & (real.cumsum(1) == 1)
    for sizes in (acts.flatten(2).norm(dim=2).to(real.device) for acts in layers):
        if len(others := sizes[real & ~first & (sizes > 0)]):
            usual = others.kthvalue(-(-3 * len(others) // 4)).values
            huge_first = first & bool(sizes[first].median() > _HUGE_FIRST * usual)
            kept = kept & ~huge_first & ~(sizes > _HUGE * usual)
    return kept
