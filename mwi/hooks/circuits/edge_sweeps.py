"""The exact effect of corrupting one edge at a time, with each run resumed at its reader."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import groupby, product

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access.sites import STREAM
from mwi.hooks.circuits.graph import Graph
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.circuits.sweep_grid import Span
from mwi.hooks.circuits.sweeps import Onward
from mwi.hooks.core.metrics import Metric
from mwi.hooks.engine.block import State, precise
from mwi.hooks.engine.fused import Attention
from mwi.hooks.engine.transformer import Transformer
from mwi.inputs.batches import Batch

_MAX_BYTES = 2**31
_KEPT = (*"qkvz", *STREAM, "heads_sum", "mlp_stream", "mlp_out")
_TOKENS_AT_ONCE, _MOST_AT_ONCE = 800, 8


def require_room(engine: Transformer, pairs: Pairs) -> None:
    graph = Graph.of(engine)
    size = 4 * graph.n_layers * 16 * graph.d_model * pairs.text.mask.numel()
    if size > _MAX_BYTES:
        raise ValueError(
            f"exact scores would keep {size / 2**30:.1f} GB; the limit is 2, so use fewer pairs"
        )


@tool
def exact(
    engine: Transformer,
    metric: Metric,
    pairs: Pairs,
    numbers: Sequence[int],
    spans: Sequence[Span],
) -> Float[Tensor, "#game span edge"]:
    """The clean metric, less that with each of these edges corrupted at each span of positions."""
    require_room(engine, pairs)
    graph = Graph.of(engine)
    runs = [_CleanRun(engine, graph, metric, batch, pairs) for batch in metric.batches]
    before, found = metric(run.output for run in runs), {}
    step = min(max(_TOKENS_AT_ONCE // sum(run.n_changed for run in runs), 1), _MOST_AT_ONCE)
    step = 1 if metric.places is None else step
    ends = graph.ends.tolist()
    with inputs.progress("patching", len(numbers) * len(spans), "edge") as bar:
        for reader, group in groupby(sorted(numbers), lambda number: ends[number][1]):
            cells = list(product(group, range(len(spans))))
            for chunk in (cells[start : start + step] for start in range(0, len(cells), step)):
                cuts = [(ends[number][0], spans[span]) for number, span in chunk]
                by_batch = [run.corrupted(reader, cuts) for run in runs]
                for cell, outputs in zip(chunk, zip(*by_batch, strict=True), strict=True):
                    found[cell] = before - metric(outputs)
                bar.update(len(chunk))
    values = [found[number, span] for span in range(len(spans)) for number in numbers]
    return torch.stack(values, 1).unflatten(1, (len(spans), -1))


class _CleanRun:
    def __init__(
        self, engine: Transformer, graph: Graph, metric: Metric, batch: Batch, pairs: Pairs
    ) -> None:
        self._engine, self._graph, self._metric, self._batch = engine, graph, metric, batch
        self._states = states = [state.only(_KEPT) for state in engine.states(batch.tokens)]
        other = pairs.donor(batch).tokens
        self._corrupt = [
            {
                kind: pairs.aligned(batch, theirs[kind], own[kind])
                for kind in ("resid_pre", "z", "mlp_out")
            }
            for own, theirs in zip(states, engine.states(other), strict=True)
        ]
        shared = [(state["k"], state["v"]) for state in states]
        self._onward = Onward(engine, metric, batch, states[-1], shared)
        self.output = self._onward.output
        # Before the first token that differs in any pair, no edge carries anything.
        self._start = (
            int((batch.tokens != other).any(0).byte().argmax()) if pairs.places is None else 0
        )
        self.n_changed = len(batch.rows) * (batch.width - self._start)

    def corrupted(self, reader: int, cuts: Sequence[tuple[int, Span]]) -> list[Tensor]:
        """The output with what one writer sends to `reader` corrupted, for each of `cuts`."""
        engine, metric, batch = self._engine, self._metric, self._batch
        layer, own = divmod(reader, 3 * self._graph.n_heads + 1)
        gaps = [self._gap(*cut) for cut in cuts]
        if layer == len(self._states):
            last = self._states[-1]["resid_post"]
            streams = (self._changed(last, last[:, self._start :] - gap, gap) for gap in gaps)
            return [metric.of_stream(engine, batch, stream) for stream in streams]
        state = self._states[layer]
        if own == 3 * self._graph.n_heads:
            kind, news = "mlp_out", [self._mlp(state, gap) for gap in gaps]
        else:
            kind, news = "z", [self._heads(state, own, gap) for gap in gaps]
        return self._onward.outputs(state, kind, news)

    def _gap(self, writer: int, span: Span) -> Float[Tensor, "batch place_from_start d"]:
        layer, head = divmod(writer - 1, self._graph.n_heads + 1) if writer else (0, None)
        kind = "resid_pre" if head is None else "mlp_out" if head == self._graph.n_heads else "z"
        own, theirs = (run[layer][kind][:, self._start :] for run in (self._states, self._corrupt))
        if head is not None and kind == "z":
            written = partial(self._engine.blocks[layer].written, heads=slice(head, head + 1))
            own, theirs = written(own)[:, :, 0], written(theirs)[:, :, 0]
        gap, where = precise(own) - theirs, span.of(self._batch)
        return gap if where is None else gap * where[:, self._start :, None].to(gap)

    def _changed(self, old: Tensor, new: Tensor, gap: Tensor) -> Tensor:
        """`new` from the start on. Where there is no gap, rounding must not make a change."""
        moved = gap.any(2, keepdim=True)
        return torch.cat(
            [old[:, : self._start], new.to(old).where(moved, old[:, self._start :])], 1
        )

    def _mlp(self, state: State, gap: Tensor) -> Tensor:
        stream = state["mlp_stream"][:, self._start :] - gap
        return self._changed(state["mlp_out"], state.block.state(mlp_stream=stream)["mlp_out"], gap)

    def _heads(self, state: State, reader: int, gap: Tensor) -> Tensor:
        block, start, (part, head) = state.block, self._start, divmod(reader, state.block.n_heads)
        kind, z = "qkv"[part], state["z"]
        (matrix,), (bias,) = block.by_head(kind, [head])
        read = block.state(resid_pre=state["resid_pre"][:, start:] - gap)["attn_in"]
        # Where heads are known not to affect each other, this one is run alone.
        alone = isinstance(block.parts.attention, Attention)
        heads = slice(head, head + 1) if alone else slice(None)
        qkv = {each: block.for_each_head(state[each])[:, :, heads] for each in "qkv"}
        index = 0 if alone else head
        new = self._changed(qkv[kind][:, :, index], read.to(matrix) @ matrix + bias, gap)
        if torch.equal(new, qkv[kind][:, :, index]):
            return z
        qkv[kind], z = qkv[kind].select_scatter(new, 2, index), z.clone()
        z[:, start:, heads] = block.state(**qkv | {"q": qkv["q"][:, start:]})["z"]
        return z
