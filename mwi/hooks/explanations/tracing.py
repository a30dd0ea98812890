"""The attribution graph of one prediction (Ameisen et al., 2025; Arora et al., 2026)."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs, stats
from mwi.cleanup import tool
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.parts import close
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.circuits.graph import engine_of
from mwi.hooks.circuits.patching import ablate
from mwi.hooks.core.dictionaries import Dictionary
from mwi.hooks.core.gradients import OrdinaryTensors
from mwi.hooks.core.units import live_tokens, to_logits, unit_weights, units_by_layer, whose
from mwi.hooks.core.usual_metrics import Answers, set_or_tokens, tokens_of
from mwi.hooks.engine.block import precise
from mwi.hooks.explanations.linear_run import LinearRun
from mwi.hooks.explanations.rules import Rules
from mwi.inputs import positions, prompts, tokenizing
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts
from mwi.results import Panel, Result

_ZEROED, _CONTROLS, _DRAWN = (1, 3, 10, 30), 5, 36
_MOST_TOKENS, _MOST_KEPT, _MOST_MEASURED, _OTHER_NODES = 256, 200, 10_000, 4
_UNIT = ["layer", "pos", "unit"]


@dataclass(frozen=True, eq=False, repr=False)
class Trace(Result):
    """The graph of one prediction, from tokens through units to a logit. `trace` returns it.

    Attributes:
        df: Every neuron, or every active latent, at every position, the best first. A unit has a
            `layer`, a `pos`, its number `unit` and its `activation`. Its `score` estimates how much
            of the lead flows through it. Those with the largest scores also have an `effect`, which
            is how much is really lost when one alone is zeroed, and are ranked by that. `ablate`
            takes these rows as `neurons`.
        nodes: What is kept of that to be read: the logit, the units that matter most, and the
            largest tokens and errors. `about` is a unit's rule, or the tokens that it moves.
        edges: The direct links among those nodes. `weight` is what the `source` adds to the
            `target`'s activation, and `score` is how much of the lead flows that way.
        ablation: The share of the lead that the model really loses when the `top` units of `df`
            are zeroed, beside as many random active units; and the `lead` that is left. A token
            that does not lead has no share.
        lead: The token's logit, less that of the tokens that it is held against.

    Examples:
        >>> graph = mwi.trace(mwi.load("classic-6x6"), "c2 b2", token="b3", against="a1")
        >>> graph.df.columns.tolist()
        ['layer', 'pos', 'unit', 'activation', 'score', 'effect']
        >>> figure = graph.plot()

    Guide: [one prediction](explanations.md#one-prediction).
    """

    df: pd.DataFrame
    nodes: pd.DataFrame
    edges: pd.DataFrame
    ablation: pd.DataFrame
    lead: float

    @property
    def caption(self) -> str:
        lost = self.ablation[self.ablation["top"] == min(10, self.ablation["top"].max())]
        text = (
            f"{self.nodes['node'].iloc[0]} leads by {self.lead:.3g}. A score is a linear estimate "
            "of how much of that flows through a node, and an effect is measured."
        )
        if lost.empty:
            return text
        own, random = lost["lead"]
        return (
            f"{text} Zeroing the top {lost['top'].iloc[0]} units really leaves {own:.3g}, and "
            f"zeroing as many random ones leaves {random:.3g}."
        )

    def _figure(self) -> Panel:
        table = stats.stack({"node": self.nodes, "edge": self.edges}, "part")
        return Panel("figure", self.caption, table, "attribution_graph", {"most_edges": _DRAWN})

    def _summary(self) -> pd.DataFrame:
        return self.nodes[["node", "score", "effect", "about"]]


@tool
def trace(
    model: Hookable,
    game: inputs.Games,
    *,
    token: str | int | None = None,
    against: Answers | None = None,
    pos: int = -1,
    dictionaries: Any = None,
    rules: Rules | Iterable[Rules] = (),
    top: int = 12,
    measure: int = 64,
    seed: int = 0,
) -> Trace:
    """Explain one prediction as an attribution graph, from tokens through neurons to a logit.

    The model is made linear around this input, by holding its attention patterns, the scales of its
    norms and the gains of its neurons. So the graph shows what is passed on, and not why a head
    looks where it does; `explain_head` shows that. The units that come out on top are then
    zeroed in the real model, to measure them.

    Args:
        model: A transformer of a [known family](models.md#what-works-where), with no hook on it.
        game: One game or prompt of up to 256 tokens, in any form that `prompts` takes.
        token: The next token to explain, as a word or a number. The default is the likeliest.
        against: One token, several or a mask `[vocab]`, whose mean logit is subtracted. The
            default is all the others, but for any that never occur in the model's world.
        pos: The position at which the prediction is made. The default is the last.
        dictionaries: A dict from layers to transcoders or sparse autoencoders, or a list of ones
            that name their own sites. Their latents are then the nodes, in place of the neurons.
        rules: What `explain_neurons` returned for some layers, so that a node can show its rule.
        top: How many units to keep in the graph.
        measure: How many units, those with the largest scores, to zero one at a time. A linear
            estimate understates a neuron that works by holding another one off.
        seed: Of the random units that are zeroed as a control.

    Returns:
        A `Trace`.

    Examples:
        >>> model = mwi.load("classic-6x6")
        >>> graph = mwi.trace(model, "c2 b2", token="b3", against=["a1", "f6"])
        >>> metric = mwi.logit_difference(model, "b3", "a1")
        >>> options = {"kind": "zero", "neurons": graph.df.head(10), "together": True}
        >>> mwi.ablate(model, "c2 b2", metric, **options).df["change"].item() < -5
        True

    Guide: [one prediction](explanations.md#one-prediction).
    """
    if not isinstance(top, int) or not 1 <= top <= _MOST_KEPT:
        raise ValueError(f"top is {top!r}; it must be a whole number from 1 to {_MOST_KEPT}")
    if not isinstance(measure, int) or not 0 <= measure <= _MOST_MEASURED:
        raise ValueError(
            f"measure is {measure!r}; give a whole number from 0 to {_MOST_MEASURED:,}"
        )
    engine = engine_of(model, text := _up_to(model, game, pos), "a graph")
    units, batch = units_by_layer(model, dictionaries), Batch.longest(text)
    known = {each.site: each for each in ([rules] if isinstance(rules, Rules) else rules)}
    for point in units.values():
        if point.name in known and known[point.name]._whose != whose(model, point):
            raise ValueError(f"the rules for {point.name} are another model's or dictionary's")
    logits, live = precise(batch.run(model)[0, -1]), live_tokens(model)
    chosen, weights = _lead_of(model, logits, token, against, live)
    with torch.enable_grad(), OrdinaryTensors():
        run = LinearRun(engine, batch.tokens.to(inputs.device(model)), units)
        if not close(run.logits.detach().to(engine.anatomy.like), logits.to(engine.anatomy.like)):
            raise ValueError("this model computes something that is not in mwi's graph of it")
        slopes = run.whole(lead := run.logits @ weights)
        table = pd.concat([*_scored(run, slopes)], ignore_index=True)
        if not np.isfinite(table["score"]).all():
            raise ValueError("the model's gradient is NaN or infinite; use it in float32")
    table["effect"] = _effects(model, text, units, table, weights, measure)
    table["worth"] = table["effect"].fillna(table["score"])
    names = tokenizing.names(model, [*batch.tokens[0].tolist(), chosen])
    kept = _pruned(table, top, names)
    with torch.enable_grad(), OrdinaryTensors():
        edges = _edges(run, slopes, lead, kept, output := f"logit of {names[-1]!r}")

    def about(unit: Any) -> str:
        if (point := units[unit.layer]).name in known:
            return known[point.name]._about(unit.unit)
        return moved_by(model, point, unit, live.numpy(), partial(tokenizing.names, model))

    kept["about"] = [about(row) if row.is_unit else "" for row in kept.itertuples()]
    value = float(logits @ weights)
    first = {"node": output, "kind": "logit", "pos": batch.width - 1, "score": value, "about": ""}
    nodes = pd.concat(
        [pd.DataFrame([first]), kept.sort_values(["group", "worth"], ascending=False)]
    )
    nodes = nodes[["node", "kind", *_UNIT, "activation", "score", "effect", "about"]]
    nodes = nodes.astype({"layer": "Int64", "unit": "Int64"}).reset_index(drop=True)
    nodes.loc[nodes["kind"] == "token", "layer"] = pd.NA
    nodes.loc[nodes["kind"].isin(["token", "error"]), ["unit", "activation"]] = pd.NA
    table = table[table["is_unit"]].sort_values("worth", ascending=False, kind="stable")
    table = table[[*_UNIT, "activation", "score", "effect"]].reset_index(drop=True)
    return Trace(table, nodes, edges, _ablation(model, batch, units, table, weights, seed), value)


def _lead_of(
    model: Hookable, logits: Float[Tensor, " vocab"], token: Any, against: Any, live: Tensor
) -> tuple[int, Float[Tensor, " vocab"]]:
    """The token, and the weights on the logits whose sum is its lead."""
    wanted = logits.argmax(0, True) if token is None else tokens_of(model, token)
    if len(wanted) != 1:
        raise ValueError(f"a graph explains one token, and token= names {len(wanted)}")
    own = torch.arange(len(logits), device=logits.device) == int(wanted)
    named = live[live != int(wanted)] if against is None else set_or_tokens(model, against)
    named = named.flatten().nonzero()[:, 0] if named.dtype == torch.bool else named
    others = torch.zeros_like(own).index_fill(0, named.to(own.device), True)
    if (others & own).any():
        raise ValueError("against= holds the token itself; name only other tokens")
    return int(wanted), own.to(logits) - others / others.sum()


def _with_zeroed(
    model: Hookable, batch: Batch, units: Mapping[int, Point], chosen: pd.DataFrame
) -> Float[Tensor, "game pos vocab"]:
    """The logits, with the units that a table names by `layer`, `pos` and `unit` all zeroed."""

    def zeroing(rows: pd.DataFrame) -> Any:
        def hook(acts: Tensor) -> Tensor:
            new = acts.clone()
            new[:, rows["pos"].tolist(), rows["unit"].tolist()] = 0
            return new

        return hook

    with hooked(model, {units[layer]: zeroing(rows) for layer, rows in chosen.groupby("layer")}):
        return precise(batch.run(model))


def _up_to(model: Hookable, game: inputs.Games, pos: int) -> Prompts:
    if len(text := prompts.fitted(model, game)) != 1:
        raise ValueError(f"a graph is of one game, and these are {len(text)}; pass games[0]")
    if (chosen := positions.in_text(pos, text)).sum() != 1:
        raise ValueError(f"pos chooses {int(chosen.sum())} tokens; a graph is of one prediction")
    kept = text.mask & (chosen.flip(1).cumsum(1).flip(1) > 0)
    if (n := int(kept.sum())) > _MOST_TOKENS:
        raise ValueError(f"the game has {n} tokens, and a graph takes at most {_MOST_TOKENS}")
    return Prompts(text.tokens[kept][None], kept[kept][None], model)


def _scored(run: LinearRun, slopes: list[Tensor]) -> Iterator[pd.DataFrame]:
    for group, (nodes, slope) in enumerate(zip(run.nodes, slopes, strict=True)):
        scores, is_unit = nodes.summed(slope).cpu(), nodes.computed is not None
        acts = precise(nodes.leaf[0].detach()).cpu() if is_unit else torch.ones_like(scores)
        at = ((acts != 0) | (nodes.kind != "latent")).nonzero(as_tuple=True)
        columns = {"pos": at[0], "unit": at[1], "activation": acts[at], "score": scores[at]}
        yield pd.DataFrame({name: x.numpy() for name, x in columns.items()}).assign(
            group=group, layer=nodes.layer, kind=nodes.kind, is_unit=is_unit
        )


def _effects(
    model: Hookable,
    text: Prompts,
    units: Mapping[int, Point],
    table: pd.DataFrame,
    weights: Tensor,
    n: int,
) -> pd.Series:
    chosen = table.loc[table["score"][table["is_unit"]].abs().nlargest(n).index, _UNIT]
    if chosen.empty:
        return pd.Series(dtype=float)
    given = {i: point.via.given for i, point in units.items() if isinstance(point.via, Dictionary)}
    options: Any = {"kind": "zero", "neurons": chosen, "dictionary": given or None}
    found = ablate(model, text, lambda logits: logits[:, -1] @ weights, **options)
    return pd.Series(found.before - found.by_game[0].numpy(), chosen.index)


def _pruned(table: pd.DataFrame, top: int, tokens: list[str]) -> pd.DataFrame:
    sizes = table["worth"].abs()[table["worth"] != 0]
    largest = [
        own.nlargest(_OTHER_NODES if kind in ("token", "error") else top).index
        for kind, own in sizes.groupby(table["kind"])
    ]
    kept = table.loc[[index for some in largest for index in some]]
    words = {"token": "token", "error": "error {layer}"}
    return kept.assign(
        node=[
            words.get(row["kind"], "{kind} {layer}.{unit}").format_map(row)
            + f" at {row['pos']} {tokens[row['pos']]!r}"
            for row in kept.to_dict("records")
        ]
    )


def _edges(
    run: LinearRun, slopes: list[Tensor], lead: Tensor, kept: pd.DataFrame, output: str
) -> pd.DataFrame:
    targets, rows = [(output, lead, 1.0)], []
    for row in kept[kept["is_unit"]].itertuples():
        computed, at = run.nodes[row.group].computed, (0, row.pos, row.unit)
        assert computed is not None
        targets.append((row.node, computed[at], float(slopes[row.group][at])))
    for target, value, slope in targets:
        added = [nodes.summed(x) for nodes, x in zip(run.nodes, run.direct(value), strict=True)]
        for source in kept.itertuples():
            if weight := float(added[source.group][source.pos, source.unit]):
                rows.append((source.node, target, weight, weight * slope))
    table = pd.DataFrame(rows, columns=["source", "target", "weight", "score"])
    return table.sort_values("score", key=abs, ascending=False, ignore_index=True)


def moved_by(
    model: Hookable, point: Point, unit: Any, among: Any, names: Callable[[list[int]], list[str]]
) -> str:
    """What a row of `Trace.df` does directly to the logits `among` these."""
    written = unit_weights(model, point, unit.unit)[1]
    if written is None or (added := to_logits(model, written)) is None:
        return ""
    order = among[np.argsort(-unit.activation * added.detach().numpy()[among])].tolist()
    ends = (", ".join(map(repr, names(end))) for end in (order[:2], order[:-3:-1]))
    return "raises {}; lowers {}".format(*ends)


def _ablation(
    model: Hookable,
    batch: Batch,
    units: Mapping[int, Point],
    table: pd.DataFrame,
    weights: Tensor,
    seed: int,
) -> pd.DataFrame:
    """The random units are active ones at the same layers and positions."""
    rng, active = np.random.default_rng(seed), table[table["activation"] != 0]
    places = active.groupby(["layer", "pos"]).indices

    def lead(chosen: pd.DataFrame) -> float:
        return float(_with_zeroed(model, batch, units, chosen)[0, -1] @ weights)

    def like(chosen: pd.DataFrame) -> pd.DataFrame:
        counts = chosen.groupby(["layer", "pos"]).size().items()
        return active.iloc[
            np.hstack([rng.choice(places[at], n, replace=False) for at, n in counts])
        ]

    before, rows = lead(table[:0]), []
    for n in (n for n in _ZEROED if n <= len(active)):
        random = [lead(like(active[:n])) for _ in range(_CONTROLS)]
        for arm, left in {"top units": [lead(active[:n])], "random units": random}.items():
            lost = 1 - np.array(left) / (before if before > 0 else np.nan)
            rows.append((n, arm, *stats.ratio(lost, np.ones(1)), np.mean(left)))
    return pd.DataFrame(rows, columns=["top", "arm", "value", "low", "high", "lead"])
