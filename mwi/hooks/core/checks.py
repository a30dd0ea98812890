"""A self-check for a user's model: does each site do what its name promises?"""

from __future__ import annotations

from functools import partial

import pandas as pd
import torch
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import honours_edits, hooked
from mwi.hooks.access.parts import close
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.hooks.core.edits import spliced
from mwi.inputs import prompts

_SUMS = {"resid_mid": ("resid_pre", "attn_out"), "resid_post": ("resid_mid", "mlp_out")}
_GAMES = 4


@tool
def check_sites(model: Hookable, games: inputs.Games) -> pd.DataFrame:
    """Check that each site of a model does what its name promises. Run it after `wrap`.

    A site must fire, and an edit there must move the logits. Patching the whole residual stream
    from another game must give that game's logits, and the stream must be the sum of its parts.

    Args:
        model: Any model that mwi's tools take.
        games: Two or more different games or prompts. The first four are used.

    Returns:
        A pandas table with each `site`, its `shape` and its `problem`, which is empty if it has
        none.

    Examples:
        >>> model, games = mwi.load("holdem"), mwi.world("holdem").sample(2)
        >>> set(mwi.check_sites(model, games.tokens[:, :4])["problem"])
        {''}

    Guide: [your own module](models.md#your-own-module).
    """
    text = prompts.fitted(model, games)[:_GAMES]._right_padded()
    tokens = text.tokens[:, : int(text._lengths.min())] if text._is_padded else text.tokens
    tokens = tokens.to(inputs.device(model))
    if torch.equal(tokens, tokens.roll(1, 0)):
        raise ValueError("the check needs two or more different games")
    points = [Point.named(name) for name in sites.hook_names(model)]
    if not sites.is_wrapped(model) and any(point.kind for point in points):
        points = [point for point in points if point.kind]  # the rest are internals and aliases
    order = [*sites.KINDS, None]
    points.sort(key=lambda point: (point.layer or 0, order.index(point.kind), point.name))

    rows: list[tuple[str, list[int] | None, str]] = []
    seen = {}
    with inputs.without_dropout(model):
        logits = model(tokens)
        for point in points:
            try:
                (seen[point.kind, point.layer],) = capture.record(model, tokens, [point])
            except ValueError as error:
                rows.append((point.name, None, str(error)))
                continue
            acts = seen[point.kind, point.layer]
            parts = [seen.get((kind, point.layer)) for kind in _SUMS.get(point.kind or "", ())]
            rows.append(
                (point.name, [*acts.shape], _problem(model, point, tokens, logits, acts, parts))
            )
    return pd.DataFrame(rows, columns=["site", "shape", "problem"])


def _problem(
    model: Hookable,
    point: Point,
    tokens: Tensor,
    logits: Tensor,
    acts: Tensor,
    parts: list[Tensor | None],
) -> str:
    if not honours_edits(model, point, partial(model, tokens)):
        return "edits are ignored"
    if point.kind in sites.STREAM:
        with hooked(model, {point: partial(spliced, acts)}):
            if not close(model(tokens.roll(1, 0)), logits):
                return "part of the model's state bypasses it"
    match parts:
        case [Tensor() as stream, Tensor() as written] if not close(stream + written, acts):
            return f"it is not {' + '.join(_SUMS[point.kind or ''])}"
    return ""
