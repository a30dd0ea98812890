"""The cells of a sweep: the layers, positions, and heads or neurons that are edited in turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.hooking import require_editable
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.inputs import positions
from mwi.inputs.batches import Batch
from mwi.inputs.positions import Positions
from mwi.inputs.prompts import Prompts
from mwi.worlds.base import as_array

Where: TypeAlias = Positions | Mapping[str, Positions]
_ALIASES = {
    **dict.fromkeys(("head", "head_pos"), "z"),
    "neuron": "mlp_post",
    **dict.fromkeys(("resid", "embed"), "resid_pre"),
    "attn": "attn_out",
    "mlp": "mlp_out",
}
_MAX_CELLS, _MAX_VALUES = 1_000_000, 2**28


class Span(NamedTuple):
    """Some positions: those of `mask`, or all, and of those perhaps only one `place`."""

    mask: Bool[Tensor, "game pos"] | None = None
    place: int | None = None

    def of(self, batch: Batch) -> Bool[Tensor, "batch place"] | None:
        chosen = None if self.mask is None else batch.packed(self.mask[batch.rows])
        if self.place is None:
            return chosen
        place = self.place + (batch.lengths[:, None] if self.place < 0 else 0)
        return (torch.arange(batch.width) == place) & (batch.mask if chosen is None else chosen)


class Cell(NamedTuple):
    point: Point
    span: int
    """An index into the grid's `spans`."""
    unit: int | None
    """A head, a neuron or a species."""


@dataclass(frozen=True, eq=False)
class Grid:
    site: str
    axes: dict[str, Sequence[Any]]
    cells: list[Cell]
    """In the order of the flattened `axes`."""
    spans: list[Span]
    bytes_per_token: int
    """Of one point's activations."""
    unit_names: dict[str, str]

    @property
    def points(self) -> list[Point]:
        return [*dict.fromkeys(cell.point for cell in self.cells)]

    @classmethod
    def of(
        cls,
        model: Hookable,
        text: Prompts,
        over: str,
        *,
        site: str | None,
        by_pos: bool | None,
        layers: Iterable[int] | None,
        pos: Where,
        heads: Any,
        neurons: Any = None,
    ) -> Grid:
        site, points = _points(model, over, site)
        pairs = _pairs(heads, layers)
        chosen = [
            *dict.fromkeys(
                sites.chosen_layers(points, layers if pairs is None else [i for i, _ in pairs])
            )
        ]
        example = Batch.longest(text)
        acts = capture.record(model, example, [points[i] for i in chosen])
        require_editable(model, points[chosen[-1]], lambda: example.run(model))

        by_neuron = neurons is not None or (over == "neuron" and site != over)
        name, units, labels = _units(
            model,
            points[0],
            acts,
            heads if pairs is None else [h for _, h in pairs],
            neurons,
            by_neuron,
        )
        if by_pos is None:
            by_pos = over == "head_pos" or (name is None and pos is None)
        places, spans = spans_of(text, pos, by_pos or over == "head_pos")
        axes: dict[str, Sequence[Any]] = {
            "layer": [sites.layers_of(points)[i] for i in chosen],
            **places,
            **({name: labels} if name else {}),
        }
        if pairs is not None:
            axes = {"layer.head": [f"{layer}.{head}" for layer, head in pairs], **places}
        n_cells = int(np.prod([len(axis) for axis in axes.values()]))
        if n_cells > (most := min(_MAX_CELLS, _MAX_VALUES // len(text))):
            raise ValueError(
                f"a sweep of these games takes at most {most:,} cells, not {n_cells:,}"
            )
        if pairs is None:
            order: Iterable[Any] = product(chosen, range(len(spans)), units)
        else:
            order = (
                (sites.chosen_layers(points, [layer])[0], span, head)
                for (layer, head), span in product(pairs, range(len(spans)))
            )
        cells = [Cell(points[layer], span, unit) for layer, span, unit in order]
        return cls(
            site,
            axes,
            cells,
            spans,
            max(each[0, 0].nbytes for each in acts),
            sites.unit_names(model),
        )


def _points(model: Hookable, over: str, site: str | None) -> tuple[str, list[Point]]:
    if site is not None and over not in ("head", "head_pos", "neuron", site):
        raise ValueError(f"over={over!r} and site={site!r} both name a site; give one of them")
    own = isinstance(over, str) and {over, f"{over}.0"} & set(getattr(model, "hook_dict", ()))
    name = site or (over if own else _ALIASES.get(over, over))
    points = sites.resolve(model, name)
    return (over, points[:1]) if over == "embed" and not own else (name, points)


def _pairs(heads: Any, layers: Iterable[int] | None) -> list[tuple[int, int]] | None:
    if heads is None or (given := as_array(heads)).ndim < 2:
        return None
    if given.shape[1:] != (2,) or layers is not None:
        raise ValueError("heads lists heads of every layer, or (layer, head) pairs with no layers=")
    return [(layer, head) for layer, head in given.tolist()]


def _units(
    model: Hookable, point: Point, acts: list[Tensor], heads: Any, neurons: Any, by_neuron: bool
) -> tuple[str | None, Sequence[int | None], Sequence[Any]]:
    """The name of the last axis of the sweep, if it has one, and that axis's entries and labels."""
    has_heads, species = acts[0].ndim > 3, sites.units(model, point)
    if heads is not None and not has_heads:
        raise ValueError(f"{point.name} has no heads; leave out heads=, or use site='z'")
    if by_neuron and has_heads:
        raise ValueError(f"{point.name} has heads, not neurons; use over='neuron'")
    if not (has_heads or by_neuron or species):
        return None, [None], []
    if len({each.shape[2] for each in acts}) > 1:
        raise ValueError("the layers differ in width; sweep them one at a time, with layers=")
    name, size = "head" if has_heads else "unit" if species else "neuron", acts[0].shape[2]
    units: Sequence[int] = range(size)
    if (given := heads if has_heads else neurons) is not None:
        units = [sites.index(unit, size, name) for unit in np.atleast_1d(as_array(given)).tolist()]
        if not units:
            raise ValueError(f"no {name} is named; name one or more from 0 to {size - 1}")
    return name, units, tuple(species[unit] for unit in units) if species else units


def spans_of(
    text: Prompts, pos: Where, by_pos: bool
) -> tuple[dict[str, Sequence[Any]], list[Span]]:
    """The axis of positions, if there is one, and the positions of each of its entries."""
    if isinstance(pos, Mapping):
        if not pos:
            raise ValueError("pos names no positions; give some, such as {'end': text.last()}")
        return {"pos": [*map(str, pos)]}, [
            Span(positions.in_text(each, text)) for each in pos.values()
        ]
    mask = None if pos is None else positions.in_text(pos, text)
    if not by_pos:
        return {}, [Span(mask)]
    places: Sequence[int] = range(text.mask.shape[1])
    if mask is not None:
        found = (text.mask.cumsum(1) - 1)[mask]
        if _from_the_end(pos):
            found = (text.mask.cumsum(1) - 1 - text._lengths[:, None])[mask]
        places = found.unique().tolist()
    return {"pos": places}, [Span(mask, place) for place in places]


def _from_the_end(pos: Any) -> bool:
    return bool(np.all(((pos.start or 0) if isinstance(pos, slice) else as_array(pos)) < 0))
