"""A user's function of the logits, kept from counting padding."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi.hooks.core.edits import as_tensor

MetricFunction: TypeAlias = Callable[[Tensor], Any]
"""From `[game, pos, vocab]` logits to a number, or to one for each game."""


class Metric:
    """Logits at padding repeat the game's last real ones, so `logits[:, -1]` is every game's last.

    A function that reads padding in any other way is refused. What it reads is found by trying it
    on `examples`, the logits of real runs.
    """

    def __init__(
        self,
        function: MetricFunction,
        mask: Bool[np.ndarray, "game pos"],
        examples: Sequence[Tensor],
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"a metric is a function of the logits, not a {type(function).__name__}"
            )
        self._function, self._last = function, torch.from_numpy(mask.sum(1) - 1)
        self._padding = torch.from_numpy(~mask).to(examples[0].device)
        by_position = examples[0].ndim == 3 and examples[0].shape[:2] == mask.shape
        if not by_position and not mask.all():
            raise ValueError(
                f"the model returns {[*examples[0].shape]}, not logits by game and position, so "
                "padding cannot be left out; give games of one length"
            )
        self._examples = examples
        if not all(self(logits).isfinite().all() for logits in examples):
            raise ValueError("the metric is NaN or infinite before any edit")

        self.first_read = 0
        """No logits before this position matter."""
        if by_position:
            earlier = torch.ones_like(self._padding)
            earlier[:, -1] = False
            only_last = not self._moved_by(earlier)
            if not only_last and self._moved_by(self._padding):
                raise ValueError(
                    f"the metric counts padding, which game {(~mask).any(1).argmax()} has: read "
                    "logits[:, -1], each game's last position, or weigh by games.mask"
                )
            if only_last and self._slopes_only_at_the_end():
                self.first_read = int(self._last.min())
        self._examples = ()

    def __call__(self, logits: Tensor) -> Float[Tensor, " #game"]:
        return self._values(self._filled(logits))

    def _filled(self, logits: Tensor) -> Tensor:
        if not self._padding.any():
            return logits
        last = logits[torch.arange(len(logits)), self._last]
        return torch.where(self._padding[..., None], last[:, None], logits)

    def _values(self, logits: Tensor) -> Float[Tensor, " #game"]:
        values = as_tensor(self._function(logits)).cpu().double()
        if values.numel() not in (1, len(self._last)):
            raise ValueError(
                f"the metric returned shape {[*values.shape]}; return one number, or one for each "
                f"of the {len(self._last)} games"
            )
        return values.flatten()

    def _moved_by(self, region: Bool[Tensor, "game pos"]) -> bool:
        rng = torch.Generator().manual_seed(0)
        for logits in map(self._filled, self._examples if region.any() else ()):
            by_game = torch.randn(len(logits), 1, logits.shape[2], generator=rng).to(logits)
            by_pos = torch.randn(logits.shape[1:], generator=rng).to(logits)
            noisy = torch.where(region[..., None], logits + 10 * (by_game + by_pos), logits)
            if not torch.equal(self._values(noisy), self._values(logits.clone())):
                return True
        return False

    def _slopes_only_at_the_end(self) -> bool:
        """A count can fail to move under noise by chance, so a slope has to agree."""
        with torch.enable_grad():
            logits = self._filled(self._examples[0]).detach().requires_grad_()
            try:
                (slope,) = torch.autograd.grad(self._values(logits.clone()).sum(), logits)
            except RuntimeError:
                return False
        return bool(slope[:, -1].any()) and not slope[:, :-1].any()
