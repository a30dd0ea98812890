"""Running a model with some of its edges cut: each then carries a replacement for its writer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import Hook, hooked
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.circuits.graph import Graph, engine_of, outputs
from mwi.hooks.engine.block import Block, precise
from mwi.inputs import batches, prompts
from mwi.inputs.batches import Batch

REPLACEMENTS = ("corrupt", "mean", "zero")


@contextmanager
def ablate_edges(
    model: Hookable, edges: Iterable[str], corrupt: inputs.Games, *, replacement: str = "corrupt"
) -> Iterator[None]:
    """Inside a `with` block, cut some edges of a model's graph, and leave all the others whole.

    Open this block before any other edit.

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

    def cutting(self, cut: Bool[Tensor, "writer reader"]) -> AbstractContextManager[None]:
        engine, graph, hooks = self._engine, self.graph, dict[Point, Hook]()
        # Only where each head has a query, a key and a value of its own to edit do the model's
        # attention patterns follow. Elsewhere the heads' outputs are computed apart.
        has_qkv = sites.KINDS["q"].format(layer=0) in sites.hook_names(self._model)
        run = _Pass(self, cut, has_qkv and engine.anatomy.n_shared == graph.n_heads)
        kinds = ["resid_pre", *("qkv" if run.edits_qkv else ""), "z"]
        if not graph.attn_only:
            kinds += [] if graph.parallel_attn_mlp else ["resid_mid"]
            kinds += ["mlp_post", "mlp_out"] if run.edits_neurons else ["mlp_out"]
        for kind in kinds:
            for layer, point in enumerate(sites.resolve(self._model, kind)):
                hooks[point] = partial(run.see, kind, layer)
        hooks[sites.resolve(self._model, "resid_post")[-1]] = run.for_the_logits
        return hooked(self._model, hooks)

    def replacements(self, n_games: int, width: int) -> Float[Tensor, "#game #pos #writer #d"]:
        if self._kind == "zero":
            return torch.zeros(1, 1, len(self.graph.writers), 1)
        corrupt, batch = self._corrupt, batches.running()
        if self._means is not None:
            if width > len(self._means):
                raise ValueError(
                    f"the mean needs corrupt games as long as these, of {width} tokens"
                )
            return self._means[None, :width]
        if batch is None:
            fits = corrupt._starts_flush and corrupt.mask.shape == (n_games, width)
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
    def __init__(self, cutter: Cutter, cut: Bool[Tensor, "writer reader"], edits_qkv: bool) -> None:
        self._cutter, self._cut, self._graph = cutter, cut, cutter.graph
        self.edits_qkv, self.edits_neurons = edits_qkv, cutter._engine.has("mlp_post")

    def see(self, kind: str, layer: int, seen: Tensor) -> Tensor | None:
        block, graph, acts = self._cutter._engine.blocks[layer], self._graph, precise(seen)
        first, readers, new = graph.before(layer), graph.heads_of(layer), None
        if kind == "resid_pre":
            if not layer:
                self._replacements = self._cutter.replacements(*acts.shape[:2]).to(acts)
                self._gaps = acts.new_zeros(*acts.shape[:2], len(graph.writers), graph.d_model)
                self._note(0, acts[:, :, None])
            self._stream, self._qkv = acts, self._heads(block, layer, acts)
        elif kind in ("q", "k", "v"):
            new = self._qkv.get(kind)
        elif kind == "z":
            if self._qkv and not self.edits_qkv:
                new = block.state(resid_pre=self._stream, **self._qkv)["z"]
            self._note(first, block.written(acts if new is None else new))
        elif kind == "resid_mid":
            self._stream = acts
        else:
            if self._cut[:, readers.stop].any() and (kind == "mlp_post" or not self.edits_neurons):
                own = self._inputs(self._stream, graph.read_by_mlp(layer), [readers.stop])
                new = block.state(mlp_stream=own[:, :, 0])[kind]
            if kind == "mlp_out":
                self._note(first + graph.n_heads, precise(acts if new is None else new)[:, :, None])
        return new

    def _heads(self, block: Block, layer: int, stream: Tensor) -> dict[str, Tensor]:
        """A query, a key and a value for every head, if an edge into any of them is cut."""
        readers, whole, found = self._graph.heads_of(layer), block.state(resid_pre=stream), {}
        moved = self._cut[:, readers].any(0).view(3, -1)
        for index, part in enumerate("qkv" if moved.any() else ""):
            found[part] = block.for_each_head(whole[part]).clone()
            if len(heads := moved[index].nonzero()[:, 0]):
                own = readers.start + index * block.n_heads + heads
                streams = self._inputs(stream, self._graph.before(layer), own)
                matrices, biases = block.by_head(part, heads)
                read = block.state(resid_pre=streams)["attn_in"].to(matrices)
                found[part][:, :, heads] = torch.einsum("bprd,rdc->bprc", read, matrices) + biases
        return found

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
