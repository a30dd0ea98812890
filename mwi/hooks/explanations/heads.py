"""What one attention head does: where it looks, what makes it look there, and what it passes on.

1. The stream before the head's layer is kept, and the head is run from it.
2. Its *lead* at a query is how much higher the tokens that it attends to score than an average one.
   That is linear in the queries and in the keys, so it splits among the earlier components.
3. What it writes is linear in the values, so the variance of that splits in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits import within
from mwi.hooks.circuits.graph import engine_of
from mwi.hooks.circuits.head_inputs import ByPair, HeadRun
from mwi.hooks.circuits.writers import Writers
from mwi.hooks.core import capture
from mwi.hooks.engine.transformer import Transformer
from mwi.hooks.explanations import head_circuits
from mwi.hooks.explanations.conditions import Conditions, Labels
from mwi.hooks.probes.probe import Probe
from mwi.inputs import positions
from mwi.inputs.batches import Batch, batches, with_progress
from mwi.inputs.positions import Positions
from mwi.results import Panel, Tables

SIDES = {"q": "query", "k": "key", "v": "value"}
_LISTED, _MOST_BARS, _MAX_ENTRIES = 10, 16, 2**27


@dataclass(frozen=True, eq=False, repr=False)
class HeadExplanation(Tables):
    """Several tables about one attention head. `explain_head` returns it.

    Attributes:
        title: Which head it is.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(4)
        >>> list(mwi.explain_head(model, games, layer=6, head=0).tables)
        ['attention', 'by label', 'inputs', 'neurons', 'QK tokens', 'OV tokens']

    Guide: [heads](explanations.md#heads).
    """

    title: str
    _panels: Sequence[Panel]


@dataclass(frozen=True, eq=False)
class Seen:
    """The head on one batch, with its attention counted only at the chosen queries."""

    batch: Batch
    run: HeadRun
    queries: Bool[Tensor, "game pos"]
    pattern: ByPair
    even: ByPair
    """The pattern of a head that gave every token that it can see the same attention."""

    def rows(self, data: Conditions) -> np.ndarray:
        return data.groups[self.batch.rows.numpy()]


@tool
def explain_head(
    model: Hookable,
    games: inputs.Games,
    *,
    layer: int,
    head: int,
    probe: Probe | None = None,
    label: Labels = "token",
    pos: Positions = None,
) -> HeadExplanation:
    """Say where an attention head looks, and what its QK and OV circuits read and write.

    The QK circuit decides where it looks, and the OV circuit what it passes on from there. The
    guide describes each of the tables.

    Args:
        model: A transformer of a [known family](models.md#what-works-where), with no hook on it.
        games: Games or prompts, in any form that `prompts` takes.
        layer: The head's layer, counted from 0.
        head: Its number in that layer.
        probe: A linear probe of the stream. It adds the tables `reads`, `QK` and `OV`, which state
            the circuits in its directions.
        label: One label of the source token or several, as `explain_neurons` takes them. The table
            `by label` splits the attention by it.
        pos: The [positions](hooks.md#positions) whose attention is explained. The default is all.

    Returns:
        A `HeadExplanation`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(8)
        >>> probe = mwi.load_probe("classic-6x6", "board")
        >>> found = mwi.explain_head(model, games, layer=6, head=0, probe=probe, label="played")
        >>> boards = found.plot("by label")

    Guide: [heads](explanations.md#heads).
    """
    data = Conditions.of(model, games, label)
    engine, text = engine_of(model, data.text, "explaining a head"), data.text
    layer = sites.index(layer, len(engine.blocks), "layer")
    head = sites.index(head, engine.anatomy.n_heads, "head")
    if (size := text.mask.numel() * max(text.mask.shape[1], engine.anatomy.d_model)) > _MAX_ENTRIES:
        raise ValueError(
            f"these games make {size:,} numbers to keep, and the limit is {_MAX_ENTRIES:,}; use "
            "fewer or shorter ones"
        )
    directions = probe and head_circuits.directions_of(model, probe, layer)
    chosen, point, seen = positions.in_text(pos, text), sites.locate(model, "resid_pre", layer), []
    if not chosen.any():
        raise ValueError("pos chooses no token")
    for batch in with_progress(batches(model, text), "reading the head"):
        (stream,) = capture.record(model, batch, [point], whole=False)
        capture.require_finite(stream[batch.mask], "residual stream", batch.span.start)
        run = HeadRun(engine, layer, head, stream)
        queries = (batch.packed(chosen[batch.rows]) & batch.mask).to(stream.device)
        visible = run.scores(run.vectors["q"], run.vectors["k"]).isfinite() & queries[..., None]
        even = visible / visible.sum(2, keepdim=True).clamp(min=1)
        seen.append(Seen(batch, run, queries, run.pattern.where(visible, 0), even))
    panels = [_by_distance(seen, data), _by_label(seen, data)]
    panels += _inputs(model, engine, layer, seen, data)
    panels += head_circuits.in_tokens(model, engine, seen)
    if directions:
        panels += head_circuits.in_directions(seen, *directions)
    return HeadExplanation(f"Head {layer}.{head}", panels)


def _by_distance(seen: list[Seen], data: Conditions) -> Panel:
    width = data.text.mask.shape[1]
    starts = [0, 1, 2, *(2**power + 1 for power in range(1, (width - 2).bit_length()))]
    ends = [*(start - 1 for start in starts[1:]), max(width - 1, starts[-1])]
    names = [str(a) if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True)]
    back = torch.arange(width)[:, None] - torch.arange(width)
    kinds = torch.bucketize(back, torch.tensor(starts), right=True) - 1
    kinds[:, 0] = len(starts)
    which, tally = (kinds[..., None] == torch.arange(len(starts) + 1)).float(), stats.Tally()
    for each in seen:
        both, n = torch.stack([each.pattern, each.even], 1).cpu(), each.batch.width
        sums = torch.einsum("gaqk,qkb->gab", both, which[:n, :n].to(both))
        tally.add(each.rows(data), sums=sums, n=each.queries.sum(1))
    axes = {"arm": ["head", "even baseline"], "tokens back": [*names, "the first"]}
    table = stats.table(tally["sums"], tally["n"][:, None, None], axes)
    about = "Its attention by how far back the source is. The first token is counted apart."
    return results.curves("attention", about, table, x="tokens back", by="arm", y="share")


def _by_label(seen: list[Seen], data: Conditions) -> Panel:
    tally = stats.Tally()
    for each in seen:
        holds, known = (
            each.batch.packed(torch.from_numpy(x[each.batch.rows.numpy()])).double()
            for x in (data.holds, data.known[..., None])
        )
        given = torch.stack([each.pattern, each.even], 1).sum(2).cpu().double()
        tally.add(each.rows(data), sums=given @ holds, n=given @ known)
    sums, n = tally["sums"], tally["n"]
    cells = stats.bootstrap(lambda a, b: -np.diff(a / b, axis=1)[:, 0], sums, n)
    table = stats.tidy(cells, {"source": [each.said() for each in data.named]})
    table[["share", "even"]] = (sums.sum(0) / n.sum(0)).T
    about = (
        "The share of its attention that goes to tokens where each condition holds, that of an "
        "even head, and as value their difference."
    )
    table = table.assign(feature=[x.subject for x in data.named], arm=[x.yes for x in data.named])
    if table["feature"].nunique() > _MOST_BARS:
        return results.by_feature("by label", about, table, by="arm", title="excess")
    table = table.sort_values("value", ascending=False, ignore_index=True)
    table = table[table["value"].abs().rank(ascending=False, method="first") <= _MOST_BARS]
    about += f" At most the {_MOST_BARS} largest are listed."
    return results.bars("by label", about, table, x="source", by="feature", y="excess attention")


def _inputs(
    model: Hookable, engine: Transformer, layer: int, seen: list[Seen], data: Conditions
) -> Iterator[Panel]:
    pulls, totals = _pulls(seen)
    writers, tally = Writers(model, sites.locate(model, "resid_pre", layer), layer), stats.Tally()
    below = [*range(layer)] if engine.has("mlp_post") else []
    for each, pull, total in zip(seen, pulls, totals, strict=True):
        batch, real = each.batch, each.batch.mask
        weights = torch.stack([each.run.in_stream(side, pull[side])[0][real] for side in SIDES], 2)
        by_game = torch.eye(len(real))[:, real.nonzero()[:, 0]].to(weights)
        parts = torch.cat([written @ weights for written in writers.read(batch, real)[1]], 1)
        sums = {"parts": torch.einsum("gn,ncs->gcs", by_game, parts[:, :-1]), "total": total}
        if below:
            points = sites.resolve(model, "mlp_post")[:layer]
            acts = capture.record(model, batch, points, whole=False)
            found = (within.by_neuron(engine.blocks[i], acts[i][real], weights) for i in below)
            sums["neurons"] = torch.cat([torch.einsum("gn,nus->gus", by_game, x) for x in found], 1)
        tally.add(each.rows(data), **sums)
    whole, sides = tally["total"][:, None], [*SIDES.values()]
    cells = np.hstack([tally["parts"], whole - tally["parts"].sum(1, keepdims=True)])
    table = stats.table(cells, whole, {"component": writers.names, "side": sides})
    about = (
        "Each earlier component's share of the lead of the attended tokens' scores, through the "
        "query or the key; and of the variance of what the head writes, through the value. Only "
        "what varies counts, and the rest is the constant."
    )
    yield results.grid("inputs", about, table, x="side", y="component", title="share")
    if below and len(whole) > 1:
        shares, tables = tally["neurons"], {}
        for index, side in enumerate(sides):
            best = np.argsort(-abs(shares[::2, :, index].sum(0)))[:_LISTED]
            own = stats.ratio(shares[1::2, best, index], whole[1::2, :, index])
            layers, units = np.divmod(best, shares.shape[1] // layer)
            tables[side] = pd.DataFrame({"layer": layers, "unit": units})
            tables[side][["value", "low", "high"]] = own.T
        about = (
            "The same for the largest neurons, chosen on half the games and measured on the rest."
        )
        yield Panel("neurons", about, stats.stack(tables, "side"))


def _pulls(seen: list[Seen]) -> tuple[list[dict[str, Tensor]], list[Tensor]]:
    """For each batch, what reads the three wholes from each side's vectors, and those wholes.

    The pulls are centred, which credits a component only with how it varies about its mean.
    """
    written = torch.cat([each.run.written[each.queries] for each in seen]).mean(0)
    pulls, totals = [], []
    for each in seen:
        run, excess = each.run, each.pattern - each.even
        apart = (run.written - written).where(each.queries[..., None], 0)
        to_z = within.before_output(
            run.block, run.head, run.z.flatten(0, 1), apart.flatten(0, 1)[..., None]
        )
        pulls.append(run.pulls(excess) | {"v": each.pattern.mT @ to_z.view(*excess.shape[:2], -1)})
        lead = run.weighed(excess, run.vectors["q"], run.vectors["k"]).sum((1, 2))
        totals.append(torch.stack([lead, lead, apart.square().sum((1, 2))], 1))
    for side in SIDES:
        # The mean is over the tokens that the side reads: the queries, or those that they can see.
        used = [each.queries if side == "q" else each.even.any(1) for each in seen]
        mean = torch.cat([pull[side][at] for pull, at in zip(pulls, used, strict=True)]).mean(0)
        for pull, at in zip(pulls, used, strict=True):
            pull[side] = (pull[side] - mean).where(at[..., None], 0)
    return pulls, totals
