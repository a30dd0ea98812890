"""Edge attribution patching (EAP), plain or with integrated gradients over the embedding (EAP-IG).

The stream is never split by reader. Gradients are taken at the queries, keys and values, and are
carried back from there through the weights and the norm.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.circuits.graph import Graph, outputs
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.core.metrics import Metric
from mwi.hooks.engine.fused import FastForward
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts


def estimates(
    engine: FastForward, metric: Metric, corrupt: Prompts, shares: list[float]
) -> Iterator[tuple[Batch, Float[Tensor, "batch place edge"]]]:
    """Gradients are averaged over embeddings at these `shares` of the way to the clean one."""
    graph, served = Graph.of(engine), metric.batches

    def embedded(batch: Batch, share: float) -> Tensor:
        start, end = (
            engine.embedded(each.tokens) for each in (replace(batch, text=corrupt), batch)
        )
        return torch.lerp(start, end, share)

    # The metric may tie the games together, so its slope needs the outputs of all the batches.
    pulls = {}
    for share in shares if len(served) > 1 else ():
        found = [_forward(engine, metric, batch, embedded(batch, share))[0] for batch in served]
        with OrdinaryTensors():
            pulls[share] = metric.slopes(found)
    with inputs.progress("attributing", len(served) * len(shares), "step") as bar:
        for batch in served:
            gaps = outputs(engine, batch.tokens).sub_(
                outputs(engine, replace(batch, text=corrupt).tokens)
            )
            terms = gaps.new_zeros(*gaps.shape[:3], len(graph.readers))
            for share in shares:
                with torch.enable_grad(), OrdinaryTensors():
                    output, streams, read = _forward(
                        engine, metric, batch, embedded(batch, share).requires_grad_()
                    )
                    pull = pulls[share][batch.span] if pulls else metric.slopes([output.detach()])
                    slopes = torch.autograd.grad(output, read, pull)
                _add(terms, engine, graph, gaps, streams, slopes)
                bar.update()
            terms[~batch.mask] = 0
            yield batch, terms[:, :, *graph.ends.T].div_(len(shares))


def output_of(engine: FastForward, metric: Metric, batch: Batch, stream: Tensor) -> Tensor:
    """What the metric is given, from the last stream."""
    if metric.places is None:
        return metric.kept(batch, engine.logits(stream))
    return engine.logits(stream, metric.places[batch.rows, None].to(stream.device))


def _forward(
    engine: FastForward, metric: Metric, batch: Batch, x: Tensor
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The output; the stream before each layer; and, for gradients, what every reader takes in."""
    streams, read = [], []
    for block in engine.blocks:
        streams.append(x.detach())
        read.append(qkv := block.qkv(x))
        middle = x + block.write(block.attend(*qkv.chunk(3, 2)).flatten(2))
        # A tensor of its own, so that it has the MLP's gradient alone.
        read.append((x if engine.design.parallel else middle).view_as(x))
        x = middle + block.out(block.mlp_post(read[-1]))
    return output_of(engine, metric, batch, x), streams, [*read, x]


def _add(
    terms: Float[Tensor, "batch place writer reader"],
    engine: FastForward,
    graph: Graph,
    gaps: Float[Tensor, "batch place writer d"],
    streams: list[Tensor],
    slopes: tuple[Tensor, ...],
) -> None:
    def add(n_writers: int, readers: slice, slope: Float[Tensor, "batch place reader d"]) -> None:
        terms[:, :, :n_writers, readers] += gaps[:, :, :n_writers] @ slope.mT

    for layer, (block, x) in enumerate(zip(engine.blocks, streams, strict=True)):
        heads, n_writers = graph.heads_of(layer), graph.before(layer)
        normalised = torch.einsum("bprc,rdc->bprd", slopes[2 * layer], block.by_head[0])
        add(
            n_writers,
            heads,
            engine.design.slope_before(f"blocks.{layer}.ln1", x[:, :, None], normalised),
        )
        add(
            graph.read_by_mlp(layer),
            slice(heads.stop, heads.stop + 1),
            slopes[2 * layer + 1][:, :, None],
        )
    add(len(graph.writers), slice(-1, None), slopes[-1][:, :, None])
