"""A layer's projections, norms and attention as functions, which call the model's own submodules.

No weight is read by name, so an adapter, a window or a cap is honoured without being known. A
matrix or a gain is *measured*, from what the submodule does to chosen inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor, nn

from mwi import inputs
from mwi.hooks.access.hooking import attached, without_hooks
from mwi.hooks.access.taps import Hook, Tap

Heads: TypeAlias = Float[Tensor, "game pos head d_head"]
Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments of one call of a module."""

_LARGE, _SMALL = 2.0**6, 2.0**-9  # beside which a bias or an epsilon is nothing, and is not
_ATTENTION_INPUTS = ("hidden_states", "query_input", "key_input", "value_input")


class StopError(Exception):
    """Ends a forward pass that has given what was wanted of it."""


@contextmanager
def undisturbed(module: nn.Module) -> Iterator[None]:
    with without_hooks(inputs.modules(module)), inputs.without_dropout(module):
        yield


def by_rows(module: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """A submodule that treats each position alone, for an input of any leading axes."""

    def call(x: Tensor) -> Tensor:
        with undisturbed(module):
            out = module(x.reshape(1, -1, x.shape[-1]).to(dtype))
        return (out[0] if isinstance(out, tuple) else out).reshape(*x.shape[:-1], -1)

    return call if isinstance(module, nn.Module) else module


def close(found: Tensor, wanted: Tensor) -> bool:
    tolerance = max(1e-4, 8 * torch.finfo(wanted.dtype).eps)
    return found.shape == wanted.shape and bool(
        (found - wanted).abs().max() <= tolerance * wanted.abs().max()
    )


class Projection:
    """`x @ matrix + bias`."""

    def __init__(self, call: Callable[[Tensor], Tensor], like: Float[Tensor, " d_in"]) -> None:
        self._call, self._like = call, like

    @staticmethod
    def of(tap: Tap, like: Tensor) -> Projection:
        """Of the module at `tap`, or of that part of its output."""

        def part(whole: Tensor) -> Tensor:
            return tap.parts(whole)[tap.part].reshape(*whole.shape[:-1], -1)

        module: Any = tap.module
        if type(module).__name__ == "LinearBridge":
            module = module.original_component
        is_conv = type(module).__name__ == "Conv1D"  # GPT-2's, which holds [in, out]
        plain = (type(module) is nn.Linear or is_conv) and "forward" not in vars(module)
        if plain and type(module.weight) is nn.Parameter:
            weight = module.weight if is_conv else module.weight.T
            return Linear(part(weight), None if module.bias is None else part(module.bias))
        call = by_rows(module, like.dtype)
        width = getattr(module, "in_features", None) or getattr(module, "nx", len(like))
        return Projection(lambda x: part(call(x)), like.new_zeros(width))

    def __call__(self, x: Tensor) -> Tensor:
        return self._call(x)

    @cached_property
    def bias(self) -> Float[Tensor, " d_out"]:
        return self(self._like).detach()

    @cached_property
    def matrix(self) -> Float[Tensor, "d_in d_out"]:
        with torch.no_grad():
            found = (self((self._like + _LARGE).diag()) - self.bias) / _LARGE
            x = torch.arange(len(found)).sin().to(found)
            if not close(x @ found + self.bias, self(x)):
                raise ValueError("a projection of this model is not linear, so it has no matrix")
        return found


class Linear(Projection):
    """One that is known to be nothing but its weights."""

    def __init__(self, matrix: Float[Tensor, "d_in d_out"], bias: Tensor | None = None) -> None:
        self.matrix = matrix.detach()
        self.bias = matrix.new_zeros(matrix.shape[1]) if bias is None else bias.detach().flatten()
        self._added = self.bias if self.bias.any() else None

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.matrix.dtype), self.matrix.T, self._added)


class Arithmetic(NamedTuple):
    """What a LayerNorm or an RMSNorm computes, in float32 or better."""

    centres: bool
    eps: float
    gain: Float[Tensor, " d"]
    bias: Float[Tensor, " d"]

    def __call__(self, x: Tensor) -> Tensor:
        return self.held(x, x) + self.bias

    def centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def factor(self, x: Tensor) -> Tensor:
        """What the norm multiplies `x` by."""
        return (self.centred(x).square().mean(-1, keepdim=True) + self.eps).rsqrt()

    def held(self, x: Tensor, part: Tensor) -> Tensor:
        """What one `part` of the sum `x` adds to the output, with the scale held at that of `x`."""
        return self.centred(part) * self.factor(x) * self.gain

    def reading(self, direction: Tensor) -> Tensor:
        """The direction in the input that one in the output reads, but for the scale."""
        return self.centred(direction * self.gain)

    def slope_before(self, x: Tensor, slope: Tensor) -> Tensor:
        """From a gradient at the output to that at the input `x`, which may broadcast."""
        factor, x, slope = self.factor(x), self.centred(x), self.reading(slope)
        along = torch.linalg.vecdot(slope, x)[..., None] * factor**3 / x.shape[-1]
        return slope.mul_(factor).addcmul_(x, along, value=-1)


class Norm:
    def __init__(self, module: nn.Module, like: Float[Tensor, " d"]) -> None:
        self._call, self._like = by_rows(module, like.dtype), like

    def __call__(self, x: Tensor) -> Tensor:
        return self._call(x)

    @cached_property
    def measured(self) -> Arithmetic:
        steps = torch.arange(len(self._like), device=self._like.device)
        unit = steps % 2 - (steps % 2).mean(
            dtype=torch.promote_types(self._like.dtype, torch.float32)
        )
        unit, other = unit / unit.square().mean().sqrt(), (steps.sin() + 0.5).to(self._like)
        rows = [size * unit for size in (_LARGE, -_LARGE, _SMALL, -_SMALL)]
        with torch.no_grad():
            *out, check = self(torch.stack([*rows, _LARGE * (unit + 1), other]))
        high, low, above, below, shifted = (row.to(unit) for row in out)
        kept = float((above - below) @ (high - low) / (high - low).square().sum())
        found = Arithmetic(
            bool((shifted - high).norm() < 0.1 * (high - low).norm()),
            max(_SMALL**2 * (kept**-2 - 1), 1e-12),
            (high - low) / (2 * unit),
            (high + low) / 2,
        )
        if not close(found(other.to(unit)), check):
            raise ValueError("a norm of this model is neither a LayerNorm nor an RMSNorm")
        return found


class OwnAttention:
    """From queries, keys and values to the heads' outputs, by the model's attention module.

    The module is called as the model calls it on an input of this length. Hooks put the given
    tensors in the place of its own projections, and stop it once it has mixed the values.
    """

    def __init__(
        self, module: nn.Module, taps: Mapping[str, Tap], call: Callable[[int], Call]
    ) -> None:
        self.module, self._taps, self.call = module, taps, call

    def __call__(
        self, q: Heads, k: Heads, v: Heads, at: Int[Tensor, "game 1"] | None = None
    ) -> Heads:
        """The queries are those of the places `at`, or else of the last positions."""
        n_pos = k.shape[1]
        if at is not None:
            return self(q.expand(-1, n_pos, -1, -1), k, v).take_along_dim(at[..., None, None], 1)
        whole = F.pad(q, (0, 0, 0, 0, n_pos - q.shape[1], 0))
        return self._each_head(self._taps["z"], whole, k, v)[:, -q.shape[1] :]

    def pattern(self, q: Heads, k: Heads) -> Float[Tensor, "game pos head key"]:
        return self._each_head(Tap(self.module, inside="pattern"), q, k, k)

    def scores(self, q: Heads, k: Heads) -> Float[Tensor, "game pos head key"]:
        return self._each_head(Tap(self.module, inside="attn_scores"), q, k, k)

    def _each_head(self, wanted: Tap, q: Heads, k: Heads, v: Heads) -> Tensor:
        """Where heads that share keys are given their own, each of a group gets a run to itself."""
        n_shared = self._taps["k"].n_heads or 1
        if (size := k.shape[2] // n_shared) == 1:
            return self._run(wanted, [q, k, v])
        apart = [rearrange(x, "b p (s g) c -> (g b) p s c", g=size) for x in (k, v)]
        found = self._run(wanted, [repeat(q, "b ... -> (g b) ...", g=size), *apart])
        found = rearrange(found, "(run b) p (s g) c -> b p s c run g", run=size, g=size)
        return rearrange(found.diagonal(0, 4, 5), "b p s c g -> b p (s g) c")

    def _run(self, wanted: Tap, given: Sequence[Heads]) -> Tensor:
        (args, kwargs), found = self.call(given[0].shape[1]), []

        def keep(acts: Tensor) -> None:
            found.append(acts.transpose(1, 2) if wanted.inside else acts)
            raise StopError

        def for_each_game(x: Tensor) -> Tensor:
            return x.expand(len(given[0]), *x.shape[1:]).contiguous()

        hooks: list[tuple[Tap, Hook]] = [(wanted, keep)]
        for part, new in zip("qkv", given, strict=True):
            hooks.append((self._taps[part], partial(lambda new, acts: new.to(acts), new)))
        args = (*map(for_each_game, args[:1]), *args[1:])
        kwargs = {k: for_each_game(x) if k in _ATTENTION_INPUTS else x for k, x in kwargs.items()}

        def attach() -> None:
            for tap, hook in hooks:
                tap.attach(hook)

        modules = [tap.module for tap, _ in hooks]
        with (
            undisturbed(self.module),
            wanted.ready(),
            attached(modules, attach),
            suppress(StopError),
        ):
            self.module(*args, **kwargs)
        if not found:
            raise ValueError(f"{type(self.module).__name__} does not go through its projections")
        return found[0]
