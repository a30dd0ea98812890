"""A user's metric, called as if all the games had run at once, and never on padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import has_hooks
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture
from mwi.hooks.core.edits import as_tensor
from mwi.hooks.core.one_position import OnePosition
from mwi.hooks.engine.block import precise
from mwi.hooks.engine.transformer import Transformer
from mwi.inputs.batches import Batch, batches, games_per_batch
from mwi.inputs.prompts import Prompts

MetricFunction: TypeAlias = Callable[[Tensor], Any]
"""From `[game, pos, vocab]` logits to a number, or to one for each game."""
Values: TypeAlias = Float[Tensor, " #game"]


@dataclass(frozen=True)
class OfActivations:
    """A metric that is given the activations at one place, in place of the logits."""

    function: MetricFunction
    site: str
    layer: int | None

    def __call__(self, acts: Tensor) -> Any:
        return self.function(acts)


class Metric:
    """`output` runs one batch under any hooks, and a call turns every batch's output into values.

    At padding the function sees each game's last real logits, so that `logits[:, -1]` is every
    game's last. One that reads padding in any other way is refused.
    """

    def __init__(
        self,
        model: Hookable,
        text: Prompts,
        function: MetricFunction,
        most_tokens: int | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"a metric is a function of the logits, not a {type(function).__name__}"
            )
        self.model, self.text, self._function, self.point = model, text, function, None
        if isinstance(function, OfActivations):
            self.point = sites.locate(model, function.site, function.layer)
        size = games_per_batch(model, width := text.mask.shape[1])
        self.batches = batches(
            model, text, None, min(size, max((most_tokens or size * width) // width, 1))
        )
        self.places: Int[Tensor, " game"] | None = None
        """The one place that is read in each game, if no more are."""

        longest = Batch.longest(text)
        example = self.raw(longest)
        self._by_position = example.ndim > 2 and example.shape[:2] == (1, longest.width)
        self.reads_hooks = example.shape[:1] != (1,) or self._looks_elsewhere(example, longest)
        """Whether it reads what the last pass left somewhere, such as in a hook of the user's."""
        if self.reads_hooks:
            self._take_one_batch()

    def output(self, batch: Batch) -> Tensor:
        return self.kept(batch, self.raw(batch))

    def kept(self, batch: Batch, raw: Tensor) -> Tensor:
        """As much of a batch's logits as the function reads."""
        if self.places is not None:
            return precise(raw[torch.arange(len(raw)), self.places[batch.rows]][:, None])
        if self._by_position:
            raw = capture.spread(batch, raw, self.point and self.point.kind)
        return self._values(precise(raw)) if self.reads_hooks else precise(raw)

    def at(self, batch: Batch) -> Int[Tensor, "batch 1"] | None:
        device = inputs.device(self.model)
        return None if self.places is None else self.places[batch.rows, None].to(device)

    def of_stream(self, engine: Transformer, batch: Batch, last: Tensor) -> Tensor:
        """The same as `kept`, from the last stream. Only logits that are read are computed."""
        logits = engine.logits(last, at := self.at(batch))
        return self.kept(batch, logits) if at is None else logits

    def __call__(self, outputs: Iterable[Tensor]) -> Values:
        joined = self._joined(outputs)
        return joined if self.reads_hooks else self._of(joined)

    def measure(self) -> Values:
        return self(map(self.output, self.batches))

    def baseline(self, outputs: Iterable[Tensor]) -> Values:
        """The same, for a run with no edit, on which the function is checked."""
        joined = self._joined(outputs)
        values = joined if self.reads_hooks else self._of(joined.clone())
        if not values.isfinite().all():
            game = f", in game {(~values.isfinite()).byte().argmax()}" if len(values) > 1 else ""
            raise ValueError(f"the metric is NaN or infinite before any edit{game}")
        if (
            self.text._is_padded
            and self._by_position
            and self.places is None
            and not self.reads_hooks
        ):
            earlier = torch.ones_like(self.text.mask)
            earlier[:, -1] = False
            if self._moved_by(earlier, joined, values) and self._moved_by(
                ~self.text.mask, joined, values
            ):
                raise ValueError(
                    f"the metric counts padding, which game {self._first_padded} has: read "
                    "logits[:, -1], each game's last position, or weigh by the games' mask"
                )
        return values

    def slopes(self, outputs: Iterable[Tensor]) -> Tensor:
        """The gradient of the summed metric by the outputs of all the batches."""
        with torch.enable_grad():
            joined = self._joined(outputs).clone().requires_grad_()
            total = (joined if self.reads_hooks else self._of(joined.clone())).sum()
            require_gradient(total)
            (found,) = torch.autograd.grad(total, joined)
        if not found.isfinite().all():
            raise ValueError(
                "the metric is finite, but its own gradient is NaN or infinite, as that of a "
                "square root is at 0; use method='exact', which needs none"
            )
        return found

    @property
    def _first_padded(self) -> int:
        return int((~self.text.mask).any(1).byte().argmax())

    def raw(self, batch: Batch) -> Tensor:
        if self.point is None:
            return batch.run(self.model)
        with capture.recording(self.model, batch.mask.shape, [self.point]) as seen:
            batch.run(self.model)
        return seen[self.point]

    def _joined(self, outputs: Iterable[Tensor]) -> Tensor:
        """Written into one tensor as they come, so that they are never held twice."""
        joined = torch.empty(0)
        for batch, output in zip(self.batches, outputs, strict=True):
            if len(self.batches) == 1:
                return output.clone()
            if not batch.span.start:
                joined = output.new_empty(len(self.text), *output.shape[1:])
            if output.shape[1:] != joined.shape[1:]:
                raise ValueError(
                    f"the model returns {[*output.shape]}, not logits by game and position, so "
                    "padding cannot be left out; give games of one length"
                )
            joined[batch.span] = output
        return joined

    def _of(self, joined: Tensor) -> Values:
        if self.places is not None:
            joined = OnePosition.of(joined, torch.zeros_like(self.text.mask))
        return self._values(joined)

    def _values(self, logits: Tensor) -> Values:
        values = as_tensor(self._function(logits))
        if isinstance(values, OnePosition) or values.numel() not in (1, len(self.text)):
            raise ValueError(
                f"the metric returned shape {[*values.shape]}; return one number, or one for each "
                f"of the {len(self.text)} games"
            )
        return values.cpu().double().flatten()

    def _looks_elsewhere(self, example: Tensor, batch: Batch) -> bool:
        """The function gets the same logits after two different passes. This sets `places`."""
        n_games, mask = len(self.text), self.text.mask
        held = precise(example[:, -1:] if self._by_position else example)
        held, read = held.expand(n_games, *held.shape[1:]), torch.zeros_like(mask)

        def attempt() -> Tensor | None:
            if self._by_position:
                try:
                    return self._values(OnePosition.of(held.clone(), read))
                except Exception:  # whatever it was, it is raised again below if it is the user's
                    read.fill_(True)
            whole = held.expand(*mask.shape, *held.shape[2:]) if self._by_position else held
            try:
                return self._values(whole.clone())
            except Exception:
                if not has_hooks(self.model):
                    raise
                return None

        first = attempt()
        self.raw(replace(batch, text=self._with_other_tokens(mask)))
        second = attempt()
        if first is None or second is None or (self._by_position and not read.any()):
            return True
        if first.shape != second.shape or not torch.allclose(first, second, 0, 0, equal_nan=True):
            return True
        column = read.byte().argmax(1)
        real = mask[torch.arange(n_games), column]
        one_each = (read.sum(1) <= 1) & (real | (column == mask.shape[1] - 1) | ~read.any(1))
        if (
            self._by_position
            and one_each.all()
            and not (self.point and self.point.kind in sites.ATTENTION)
        ):
            places = mask.cumsum(1)[torch.arange(n_games), column]
            self.places = torch.where(real, places, self.text._lengths) - 1
        return False

    def _with_other_tokens(self, where: Bool[Tensor, "game pos"]) -> Prompts:
        tokens = self.text.tokens
        if tokens.is_floating_point():
            where = where.reshape(*where.shape, *[1] * (tokens.ndim - 2))
            return replace(self.text, tokens=torch.where(where, tokens + 1, tokens))
        others = (tokens + 1) % (inputs.vocab_size(self.model) or int(tokens.max()) + 1)
        return replace(self.text, tokens=torch.where(where, others, tokens))

    def _take_one_batch(self) -> None:
        """A hook of the user's keeps one pass, so that pass has to hold all the games."""
        text, served = self.text, batches(self.model, self.text, None, len(self.text))
        self.batches = [one := replace(served[0], width=text.mask.shape[1])]
        if not text._is_padded:
            return
        refilled = replace(one, text=self._with_other_tokens(~text.mask))
        if (
            len(served) > 1
            or not text._starts_flush
            or not torch.allclose(
                self.output(one), self.output(refilled), 1e-5, 1e-6, equal_nan=True
            )
        ):
            raise ValueError(
                f"the metric reads a hook of yours, where game {self._first_padded} has padding; "
                "use mwi.activation_metric, which leaves padding out"
            )

    def _moved_by(self, region: Bool[Tensor, "game pos"], logits: Tensor, values: Values) -> bool:
        rng, noisy = torch.Generator().manual_seed(0), logits.clone()
        by_pos = torch.randn(logits.shape[1:], generator=rng).to(logits)
        for game, where in zip(noisy, region, strict=True):
            game[where] += 10 * (
                torch.randn(game.shape[1:], generator=rng).to(game) + by_pos[where]
            )
        return not torch.equal(self._values(noisy), values)


def require_gradient(value: Tensor) -> None:
    if not value.requires_grad:
        raise ValueError("attribution needs a metric that torch can differentiate")


def require_finite_gradient(slope: Tensor, where: str) -> None:
    if not slope.sum().isfinite():
        raise ValueError(
            f"the model's gradient at {where} is NaN or infinite, though the metric and its own "
            "gradient are finite; use method='exact', or a model in float32"
        )


def count_aloud(values: Float[Tensor, "#game *cell"]) -> None:
    """An edit may break a model. That cell's mean is then NaN, and the rest of a sweep is kept."""
    if n_broken := int((~values.isfinite()).sum()):
        inputs.warn(
            f"the metric is NaN or infinite in {n_broken:,} of {values.numel():,} runs, and so is "
            "every mean that includes one"
        )
