"""Pushing activations along a direction, at a head or at any site."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.hooks.core import capture, edits, sites
from mwi.hooks.core.adapters import output_matrix
from mwi.hooks.core.edits import Positions
from mwi.hooks.core.sites import Hookable, Point, point_of

MODES = ("add", "scale", "project_out", "replace")


class Direction(NamedTuple):
    vector: Float[Tensor, "#game 1 d"]
    """In the site's own space."""
    reader: Float[Tensor, "#game 1 d"]
    """Its dot product with an activation is the multiple of `vector` that this holds."""


@contextmanager
def steer(
    model: Hookable,
    *,
    layer: int | None = None,
    head: int | None = None,
    direction: Tensor | ArrayLike | None = None,
    strength: float = 1.0,
    pos: Positions = None,
    site: str | None = None,
    mode: str = "add",
) -> Iterator[None]:
    """Inside the block, add `strength * direction`, unnormalised, to the stream after `layer`.

    With `head` it acts on that head's `z`: a `[d_head]` vector as it is, and a `[d_model]` vector
    projected onto what the head can write. The other modes act on the component along `direction`:
    `scale` multiplies it by `strength`, `project_out` removes that share of it, and `replace` sets
    it to `strength * direction`. With no direction, `scale` multiplies the whole activation.
    """
    require_one_of(mode, MODES, "mode")
    if not math.isfinite(strength):
        raise ValueError(f"strength is {strength}; it must be finite")
    if direction is None and mode != "scale":
        raise ValueError(f"the mode {mode!r} needs a direction")
    point = point_of(model, site, layer, head)
    along = None if direction is None else direction_at(model, point, head, direction)
    if along and mode != "add" and not along.reader.isfinite().all():
        raise ValueError(f"the direction is zero at {point.name}, so nothing lies along it")
    kept = {"add": 1, "scale": strength, "project_out": 1 - strength, "replace": 0}[mode]
    added = strength if mode in ("add", "replace") else 0

    def change(acts: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
        if along is None:
            return strength * acts
        edits.require_width(along.vector.shape[-1], acts.shape[-1], "direction", point)
        edits.require_one_each(len(along.vector), len(acts), "directions")
        held = 0 if kept == 1 else (acts * along.reader.to(acts)).sum(-1, keepdim=True)
        return acts + (added + (kept - 1) * held) * along.vector.to(acts)

    with edits.changed(model, {point: change}, pos, head):
        yield


def direction_at(
    model: Hookable, point: Point, head: int | None, direction: Tensor | ArrayLike
) -> Direction:
    vector = edits.finite(direction, "the direction")
    if vector.ndim not in (1, 2):
        raise ValueError(f"the direction has shape {[*vector.shape]}; give [d] or [game, d]")
    vector, width = vector.reshape(-1, 1, vector.shape[-1]), vector.shape[-1]
    edits.require_width(width, sites.width(model, point), "direction", point)
    reader = vector
    matrices = output_matrix(model, point) if head is not None and point.kind == "z" else None
    if matrices is not None and width != matrices.shape[1]:
        matrix = matrices[head].cpu().double()
        if width != matrix.shape[1]:
            raise ValueError(
                f"the direction has width {width}; at a head give d_head, {len(matrix)}, "
                f"or d_model, {matrix.shape[1]}"
            )
        reader = vector.cpu().double() @ matrix.T  # measures along it in the stream, not in z
        vector = vector.cpu().double() @ torch.linalg.pinv(matrix)
    return Direction(vector, reader / (reader * vector).sum(-1, keepdim=True))


def mean_difference(
    model: Hookable,
    games: inputs.Games,
    others: inputs.Games,
    *,
    site: str = "resid_post",
    pos: Positions = None,
) -> Float[Tensor, "layer *head d"]:
    """The mean activation on `games` less that on `others`. A negative `pos` skips padding."""
    points, sets = sites.resolve(model, site), []
    for part in (games, others):
        tokens, mask = inputs.tokens_and_mask(model, part)
        chosen = edits.position_mask(pos, *mask.shape).expand(mask.shape).numpy()
        if not isinstance(pos, slice | None) and (edits.as_tensor(pos) < 0).all():
            columns = np.arange(mask.shape[1]) + (~mask).sum(1, keepdims=True)
            chosen = np.take_along_axis(chosen, columns % mask.shape[1], 1)
        sets.append((tokens, mask & chosen))
    first, second = (mean_activation(model, *part, points) for part in sets)
    return first - second


def mean_activation(
    model: Hookable,
    tokens: Int[np.ndarray, "game pos"],
    mask: Bool[np.ndarray, "game pos"],
    points: list[Point],
) -> Float[Tensor, "layer *head d"]:
    if not mask.any():
        raise ValueError("nothing to average: every chosen position is padding")
    total = torch.zeros((), dtype=torch.float64)
    for rows, acts in capture.stream(model, tokens, points, "averaging"):
        total = total + acts[:, torch.from_numpy(mask[rows])].sum(1)
        capture.require_finite(total, points[0].name, rows.start)
    return (total / mask.sum()).float()
