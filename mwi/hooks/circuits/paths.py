"""Path patching (Wang et al., 2023): a component's effect through chosen receivers alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked, require_editable
from mwi.hooks.access.sites import Hookable, Point, point_of
from mwi.hooks.circuits.effects import Effects
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.circuits.sweep_grid import Grid, Where
from mwi.hooks.circuits.sweeps import KEPT_BYTES, Run, Sources, sweep
from mwi.hooks.core import capture
from mwi.hooks.core.edits import spliced
from mwi.hooks.core.metrics import Metric, MetricFunction
from mwi.inputs.batches import Batch

Receiver = tuple[str, int] | tuple[str, int, int]
"""A site and a layer, and perhaps a head."""
Receivers = dict[Point, list[int | None]]
_SENDERS = ("z", "attn_out", "mlp_post", "mlp_out")
_EMBEDDINGS = (sites.KINDS["resid_pre"].format(layer=0), "hook_embed", "hook_pos_embed")


@tool
def path_patch(
    model: Hookable,
    clean: inputs.Games,
    corrupt: inputs.Games,
    metric: MetricFunction,
    *,
    to: str | Receiver | Sequence[Receiver] = "logits",
    over: str = "head",
    by_pos: bool = False,
    layers: Iterable[int] | None = None,
    direction: str = "denoise",
    through_mlps: bool = True,
    pos: Where = None,
    heads: Sequence[int] | Sequence[tuple[int, int]] | None = None,
) -> Effects:
    """Path patching: measure each component's effect through chosen receivers alone.

    One *sender* is patched as in `patch`, while every other head is held at its old output, so that
    the change cannot travel through them. What then arrives at the *receivers* is patched into an
    otherwise free run, and the metric is recorded. The method is from Wang et al. (2023).

    Args:
        model: Any model that mwi's tools take.
        clean: Games or prompts, as for `patch`.
        corrupt: A partner for each, as for `patch`.
        metric: A function from logits to a number for each game, as for `patch`.
        to: `"logits"`, for the direct effect on the output; or receivers, each a site, a layer and
            perhaps a head, such as `[("q", 5, 3), ("mlp_pre", 6)]`. For a gated MLP, `"mlp_pre"`
            stands for both of its inputs.
        over: The senders: `"head"`, `"attn"`, `"mlp"`, or the embedding, `"embed"`.
        by_pos: Patch each position of a sender separately.
        layers: The senders' layers. The default is all of them.
        direction: `"denoise"` puts clean activations into the corrupt run, and `"noise"` the
            reverse.
        through_mlps: Let the MLPs between a sender and the receivers react.
        pos: Patch senders only at these [positions](hooks.md#positions), or at each of a dict of
            them.
        heads: The sending heads in every layer, or `(layer, head)` pairs.

    Returns:
        `Effects`, with a cell for each sender.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> mwi.path_patch(model, clean, corrupt, metric, to=("q", 5, 3), layers=[4]).values.shape
        torch.Size([1, 8])

    Guide: [path patching](patching.md#path-patching).
    """
    text = (pairs := Pairs.of(model, clean, corrupt, direction, pos)).text
    grid = Grid.of(model, text, over, site=None, by_pos=by_pos, layers=layers, pos=pos, heads=heads)
    if not all(point.kind in _SENDERS or point.name in _EMBEDDINGS for point in grid.points):
        raise ValueError(f"a path starts at a head, an MLP or the embedding, not at {over!r}")
    held = sites.resolve(model, "z")
    if not through_mlps:
        held += sites.resolve(model, "mlp_post" if grid.points[0].kind == "mlp_post" else "mlp_out")
    receivers = {} if to == "logits" else _receivers(model, to)
    if stuck := [point.name for point in receivers if point in held or point.kind == "attn_out"]:
        raise ValueError(
            f"{stuck[0]} is held fixed, so no path reaches it; name q, k, v or mlp_pre"
        )
    for point in receivers:
        require_editable(model, point, partial(Batch.of(text, [0]).run, model))
    run = _PathRun(Metric(model, text, metric), grid, held, receivers)
    return sweep(run, Sources.of(model, pairs, metric))


class _PathRun(Run):
    def __init__(self, metric: Metric, grid: Grid, held: list[Point], receivers: Receivers) -> None:
        super().__init__(metric, grid)
        self._held, self._receivers = held, receivers
        self._kept: dict[int, list[Tensor]] = {}
        self._room = 2 * KEPT_BYTES

    def patched(self, batch: Batch, point: Point, edit: Callable[[Tensor], Tensor]) -> Tensor:
        old = zip(self._held, self._old_outputs(batch), strict=True)
        model, frozen = self.model, {each: partial(spliced, acts) for each, acts in old}
        with hooked(model, frozen), hooked(model, {point: edit}):
            if not self._receivers:
                return self.metric.output(batch)
            arrived = capture.record(model, batch, [*self._receivers], whole=False)
        patches = zip(self._receivers.items(), arrived, strict=True)
        with hooked(model, {p: partial(_heads, new, heads) for (p, heads), new in patches}):
            return self.metric.output(batch)

    def _old_outputs(self, batch: Batch) -> list[Tensor]:
        """Kept while there is room, and otherwise computed again for each cell."""
        if (found := self._kept.get(batch.span.start)) is None:
            found = capture.record(self.model, batch, self._held, whole=False)
            if (size := sum(acts.nbytes for acts in found)) <= self._room:
                self._kept[batch.span.start], self._room = found, self._room - size
        return found


def _heads(source: Tensor, heads: list[int | None], acts: Tensor) -> Tensor:
    for head in heads:
        acts = spliced(source, acts, unit=head)
    return acts


def _receivers(model: Hookable, to: Any) -> Receivers:
    receivers: Receivers = {}
    for receiver in [to] if not to or isinstance(to[0], str) else to:
        match receiver:
            case (str(site), layer, *head) if len(head) <= 1:
                point = point_of(model, site, layer, *(head or [None]))
                receivers.setdefault(point, []).extend(head or [None])
                if site == "mlp_pre" and (up := f"{point.name}_linear") in sites.hook_names(model):
                    receivers[Point.named(up)] = [None]
            case _:
                raise ValueError(f"to is {to!r}; give 'logits', or receivers such as ('q', 5, 3)")
    return receivers
