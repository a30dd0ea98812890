"""Running a model with some of its edges cut: each then carries a replacement for its writer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.parts import close
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.graph import Graph, engine_of, outputs
from mwi.hooks.core.edit_positions import Chooser
from mwi.hooks.engine.block import precise
from mwi.inputs import batches, prompts
from mwi.inputs.batches import Batch

REPLACEMENTS = ("corrupt", "mean", "zero")


@contextmanager
def ablate_edges(
    model: Hookable, edges: Iterable[str], corrupt: inputs.Games, *, replacement: str = "corrupt"
) -> Iterator[None]:
    """Inside a `with` block, cut some edges of a model's graph, and leave all the others whole.

    Other edits go inside this block. An edit of a head or an MLP changes what its kept edges carry.

    Args:
        model: A transformer of a [known family](models.md#what-works-where).
        edges: The names of the edges to cut, such as `"m5->a6.h0<v>"`.
        corrupt: A partner of the same length for each game that will be run in the block.
        replacement: What a cut edge carries: its writer's output on the `"corrupt"` partner, that
            output's `"mean"` over all of `corrupt` at the same position, or `"zero"`.

    Examples:
        >>> model, clean = mwi.load("classic-6x6"), torch.tensor([[9, 8]])
        >>> with mwi.ablate_edges(model, ["m7->logits"], "c2 d2"):
        ...     cut = model(clean)
        >>> torch.allclose(cut, model(clean), atol=0.1)
        False

    Guide: [running a circuit](circuits.md#running-a-circuit).
    """
    cutter = Cutter(model, corrupt, replacement)
    with cutter.cutting(cutter.graph.matrix(cutter.graph.numbers(edges))):
        yield


class Cutter:
    """A reader is given the stream less, for each of its cut edges, the writer's *gap*.

    The gap is the writer's output in this same run, less its replacement.
    """

    @tool
    def __init__(self, model: Hookable, corrupt: inputs.Games, replacement: str) -> None:
        require_one_of(replacement, REPLACEMENTS, "replacement")
        self._model, self._corrupt, self._kind = model, prompts.whole(model, corrupt), replacement
        self._engine = engine_of(model, self._corrupt)
        self.graph = Graph.of(self._engine)
        self._last: tuple[list[int], Tensor] = [], torch.empty(0)
        self._means = self._mean_outputs() if replacement == "mean" else None

    @contextmanager
    def cutting(self, cut: Bool[Tensor, "writer reader"]) -> Iterator[None]:
        """Readers are given their inputs before any other edit, and writers are noted after it."""
        model, graph, run = self._model, self.graph, _Pass(self, cut)
        reading: dict[str, Any] = {part: partial(run.of_heads, part) for part in run.edited_parts}
        noting: dict[str, Any] = {"resid_pre": run.before_layer, "z": run.after_heads}
        if not graph.attn_only:
            noting |= {} if graph.parallel_attn_mlp else {"resid_mid": run.before_mlp}
            noting["mlp_out"] = run.after_mlp
            # Without a norm between them, the MLP's input is the stream, and has its edits.
            normed = self._engine.blocks[0].parts.before_mlp
            (reading if normed else noting)[run.mlp_site] = run.for_the_mlp
        first, last = (
            {
                point: partial(hook, layer)
                for kind, hook in hooks.items()
                for layer, point in enumerate(sites.resolve(model, kind))
            }
            for hooks in (reading, noting)
        )
        end = {sites.resolve(model, "resid_post")[-1]: run.for_the_logits}
        with run.chooser.watching(), hooked(model, first | end), hooked(model, last, last=True):
            yield

    def replacements(
        self, real: Bool[Tensor, "game total"], width: int
    ) -> Float[Tensor, "#game #pos #writer #d"]:
        if self._kind == "zero":
            return torch.zeros(1, 1, len(self.graph.writers), 1)
        if real.shape[1] != width or not prompts.is_flush(real):
            raise ValueError("edges are cut in whole prompts, padded on the right, with no cache")
        corrupt, batch = self._corrupt, batches.running()
        if self._means is not None:
            if width > len(self._means):
                raise ValueError(
                    f"the mean needs corrupt games as long as these, of {width} tokens"
                )
            return self._means[None, :width]
        if batch is None:
            fits = corrupt._starts_flush and corrupt.mask.shape == real.shape
            batch = replace(Batch.of(corrupt, torch.arange(len(corrupt))), width=width)
        else:
            fits = torch.equal(corrupt.mask, batch.text.mask)
        if not fits:
            raise ValueError(
                f"corrupt has shape {[*corrupt.mask.shape]}; the games that are run must match it "
                "in number and length, and in a call of your own be padded on the right"
            )
        if self._last[0] != (key := [width, *batch.rows.tolist()]):
            with torch.no_grad():
                self._last = key, outputs(self._engine, replace(batch, text=corrupt).tokens)
        return self._last[1]

    def _mean_outputs(self) -> Float[Tensor, "pos writer d"]:
        counts = self._corrupt._right_padded().mask.sum(0)[: int(self._corrupt._lengths.max())]
        shape = len(counts), len(self.graph.writers), self.graph.d_model
        total = precise(self._engine.anatomy.like).new_zeros(shape)
        for batch in batches.batches(self._model, self._corrupt):
            shares = (batch.mask / counts[: batch.width]).to(total)
            total[: batch.width] += torch.einsum(
                "bp,bpwd->pwd", shares, outputs(self._engine, batch.tokens)
            )
        return total


class _Pass:
    def __init__(self, cutter: Cutter, cut: Bool[Tensor, "writer reader"]) -> None:
        self._cutter, self._cut, self._graph = cutter, cut, cutter.graph
        self._blocks, self.chooser = cutter._engine.blocks, Chooser(cutter._model, None)
        self._start = sites.resolve(cutter._model, "resid_pre")[0]
        # Only where each head has a query, a key and a value of its own to edit do the model's
        # attention patterns follow. Elsewhere the heads' outputs are computed apart.
        has = {sites.Point.named(name).kind for name in sites.hook_names(cutter._model)}
        own_keys = self._blocks[0].n_shared == self._graph.n_heads
        self.edited_parts = "qkv" if "q" in has and own_keys else "z"
        # Sites that were named by hand may not include the MLP's input.
        self.mlp_site = next((kind for kind in ("mlp_in", "mlp_post") if kind in has), "mlp_out")

    def before_layer(self, layer: int, seen: Tensor) -> None:
        self._stream = acts = precise(seen)
        if not layer:
            real = self.chooser.real(self._start, *acts.shape[:2])
            self._replacements = self._cutter.replacements(real, acts.shape[1]).to(acts)
            self._real = real[:, -acts.shape[1] :]
            self._gaps = acts.new_zeros(*acts.shape[:2], len(self._graph.writers), acts.shape[2])
            self._note(0, acts[:, :, None])
        self._whole = self._blocks[layer].state(resid_pre=acts)

    def of_heads(self, part: str, layer: int, seen: Tensor) -> Tensor | None:
        block, readers = self._blocks[layer], self._graph.heads_of(layer)
        if not self._cut[:, readers].any():
            return None
        if part != "z":
            return self._read(layer, part, seen)
        if not close(self._whole["z"][self._real], seen[self._real]):
            raise ValueError(
                f"the heads of layer {layer} are computed apart, to cut the edges into them. That "
                "takes whole prompts, padded on the right, and no edit of q, k, v or the pattern"
            )
        qkv = {x: self._read(layer, x, block.for_each_head(self._whole[x])) for x in "qkv"}
        return block.state(**qkv)["z"]

    def _read(self, layer: int, part: str, uncut: Tensor) -> Tensor:
        """Every head's query, key or value. Those with a cut edge have a stream of their own."""
        block, found = self._blocks[layer], uncut.clone()
        first = self._graph.heads_of(layer).start + "qkv".index(part) * block.n_heads
        if len(heads := self._cut[:, first : first + block.n_heads].any(0).nonzero()[:, 0]):
            streams = self._inputs(self._stream, self._graph.before(layer), first + heads)
            matrices, biases = block.by_head(part, heads)
            read = block.state(resid_pre=streams)["attn_in"].to(matrices)
            found[:, :, heads] = (torch.einsum("bprd,rdc->bprc", read, matrices) + biases).to(found)
        return found

    def after_heads(self, layer: int, z: Tensor) -> None:
        self._note(self._graph.before(layer), self._blocks[layer].written(z))

    def before_mlp(self, _: int, stream: Tensor) -> None:
        self._stream = precise(stream)

    def for_the_mlp(self, layer: int, seen: Tensor) -> Tensor | None:
        block, site = self._blocks[layer], self.mlp_site
        if not self._cut[:, (reader := self._graph.heads_of(layer).stop)].any():
            return None
        if site != "mlp_in" and not close(block.state(mlp_stream=self._stream)[site], seen):
            raise ValueError(f"to edit MLP {layer} while edges into it are cut, name 'mlp_in' too")
        own = self._inputs(self._stream, self._graph.read_by_mlp(layer), [reader])
        return block.state(mlp_stream=own[:, :, 0])[site]

    def after_mlp(self, layer: int, out: Tensor) -> None:
        self._note(self._graph.before(layer) + self._graph.n_heads, precise(out)[:, :, None])

    def for_the_logits(self, acts: Tensor) -> Tensor:
        return self._inputs(precise(acts), len(self._graph.writers), [-1])[:, :, 0]

    def _note(self, first: int, written: Float[Tensor, "game pos writer d"]) -> None:
        writers = slice(first, first + written.shape[2])
        self._gaps[:, :, writers] = written - self._replacements[:, :, writers]

    def _inputs(
        self, stream: Tensor, n_writers: int, readers: Tensor | list[int]
    ) -> Float[Tensor, "game pos reader d"]:
        cut = self._cut[:n_writers, readers].to(stream)
        return stream[:, :, None] - cut.T @ self._gaps[:, :, :n_writers]
