"""Pushing activations along a direction, at a head or at any site."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.anatomy import head_matrices
from mwi.hooks.access.sites import Hookable, Point, point_of
from mwi.hooks.core import capture, edits
from mwi.inputs import positions, prompts
from mwi.inputs.positions import Positions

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
    """Inside a `with` block, push a model's activations along a direction.

    By default it adds `strength * direction` to the residual stream after `layer`. The direction is
    not normalised. The edit applies to every forward pass in the block, also while generating.

    Args:
        model: Any model that mwi's tools take.
        layer: The layer, counted from 0. A hook's full name as `site` needs none.
        head: Steer this attention head's output, `z`. A direction of `d_head` numbers is used as it
            is, and one of `d_model` numbers is projected onto what the head can write.
        direction: A vector `[d]`, or one for each game, `[game, d]`.
        strength: The factor on the direction.
        pos: The [positions](hooks.md#positions) to steer. The default is all of them.
        site: The place in the layer, if not the residual stream after it or the head's output.
        mode: `"add"` is as above. The others act on the activation's component along the direction:
            `"scale"` multiplies it by `strength`, `"project_out"` removes that share of it, and
            `"replace"` sets it to `strength * direction`. With no direction, `"scale"` multiplies
            the whole activation, so that a strength of 0 ablates.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(3)
        >>> with mwi.steer(model, layer=6, site="mlp_out", mode="scale", strength=0):
        ...     mwi.evaluate(model, games).alpha < 0.9
        True

    Guide: [steering](steering.md).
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
        vector, reader = (edits.own_rows(part, acts, "directions") for part in along)
        held = 0 if kept == 1 else (acts * reader).sum(-1, keepdim=True)
        return acts + (added + (kept - 1) * held) * vector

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
    matrices = head_matrices(model, point) if head is not None and point.kind == "z" else None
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


@tool
def mean_difference(
    model: Hookable,
    games: inputs.Games,
    others: inputs.Games,
    *,
    site: str = "resid_post",
    pos: Positions = None,
) -> Float[Tensor, "layer *head d"]:
    """Compute the mean activation on one set of games less that on another: a steering vector.

    Args:
        model: Any model that mwi's tools take.
        games: The games or prompts that the vector points towards, in any form that `prompts`
            takes.
        others: Those that it points away from.
        site: The place in each layer, or one hook's full name.
        pos: The [positions](hooks.md#positions) to average over in both sets, such as -1 for each
            game's last. By default all count, but for padding and
            [huge activations](hooks.md#huge-activations).

    Returns:
        A tensor `[layer, d]` on the CPU, or `[layer, head, d_head]` at a site with heads.

    Examples:
        >>> model = mwi.load("classic-6x6")
        >>> mwi.mean_difference(model, ["c2 b2", "c2"], ["c2 d2"], site="z", pos=-1).shape
        torch.Size([8, 8, 32])

    Guide: [steering](steering.md).
    """
    points = sites.resolve(model, site)
    first, second = (mean_activation(model, part, pos, points) for part in (games, others))
    if first.shape != second.shape:
        raise ValueError(
            f"{site} has shapes {[*first.shape]} and {[*second.shape]} in the two sets"
        )
    return first - second


def mean_activation(
    model: Hookable, games: inputs.Games, pos: Positions, points: list[Point]
) -> Float[Tensor, "layer *head d"]:
    text = prompts.fitted(model, games)
    if not (chosen := positions.in_text(pos, text)).any():
        raise ValueError("nothing to average: every chosen position is padding")
    total = torch.zeros((), dtype=torch.float64)
    for rows, acts in capture.stream(model, text, points, "averaging"):
        if pos is None and not text.tokens.is_floating_point():
            chosen[rows] = capture.ordinary(chosen[rows], *acts)
        total = total + acts[:, chosen[rows]].sum(1)
        capture.require_finite(total, points[0].name, rows.start)
    return (total / int(chosen.sum())).float().cpu()
