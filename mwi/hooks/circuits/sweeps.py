"""Put other activations into a run, one cell at a time, and measure each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.core import capture, fast, sites
from mwi.hooks.core.adapters import hooked, require_editable
from mwi.hooks.core.edits import Cell, spliced
from mwi.hooks.core.metrics import Metric
from mwi.hooks.core.sites import Hookable, Point

_ALIASES = {
    "head": "z",
    "head_pos": "z",
    "resid": "resid_pre",
    "attn": "attn_out",
    "mlp": "mlp_out",
}
_MAX_CELLS = 1_000_000


@dataclass(frozen=True)
class Grid:
    """The cells of a sweep: by layer, by head where the site has heads, and perhaps by position."""

    site: str
    layers: list[int]
    points: list[Point]
    by_pos: bool | None
    """By default, where there are no heads."""
    units: tuple[str, ...] = ()
    """Named entries of the activation, which are swept as heads are."""

    @classmethod
    def over(
        cls, model: Hookable, over: str, by_pos: bool | None, layers: Iterable[int] | None
    ) -> Grid:
        own = isinstance(over, str) and {over, f"{over}.0"} & set(getattr(model, "hook_dict", ()))
        site = over if own else _ALIASES.get(over, over)
        points = sites.resolve(model, site)
        chosen = [*dict.fromkeys(sites.chosen_layers(points, layers))]
        by_pos, units = over == "head_pos" or by_pos, sites.units(model, points[0])
        return cls(site, chosen, [points[i] for i in chosen], by_pos, units)

    def axes(self, acts: Tensor) -> dict[str, Sequence[Any]]:
        axes: dict[str, Sequence[Any]] = {"layer": self.layers}
        if self.by_pos or (self.by_pos is None and acts.ndim == 3 and not self.units):
            axes["pos"] = range(acts.shape[1])
        if self.units:
            axes["unit"] = self.units
        elif acts.ndim > 3:
            axes["head"] = range(acts.shape[2])
        return axes

    def sweep(
        self, acts: Tensor, measure: Callable[[int, Cell], Float[Tensor, " #game"]]
    ) -> Float[Tensor, "#game *cell"]:
        """`measure` takes an index into `points`, and a cell."""
        axes, every = self.axes(acts), slice(None)
        shape = torch.Size(map(len, axes.values()))
        if shape.numel() > _MAX_CELLS:
            raise ValueError(f"a sweep takes at most {_MAX_CELLS:,} cells, not {shape.numel():,}")
        heads = range(len(self.units)) or axes.get("head", [every])
        cells: Iterable[Any] = product(range(len(self.points)), axes.get("pos", [every]), heads)
        values = []
        with inputs.progress("patching", shape.numel(), "cell") as bar:
            for index, pos, head in cells:
                values.append(measure(index, (every, pos, head)))
                bar.update()
        return torch.stack(values, 1).unflatten(1, shape)


class Run:
    """The run that a sweep edits, by the model's own forward pass."""

    def __init__(self, model: Hookable, tokens: Int[Tensor, "game pos"], grid: Grid) -> None:
        self.model, self.tokens, self.grid = model, tokens, grid

    def read(self, tokens: Int[Tensor, "game pos"]) -> tuple[Tensor, list[Tensor]]:
        """Any run's logits, and its activations at the grid's points."""
        acts = capture.record(self.model, tokens, self.grid.points)
        return self.model(tokens), acts

    def start(self) -> tuple[Tensor, list[Tensor]]:
        require_editable(self.model, self.grid.points[-1], self.tokens)
        return self.read(self.tokens)

    def patched(self, point: Point, edit: Callable[[Tensor], Tensor], first_read: int) -> Tensor:
        with hooked(self.model, {point: edit}):
            return self.model(self.tokens)

    def exact(self, sources: Sequence[Tensor], metric: Metric) -> Float[Tensor, "#game *cell"]:
        def measure(index: int, cell: Cell) -> Tensor:
            edit = partial(spliced, sources[index], cell)
            return metric(self.patched(self.grid.points[index], edit, metric.first_read))

        return self.grid.sweep(sources[0], measure)

    def attribution(
        self, acts: Sequence[Tensor], sources: Sequence[Tensor], metric: Metric
    ) -> Float[Tensor, "#game *cell"]:
        """The first-order estimate of `exact`, from one backward pass that leaves no `.grad`."""
        with torch.enable_grad():
            nudges = [torch.zeros_like(layer, requires_grad=True) for layer in acts]
            with hooked(
                self.model, {p: n.add for p, n in zip(self.grid.points, nudges, strict=True)}
            ):
                before = metric(self.model(self.tokens))
            if not before.requires_grad:
                raise ValueError("attribution needs a metric that torch can differentiate")
            slopes = torch.autograd.grad(before.sum(), nudges, materialize_grads=True)
        # A masked attention score is -inf in both runs.
        steps = [torch.where(s == a, 0, s - a) for s, a in zip(sources, acts, strict=True)]
        terms = (slope * step for slope, step in zip(slopes, steps, strict=True))
        by_site = [term if self.grid.units else term.sum(-1) for term in terms]
        change = torch.stack(by_site, 1).cpu().double()
        if "pos" not in self.grid.axes(acts[0]):
            change = change.sum(2)
        change = change.sum(0, keepdim=True) if len(before) == 1 else change
        return change + before.detach().reshape(-1, *[1] * (change.ndim - 1))


class FastRun(Run):
    """The same, computing only what an edit can change."""

    def __init__(self, run: Run, shortcut: fast.FastForward, kind: str) -> None:
        super().__init__(run.model, run.tokens, run.grid)
        self._fast, self._kind = shortcut, kind

    def _pass(self, tokens: Tensor) -> tuple[list[fast.State], Tensor, list[Tensor]]:
        states = list(self._fast.states(tokens, pattern=self._kind == "pattern"))
        acts = [states[point.layer or 0][self._kind] for point in self.grid.points]
        return states, self._fast.logits(states[-1]["resid_post"]), acts

    def read(self, tokens: Int[Tensor, "game pos"]) -> tuple[Tensor, list[Tensor]]:
        return self._pass(tokens)[1:]

    def start(self) -> tuple[Tensor, list[Tensor]]:
        self._states, self._logits, acts = self._pass(self.tokens)
        return self._logits.clone(), acts

    def patched(self, point: Point, edit: Callable[[Tensor], Tensor], first_read: int) -> Tensor:
        layer = point.layer or 0
        new = edit(self._states[layer][self._kind])
        last = self._fast.resume(self._states, layer, self._kind, new, first_read)
        return torch.cat([self._logits[:, : self.tokens.shape[1] - last.shape[1]], last], 1)


def run_for(model: Hookable, tokens: Int[Tensor, "game pos"], grid: Grid) -> Run:
    run, kind = Run(model, tokens, grid), grid.points[0].kind
    shortcut = fast.shortcut(model, tokens) if kind in fast.KINDS else None
    return FastRun(run, shortcut, kind) if shortcut and kind else run
