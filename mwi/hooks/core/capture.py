"""Reading what passes through a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.core import fast
from mwi.hooks.core.adapters import hooked
from mwi.hooks.core.sites import Hookable, Point

_WORTH_A_SHORTCUT = 8  # games; it is checked on one


class _EnoughError(Exception):
    """Ends a forward pass once every point has been read."""


@torch.no_grad()
def record(
    model: Hookable, tokens: Int[Tensor, "game pos"], points: Sequence[Point], *, whole: bool = True
) -> list[Tensor]:
    """The activations at each point, in the order asked. Unless `whole`, stop after the last."""
    seen: dict[Point, Tensor] = {}
    shape = (len(tokens), inputs.n_positions(model, tokens))

    def keep(point: Point, acts: Tensor) -> None:
        if acts.shape[:2] != shape:
            raise ValueError(
                f"{point.name} has shape {[*acts.shape]}, which does not start with the "
                f"[game, pos] of the tokens, {[*shape]}"
            )
        if point in seen and not torch.equal(seen[point], acts):
            raise ValueError(f"{point.name} fires more than once a pass, with different values")
        seen[point] = acts.clone()  # a later hook may edit in place
        if not whole and len(seen) == len(hooks):
            raise _EnoughError

    hooks = {point: partial(keep, point) for point in points}
    with inputs.without_dropout(model), hooked(model, hooks), suppress(_EnoughError):
        model(tokens)
    return [seen[point] for point in points]


@torch.no_grad()
def batches(
    model: Hookable,
    tokens: Int[np.ndarray, "game pos"],
    points: Sequence[Point],
    task: str,
    batch_size: int | None = None,
) -> Iterator[tuple[slice, Float[Tensor, "layer game pos *d"]]]:
    """Rows and their activations at one site, a batch at a time, as the model computes them."""
    kind, shortcut = points[0].kind, None
    for rows, batch in inputs.batches(model, tokens, task, batch_size):
        if not rows.start and len(tokens) >= _WORTH_A_SHORTCUT and kind in fast.KINDS:
            shortcut = fast.shortcut(model, batch)
        if shortcut and kind:
            yield rows, shortcut.read(batch, kind, [point.layer or 0 for point in points])
        else:
            layers = record(model, batch, points, whole=not rows.start)
            if len({layer.shape for layer in layers}) > 1:
                raise ValueError(f"the layers differ in width; name one, as {points[0].name!r}")
            yield rows, torch.stack(layers)


def stream(
    model: Hookable,
    tokens: Int[np.ndarray, "game pos"],
    points: Sequence[Point],
    task: str,
    batch_size: int | None = None,
) -> Iterator[tuple[slice, Float[Tensor, "layer game pos *d"]]]:
    """The same in float32 on the CPU, where probes and means are summed."""
    for rows, acts in batches(model, tokens, points, task, batch_size):
        yield rows, acts.to("cpu", torch.float32)


def require_finite(acts: Tensor, site: str, first_game: int = 0) -> None:
    if not acts.sum().isfinite():
        raise ValueError(f"the model's {site} is NaN or infinite, from game {first_game} on")
