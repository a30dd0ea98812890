"""Attribution patching: every cell of a sweep to first order, from one backward pass a batch."""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.sites import Point
from mwi.hooks.circuits.effects import Effects
from mwi.hooks.circuits.sweeps import Run, Sources, effects, source_metric, source_of
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.core.metrics import require_finite_gradient, require_gradient
from mwi.hooks.engine.block import precise
from mwi.inputs.batches import Batch, with_progress


def attribute(run: Run, sources: Sources) -> Effects:
    """It leaves no `.grad` on the model."""
    metric, grid, source = run.metric, run.grid, source_metric(run, sources)
    outputs = [metric.output(batch) for batch in metric.batches]
    before = metric.baseline(outputs)
    with OrdinaryTensors():
        slopes = metric.slopes(outputs)
    del outputs

    changes, order = [], {point: index for index, point in enumerate(grid.points)}
    cells = torch.tensor([(order[cell.point], cell.span, cell.unit or 0) for cell in grid.cells])
    for batch in with_progress(metric.batches, "attributing"):
        pull = slopes if metric.reads_hooks else slopes[batch.span]
        by_point = _changes(run, batch, source_of(run, sources, batch, grid.points, False)[1], pull)
        changes.append(torch.stack([*by_point.values()], 1)[:, *cells.T])
    change = torch.cat(changes)
    change = change.sum(0, keepdim=True) if len(before) == 1 else change
    return effects(grid, change + before[:, None], before, source, "attribution")


def _changes(
    run: Run, batch: Batch, sources: list[Tensor], pull: Tensor
) -> dict[Point, Float[Tensor, "batch span unit"]]:
    grid, acts, nudges = run.grid, {}, {}

    def nudged(point: Point) -> Any:
        def hook(seen: Tensor) -> Tensor:
            if point not in nudges:
                acts[point], nudges[point] = (
                    seen.detach().clone(),
                    torch.zeros_like(seen, requires_grad=True),
                )
            return seen + nudges[point]

        return hook

    with torch.enable_grad(), OrdinaryTensors():
        with hooked(run.model, {point: nudged(point) for point in grid.points}):
            output = run.metric.output(batch)
        require_gradient(output)
        slopes = torch.autograd.grad(
            output, [nudges[p] for p in grid.points], pull, materialize_grads=True
        )

    spans = torch.stack([batch.mask if (at := s.of(batch)) is None else at for s in grid.spans])
    by_unit, found = grid.cells[0].unit is not None, {}
    for point, slope, source in zip(grid.points, slopes, sources, strict=True):
        require_finite_gradient(slope[batch.mask], point.name)
        own, source = precise(acts[point]), precise(source).to(slope.device)
        # A masked attention score is -inf in both runs.
        terms = precise(slope) * torch.where(source == own, 0, source - own)
        terms = terms.reshape(*terms.shape[: 2 + by_unit], -1).sum(-1).reshape(*terms.shape[:2], -1)
        terms[~batch.mask] = 0
        found[point] = torch.einsum("sgp,gpu->gsu", spans.to(terms), terms).cpu().double()
    return found
