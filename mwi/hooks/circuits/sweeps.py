"""Put other activations into a run, one cell at a time, and measure each.

The games run in batches, and activations are kept for only a few layers at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.circuits.effects import Effects
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.circuits.sweep_grid import Cell, Grid
from mwi.hooks.core import capture
from mwi.hooks.core.edits import spliced
from mwi.hooks.core.metrics import Metric, MetricFunction, Values, count_aloud
from mwi.hooks.engine.block import State
from mwi.hooks.engine.resuming import Earlier, kept_for, resume
from mwi.hooks.engine.transformer import Transformer, shortcut
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts

KEPT_BYTES = 2**28
_TOKENS_AT_ONCE = 800  # fewer leave the products waiting for weights, and more outgrow the cache
Edit = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sources:
    """Where the new activations come from: other games that are laid out alike, or a function."""

    donors: Prompts | None = None
    fixed: Callable[[Sequence[Point], Batch], list[Tensor]] | None = None
    measured: bool = False
    """Whether the metric of the donors' own run is wanted from the sweep."""
    metric: Values | None = None
    """That metric, if it is known already."""

    @classmethod
    def of(cls, model: Hookable, pairs: Pairs, function: MetricFunction) -> Sources:
        if pairs.places is None:
            return cls(pairs.donors, measured=True)
        donors = pairs.donors._right_padded()

        def read(points: Sequence[Point], batch: Batch) -> list[Tensor]:
            if points[0].kind in sites.ATTENTION:
                raise ValueError(
                    f"{points[0].name} has an entry for each position, so pairs must be equally "
                    "long"
                )
            found = capture.read(model, donors, points, "reading", batch.rows)
            return [pairs.aligned(batch, x) for x in torch.cat([acts for _, acts in found], 1)]

        theirs = Metric(model, pairs.donors, function)
        return cls(fixed=read, metric=theirs.baseline(map(theirs.output, theirs.batches)))


class Run:
    """The run that a sweep edits, by the model's own forward pass."""

    def __init__(self, metric: Metric, grid: Grid) -> None:
        self.model, self.metric, self.grid = metric.model, metric, grid

    def read(
        self, batch: Batch, points: Sequence[Point], whole: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """Any batch's activations and, if the pass is `whole`, its output for the metric."""
        if not whole:
            return None, capture.record(self.model, batch, points, whole=False)
        with capture.recording(self.model, batch.mask.shape, points) as seen:
            raw = self.metric.raw(batch)
        return self.metric.kept(batch, raw), [seen[point] for point in points]

    def prepare(self, batch: Batch, points: Sequence[Point], whole: bool) -> Tensor | None:
        """Get ready to edit these points of a batch. It returns the output, as `read` does."""
        return self.metric.output(batch) if whole else None

    def patched(self, batch: Batch, point: Point, edit: Edit) -> Tensor:
        with hooked(self.model, {point: edit}):
            return self.metric.output(batch)

    def measured(
        self, cells: Sequence[Cell], edit: Callable[[Cell, Batch], Edit]
    ) -> Iterator[Values]:
        """The metric with each cell edited in turn. The cells are those of one point."""
        for cell in cells:
            batches = self.metric.batches
            yield self.metric(
                self.patched(batch, cell.point, edit(cell, batch)) for batch in batches
            )


class Onward:
    """One batch's unedited run, from which an edited one goes on. `last` is its last layer."""

    def __init__(
        self,
        engine: Transformer,
        metric: Metric,
        batch: Batch,
        last: State,
        keys_and_values: Sequence[tuple[Tensor, Tensor]],
    ) -> None:
        self._engine, self._metric, self._batch = engine, metric, batch
        earlier = Earlier(keys_and_values, last["resid_pre"], last["resid_post"])
        self._earlier = earlier if keys_and_values else None
        self.output = metric.of_stream(engine, batch, last["resid_post"])

    def outputs(self, state: State, kind: str, news: Sequence[Tensor]) -> list[Tensor]:
        """What the metric is given, with each of `news` at one site of the layer of `state`."""
        at = self._metric.at(self._batch)
        found = resume(self._engine, state, kind, news, at, self._earlier)
        if at is None:
            found = [None if x is None else self._metric.kept(self._batch, x) for x in found]
        return [self.output if output is None else output for output in found]


class ResumedRun(Run):
    """The same as `Run`, computing only what an edit can change."""

    def __init__(self, metric: Metric, grid: Grid, engine: Transformer, kind: str) -> None:
        super().__init__(metric, grid)
        self._engine, self._kind = engine, kind
        self._states: dict[int, dict[Point, State]] = {}
        self._onward: dict[int, Onward] = {}

    def read(
        self, batch: Batch, points: Sequence[Point], whole: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        states, onward = self._pass(batch, points, whole, lambda state: state.only([self._kind]))
        return onward.output if onward else None, [states[point][self._kind] for point in points]

    def prepare(self, batch: Batch, points: Sequence[Point], whole: bool) -> Tensor | None:
        key, keep = batch.span.start, partial(kept_for, kind=self._kind)
        self._states.pop(key, None)
        self._states[key], onward = self._pass(batch, points, whole, keep)
        if onward:
            self._onward[key] = onward
        return onward.output if onward else None

    def patched(self, batch: Batch, point: Point, edit: Edit) -> Tensor:
        return self._together(batch, point, [edit])[0]

    def measured(
        self, cells: Sequence[Cell], edit: Callable[[Cell, Batch], Edit]
    ) -> Iterator[Values]:
        """A few games make a poor batch, so then several cells are run as one."""
        batch, *others = self.metric.batches
        if others or self.metric.places is None:
            yield from super().measured(cells, edit)
            return
        tokens = _TOKENS_AT_ONCE * (1 if inputs.device(self.model).type == "cpu" else 16)
        step = max(tokens // batch.mask.numel(), 1)
        for start in range(0, len(cells), step):
            edits = [edit(cell, batch) for cell in cells[start : start + step]]
            yield from (self.metric([out]) for out in self._together(batch, cells[0].point, edits))

    def _together(self, batch: Batch, point: Point, edits: Sequence[Edit]) -> list[Tensor]:
        state, kind = self._states[batch.span.start][point], self._kind
        news = [edit(state[kind]) for edit in edits]
        return self._onward[batch.span.start].outputs(state, kind, news)

    def _pass(
        self, batch: Batch, points: Sequence[Point], whole: bool, keep: Callable[[State], State]
    ) -> tuple[dict[Point, State], Onward | None]:
        wanted, states, shared = {point.layer: point for point in points}, {}, []
        for layer, state in enumerate(self._engine.states(batch.tokens)):
            if layer in wanted:
                states[wanted[layer]] = keep(state)
            if not whole and len(states) == len(wanted):
                return states, None
            shared.append((state["k"], state["v"]))
        size = 2 * len(shared) * state["k"][0, 0].nbytes * batch.text.mask.numel()
        kept = shared if size <= KEPT_BYTES // 2 else []
        return states, Onward(self._engine, self.metric, batch, state, kept)


def run_for(metric: Metric, grid: Grid) -> Run:
    kind = None if metric.point or metric.reads_hooks else grid.points[0].kind
    engine = shortcut(metric.model, Batch.longest(metric.text).tokens, kind)
    return ResumedRun(metric, grid, engine, kind) if engine and kind else Run(metric, grid)


def sweep(run: Run, sources: Sources) -> Effects:
    metric, grid, values = run.metric, run.grid, {}
    before, source = torch.empty(0), sources.metric
    with inputs.progress("patching", len(grid.cells), "cell") as bar:
        for index, points in enumerate(_groups(grid, metric.text)):
            new: dict[int, dict[Point, Tensor]] = {}
            outputs = _sources(run, sources, points, sources.measured and not index, new)
            if sources.measured and not index:
                source = metric.baseline(outputs)
            else:
                list(outputs)
            own = (run.prepare(batch, points, not index) for batch in metric.batches)
            if not index:
                before = metric.baseline(output for output in own if output is not None)
            else:
                list(own)
            for point in points:
                cells = [cell for cell in grid.cells if cell.point == point]
                for cell, value in zip(
                    cells, run.measured(cells, partial(_edit, grid, new)), strict=True
                ):
                    values[cell] = value
                    bar.update()
    return effects(grid, torch.stack([values[cell] for cell in grid.cells], 1), before, source)


def together(run: Run, sources: Sources) -> Effects:
    """One run with every cell edited at once."""
    metric, grid = run.metric, run.grid
    before = metric.baseline(map(metric.output, metric.batches))
    source = source_metric(run, sources)

    def edit(batch: Batch, point: Point, new: Tensor, acts: Tensor) -> Tensor:
        chosen = torch.zeros_like(acts, dtype=torch.bool)
        for cell in (cell for cell in grid.cells if cell.point == point):
            where = grid.spans[cell.span].of(batch)
            chosen[
                batch.mask if where is None else where, *[cell.unit][: cell.unit is not None]
            ] = True
        return torch.where(chosen, new.to(acts), acts)

    def output(batch: Batch) -> Tensor:
        news = zip(grid.points, source_of(run, sources, batch, grid.points, False)[1], strict=True)
        with hooked(run.model, {point: partial(edit, batch, point, new) for point, new in news}):
            return metric.output(batch)

    one = replace(grid, axes={"cells together": [len(grid.cells)]})
    return effects(one, metric(map(output, metric.batches))[:, None], before, source)


def effects(
    grid: Grid, values: Tensor, before: Values, source: Values | None, method: str = "exact"
) -> Effects:
    count_aloud(values)
    return Effects(
        values.unflatten(1, [len(axis) for axis in grid.axes.values()]),
        grid.axes,
        grid.site,
        before,
        math.nan if source is None else float(source.mean()),
        grid.unit_names,
        method,
        source is not None and stats.differ(source.numpy(), before.numpy()),
        grid.words,
    )


def source_metric(run: Run, sources: Sources) -> Values | None:
    if not sources.measured:
        return sources.metric
    donors = (source_of(run, sources, batch, [], True)[0] for batch in run.metric.batches)
    return run.metric.baseline(output for output in donors if output is not None)


def source_of(
    run: Run, sources: Sources, batch: Batch, points: Sequence[Point], whole: bool
) -> tuple[Tensor | None, list[Tensor]]:
    if sources.fixed:
        return None, sources.fixed(points, batch)
    assert sources.donors is not None
    return run.read(replace(batch, text=sources.donors), points, whole)


def _groups(grid: Grid, text: Prompts) -> Iterator[list[Point]]:
    """The fused pass keeps about four tensors of a site's size for each layer."""
    points = grid.points
    step = max(KEPT_BYTES // (4 * grid.bytes_per_token * text.mask.numel()), 1)
    return (points[start : start + step] for start in range(0, len(points), step))


def _sources(
    run: Run,
    sources: Sources,
    points: list[Point],
    whole: bool,
    into: dict[int, dict[Point, Tensor]],
) -> Iterator[Tensor]:
    """Reads every batch's new activations `into` a dict, and yields the donors' outputs."""
    for batch in run.metric.batches:
        output, acts = source_of(run, sources, batch, points, whole)
        into[batch.span.start] = dict(zip(points, acts, strict=True))
        if output is not None:
            yield output


def _edit(grid: Grid, new: dict[int, dict[Point, Tensor]], cell: Cell, batch: Batch) -> Edit:
    where = grid.spans[cell.span].of(batch)
    return partial(spliced, new[batch.span.start][cell.point], where=where, unit=cell.unit)
