"""Prompts cut into batches, each of which runs as its games would alone.

A model always sees its padding on the right. A game's *places* count its real tokens from 0, and
its *columns* are where those stood in the user's own array.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool, undoing
from mwi.inputs.prompts import Prompts

_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2000, 32_000
_BATCH_LOGITS, _GPU_BATCH_LOGITS = 2**25, 2**28


class _Running(threading.local):
    batch: Batch | None = None


_running = _Running()


def running() -> Batch | None:
    """The batch that a tool is now running, by which an open edit finds its games."""
    return _running.batch


@dataclass(frozen=True, eq=False)
class Batch:
    text: Prompts
    rows: Int[Tensor, " batch"]
    """Its games' numbers in `text`."""
    span: slice
    """Where they come in the order in which games are served."""
    width: int
    with_mask: bool = False

    @classmethod
    def of(cls, text: Prompts, rows: Any, *, start: int = 0, with_mask: bool = False) -> Batch:
        rows = torch.as_tensor(rows)
        width = max(int(text._lengths[rows].max()), 1)
        return cls(text, rows, slice(start, start + len(rows)), width, with_mask)

    @classmethod
    def longest(cls, text: Prompts) -> Batch:
        return cls.of(text, [text._lengths.argmax()])

    @cached_property
    def lengths(self) -> Int[Tensor, " batch"]:
        return self.text._lengths[self.rows]

    @cached_property
    def mask(self) -> Bool[Tensor, "batch place"]:
        return torch.arange(self.width) < self.lengths[:, None]

    @cached_property
    def tokens(self) -> Tensor:
        tokens = self.text.tokens
        one_observation = tokens.is_floating_point() and tokens.ndim == 2
        return tokens[self.rows] if one_observation else self.packed(tokens[self.rows])

    def packed(
        self, values: Shaped[Tensor, "batch column ..."]
    ) -> Shaped[Tensor, "batch place ..."]:
        if self.text._starts_flush:
            return values[:, : self.width]
        columns = (~self.text.mask[self.rows]).byte().argsort(dim=1, stable=True)
        return values[torch.arange(len(values))[:, None], columns[:, : self.width]]

    def spread(
        self, values: Shaped[Tensor, "batch place ..."]
    ) -> Shaped[Tensor, "batch column ..."]:
        """The inverse of `packed`. Padding repeats each game's last real value."""
        if not self.text._is_padded:
            return values
        real = self.text.mask[self.rows]
        places = torch.where(real, real.cumsum(1), self.lengths[:, None]) - 1
        return values[torch.arange(len(values))[:, None], places]

    def spread_keys(self, values: Tensor, blank: float) -> Tensor:
        """The same along the last axis of an attention pattern, with `blank` at padding."""
        keys = self.spread(values.movedim(-1, 1))
        padding = ~self.text.mask[self.rows].to(values.device)
        return keys.masked_fill(padding[:, :, None, None], blank).movedim(1, -1)

    @contextmanager
    def as_running(self) -> Iterator[None]:
        with undoing(partial(setattr, _running, "batch", _running.batch)):
            _running.batch = self
            yield

    def run(self, model: Any) -> Tensor:
        device, options = inputs.device(model), {}
        if self.with_mask and not self.mask.all():
            options["attention_mask"] = self.mask.long().to(device)
        with self.as_running(), inputs.without_dropout(model):
            return model(self.tokens.to(device, copy=True), **options)


def batches(
    model: Any, text: Prompts, rows: Any = None, batch_size: int | None = None
) -> list[Batch]:
    """Of `rows`, in their order. A model that padding disturbs gets no batch with any."""
    rows = torch.arange(len(text)) if rows is None else torch.as_tensor(rows)
    step = games_per_batch(model, text.mask.shape[1], batch_size)
    starts, with_mask = {*range(0, len(rows), step), len(rows)}, False
    if (lengths := text._lengths[rows]).diff().any() and not known_to_be_causal(model):
        with_mask = _takes_a_mask(model)
        if _padding_matters(model, text, rows[lengths.argsort()[[0, -1]]], with_mask):
            starts |= {*(lengths.diff().nonzero()[:, 0] + 1).tolist()}
    return [
        Batch.of(text, rows[start:stop], start=start, with_mask=with_mask)
        for start, stop in pairwise(sorted(starts))
    ]


def games_per_batch(model: Any, n_pos: int, given: int | None = None) -> int:
    """A batch is bounded by its tokens and, with a large vocabulary, by its logits."""
    if given is not None:
        if not (isinstance(given, int) and given > 0):
            raise ValueError(f"batch_size is {given!r}; it must be a whole number, 1 or more")
        return given
    on_cpu = inputs.device(model).type == "cpu"
    tokens, logits = (
        (_BATCH_TOKENS, _BATCH_LOGITS) if on_cpu else (_GPU_BATCH_TOKENS, _GPU_BATCH_LOGITS)
    )
    return max(1, min(tokens, logits // (inputs.n_logits(model) or 1)) // n_pos)


def with_progress(served: list[Batch], task: str) -> Iterator[Batch]:
    with inputs.progress(task, sum(len(batch.rows) for batch in served), "game") as bar:
        for batch in served:
            yield batch
            bar.update(len(batch.rows))


def known_to_be_causal(model: Any) -> bool:
    """As its config says. An agent sees each position alone."""
    direction = getattr(getattr(model, "cfg", None), "attention_dir", None)
    # A Bridge's config has that field too, and leaves it at its default around an encoder.
    borrowed = hasattr(model, "original_model") and not hasattr(model, "card")
    return (direction == "causal" and not borrowed) or bool(inputs.size(model, "d_observation"))


def _takes_a_mask(model: Any) -> bool:
    model = inputs.uncompiled(model)
    function = getattr(model, "_forward", None) or getattr(model, "module", model).forward
    return "attention_mask" in inspect.signature(function).parameters


@tool
def _padding_matters(model: Any, text: Prompts, pair: Tensor, with_mask: bool) -> bool:
    """Tried, not looked up: the shortest game is run alone, and then beside the longest."""
    short, both = (Batch.of(text, rows, with_mask=with_mask) for rows in (pair[:1], pair))
    alone, beside = short.run(model), both.run(model)[:1]
    if beside.ndim > 1 and beside.shape[1] == both.width and alone.shape[1] == short.width:
        beside = beside[:, : short.width]
    if alone.shape != beside.shape:
        return True
    tolerance = max(1e-5, 2 * torch.finfo(alone.dtype).eps)
    return not (alone - beside).abs().max() <= tolerance * alone.abs().max()
