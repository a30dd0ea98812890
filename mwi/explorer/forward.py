"""The one forward pass behind each click, which reads all that the panels need."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.core import capture, fast, sites
from mwi.hooks.core.adapters import hooked
from mwi.hooks.core.sites import Hookable, Point

Acts = dict[str, Float[Tensor, "layer 1 pos d"]]


class Forward:
    def __init__(self, model: Hookable) -> None:
        self._model: Any = model
        self._weights = [weight for _, weight in model.named_parameters()]
        self._made_for: list[tuple[int, int]] = []
        self._fast: fast.FastForward | None = None

    @torch.no_grad()
    def __call__(
        self,
        tokens: list[int],
        edits: Sequence[AbstractContextManager[None]],
        read: Collection[str],
        patterns: Sequence[Point],
    ) -> tuple[Float[Tensor, " vocab"], Acts, list[Float[Tensor, "1 pos head key"]]]:
        """The last logits. `edits` act on heads, or at one of the sites to `read`."""
        model = self._model
        batch = torch.tensor([tokens], device=inputs.device(model))
        points = {site: sites.resolve(model, site) for site in read}
        wanted = [*patterns, *(point for layers in points.values() for point in layers)]
        shortcut = self._shortcut(batch) if set(read) <= {"resid_post"} else None
        seen: dict[Point, Tensor] = {}
        with ExitStack() as stack:
            for edit in edits:
                stack.enter_context(edit)
            if shortcut:
                states = list(shortcut.states(batch, pattern=bool(patterns), edited=True))
                seen = {point: states[point.layer or 0][point.kind or ""] for point in wanted}
                logits = shortcut.logits(states[-1]["resid_post"][:, -1:])
            else:
                keep = {point: partial(seen.__setitem__, point) for point in wanted}
                with inputs.without_dropout(model), hooked(model, keep):
                    logits = model(batch)
        acts = {}
        for site, layers in points.items():
            acts[site] = torch.stack([seen[point] for point in layers]).flatten(3).cpu().float()
            capture.require_finite(acts[site], site)
        return logits[0, -1], acts, [seen[point] for point in patterns]

    def _shortcut(self, batch: Int[Tensor, "1 pos"]) -> fast.FastForward | None:
        """Not while the user has hooks on the model; and made anew if its weights have changed."""
        if not sites.family(self._model, "HookedTransformer"):
            return None
        if any(point._forward_hooks for point in self._model.hook_dict.values()):
            return None
        if self._made_for != (now := [(w.data_ptr(), w._version) for w in self._weights]):
            self._made_for, self._fast = now, fast.shortcut(self._model, batch)
        return self._fast
