"""The exact effect of corrupting one edge at a time, with each run resumed at its reader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, product

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.circuits.edge_estimates import output_of
from mwi.hooks.circuits.graph import Graph
from mwi.hooks.circuits.sweep_grid import Span
from mwi.hooks.core.metrics import Metric
from mwi.hooks.engine.fused import Earlier, FastForward
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts

_MAX_BYTES = 2**31
_TOKENS_AT_ONCE, _MOST_AT_ONCE = 800, 8


@tool
def exact(
    engine: FastForward,
    metric: Metric,
    corrupt: Prompts,
    numbers: Sequence[int],
    spans: Sequence[Span],
) -> Float[Tensor, "#game span edge"]:
    """The clean metric, less that with each of these edges corrupted at each span of positions."""
    graph, d_mlp = Graph.of(engine), len(engine.blocks[0].out.weight)
    size = 4 * graph.n_layers * (10 * graph.d_model + 3 * d_mlp) * corrupt.mask.numel()
    if size > _MAX_BYTES:
        raise ValueError(
            f"exact scores would keep {size / 2**30:.1f} GB; the limit is 2, so use fewer pairs"
        )
    runs = [_CleanRun(engine, graph, metric, batch, corrupt) for batch in metric.batches]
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
        self, engine: FastForward, graph: Graph, metric: Metric, batch: Batch, corrupt: Prompts
    ) -> None:
        self._engine, self._graph, self._metric, self._batch = engine, graph, metric, batch
        other = replace(batch, text=corrupt)
        self._states = states = list(engine.states(batch.tokens))
        self._gaps = [
            {kind: own[kind] - theirs[kind] for kind in ("z", "mlp_out")}
            for own, theirs in zip(states, engine.states(other.tokens), strict=True)
        ]
        self._embedding_gap = states[0]["resid_pre"] - engine.embedded(other.tokens)
        shared = [(state["k"], state["v"]) for state in states]
        self._earlier = Earlier(shared, states[-1]["resid_pre"], states[-1]["resid_post"])
        self.output = output_of(engine, metric, batch, states[-1]["resid_post"])
        # Before the first token that differs in any pair, no edge carries anything.
        self._start = int((batch.tokens != other.tokens).any(0).byte().argmax())
        self.n_changed = len(batch.rows) * (batch.width - self._start)

    def corrupted(self, reader: int, cuts: Sequence[tuple[int, Span]]) -> list[Tensor]:
        """The output with what one writer sends to `reader` corrupted, for each of `cuts`."""
        engine, metric, batch = self._engine, self._metric, self._batch
        n_heads = self._graph.n_heads
        layer, own = divmod(reader, 3 * n_heads + 1)
        gaps = [self._gap(*cut) for cut in cuts]
        if layer == len(self._states):
            last = self._states[-1]["resid_post"]
            return [
                output_of(
                    engine, metric, batch, self._from_start(last, last[:, self._start :] - gap)
                )
                for gap in gaps
            ]
        kind = "mlp_post" if own == 3 * n_heads else "z"
        news = [
            self._neurons(layer, gap) if kind == "mlp_post" else self._heads(layer, own, gap)
            for gap in gaps
        ]
        at = None if metric.places is None else metric.places[batch.rows, None].to(gaps[0].device)
        found = engine.resume(self._states[layer], layer, kind, news, at, self._earlier)
        if at is None:
            found = [None if logits is None else metric.kept(batch, logits) for logits in found]
        return [self.output if output is None else output for output in found]

    def _gap(self, writer: int, span: Span) -> Float[Tensor, "batch place_from_start d"]:
        layer, head = divmod(writer - 1, self._graph.n_heads + 1)
        if not writer:
            gap = self._embedding_gap[:, self._start :]
        elif head == self._graph.n_heads:
            gap = self._gaps[layer]["mlp_out"][:, self._start :]
        else:
            weight = self._engine.blocks[layer].write.weight.unflatten(0, (self._graph.n_heads, -1))
            gap = self._gaps[layer]["z"][:, self._start :, head] @ weight[head]
        where = span.of(self._batch)
        return gap if where is None else gap * where[:, self._start :, None].to(gap)

    def _from_start(self, old: Tensor, new: Tensor) -> Tensor:
        return torch.cat([old[:, : self._start], new], 1)

    def _neurons(self, layer: int, gap: Tensor) -> Tensor:
        block, state = self._engine.blocks[layer], self._states[layer]
        stream = state["resid_pre" if block.design.parallel else "resid_mid"]
        return self._from_start(state["mlp_post"], block.mlp_post(stream[:, self._start :] - gap))

    def _heads(self, layer: int, reader: int, gap: Tensor) -> Tensor:
        block, state, start = self._engine.blocks[layer], self._states[layer], self._start
        (weights, biases), (part, head) = block.by_head, divmod(reader, block.n_heads)
        new = block.ln1(state["resid_pre"][:, start:] - gap) @ weights[reader] + biases[reader]
        qkv = [state[kind][:, :, head * state[kind].shape[2] // block.n_heads] for kind in "qkv"]
        qkv[part] = self._from_start(qkv[part], new)
        z = state["z"].clone()
        q, k, v = (each[:, :, None] for each in qkv)
        z[:, start:, head] = block.attend(q[:, start:], k, v)[:, :, 0]
        return z
