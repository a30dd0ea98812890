"""Changing activations at chosen positions: what steering, interventions and rotations share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked, require_editable
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core.edit_positions import Chooser
from mwi.hooks.engine.block import precise
from mwi.inputs import batches
from mwi.inputs.positions import Positions, require_one_each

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
            or changes the copy in place and returns None. It never sees padding, as it is called
            for the games of each length apart, so `acts[:, -1]` is each game's last token.
        layer: The layer, counted from 0. A hook's full name as `site` needs none.
        site: The place in that layer, such as `"mlp_post"`. The default is `"resid_post"`, or
            with `head` the heads' outputs, `"z"`.
        head: Edit only this attention head.
        pos: Keep the new values only at these [positions](hooks.md#positions), such as a mask
            `[game, pos]`. The function always sees every position.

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

    chooser = Chooser(model, pos)

    def apply(acts: Tensor) -> Tensor:
        given = acts.clone()
        new = given if (returned := function(given)) is None else returned
        if not isinstance(new, Tensor) or new.shape != acts.shape:
            found = [*new.shape] if isinstance(new, Tensor) else f"a {type(new).__name__}"
            raise ValueError(f"the edit of {point.name} made {[*acts.shape]} into {found}")
        return new.to(acts)

    def change(acts: Tensor) -> Tensor:
        """The function never sees padding: it is called for each length, on those games alone."""
        real, new = chooser.real(point, *acts.shape[:2]).to(acts.device), acts.clone()
        if real.all():
            return apply(acts)
        for layout in real.unique(dim=0):
            rows = (real == layout).all(1).nonzero()
            places = layout[-acts.shape[1] :].nonzero()[:, 0]
            part = acts[rows, places]
            keys = layout if point.kind in sites.ATTENTION else slice(None)
            if len(places):
                part[..., keys] = apply(part[..., keys])
                new[rows, places] = part
        return new

    with changed(model, {point: change}, pos, head, as_it_is=True, chooser=chooser):
        yield


@contextmanager
def changed(
    model: Hookable,
    changes: Mapping[Point, Change],
    pos: Positions,
    head: int | None = None,
    *,
    as_it_is: bool = False,
    chooser: Chooser | None = None,
) -> Iterator[None]:
    """A change sees float32 or better, with the heads laid end to end, unless `as_it_is`."""
    chooser = chooser or Chooser(model, pos)

    def hook(point: Point, acts: Tensor) -> Tensor:
        if pos is not None or head is not None:
            chooser.require_shape(point, acts)
        if head is None:
            part = acts if as_it_is else acts.flatten(2)
        elif acts.ndim == 4:
            part = acts[:, :, sites.index(head, acts.shape[2], "head")]
        else:
            raise ValueError(f"{point.name} has no heads; leave out head=, or use site='z'")
        if as_it_is:
            new = changes[point](part).to(acts)
        else:  # a prompt's beams are laid end to end, so that what is given for it reaches them all
            by_prompt = part.reshape(
                len(part) // chooser.calls.copies(len(part)), -1, part.shape[2]
            )
            new = changes[point](precise(by_prompt)).to(acts).reshape(part.shape)
        if pos is not None:
            chosen = chooser(point, *acts.shape[:2]).to(acts.device)
            new = torch.where(chosen[..., None], new.flatten(2), part.flatten(2))
        return new.reshape(acts.shape) if head is None else acts.select_scatter(new, 2, head)

    require_editable(model, next(iter(changes)))
    with hooked(model, {point: partial(hook, point) for point in changes}), chooser.watching():
        yield


def spliced(
    source: Tensor,
    acts: Tensor,
    *,
    where: Bool[Tensor, "game pos"] | None = None,
    unit: int | None = None,
) -> Tensor:
    """`acts`, with `source` at the positions `where` and in one head or neuron. None is all."""
    index = (...,) if unit is None else (slice(None), slice(None), unit)
    new, part = acts.clone(), source.to(acts).expand_as(acts)[index]
    if where is not None:
        where = where.to(acts.device).reshape(*where.shape, *[1] * (part.ndim - 2))
        part = torch.where(where, part, acts[index])
    new[index] = part
    return new


def n_games(acts: Tensor) -> int:
    """In the whole input, of which a tool may be running one batch."""
    return len(batch.text) if (batch := batches.running()) else len(acts)


def own_rows(values: Tensor, acts: Tensor, what: str) -> Tensor:
    """Of values for every game or one for all, those of the games that are in `acts`."""
    batch = batches.running()
    require_one_each(len(values), n_games(acts), what)
    return (values[batch.rows] if batch and len(values) > 1 else values).to(acts)


def require_width(given: int, width: int | None, what: str, point: Point) -> None:
    if width not in (None, given):
        raise ValueError(f"the {what} has width {given}, and {point.name} has {width}")


def as_tensor(values: Any) -> Tensor:
    if isinstance(values, list | tuple) and values and all(isinstance(x, Tensor) for x in values):
        return torch.stack([*values])
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def finite(values: Any, what: str) -> Tensor:
    """A tensor of floats, which keeps its gradient."""
    tensor = as_tensor(values)
    if not tensor.numel():
        raise ValueError(f"{what} is empty")
    if not tensor.isfinite().all():
        raise ValueError(f"{what} holds NaN or infinite values")
    return precise(tensor)
