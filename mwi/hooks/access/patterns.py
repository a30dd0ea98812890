"""Hooks on the scores and the pattern inside any attention module, which has no place for them.

While such a module runs, its calls to torch are watched. The input of its softmax is the scores,
and the output is the pattern. Fused attention is written out in those steps, with the very mask and
scale that the module gave it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mwi.cleanup import shadowed, undoing

Hooks = list[tuple[str, Callable[[Tensor], Tensor | None]]]
_expected: dict[nn.Module, Hooks] = {}


def expect(site: str, hook: Callable[[Tensor], Tensor | None], module: nn.Module, _: Any) -> None:
    """As a hook before `module`, this has `hook` called within that one call of it."""
    _expected.setdefault(module, []).append((site, hook))


@contextmanager
def exposed(module: nn.Module) -> Iterator[None]:
    def forward(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (hooks := _expected.pop(module, None)):
            return own(*args, **kwargs)
        with _Watching(hooks):
            return own(*args, **kwargs)

    with shadowed(module, "forward", forward), _with_known_kernel(getattr(module, "config", None)):
        yield


@contextmanager
def _with_known_kernel(config: Any) -> Iterator[None]:
    """Flash and flex attention cannot be written out, so Hugging Face's plain one stands in."""
    if (kernel := getattr(config, "_attn_implementation", None)) in (None, "sdpa", "eager"):
        yield
        return
    with undoing(partial(setattr, config, "_attn_implementation", kernel)):
        config._attn_implementation = "eager"
        yield


class _Watching(TorchFunctionMode):
    def __init__(self, hooks: Hooks) -> None:
        super().__init__()
        self._hooks, self._edited = hooks, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            z = self._written_out(*args, **kwargs)
            return z if self._edited else func(*args, **kwargs)  # reading changes no digit
        if func in (F.softmax, torch.softmax, Tensor.softmax) and args and args[0].ndim == 4:
            return self._pattern(args[0], lambda scores: func(scores, *args[1:], **kwargs))
        return func(*args, **kwargs)

    def _pattern(self, scores: Tensor, softmax: Callable[[Tensor], Tensor]) -> Tensor:
        """Hooks see -inf at a masked key. The softmax does not, as a row may be all masked."""
        least = torch.finfo(scores.dtype).min
        seen = self._at("attn_scores", scores.masked_fill(scores < least / 2, -torch.inf))
        return self._at("pattern", softmax(seen.clamp(min=least)))

    def _at(self, site: str, acts: Tensor) -> Tensor:
        for hook in (hook for name, hook in self._hooks if name == site):
            if (new := hook(acts)) is not None:
                acts, self._edited = new, True
        return acts

    def _written_out(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (
                x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
            )
        scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
        if is_causal:
            attn_mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -torch.inf)
        elif attn_mask is not None:
            scores = scores + attn_mask
        return F.dropout(self._pattern(scores, partial(torch.softmax, dim=-1)), dropout_p) @ value
