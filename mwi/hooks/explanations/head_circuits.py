"""A head's QK and OV circuits (Elhage et al., 2021), between tokens and a probe's directions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi import results
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.circuits import within
from mwi.hooks.core.capture import ordinary
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.core.units import live_tokens
from mwi.hooks.engine.block import precise
from mwi.hooks.engine.transformer import Transformer
from mwi.hooks.probes.probe import Probe
from mwi.inputs import tokenizing
from mwi.results import Panel

if TYPE_CHECKING:
    from mwi.hooks.explanations.heads import Seen

Directions = Float[Tensor, "direction d"]
_LISTED, _LEAST_SEEN = 15, 3


def in_tokens(model: Hookable, engine: Transformer, seen: list[Seen]) -> Iterator[Panel]:
    """Measured on the games, since a token's stream at this layer is more than its embedding."""
    pairs, sources, written = [], [], []
    for each in seen:
        game, query, key = (x.cpu() for x in each.even.nonzero(as_tuple=True))
        tokens, excess = each.batch.tokens, (each.pattern - each.even).cpu()
        columns = tokens[game, query], tokens[game, key], excess[game, query, key]
        pairs.append(pd.DataFrame(dict(zip(("query", "source", "value"), columns, strict=True))))
        real = each.even.any(1).cpu()
        sources.append(torch.stack([tokens[real], each.pattern.sum(1).cpu()[real]], 1).double())
        written.append(each.run.vectors["v"][real])
    table = pd.concat(pairs).groupby(["query", "source"])["value"].agg(value="mean", seen="size")
    table = table[table["seen"] >= min(_LEAST_SEEN, table["seen"].max())]
    table = table.nlargest(_LISTED, "value").reset_index()
    for column in ("query", "source"):
        table[column] = tokenizing.names(model, table[column].tolist())
    about = "The pairs of tokens between which its attention is furthest above an even head's."
    yield Panel("QK tokens", about, table)

    (tokens, attention), values, rows = torch.cat(sources).T, torch.cat(written), []
    shares = pd.Series(attention / attention.sum()).groupby(tokens.long().numpy()).sum()
    output, live = _output(seen[0]), live_tokens(model)
    for token, share in shares.nlargest(_LISTED).items():
        raised = engine.to_logits((values[tokens == token].mean(0) - values.mean(0)) @ output)
        order = live[raised.cpu()[live].argsort(descending=True)].tolist()
        name, *ends = tokenizing.names(model, [token, *order[:3], *order[:-4:-1]])
        rows.append((name, share, *(", ".join(map(repr, x)) for x in (ends[:3], ends[3:]))))
    about = (
        "The tokens that get most of its attention, and the logits that attending to one directly "
        "raises and lowers most, compared with attending to an average token."
    )
    yield Panel(
        "OV tokens", about, pd.DataFrame(rows, columns=["source", "share", "raises", "lowers"])
    )


def directions_of(
    model: Hookable, probe: Probe, layer: int
) -> tuple[pd.DataFrame, Directions, Directions]:
    """The names of a probe's directions, and those nearest before and after a layer."""
    kind = Point.named(probe.site).kind or probe.site
    if kind not in ("resid_pre", "resid_mid", "resid_post"):
        raise ValueError(f"{probe} does not read the stream; fit one at resid_post")
    probe._check(model)
    rows, first = F.normalize(probe._rows(), dim=-1).float(), layer - (kind != "resid_pre")
    before, after = (rows[min(max(i, 0), len(rows) - 1)] for i in (first, first + 1))
    classes = probe.names if len(probe.names) == rows.shape[2] else [""] * rows.shape[2]
    names = pd.MultiIndex.from_product([probe._feature_names, classes], names=["feature", "class"])
    used = probe._seen & before.any(2) & after.any(2)
    return names.to_frame(index=False)[used.flatten().numpy()], before[used], after[used]


def in_directions(
    seen: list[Seen], names: pd.DataFrame, before: Directions, after: Directions
) -> Iterator[Panel]:
    run, output = seen[0].run, _output(seen[0])
    stream = torch.cat([x.run.stream[ordinary(x.batch.mask, x.run.stream)] for x in seen])
    before, after, norm = before.to(stream), after.to(stream), run.block.parts.before_attention
    reads = {side: precise(run.block.by_head(side, [run.head])[0][0]) for side in "qkv"}
    if norm:
        scale = norm.measured.factor(stream).median()
        reads = {side: scale * norm.measured.reading(w.T).T for side, w in reads.items()}
    ends = [(before, reads[side]) for side in "qkv"] + [(after, output.T)]
    gains = [(rows @ w).norm(dim=1) * len(w) ** 0.5 / w.norm() for rows, w in ends]
    table = pd.concat(
        names.assign(side=f"{side}: " + names["class"], value=gain.cpu().numpy())
        for side, gain in zip(("query", "key", "value", "output"), gains, strict=True)
    )
    about = "How strongly it reads or writes each direction, where a random one has about 1."
    table = table.assign(side=table["side"].str.removesuffix(": ")).reset_index(drop=True)
    yield results.by_feature("reads", about, table, by="side", title="gain")

    # A step is one standard deviation of the stream along a direction.
    steps, sizes = (stream @ before.T).std(0)[:, None] * before, (stream @ after.T).std(0)
    q, k, v = (steps @ reads[side] for side in "qkv")
    said = (names["feature"] + " " + names["class"]).str.strip().tolist()
    about = (
        "The largest changes of an attention score, when the query's stream moves along one "
        "direction and the source's along another, each by its standard deviation."
    )
    yield Panel("QK", about, _largest(q @ _bilinear(seen[0]) @ k.T, said, "query", "source"))
    about = (
        "The largest moves of what it writes along one direction, when the stream of the token "
        "that it attends to moves along another; both in standard deviations."
    )
    yield Panel("OV", about, _largest(v @ output @ after.T / sizes, said, "source", "written"))


def _output(each: Seen) -> Float[Tensor, "d_head d"]:
    """From the head's output to the stream. A norm on the way is held at one token's scale."""
    run = each.run
    z = run.z[each.batch.mask]
    usual = z[z.flatten(1).norm(dim=1).argsort()[len(z) // 2]]
    identity = torch.eye(run.stream.shape[2]).to(run.stream)
    return within.before_output(run.block, run.head, usual[None], identity[None])[0]


def _bilinear(each: Seen) -> Float[Tensor, "d_head d_head"]:
    """How a score depends on a query and a key together, averaged over where the head attends.

    It is measured, as with rotary embeddings it differs with the distance.
    """
    run, weights = each.run, each.pattern / each.pattern.sum().clamp(min=1e-30)
    with torch.enable_grad(), OrdinaryTensors():
        to_q, to_k = (torch.zeros_like(run.vectors["q"][0, 0], requires_grad=True) for _ in "qk")
        total = run.weighed(weights, run.vectors["q"] + to_q, run.vectors["k"] + to_k).sum()
        (slope,) = torch.autograd.grad(total, to_q, create_graph=True)
        return torch.stack([torch.autograd.grad(x, to_k, retain_graph=True)[0] for x in slope])


def _largest(matrix: Tensor, names: list[str], rows: str, columns: str) -> pd.DataFrame:
    index = pd.MultiIndex.from_product([names, names], names=[rows, columns])
    table = pd.Series(matrix.flatten().cpu().numpy(), index, name="value")
    return table.sort_values(key=abs, ascending=False)[:_LISTED].reset_index()
