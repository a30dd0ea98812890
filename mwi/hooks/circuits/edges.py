"""Scoring every edge of a transformer's graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.edge_estimates import estimates, tokens_at_once
from mwi.hooks.circuits.edge_scores import EdgeScores
from mwi.hooks.circuits.edge_sweeps import exact, require_room
from mwi.hooks.circuits.graph import Graph, engine_of
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.circuits.sweep_grid import Span, Where, spans_of
from mwi.hooks.core.metrics import Metric, MetricFunction, Values, count_aloud
from mwi.hooks.engine.transformer import Transformer
from mwi.inputs import tokenizing
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts

_MAX_VALUES = 2**27


@tool
def patch_edges(
    model: Hookable,
    clean: inputs.Games,
    corrupt: inputs.Games,
    metric: MetricFunction,
    *,
    method: str = "eap-ig",
    steps: int = 5,
    pos: Where = None,
    by_pos: bool = False,
    edges: Iterable[str] | None = None,
) -> EdgeScores:
    """Edge patching: measure how much each connection between two components matters to `metric`.

    An *edge* runs from the embedding, a head or an MLP, through the residual stream, to a later
    head's query, key or value, to a later MLP, or to the logits. Its score is the metric on
    `clean`, less the metric when that edge alone carries what it does on `corrupt`.

    Args:
        model: A transformer of a [known family](models.md#what-works-where), with no hook on
            it.
        clean: Games or prompts on which the model does the thing of interest.
        corrupt: A partner for each, on which it does not. Except for `"eap-ig"`, it may differ in
            length if `pos` names positions that both have.
        metric: A function from logits to a number for each game, as for `patch`.
        method: `"exact"` runs the model for every edge. `"eap"`, edge attribution patching,
            estimates all of them from the gradient on the clean run. `"eap-ig"` averages that
            gradient along the way from the corrupt embedding to the clean one, which is more
            accurate.
        steps: How many points on that way `"eap-ig"` takes.
        pos: Corrupt an edge only at these [positions](hooks.md#positions). A dict of names and
            positions gives a score for each name.
        by_pos: Give a score for each position.
        edges: The names of the edges to score, such as `"a0.h1->m2"`. The default is all of them.

    Returns:
        `EdgeScores`.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> edges = mwi.patch_edges(model, clean, corrupt, mwi.logit_difference(model, "b3", "e3"))
        >>> len(edges.df), edges.df["edge"][0]
        (6637, 'input->a0.h0<q>')

    Guide: [circuits](circuits.md).
    """
    require_one_of(method, ("exact", "eap", "eap-ig"), "method")
    if not isinstance(steps, int) or not 1 <= steps <= 1000:
        raise ValueError(f"steps is {steps!r}; it must be a whole number from 1 to 1,000")
    text = (pairs := Pairs.of(model, clean, corrupt, pos=pos)).text
    if method == "eap-ig" and pairs.places is not None:
        raise ValueError(
            "no embedding lies between games of unequal length; use method='eap' or 'exact'"
        )
    engine = engine_of(model, max(text, pairs.donors, key=lambda each: int(each._lengths.max())))
    if method == "exact":
        require_room(engine, pairs)
    measure = Metric(model, text, metric, None if method == "exact" else tokens_at_once(engine))
    if measure.point or measure.reads_hooks:
        raise ValueError(
            "edges are scored by a metric of the logits, and this one reads something else"
        )
    graph = Graph.of(engine)
    if not (numbers := range(len(graph.edges)) if edges is None else graph.numbers(edges)):
        raise ValueError("edges is empty; name one or more, or leave it out")
    axes, spans = spans_of(text, pos, by_pos)
    if axes:  # the score of all those positions together goes first
        spans = [Span(None if isinstance(pos, Mapping) else spans[0].mask), *spans]
    if (size := len(text) * len(spans) * len(numbers)) > _MAX_VALUES:
        raise ValueError(
            f"that is {size:,} scores, and the limit is {_MAX_VALUES:,}; use fewer pairs"
        )

    theirs = measure if pairs.places is None else Metric(model, pairs.donors, metric)
    ends = [_metric_on(engine, measure, text), _metric_on(engine, theirs, pairs.donors)]
    if method == "exact":
        scores, peaks = exact(engine, measure, pairs, numbers, spans), None
    else:
        shares = [1.0] if method == "eap" else [step / steps for step in range(steps)]
        scores, peaks = _estimated(engine, measure, pairs, shares, spans, torch.as_tensor(numbers))
        scores = scores.sum(0, keepdim=True) if len(ends[0]) == 1 else scores
    count_aloud(scores)
    return EdgeScores(
        [graph.edges[number] for number in numbers],
        scores[:, 0],
        method,
        float(ends[0].mean()),
        float(ends[1].mean()),
        graph,
        (axes["pos"], scores[:, 1:]) if axes else None,
        peaks,
        partial(exact, engine, measure, pairs, spans=spans[:1]),
        tokenizing.by_place(model, text),
    )


def _metric_on(engine: Transformer, metric: Metric, text: Prompts) -> Values:
    def output(batch: Batch) -> Tensor:
        return metric.of_stream(engine, batch, engine.last_stream(replace(batch, text=text).tokens))

    return metric.baseline(map(output, metric.batches))


def _estimated(
    engine: Transformer,
    metric: Metric,
    pairs: Pairs,
    shares: list[float],
    spans: list[Span],
    numbers: Tensor,
) -> tuple[Float[Tensor, "game span edge"], list[int]]:
    """Also the position of each edge's largest effect: from the end, if games differ in length."""
    lengths, found = pairs.text._lengths, []
    every = torch.equal(numbers, torch.arange(len(Graph.of(engine).ends)))
    from_end = bool(lengths.diff().any())
    by_place = torch.zeros(int(lengths.max()), len(numbers))
    for batch, terms in estimates(engine, metric, pairs, shares):
        terms = (terms if every else terms[:, :, numbers]).cpu().float()
        masks = torch.stack(
            [batch.mask if (at := span.of(batch)) is None else at for span in spans], 1
        )
        found.append(masks.float() @ terms)
        places = torch.arange(batch.width) - batch.lengths[:, None] * from_end
        by_place.index_add_(0, places[masks[:, 0]] % len(by_place), terms[masks[:, 0]])
    return torch.cat(found).double(), (by_place.abs().argmax(0) - len(by_place) * from_end).tolist()
