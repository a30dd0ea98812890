"""Path patching (Wang et al., 2023): a component's effect through chosen receivers alone."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mwi import inputs
from mwi.hooks.circuits.effects import Effects
from mwi.hooks.circuits.patching import paired
from mwi.hooks.circuits.sweeps import Grid, Run
from mwi.hooks.core import capture, sites
from mwi.hooks.core.adapters import Hook, hooked, require_editable
from mwi.hooks.core.edits import Cell, spliced
from mwi.hooks.core.metrics import Metric, MetricFunction
from mwi.hooks.core.sites import Hookable, Point, point_of

Receiver = tuple[str, int] | tuple[str, int, int]
"""A site and a layer, and perhaps a head."""

_SENDERS = ("z", "attn_out", "mlp_out")


@torch.no_grad()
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
) -> Effects:
    """Patch each sender `over` with every other head held as it was, and keep what reaches `to`.

    `to` is `"logits"`, or receivers such as `[("q", 5, 3), ("mlp_pre", 6)]`, whose new values are
    then patched into an otherwise free run. MLPs on the way react unless `through_mlps` is false.
    """
    grid = Grid.over(model, over, by_pos, layers)
    if grid.points[0].kind not in _SENDERS:
        raise ValueError(f"a path starts at a head, attn_out or mlp_out, not at {over!r}")
    held = sites.resolve(model, "z") + ([] if through_mlps else sites.resolve(model, "mlp_out"))
    receivers = {} if to == "logits" else _receivers(model, to)
    if stuck := [point.name for point in receivers if point in held or point.kind == "attn_out"]:
        raise ValueError(
            f"{stuck[0]} is held fixed, so no path reaches it; name q, k, v or mlp_pre"
        )
    tokens, donors, mask = paired(model, clean, corrupt, direction)

    with inputs.without_dropout(model):
        for point in receivers:
            require_editable(model, point, tokens)
        run = Run(model, tokens, grid)
        (logits, _), (donor_logits, sources) = run.start(), run.read(donors)
        measure = Metric(metric, mask, [logits, donor_logits])
        frozen: dict[Point, Hook] = {
            point: partial(spliced, acts, ())
            for point, acts in zip(held, capture.record(model, tokens, held), strict=True)
        }

        def through(index: int, cell: Cell) -> Tensor:
            sender = {grid.points[index]: partial(spliced, sources[index], cell)}
            with hooked(model, frozen), hooked(model, sender):
                if not receivers:
                    return measure(model(tokens))
                arrived = capture.record(model, tokens, [*receivers], whole=False)
            patches = zip(receivers.items(), arrived, strict=True)
            with hooked(model, {p: partial(_heads, new, heads) for (p, heads), new in patches}):
                return measure(model(tokens))

        values = grid.sweep(sources[0], through)
    before, source = measure(logits), float(measure(donor_logits).mean())
    return Effects(values, grid.axes(sources[0]), grid.site, before, source)


def _heads(source: Tensor, heads: list[int | None], acts: Tensor) -> Tensor:
    for head in heads:
        acts = spliced(source, () if head is None else (slice(None), slice(None), head), acts)
    return acts


def _receivers(model: Hookable, to: Any) -> dict[Point, list[int | None]]:
    receivers: dict[Point, list[int | None]] = {}
    for receiver in [to] if not to or isinstance(to[0], str) else to:
        match receiver:
            case (str(site), layer, *head) if len(head) <= 1:
                point = point_of(model, site, layer, *(head or [None]))
                receivers.setdefault(point, []).extend(head or [None])
            case _:
                raise ValueError(f"to is {to!r}; give 'logits', or receivers such as ('q', 5, 3)")
    return receivers
