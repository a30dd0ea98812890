"""The forward pass behind a click, which reads all that the panels need."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture

Acts = dict[str, Float[Tensor, "layer 1 pos d"]]


@torch.no_grad()
def forward(
    model: Hookable,
    tokens: list[int],
    edits: Sequence[AbstractContextManager[None]] = (),
    read: Collection[str] = (),
    patterns: Sequence[Point] = (),
) -> tuple[Float[np.ndarray, " vocab"], Acts, list[Float[Tensor, "1 pos head key"]]]:
    """The prediction under `edits`, the activations at the sites to `read`, and `patterns`."""
    points = {site: sites.resolve(model, site) for site in read}
    wanted = [*patterns, *(point for layers in points.values() for point in layers)]
    seen: dict[Point, Tensor] = {}
    with ExitStack() as stack:
        for edit in edits:
            stack.enter_context(edit)
        keep = {point: partial(seen.__setitem__, point) for point in wanted}
        with inputs.without_dropout(model), hooked(model, keep):
            logits = model(torch.tensor([tokens], device=inputs.device(model)))
    acts = {}
    for site, layers in points.items():
        acts[site] = torch.stack([seen[point] for point in layers]).flatten(3).cpu().float()
        capture.require_finite(acts[site], site)
    probs = logits[0, -1].float().softmax(-1).cpu().numpy()
    return probs, acts, [seen[point] for point in patterns]
