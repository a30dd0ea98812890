"""Interchange interventions: run a base input with part of one activation taken from a source."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked, require_editable
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.access.wrapping import require_logits
from mwi.hooks.core import capture, edits
from mwi.hooks.engine.block import State
from mwi.hooks.engine.transformer import Transformer, shortcut
from mwi.inputs import positions
from mwi.inputs.batches import Batch, batches, with_progress
from mwi.inputs.positions import Positions
from mwi.inputs.prompts import Prompts

Basis = Float[Tensor, "d k"]
_MAX_CACHED_BYTES = 2**31
_TIED = 1e-4


def at_one_token(
    model: Hookable, text: Prompts, point: Point, at: Bool[Tensor, "game pos"]
) -> Float[Tensor, "game d"]:
    found = []
    for rows, (acts,) in capture.stream(model, text, [point], "reading"):
        found.append(acts[at[rows]].flatten(1).cpu())
        capture.require_finite(found[-1], point.name, rows.start)
    return torch.cat(found)


def one_token_each(pos: Positions, text: Prompts, what: str) -> Bool[Tensor, "game pos"]:
    counts = (at := positions.in_text(pos, text)).sum(1)
    if (counts != 1).any():
        game = int((counts != 1).byte().argmax())
        raise ValueError(f"{what} chooses {counts[game]} tokens of pair {game}; it must choose one")
    return at


def agrees(
    logits: Float[Tensor, "pair vocab"], target: Float[Tensor, "pair vocab"]
) -> Bool[Tensor, " pair"]:
    """Whether the target's N likeliest tokens, which are tied, are also the model's first N."""
    wanted = target >= (1 - _TIED) * target.amax(1, keepdim=True)
    least = logits.masked_fill(~wanted, torch.inf).amin(1)
    return least > logits.masked_fill(wanted, -torch.inf).amax(1)


class Interchange:
    """Pairs of a base and a source, between which any subspace of one site can be swapped."""

    def __init__(
        self,
        model: Hookable,
        base: Prompts,
        source: Prompts,
        point: Point,
        pos: Positions = -1,
        source_pos: Positions = -1,
    ) -> None:
        require_logits(model)
        if len(base) != len(source):
            raise ValueError(f"there are {len(base)} bases and {len(source)} sources")
        if point.kind in sites.ATTENTION:
            raise ValueError(f"{point.name} has an entry for each position, and no fixed subspace")
        self.model, self.base, self.point = model, base, point
        self.at, first = one_token_each(pos, base, "pos"), Batch.longest(base)
        self.sources = at_one_token(
            model, source, point, one_token_each(source_pos, source, "source_pos")
        )
        self.engine = None
        if point.kind in sites.STREAM and torch.equal(self.at, base.last()):
            self.engine = shortcut(model, first.tokens, point.kind)
        if self.engine is None:
            require_editable(model, point, partial(first.run, model))

    def runs(self, rows: Int[Tensor, " pair"], batch_size: int | None = None) -> list[Run]:
        served, engine = batches(self.model, self.base, rows, batch_size), self.engine
        if engine:
            each_token = sum(2 * b.parts.k.bias.nbytes for b in engine.blocks[self.point.layer :])
            if each_token * len(rows) * self.base.mask.shape[1] > _MAX_CACHED_BYTES:
                engine = None
        return [
            _FromCache(self, batch, engine) if engine else Run(self, batch)
            for batch in with_progress(served, "preparing")
        ]


def logits_of(runs: Sequence[Run], basis: Basis) -> Float[Tensor, "pair vocab"]:
    found = torch.cat([run.logits(basis).cpu() for run in runs])
    if found.isnan().any():
        raise ValueError("the model's logits are NaN")
    return found


class Run:
    """One batch of pairs, which goes through the whole model each time."""

    def __init__(self, pairs: Interchange, batch: Batch) -> None:
        self.rows, self._pairs, self._batch = batch.rows, pairs, batch

    def logits(self, basis: Basis) -> Float[Tensor, "batch vocab"]:
        """At each base's last token. The columns of `basis` are orthonormal."""
        pairs, batch = self._pairs, self._batch

        def swap(acts: Tensor) -> Tensor:
            flat, at = acts.flatten(2).clone(), batch.packed(pairs.at[self.rows]).to(acts.device)
            flat[at] = self._swapped(edits.precise(flat[at]), basis).to(acts)
            return flat.view(acts.shape)

        with hooked(pairs.model, {pairs.point: swap}):
            output = edits.precise(batch.run(pairs.model))
        if output.ndim == 2:  # a classifier's
            return output
        return output[torch.arange(len(output)), (batch.lengths - 1).clamp(max=output.shape[1] - 1)]

    def _swapped(self, own: Float[Tensor, "batch d"], basis: Basis) -> Float[Tensor, "batch d"]:
        source, basis = self._pairs.sources[self.rows].to(own), basis.to(own)
        return own + (source - own) @ basis @ basis.T


class _FromCache(Run):
    """A swap in the stream at the last token leaves every earlier key and value as it was."""

    def __init__(self, pairs: Interchange, batch: Batch, engine: Transformer) -> None:
        super().__init__(pairs, batch)
        self._engine, self._layer, kind = engine, pairs.point.layer or 0, pairs.point.kind or ""
        first = self._layer + (kind != "resid_pre")
        self._later: list[State] = []
        for layer, state in enumerate(engine.states(batch.tokens)):
            if layer == self._layer:
                self._at = (batch.lengths[:, None] - 1).to(state[kind].device)
                self._own = state[kind].take_along_dim(self._at[..., None], 1)[:, 0]
            if layer >= first:
                self._later.append(state.only("kv"))

    def logits(self, basis: Basis) -> Float[Tensor, "batch vocab"]:
        x = self._swapped(self._own, basis)[:, None]
        if self._pairs.point.kind == "resid_mid":
            x = self._engine.blocks[self._layer].state(resid_mid=x)["resid_post"]
        for earlier in self._later:
            state = earlier.block.state(resid_pre=x, at=self._at)
            place = self._at[..., None, None].expand_as(state["k"])
            state |= {part: earlier[part].scatter(1, place, state[part]) for part in "kv"}
            x = state["resid_post"]
        return self._engine.logits(x)[:, 0]
