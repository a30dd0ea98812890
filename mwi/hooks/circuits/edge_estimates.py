"""Edge attribution patching (EAP), plain or with integrated gradients over the embedding (EAP-IG).

1. Each writer's *gap* is its output on the clean game, less that on the corrupt one.
2. The model runs from an embedding on the way between the two. The metric's gradient is taken at
   every head's query, key and value, and at what each MLP and the logits read.
3. A head's gradient is carried back to the stream through its own matrix and the norm, so the
   stream is never split by reader.
4. An edge's score is its writer's gap times its reader's gradient, averaged along the way.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.circuits.graph import Graph, outputs
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.core.metrics import Metric, require_finite_gradient
from mwi.hooks.engine.block import Block, precise
from mwi.hooks.engine.transformer import Transformer
from mwi.inputs.batches import Batch

_BATCH_BYTES = 2**31


def tokens_at_once(engine: Transformer) -> int:
    """For each token there are the gaps, the scores, and what the backward pass keeps."""
    graph, pre = Graph.of(engine), engine.blocks[0].parts.pre
    kept = 12 * graph.d_model + 5 * (len(pre.bias) if pre else 4 * graph.d_model)
    numbers = 2 * len(graph.writers) * graph.d_model + 2 * len(graph.ends) + graph.n_layers * kept
    return max(_BATCH_BYTES // (4 * numbers), 1)


def estimates(
    engine: Transformer, metric: Metric, pairs: Pairs, shares: list[float]
) -> Iterator[tuple[Batch, Float[Tensor, "batch place edge"]]]:
    """Gradients are averaged over embeddings at these `shares` of the way to the clean one."""
    graph, served = Graph.of(engine), metric.batches

    def embedded(batch: Batch, share: float) -> Tensor:
        end = engine.embedded(batch.tokens)
        return end if share == 1 else engine.embedded(pairs.donor(batch).tokens).lerp(end, share)

    # The metric may tie the games together, so its slope needs the outputs of all the batches.
    pulls = {}
    for share in shares if len(served) > 1 else ():
        found = [_forward(engine, metric, batch, embedded(batch, share))[0] for batch in served]
        with OrdinaryTensors():
            pulls[share] = metric.slopes(found)
    with inputs.progress("attributing", len(served) * len(shares), "step") as bar:
        for batch in served:
            gaps = outputs(engine, batch.tokens)
            gaps -= pairs.aligned(batch, outputs(engine, pairs.donor(batch).tokens), gaps)
            terms = gaps.new_zeros(*gaps.shape[:2], len(graph.ends))
            for share in shares:
                with torch.enable_grad(), OrdinaryTensors():
                    x = embedded(batch, share).clone().requires_grad_()
                    output, streams, read = _forward(engine, metric, batch, x)
                    pull = pulls[share][batch.span] if pulls else metric.slopes([output.detach()])
                    slopes = torch.autograd.grad(output, read, pull, materialize_grads=True)
                del output, read
                _add(terms, gaps, _by_reader(engine, graph, streams, slopes))
                bar.update()
            terms[~batch.mask] = 0
            require_finite_gradient(terms, "some edges")
            yield batch, terms.div_(len(shares))


def _forward(
    engine: Transformer, metric: Metric, batch: Batch, x: Tensor
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The output; the stream before each layer; and, for gradients, what every reader takes in."""
    streams, read = [], []
    for block in engine.blocks:
        streams.append(x.detach())
        state = block.state(resid_pre=x)
        # Each reader gets a tensor of its own, which then has that reader's gradient alone.
        state |= {part: block.for_each_head(state[part]) for part in "kv"}
        state["mlp_stream"] = state["mlp_stream"].view_as(x)
        read += [state[site] for site in ("q", "k", "v", "mlp_stream")]
        x = state["resid_post"]
    return metric.of_stream(engine, batch, x), streams, [*read, x]


def _by_reader(
    engine: Transformer, graph: Graph, streams: list[Tensor], slopes: tuple[Tensor, ...]
) -> Iterator[tuple[Any, Float[Tensor, "batch place reader d"]]]:
    """In the order of the edges: the writers that some readers see, and their gradients."""
    for layer, (block, x) in enumerate(zip(engine.blocks, streams, strict=True)):
        *heads, mlp = map(precise, slopes[4 * layer : 4 * layer + 4])
        for part, slope in zip("qkv", heads, strict=True):
            yield (
                graph.among_writers(graph.before(layer)),
                _in_the_stream(block, part, precise(x), slope),
            )
        if not graph.attn_only:
            yield slice(graph.read_by_mlp(layer)), mlp[:, :, None]
    yield graph.among_writers(len(graph.writers)), precise(slopes[-1])[:, :, None]


def _in_the_stream(block: Block, part: str, x: Tensor, slope: Tensor) -> Tensor:
    matrices, _ = block.by_head(part, range(block.n_heads))
    slope, norm = (
        torch.einsum("bphc,hdc->bphd", slope, precise(matrices)),
        block.parts.before_attention,
    )
    return slope if norm is None else norm.measured.slope_before(x[:, :, None], slope)


def _add(
    terms: Float[Tensor, "batch place edge"],
    gaps: Float[Tensor, "batch place writer d"],
    readers: Iterator[tuple[Any, Tensor]],
) -> None:
    first = 0
    for writers, slope in readers:
        scores = (slope @ gaps[:, :, writers].mT).flatten(2)
        terms[:, :, first : first + scores.shape[2]] += scores
        first += scores.shape[2]
