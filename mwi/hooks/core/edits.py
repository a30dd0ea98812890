"""Changing activations at chosen positions: what steering, interventions and rotations share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi.hooks.core import sites
from mwi.hooks.core.adapters import hooked, require_editable
from mwi.hooks.core.sites import Hookable, Point

Positions: TypeAlias = int | slice | Sequence[int] | np.ndarray | Tensor | None
Cell: TypeAlias = tuple[int | slice, ...]
"""An index into `[game, pos, head]`."""
Change: TypeAlias = Callable[[Float[Tensor, "game pos d"]], Float[Tensor, "game pos d"]]


@contextmanager
def edit(
    model: Hookable,
    function: Callable[[Tensor], Tensor | None],
    *,
    layer: int | None = None,
    site: str | None = None,
    head: int | None = None,
    pos: Positions = None,
) -> Iterator[None]:
    """Inside a `with` block, replace one activation of a model by any function of it.

    The edit applies to every forward pass in the block, those of mwi's other tools included, and
    is gone after it. Gradients flow through it. A site that the model would ignore is an error.

    Args:
        model: Any model that mwi's tools take.
        function: It is given a copy of the activation, `[game, pos, d]`, or `[game, pos, head, d]`
            at a site with heads when no `head` is named. It returns a tensor of the same shape,
            or changes the copy in place and returns None.
        layer: The layer, counted from 0. A hook's full name as `site` needs none.
        site: The place in that layer, such as `"mlp_post"`. The default is `"resid_post"`, or
            with `head` the heads' outputs, `"z"`.
        head: Edit only this attention head.
        pos: Keep the new values only at these positions: one, a list or a slice for all games, or
            a boolean mask `[game, pos]`. The function always sees every position.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(2)
        >>> with mwi.edit(model, lambda acts: acts.clamp(max=0.5), layer=5, site="mlp_post"):
        ...     float(mwi.activations(model, games, site="mlp_post", layers=[5]).max())
        0.5

    Guide: [any edit](hooks.md#any-edit).
    """
    if not callable(function):
        raise TypeError(f"an edit is a function of the activation, not a {type(function).__name__}")
    point = sites.point_of(model, site, layer, head)

    def change(acts: Tensor) -> Tensor:
        given = acts.clone()
        new = given if (returned := function(given)) is None else returned
        if not isinstance(new, Tensor) or new.shape != acts.shape:
            found = [*new.shape] if isinstance(new, Tensor) else f"a {type(new).__name__}"
            raise ValueError(f"the edit of {point.name} made {[*acts.shape]} into {found}")
        return new.to(acts)

    with changed(model, {point: change}, pos, head, by_head=True):
        yield


@contextmanager
def changed(
    model: Hookable,
    changes: Mapping[Point, Change],
    pos: Positions,
    head: int | None = None,
    *,
    by_head: bool = False,
) -> Iterator[None]:
    """Without `head` or `by_head`, a site's heads are laid end to end as one vector."""

    def hook(point: Point, acts: Tensor) -> Tensor:
        if head is None:
            part = acts if by_head else acts.flatten(2)
        elif acts.ndim == 4:
            part = acts[:, :, sites.index(head, acts.shape[2], "head")]
        else:
            raise ValueError(f"{point.name} has no heads; leave out head=, or use site='z'")
        new = changes[point](part)
        if pos is not None:
            chosen = position_mask(pos, *acts.shape[:2]).to(acts.device)
            new = torch.where(chosen[..., None], new.flatten(2), part.flatten(2))
        return new.reshape(acts.shape) if head is None else acts.select_scatter(new, 2, head)

    require_editable(model, next(iter(changes)))
    with hooked(model, {point: partial(hook, point) for point in changes}):
        yield


def spliced(source: Tensor, cell: Cell, acts: Tensor) -> Tensor:
    new = acts.clone()
    new[cell] = source[cell].to(acts)
    return new


def position_mask(pos: Positions, n_games: int, n_pos: int) -> Bool[Tensor, "#game pos"]:
    """Positions or a mask of them: one row for all games, or a row for each."""
    every = torch.arange(n_pos)
    if isinstance(pos, Tensor) and pos.shape == (1, 1) and pos.dtype == torch.long and pos == -1:
        return (every == n_pos - 1)[None]  # the usual case, for which the checks below are slow
    index = every[pos or slice(None)] if pos is None or isinstance(pos, slice) else as_tensor(pos)
    index = torch.atleast_2d(index.cpu())
    require_one_each(len(index), n_games, "positions")
    if index.dtype == torch.bool:
        if index.shape[1:] != (n_pos,):
            raise ValueError(f"the mask pos has shape {[*index.shape]}, for {n_pos} positions")
        return index
    valid = (
        index.ndim == 2 and index.numel() and torch.isin(index, torch.arange(-n_pos, n_pos)).all()
    )
    if not valid:
        shown = pos if isinstance(pos, slice) else index.squeeze().tolist()
        raise ValueError(f"pos is {shown}, and the input has positions 0 to {n_pos - 1}")
    return (index[..., None] % n_pos == every).any(1)


def require_one_each(given: int, n_games: int, what: str) -> None:
    if given not in (1, n_games):
        raise ValueError(f"{given} {what} for {n_games} games; give one, or one for each game")


def require_width(given: int, width: int | None, what: str, point: Point) -> None:
    if width not in (None, given):
        raise ValueError(f"the {what} has width {given}, and {point.name} has {width}")


def as_tensor(values: Any) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def finite(values: Any, what: str) -> Tensor:
    """A tensor of floats, which keeps its gradient."""
    tensor = as_tensor(values)
    if not tensor.numel():
        raise ValueError(f"{what} is empty")
    if not tensor.isfinite().all():
        raise ValueError(f"{what} holds NaN or infinite values")
    return tensor if tensor.is_floating_point() else tensor.float()
