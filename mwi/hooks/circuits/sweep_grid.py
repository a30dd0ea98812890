"""The cells of a sweep: the layers, positions, and heads or neurons that are edited in turn."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.hooking import require_editable
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.hooks.core.units import units_by_layer
from mwi.inputs import positions, tokenizing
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
    words: dict[int, str]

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
        dictionary: Any = None,
    ) -> Grid:
        if heads is not None and neurons is not None:
            raise ValueError("give heads= or neurons=, and not both")
        listed = _listed(neurons if heads is None else heads, layers)
        layers = layers if listed is None else listed["layer"].tolist()
        by_neuron = neurons is not None or dictionary is not None or (over == "neuron" != site)
        site, points = _points(model, over, site, layers, by_neuron, dictionary)
        example = Batch.longest(text)
        acts = capture.record(model, example, [*points.values()])
        require_editable(model, [*points.values()][-1], lambda: example.run(model))

        given = (neurons if heads is None else heads) if listed is None else listed["unit"].tolist()
        first = next(iter(points.values()))
        if listed is not None:  # each unit is then held to the width of its own layer
            by_layer = dict(zip(points, acts, strict=True))
            acts = [by_layer.get(layer, acts[0]) for layer in listed["layer"]]
        name, units, labels = _units(
            model, first, acts, given, heads is not None, by_neuron, listed is not None
        )
        if by_pos is None:
            by_pos = over == "head_pos" or (name is None and pos is None)
        if listed is not None and "pos" in listed:
            if by_pos or pos is not None:
                raise ValueError("these units have positions of their own; leave out pos=, by_pos=")
            places: dict[str, Sequence[Any]] = {}
            spans = [Span(positions.in_text(place, text)) for place in listed["pos"].tolist()]
        else:
            places, spans = spans_of(text, pos, by_pos or over == "head_pos")
        axes: dict[str, Sequence[Any]] = {
            "layer": [*points],
            **places,
            **({name: labels} if name else {}),
        }
        if listed is not None:
            names = [".".join(map(str, row)) for row in listed.to_numpy()]
            axes = {".".join([*listed.columns[:-1], str(name)]): names, **places}
        n_cells = int(np.prod([len(axis) for axis in axes.values()]))
        if n_cells > (most := min(_MAX_CELLS, _MAX_VALUES // len(text))):
            raise ValueError(
                f"a sweep of these games takes at most {most:,} cells, not {n_cells:,}"
            )
        order: Iterable[Any] = product(points.values(), range(len(spans)), units)
        if listed is not None:
            order = (
                (points.get(layer, first), span, unit)
                for row, (layer, unit) in enumerate(zip(listed["layer"], units, strict=True))
                for span in ([row] if "pos" in listed else range(len(spans)))
            )
        cells = [Cell(*cell) for cell in order]
        return cls(
            site,
            axes,
            cells,
            spans,
            max(each[0, 0].nbytes for each in acts),
            sites.unit_names(model),
            tokenizing.by_place(model, text) if "pos" in axes else {},
        )


def _points(
    model: Hookable, over: str, site: str | None, layers: Any, by_neuron: bool, dictionary: Any
) -> tuple[str, dict[int, Point]]:
    """The site's name, and its points in the chosen layers."""
    if site is not None and over not in ("head", "head_pos", "neuron", site):
        raise ValueError(f"over={over!r} and site={site!r} both name a site; give one of them")
    over = "neuron" if by_neuron and over == "head" else over
    if dictionary is not None:
        if over != "neuron":
            raise ValueError(f"a dictionary has latents; leave out over={over!r}")
        layers = None if layers is None else [*layers]
        found = units_by_layer(model, dictionary, layers, site)
        if missing := {*(layers or ())} - found.keys():
            raise ValueError(f"there is no dictionary for layer {min(missing)}")
        return "latents", {layer: found[layer] for layer in layers or found}
    own = isinstance(over, str) and {over, f"{over}.0"} & set(getattr(model, "hook_dict", ()))
    name = site or (over if own else _ALIASES.get(over, over))
    points = sites.resolve(model, name)
    name, points = (over, points[:1]) if over == "embed" and not own else (name, points)
    numbers = sites.layers_of(points)
    return name, {numbers[i]: points[i] for i in sites.chosen_layers(points, layers)}


def _listed(units: Any, layers: Iterable[int] | None) -> pd.DataFrame | None:
    """Units that are named with their own layers and perhaps positions, or None for a flat list."""
    if isinstance(units, pd.DataFrame):
        names = [name for name in ("unit", "neuron", "head") if name in units]
        if "layer" not in units or len(names) != 1:
            raise ValueError("a table of units has the columns layer and unit, and perhaps pos")
        units = units[["layer", *(["pos"] if "pos" in units else []), *names]].to_numpy(int)
    if units is None or (given := as_array(units)).ndim < 2:
        return None
    if given.shape[1:] not in ((2,), (3,)) or layers is not None or not given.size:
        raise ValueError(
            "heads and neurons list those of every layer; or, with no layers=, one or more "
            "(layer, head) or (layer, neuron) pairs, or (layer, pos, neuron) triples"
        )
    return pd.DataFrame(given, columns=[*["layer", "pos"][: given.shape[1] - 1], "unit"])


def _units(
    model: Hookable,
    point: Point,
    acts: list[Tensor],
    given: Any,
    by_head: bool,
    by_neuron: bool,
    one_each: bool,
) -> tuple[str | None, Sequence[int | None], Sequence[Any]]:
    """The name of the last axis of the sweep, if it has one, and that axis's entries and labels."""
    has_heads, species = acts[0].ndim > 3, sites.units(model, point)
    if by_head and not has_heads:
        raise ValueError(f"{point.name} has no heads; leave out heads=, or use site='z'")
    if by_neuron and has_heads:
        raise ValueError(f"{point.name} has heads, not neurons; use over='neuron'")
    if not (has_heads or by_neuron or species):
        return None, [None], []
    if len({each.shape[2] for each in acts}) > 1 and not one_each:
        raise ValueError("the layers differ in width; sweep them one at a time, with layers=")
    name, size = "head" if has_heads else "unit" if species else "neuron", acts[0].shape[2]
    units: Sequence[int] = range(size)
    if given is not None:
        named = zip(np.atleast_1d(as_array(given)).tolist(), cycle(acts))
        units = [sites.index(unit, own.shape[2], name) for unit, own in named]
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
