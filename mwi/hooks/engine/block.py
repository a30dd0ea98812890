"""The wiring of a transformer's block. It is written here and nowhere else.

1. A `Block` has a *step* for each site: a function, and the sites that it is a function of.
2. A `State` holds one run's activations by site. Asked for one that it lacks, it takes that step.
3. To give a part another input, put that into a state, and ask for any later site. Only what lies
   between the two is computed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.access.anatomy import Layer
from mwi.hooks.access.parts import Heads, Projection

Stream: TypeAlias = Float[Tensor, "game pos d"]
Step: TypeAlias = tuple[Callable[..., Tensor], tuple[str, ...]]


def precise(values: Tensor) -> Tensor:
    """In float32 at least: sums and differences in half precision lose most of their digits."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Block:
    def __init__(self, parts: Layer) -> None:
        self.parts, self.n_heads, self.n_shared = parts, parts.n_heads, parts.n_shared
        steps: dict[str, tuple[Any, ...]] = {
            "attn_in": (parts.before_attention, "resid_pre"),
            "q": (_in_heads(parts.q, self.n_heads), "attn_in"),
            "k": (_in_heads(parts.k, self.n_shared), "attn_in"),
            "v": (_in_heads(parts.v, self.n_shared), "attn_in"),
            "pattern": (parts.attention.pattern, "q", "k"),
            "z": (parts.attention, "q", "k", "v", "at"),
            "heads_sum": (lambda z: parts.o(z.flatten(2)), "z"),
            "attn_out": (parts.after_attention, "heads_sum"),
            "resid_mid": (torch.add, "resid_pre", "attn_out"),
            "mlp_stream": (None, "resid_pre" if parts.parallel else "resid_mid"),
            "mlp_in": (parts.before_mlp, "mlp_stream"),
        }
        if parts.pre is None:
            steps["neurons_sum"] = (parts.mlp or torch.zeros_like, "mlp_in")
        else:
            steps["mlp_pre"] = (parts.pre, "mlp_in")
            steps["activated"] = (parts.activation, "mlp_pre")
            steps["mlp_post"] = (None, "activated")
            if parts.pre_linear is not None:
                steps["mlp_pre_linear"] = (parts.pre_linear, "mlp_in")
                del steps["mlp_post"]  # so that it comes after both of its inputs
                steps["mlp_post"] = (self._gated, "activated", "mlp_pre_linear")
            steps["neurons_sum"] = (parts.down, "mlp_post")
        steps["mlp_out"] = (parts.after_mlp, "neurons_sum")
        steps["resid_post"] = (torch.add, "resid_mid", "mlp_out")
        self.steps: dict[str, Step] = {
            site: (function or _same, tuple(given)) for site, (function, *given) in steps.items()
        }
        uses = Counter(
            x for site, (_, given) in self.steps.items() if site != "pattern" for x in given
        )
        self.used_again = {site for site, count in uses.items() if count > 1}

    def state(self, **known: Tensor | None) -> State:
        """Give `at`, a place in each game, if the queries are not those of the last positions."""
        return State(self, {"at": None, **known})

    def needed_after(self, site: str) -> set[str]:
        """The sites that a run needs beside `site` to go on from it, and that it cannot change."""
        later, needed = {site}, set[str]()
        for name, (_, given) in self.steps.items():
            if later & {*given}:
                later.add(name)
                needed |= {*given}
        return needed - later - {"at"}

    def for_each_head(self, shared: Heads) -> Heads:
        times = self.n_heads // shared.shape[2]
        return shared if times == 1 else shared.repeat_interleave(times, 2)

    def mixed(self, pattern: Float[Tensor, "game pos head key"], v: Heads) -> Heads:
        return torch.einsum("bqhk,bkhc->bqhc", pattern.to(v), self.for_each_head(v))

    def by_head(
        self, part: str, heads: Any
    ) -> tuple[Float[Tensor, "head d c"], Float[Tensor, "head c"]]:
        """The matrix and the bias that give some heads their `"q"`, `"k"` or `"v"`."""
        own: Projection = getattr(self.parts, part)
        n = self.n_heads if part == "q" else self.n_shared
        rows: Any = torch.as_tensor(heads) * n // self.n_heads
        rows = slice(None) if len(rows) == n == self.n_heads else rows  # which spares a copy
        return own.matrix.unflatten(1, (n, -1)).transpose(0, 1)[rows], own.bias.view(n, -1)[rows]

    def written(self, z: Heads, heads: slice = slice(None)) -> Float[Tensor, "game pos head d"]:
        """What each head adds to the stream.

        A norm after attention is held at this run's scale. It makes the output's bias vary too, so
        the heads then share that bias, and all that is left over is constant.
        """
        o, after = self.parts.o, self.parts.after_attention
        matrix = precise(o.matrix.unflatten(0, (self.n_heads, -1))[heads])
        found = torch.einsum("...hc,hcd->...hd", precise(z[..., heads, :]), matrix)
        if after is None:
            return found
        total = precise(o(z.flatten(-2))).unsqueeze(-2)
        return after.measured.held(total, found + o.bias / self.n_heads)

    def _gated(self, activated: Tensor, linear: Tensor) -> Tensor:
        shift = self.parts.shift
        return activated * linear if shift is None else activated * linear + shift


class State(dict[str, Any]):
    def __init__(self, block: Block, known: dict[str, Tensor | None]) -> None:
        super().__init__(known)
        self.block = block

    def __missing__(self, site: str) -> Tensor:
        function, given = self.block.steps[site]
        self[site] = found = function(*(self[name] for name in given))
        return found

    def spent(self, site: str = "resid_post") -> Tensor:
        """The same as `self[site]`, for a run of which nothing else is kept and no gradient taken.

        It forgets what it has used and writes over the terms of sums, and so stays in the cache.
        """
        if site in self:
            return self[site] if site in self.block.used_again else self.pop(site)
        function, given = self.block.steps[site]
        inputs = [self.spent(name) for name in given]
        found = inputs[1].add_(inputs[0]) if function is torch.add else function(*inputs)
        if site in self.block.used_again:
            self[site] = found
        return found

    def only(self, sites: Iterable[str]) -> State:
        return self.block.state(**{site: self[site] for site in sites})

    def edited(self, site: str, new: Tensor) -> State:
        """The run that is this one up to `site`, and has `new` there."""
        state = self.only(self.block.needed_after(site))
        state[site] = new
        return state


def _in_heads(projection: Projection, n_heads: int) -> Callable[[Stream], Heads]:
    return lambda x: projection(x).unflatten(-1, (n_heads, -1))


def _same(x: Tensor) -> Tensor:
    return x
