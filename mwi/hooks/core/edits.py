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
Change: TypeAlias = Callable[[Float[Tensor, "game pos d"]], Float[Tensor, "game pos d"]]


@contextmanager
def changed(
    model: Hookable, changes: Mapping[Point, Change], pos: Positions, head: int | None = None
) -> Iterator[None]:
    """Without `head`, a site's heads are laid end to end as one vector."""

    def edit(point: Point, acts: Tensor) -> Tensor:
        if head is None:
            part = acts.flatten(2)
        elif acts.ndim == 4:
            part = acts[:, :, sites.index(head, acts.shape[2], "head")]
        else:
            raise ValueError(f"{point.name} has no heads; leave out head=, or use site='z'")
        new = changes[point](part)
        if pos is not None:
            chosen = position_mask(pos, *acts.shape[:2]).to(acts.device)
            new = torch.where(chosen[..., None], new, part)
        return new.reshape(acts.shape) if head is None else acts.select_scatter(new, 2, head)

    require_editable(model, next(iter(changes)))
    with hooked(model, {point: partial(edit, point) for point in changes}):
        yield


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
