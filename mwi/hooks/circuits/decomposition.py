"""The residual stream is a sum, so whatever is read linearly from it splits among its writers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs, results, stats
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.circuits.graph import engine_of
from mwi.hooks.circuits.head_inputs import HeadRun
from mwi.hooks.circuits.within import split
from mwi.hooks.circuits.writers import Writers
from mwi.hooks.core import capture, edits
from mwi.hooks.core.usual_metrics import Answers, tokens_of
from mwi.hooks.engine.block import precise
from mwi.hooks.engine.transformer import checked
from mwi.hooks.probes.probe import Choice, Probe, indices
from mwi.inputs import positions, prompts
from mwi.inputs.batches import Batch, batches, with_progress
from mwi.inputs.positions import Positions
from mwi.results import Panel, Result

Reader = Callable[
    [Tensor, Batch, Tensor], tuple[Float[Tensor, "#n d feature"], Float[Tensor, "#n feature"]]
]
"""From the stream at some tokens of a batch, and their mask, to weights and a constant for each."""
_MOST_DRAWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition(Result):
    """Each component's direct share of a number read from the stream. `decompose` returns it.

    Attributes:
        components: `"input"`, the heads and the MLPs, named as in a circuit, and last `"constant"`,
            which gathers the biases that belong to none of them. With `within` they are that
            component's parts, such as `"pos 3"` or `"m5.n17"`.
        by_game: Each one's share in each game, as a tensor `[game, component]`. With several of a
            probe's features it is `[game, component, feature]`.
        total: The whole that the shares sum to, with the same axes but for the components'.
        features: The names of those features, if there are several.

    Examples:
        >>> parts = mwi.decompose(mwi.load("classic-6x6"), "c2 b2", token="b3")
        >>> parts.components[:3], parts.by_game.shape
        (['input', 'a0.h0', 'a0.h1'], torch.Size([1, 74]))

    Guide: [decomposing](components.md#decomposing).
    """

    components: list[str]
    by_game: Float[Tensor, "game component *feature"]
    total: Float[Tensor, "game *feature"]
    features: tuple[str, ...]

    @cached_property
    def df(self) -> pd.DataFrame:
        """A row for each `component`, and for each `feature` if there are several."""
        axes = {"component": self.components} | (
            {"feature": [*self.features]} if self.features else {}
        )
        return stats.plain_means(self.by_game.flatten(1).numpy(), axes)

    @property
    def caption(self) -> str:
        whole = "" if self.features else f" They sum to {self.total.mean():.4g}."
        return (
            "What each component writes directly into the number, averaged over games; the ten "
            f"largest are shown.{whole} Effects through later components are counted as theirs."
        )

    def _figure(self) -> Panel:
        table = self.df[self.df["component"].str.fullmatch(r"a\d+\.h\d+|m\d+")]
        if table.empty:  # the parts of one component
            sizes = self.df["value"].abs().groupby(self.df["component"]).sum()
            table = self.df[self.df["component"].isin(sizes.nlargest(_MOST_DRAWN).index)]
            about = "The largest parts."
            if self.features:
                return results.by_feature("figure", about, table, by="component", title="share")
            table = table.assign(arm="share")
            return results.bars("figure", about, table, x="component", by="arm", y="share")
        layer = table["component"].str.extract(r"(\d+)")[0]
        is_mlp = table["component"].str.startswith("m")
        if not self.features:
            part = table["component"].str.partition(".")[2].mask(is_mlp, "MLP")
            table = table.assign(layer=layer.astype(int), part=part)
            return results.grid("figure", "Each head and MLP.", table, x="part", title="share")
        part = np.where(is_mlp, "MLP ", "attention ") + layer
        summed = table.assign(part=part).groupby(["part", "feature"], sort=False)["value"].sum()
        return results.by_feature(
            "figure",
            "Each layer's heads together, and its MLP.",
            summed.reset_index(),
            by="part",
            title="share",
        )

    def _summary(self) -> pd.DataFrame:
        return self.df.sort_values("value", key=abs, ascending=False).head(10)


@tool
def decompose(
    model: Hookable,
    games: inputs.Games,
    *,
    direction: Tensor | ArrayLike | None = None,
    token: Answers | None = None,
    against: Answers | str | None = None,
    probe: Probe | None = None,
    feature: Choice | None = None,
    to: str | int | None = None,
    layer: int | None = None,
    pos: Positions = -1,
    site: str = "resid_post",
    head: int | None = None,
    source: Positions = None,
    within: str | None = None,
) -> Decomposition:
    """Split a direction's component, a logit or a probe's score among the heads and the MLPs.

    The residual stream is the sum of what they all write, so the parts sum to the whole. For a
    logit this is called direct logit attribution, and the last norm's scale is held as it was. Give
    one of `direction`, `token`, `probe` and `source`.

    Args:
        model: A pre-norm transformer with the usual sites.
        games: Games or prompts, in any form that `prompts` takes.
        direction: A vector `[d]`, or one for each game. Its dot product with the stream is split.
        token: A token whose logit is split, as a word or a number, or one for each game.
        against: Another token, or another of the probe's classes, whose score is subtracted.
        probe: A linear or logistic probe at `resid_post`, whose score for the class `to` is split.
        feature: One of the probe's features, such as a square, or several. The default is all.
        to: The probe's class, unless it reads numbers.
        layer: The stream is read after this layer. The default is the last, which a logit needs.
        pos: The [positions](hooks.md#positions) to average over in each game. The default is its
            last.
        site: `"q"`, `"k"` or `"v"` reads that input of the `head` in `layer`, in place of the
            stream. A `direction` is then of the head's own width.
        head: The head whose input is read.
        source: At `"q"` or `"k"`, one position in each game. The head's attention score from `pos`
            to there is split among the components that feed its query, or its key.
        within: One component, whose share is split further: a head's, such as `"a6.h0"`, by the
            source token that it comes from, and an MLP's, such as `"m5"`, by neuron.

    Returns:
        A `Decomposition`.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> parts = mwi.decompose(model, "c2 b2", probe=probe, to="mine", against="yours", layer=5)
        >>> torch.allclose(parts.by_game.sum(1), parts.total, atol=1e-4)
        True
        >>> boards = parts.plot()

    Guide: [decomposing](components.md#decomposing).
    """
    require_one_of(site, ("resid_post", *"qkv"), "site")
    if sum(given is not None for given in (direction, token, probe, source)) != 1:
        raise ValueError("give one of direction=, token= and probe=, or at a head source=")
    if site == "resid_post" and (head is not None or source is not None):
        raise ValueError("head= and source= go with site='q', 'k' or 'v'")
    if site != "resid_post" and (None in (layer, head) or token is not None or probe is not None):
        raise ValueError(f"site={site!r} takes layer= and head=, and direction= or source=")
    if (probe is None and (feature, to) != (None, None)) or (
        token is None and probe is None and against is not None
    ):
        raise ValueError("feature= and to= go with a probe, and against= with a probe or a token")
    text, streams = prompts.whole(model, games), sites.resolve(model, "resid_post")
    if layer is None and probe is not None and len(probe._layers) == 1:
        layer = probe._layers[0]
    last = len(streams) - 1 if layer is None else sites.index(layer, len(streams), "layer")
    if not (chosen := positions.in_text(pos, text)).any(1).all():
        raise ValueError(f"pos chooses no token of game {chosen.any(1).byte().argmin()}")
    features: tuple[str, ...] = ()
    point, n_layers = streams[last], last + 1
    if head is not None:
        point, n_layers = sites.locate(model, "resid_pre", last), last
        reader, chosen = _of_head(model, text, point, head, site, direction, chosen, source)
    elif probe is not None:
        reader, features = _of_probe(model, probe, last, feature, to, against)
    elif token is None:
        reader = _of_direction(direction, len(text))
    elif last < len(streams) - 1:
        raise ValueError(
            "a logit is read after the last layer; leave out layer=, or use logit_lens"
        )
    else:
        reader = _of_logit(model, text, token, against)

    writers = Writers(model, point, n_layers)
    names, parts, totals = writers.names, [], []
    if within is not None:
        require_one_of(within, names[1:-1], "earlier head or MLP")
    for batch in with_progress(batches(model, text), "decomposing"):
        at = batch.packed(chosen[batch.rows])
        games_of = at.nonzero()[:, 0]
        stream, written = writers.read(batch, at)
        weights, constant = reader(stream, batch, at)
        shares = torch.cat([each @ weights for each in written], 1)
        shares[:, -1] += constant
        whole = (stream[:, None] @ weights)[:, 0] + constant
        if within is not None:
            whole = shares[:, writers.names.index(within)]
            names, shares = split(model, within, batch, at, weights)
            names, rest = [*names, "constant"], whole - shares.sum(1)
            shares = torch.cat([shares, rest[:, None]], 1)
        mean = (torch.eye(len(at))[:, games_of] / at.sum(1, keepdim=True)).double()
        parts.append(torch.einsum("gn,ncf->gcf", mean, shares.cpu().double()))
        totals.append(mean @ whole.cpu().double())
    by_game, total = torch.cat(parts), torch.cat(totals)
    if not features:
        by_game, total = by_game[..., 0], total[..., 0]
    return Decomposition(names, by_game, total, features)


def _of_direction(direction: Any, n_games: int) -> Reader:
    vectors = torch.atleast_2d(edits.finite(direction, "the direction").detach())
    positions.require_one_each(len(vectors), n_games, "directions")

    def reader(stream: Tensor, batch: Batch, at: Tensor) -> tuple[Tensor, Tensor]:
        games = batch.rows[at.nonzero()[:, 0]]
        if vectors.shape[1:] != stream.shape[1:]:
            raise ValueError(
                f"the direction has shape {[*vectors.shape]}, for a width of {stream.shape[1]}"
            )
        return vectors[games % len(vectors), :, None].to(stream), stream.new_zeros(1, 1)

    return reader


def _of_head(
    model: Hookable,
    text: prompts.Prompts,
    point: Point,
    head: int,
    side: str,
    direction: Any,
    queries: Tensor,
    source: Positions,
) -> tuple[Reader, Tensor]:
    """With the tokens at which it reads: for a score's key, those are the sources."""
    engine = engine_of(model, text, "reading at a head")
    head, sources = sites.index(head, engine.anatomy.n_heads, "head"), queries
    if source is not None:
        sources = positions.in_text(source, text)
        if side == "v" or (queries.sum(1) != 1).any() or (sources.sum(1) != 1).any():
            raise ValueError("a score is read at 'q' or 'k', from one pos to one source a game")
    given = _of_direction(direction, len(text)) if source is None else None

    def reader(_: Tensor, batch: Batch, at: Tensor) -> tuple[Tensor, Tensor]:
        (stream,) = capture.record(model, batch, [point], whole=False)
        run = HeadRun(engine, point.layer or 0, head, stream)
        if given:
            pull = torch.zeros_like(run.vectors[side])
            pull[at] = given(pull[at], batch, at)[0][..., 0]
        else:
            ends = [batch.packed(each[batch.rows]).to(run.pattern) for each in (queries, sources)]
            pair = ends[0][:, :, None] * ends[1][:, None]
            if not run.weighed(pair, run.vectors["q"], run.vectors["k"]).isfinite().all():
                raise ValueError("the head cannot attend from pos to source, which is masked")
            pull = run.pulls(pair)[side]
        weights, constant = run.in_stream(side, pull)
        return weights[at][..., None], constant[at][:, None]

    return reader, sources if side == "k" else queries


def _of_probe(
    model: Hookable, probe: Probe, layer: int, feature: Choice | None, to: Any, against: Any
) -> tuple[Reader, tuple[str, ...]]:
    if probe.hidden_weight is not None or "resid_post" not in (
        probe.site,
        Point.named(probe.site).kind,
    ):
        raise ValueError(f"{probe} is not linear in the stream; fit a linear one at resid_post")
    probe._check(model)
    n_features, layer = len(probe._seen), probe._place(layer)
    wanted = range(n_features) if feature is None else feature
    # A class that a feature never takes still has a score, so the classes are looked up apart.
    chosen = indices(
        wanted, names := probe.features or tuple(map(str, range(n_features))), "feature"
    )
    rows = torch.cat([probe.weight[layer], probe.bias[layer][None]]).reshape(
        -1, *probe._seen.shape
    )[:, chosen]
    if probe.predicts == "numbers":
        rows = rows[..., 0]
    elif to is None:
        raise ValueError(f"name the probe's class, such as to={(probe.names or (0,))[0]!r}")
    else:
        classes = probe.names or tuple(map(str, range(rows.shape[2])))
        first, *second = (
            rows[..., int(indices(c, classes, "class"))] for c in (to, against) if c is not None
        )
        rows = first - sum(second)
    several = tuple(names[index] for index in chosen) if len(chosen) > 1 else ()
    return lambda stream, *_: (rows[None, :-1].to(stream), rows[-1:].to(stream)), several


def _of_logit(model: Hookable, text: prompts.Prompts, token: Answers, against: Any) -> Reader:
    anatomy = checked(model, Batch.of(text, [0]).tokens, "splitting a logit").anatomy
    answers = [tokens_of(model, each) for each in (token, against) if each is not None]
    for each in answers:
        positions.require_one_each(len(each), len(text), "tokens")
    unembedding, norm, cap = anatomy.unembedding, anatomy.final_norm, anatomy.cap
    assert unembedding is not None

    def of_token(stream: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        column = precise(unembedding.matrix[:, tokens].T)
        constant = precise(unembedding.bias[tokens])
        if norm is not None:
            constant = constant + column @ norm.measured.bias
            column = norm.measured.reading(column) * norm.measured.factor(stream)
        if cap:  # it is held as the gain that it had, as the norm's scale is
            share = (torch.linalg.vecdot(column, stream) + constant) / cap
            gain = torch.where(share == 0, 1, share.tanh() / share)
            column, constant = column * gain[:, None], constant * gain
        return column[..., None], constant[:, None]

    def reader(stream: Tensor, batch: Batch, at: Tensor) -> tuple[Tensor, Tensor]:
        games = batch.rows[at.nonzero()[:, 0]]
        first, *second = (of_token(stream, each[games % len(each)]) for each in answers)
        return first[0] - sum(x[0] for x in second), first[1] - sum(x[1] for x in second)

    return reader
