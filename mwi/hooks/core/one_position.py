"""Logits that are held for one position of each game, and look like the whole `[game, pos, vocab]`.

Most metrics read one position. The whole of GPT-2's logits for 500 short prompts take 2 GB.
"""

from __future__ import annotations

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

_ABOUT = ("shape", "ndim", "dtype", "device", "is_cuda", "size", "dim", "__len__")
_ELEMENTWISE = ("float", "double", "clone", "detach", "contiguous", "cpu")


class ReadsMoreError(ValueError):
    """The metric did something for which one position may not be enough."""


class OnePosition(Tensor):
    """Indexing gives a plain tensor, and is noted in `read`. Little else is allowed."""

    held: Float[Tensor, "game 1 *vocab"]
    read: Bool[Tensor, "game pos"]

    @classmethod
    def of(
        cls, held: Float[Tensor, "game 1 *vocab"], read: Bool[Tensor, "game pos"]
    ) -> OnePosition:
        made = held.detach().expand(*read.shape, *held.shape[2:]).as_subclass(cls)
        made.held, made.read = held, read
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        kwargs, (own, *rest) = kwargs or {}, args or [None]
        if isinstance(own, cls):
            if name in _ABOUT:
                return func(own._expanded(own.held), *rest, **kwargs)
            if name == "__getitem__":
                return own._indexed(rest[0])
            axis = rest[0] if rest else kwargs.get("dim")
            by_row = name in ("softmax", "log_softmax") and axis in (-1, own.held.ndim - 1)
            if by_row or name in _ELEMENTWISE:
                return cls.of(func(own.held, *rest, **kwargs), own.read)
        raise ReadsMoreError(f"the metric calls {name} on all positions, which at first it did not")

    def _expanded(self, values: Tensor) -> Tensor:
        return values.expand(*self.read.shape, *self.held.shape[2:])

    def _indexed(self, index: Any) -> Tensor:
        held, shape = self.held, self.read.shape
        numbers = torch.arange(shape.numel(), dtype=torch.int32, device=held.device)
        picked = self._expanded(numbers.view(*shape, *[1] * (held.ndim - 2)))[index]
        distinct = picked[tuple(slice(None if stride else 1) for stride in picked.stride())]
        self.read.view(-1)[distinct.flatten().cpu()] = True
        if not held.requires_grad:
            return self._expanded(held)[index]
        # The gradient of an expanded tensor would be written out whole.
        numbers = torch.arange(held.numel(), device=held.device).view(held.shape)
        return held.flatten()[self._expanded(numbers)[index]]
