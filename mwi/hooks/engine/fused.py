"""The fused pass: quicker arithmetic in the place of a layer's own norms, activation and attention.

It is only a short cut. `transformer.checked` takes it if it gives the model's own logits.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi.hooks.access.anatomy import AttentionSettings, Layer
from mwi.hooks.access.parts import Heads, Linear, Norm
from mwi.models.builders import ACTIVATIONS

_NORMS = ("before_attention", "after_attention", "before_mlp", "after_mlp")


def fused(parts: Layer, settings: AttentionSettings | None, n_pos: int, like: Tensor) -> Layer:
    quick: dict[str, Any] = {x: _Norm(norm) for x in _NORMS if (norm := getattr(parts, x))}
    if parts.activation is not None:
        quick["activation"] = _quickest(parts.activation, like)
    if settings is not None:
        quick["attention"] = Attention(settings, parts.attention, n_pos)
    return replace(parts, **quick)


def _quickest(own: Callable[[Tensor], Tensor], like: Tensor) -> Callable[[Tensor], Tensor]:
    """Models often write their activation out, in several passes over the widest tensor."""
    x = torch.linspace(-2.5, 2.5, 51).sinh().sinh().to(like)[None, None]
    wanted = own(x)
    return next((f for f in ACTIVATIONS.values() if torch.allclose(f(x), wanted, 1e-5, 1e-6)), own)


class _Norm(Norm):
    def __init__(self, own: Norm) -> None:
        self.measured = norm = own.measured
        self._gain = None if (norm.gain - 1).abs().max() < 1e-6 else norm.gain
        self._bias = norm.bias if norm.bias.any() else None

    def __call__(self, x: Tensor) -> Tensor:
        norm = self.measured
        if norm.centres:
            return F.layer_norm(x, x.shape[-1:], self._gain, self._bias, norm.eps)
        if x.requires_grad or self._bias is not None:
            return norm(x)
        # On a CPU, F.rms_norm makes several more passes over `x` than this.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        x = x * length.square_().div_(x.shape[-1]).add_(norm.eps).rsqrt_()
        return x if self._gain is None else x.mul_(self._gain)


class Attention:
    """As `OwnAttention`, but it computes only the queries that it is given."""

    def __init__(self, settings: AttentionSettings, own: Any, n_pos: int) -> None:
        causal = settings.seen is None or torch.equal(
            settings.seen, torch.ones_like(settings.seen).tril()
        )
        self._how = settings._replace(
            seen=None if causal else settings.seen, norms=[*map(_Norm, settings.norms)]
        )
        self._own, self._n_pos = own, n_pos

    def __call__(
        self, q: Heads, k: Heads, v: Heads, at: Int[Tensor, "game 1"] | None = None
    ) -> Heads:
        how, n_pos = self._how, k.shape[1]
        if n_pos > self._n_pos:  # it was checked up to that length
            return self._own(q, k, v, at)
        places = slice(n_pos - q.shape[1], n_pos) if at is None else at
        (q, k), v = self._turned(q, k, places), v.transpose(1, 2)
        if how.cap:
            return (self._pattern(q, k, places) @ _for_each_head(v, q)).transpose(1, 2)
        whole = at is None and q.shape[2] == n_pos and how.seen is None
        mask = None if whole else self._seen(places, n_pos, q.device)
        z = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=whole, scale=how.scale, enable_gqa=k.shape[1] < q.shape[1]
        )
        return z.transpose(1, 2)

    def pattern(self, q: Heads, k: Heads) -> Float[Tensor, "game pos head key"]:
        if (n_pos := k.shape[1]) > self._n_pos:
            return self._own.pattern(q, k)
        return self._pattern(*self._turned(q, k, slice(n_pos)), slice(n_pos)).transpose(1, 2)

    def of_one_query(
        self, q: Heads, x: Float[Tensor, "game pos d"], parts: Layer, at: Int[Tensor, "game 1"]
    ) -> Heads | None:
        """One query needs no keys or values: it is carried back to the stream `x`, and mixes that.

        None where keys are more than a product with that stream, or are shared and so are cheap.
        """
        how, (n_heads, d_head) = self._how, q.shape[2:]
        plain = isinstance(parts.k, Linear) and isinstance(parts.v, Linear)
        if how.angles or how.norms or how.cap or not plain or len(parts.k.bias) < n_heads * d_head:
            return None
        w_k, w_v = (p.matrix.unflatten(1, (n_heads, -1)) for p in (parts.k, parts.v))
        scores = torch.einsum("bhc,dhc->bhd", q[:, 0] * how.scale, w_k) @ x.mT
        seen = self._seen(at, x.shape[1], x.device)[:, 0]
        mixed = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ x
        return (torch.einsum("bhd,dhc->bhc", mixed, w_v) + parts.v.bias.view(n_heads, -1))[:, None]

    def _turned(self, q: Heads, k: Heads, places: slice | Tensor) -> tuple[Tensor, Tensor]:
        """Normed and rotated, with the heads before the positions."""
        if self._how.norms:
            q, k = self._how.norms[0](q), self._how.norms[1](k)
        q, k = self._rotated(q, places), self._rotated(k, slice(k.shape[1]))
        return q.transpose(1, 2), k.transpose(1, 2)

    def _rotated(self, x: Heads, places: slice | Tensor) -> Heads:
        if self._how.angles is None:
            return x
        cos, sin = (table[places].unsqueeze(-2) for table in self._how.angles)
        part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if self._how.adjacent_pairs:
            turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
        else:
            first, second = part.chunk(2, -1)
            turned = torch.cat([-second, first], -1)
        part = turned.mul_(sin).addcmul_(part, cos)
        return torch.cat([part, rest], -1) if rest.shape[-1] else part

    def _pattern(self, q: Tensor, k: Tensor, places: slice | Tensor) -> Tensor:
        scores, cap = q @ _for_each_head(k, q).mT * self._how.scale, self._how.cap
        scores = cap * (scores / cap).tanh() if cap else scores
        return scores.masked_fill(~self._seen(places, k.shape[2], q.device), -torch.inf).softmax(-1)

    def _seen(
        self, places: slice | Tensor, n_pos: int, device: torch.device
    ) -> Bool[Tensor, "..."]:
        """Which keys each query attends to, as `[1, query, key]` or `[game, 1, 1, key]`."""
        if self._how.seen is not None:
            return self._how.seen[places][..., :n_pos].unsqueeze(-3)
        keys = torch.arange(n_pos, device=device)
        return (keys <= keys[places][..., None]).unsqueeze(-3)


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // shared.shape[1], 1)
