"""Activation patching and ablation, over every cell of a site."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.circuits import sweeps
from mwi.hooks.circuits.attribution import attribute
from mwi.hooks.circuits.effects import Effects
from mwi.hooks.circuits.pairs import Pairs
from mwi.hooks.circuits.sweep_grid import Grid, Where
from mwi.hooks.circuits.sweeps import Run, Sources, run_for, sweep
from mwi.hooks.core import capture
from mwi.hooks.core.metrics import Metric, MetricFunction
from mwi.inputs import prompts, splits
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts

Units: TypeAlias = Sequence[int] | Sequence[tuple[int, ...]] | pd.DataFrame
_METHODS = {"exact": sweep, "attribution": attribute}
_ABLATIONS = ("zero", "mean", "resample")


@tool
def patch(
    model: Hookable,
    clean: inputs.Games,
    corrupt: inputs.Games,
    metric: MetricFunction,
    *,
    over: str = "head",
    by_pos: bool | None = None,
    layers: Iterable[int] | None = None,
    direction: str = "denoise",
    method: str = "exact",
    pos: Where = None,
    heads: Sequence[int] | Sequence[tuple[int, int]] | None = None,
    neurons: Units | None = None,
    site: str | None = None,
    dictionary: Any = None,
    together: bool = False,
) -> Effects:
    """Activation patching: measure how much each component of a model matters to `metric`.

    It runs the model on `corrupt`, replaces one component's activation with its value on `clean`,
    and records the metric. That is repeated for every *cell*: by default, each head of each layer.

    Args:
        model: Any model that mwi's tools take.
        clean: Games or prompts on which the model does the thing of interest, in any form that
            `prompts` takes.
        corrupt: A partner for each, on which it does not. It may differ in length if `pos` names
            positions that both have.
        metric: A function from logits `[game, pos, vocab]` to a number, or better to one for each
            game, which gives intervals. `logits[:, -1]` is each game's own last position.
        over: What to patch in turn: `"head"`, `"neuron"`, `"attn"`, `"mlp"`, `"resid"`, `"embed"`,
            or any [site](hooks.md#sites).
        by_pos: Patch each position separately. By default that is done where there are no heads or
            neurons and `pos` is not given.
        layers: The layers to patch. The default is all of them.
        direction: `"denoise"` is as above. `"noise"` puts corrupt activations into the clean run.
        method: `"exact"` runs the model for every cell. `"attribution"` estimates all of them from
            one backward pass, which is much quicker and only right to first order.
        pos: Patch only at these [positions](hooks.md#positions). A dict of names and positions,
            such as `{"end": text.last()}`, gives a cell for each name.
        heads: The heads to patch in every layer, or `(layer, head)` pairs. Each is its own cell.
        neurons: The neurons to patch in every layer; or `(layer, neuron)` pairs, or a table with
            the columns `layer`, `unit` and perhaps `pos`, as `trace` and `explain_neurons` give.
        site: The site whose heads or neurons are meant, such as `"q"`, in place of their outputs.
        dictionary: A sparse autoencoder or a transcoder, or a dict of them by layer. Its latents
            then stand for the neurons, and what it does not rebuild is left as it is.
        together: Patch all the cells in one run, and not each in turn.

    Returns:
        `Effects`, whose `values` has the axes `[layer, pos, head]`, or those of them that are
        swept.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> metric = mwi.logit_difference(model, "b3", "e3")
        >>> mwi.patch(model, clean, corrupt, metric).values.shape  # layer, head
        torch.Size([8, 8])
        >>> mwi.patch(model, clean, corrupt, metric, over="embed").df["share"].round(3).tolist()
        [0.0, 1.0]

    Guide: [patching](patching.md).
    """
    measure = _method(method, together)
    pairs = Pairs.of(model, clean, corrupt, direction, pos)
    grid = Grid.of(
        model,
        pairs.text,
        over,
        site=site,
        by_pos=by_pos,
        layers=layers,
        pos=pos,
        heads=heads,
        neurons=neurons,
        dictionary=dictionary,
    )
    run = run_for(Metric(model, pairs.text, metric), grid)
    return measure(run, Sources.of(model, pairs, metric))


@tool
def ablate(
    model: Hookable,
    games: inputs.Games,
    metric: MetricFunction,
    *,
    kind: str = "mean",
    over: str = "head",
    by_pos: bool | None = None,
    layers: Iterable[int] | None = None,
    method: str = "exact",
    reference: inputs.Games | None = None,
    seed: int = 0,
    pos: Where = None,
    heads: Sequence[int] | Sequence[tuple[int, int]] | None = None,
    neurons: Units | None = None,
    site: str | None = None,
    dictionary: Any = None,
    together: bool = False,
) -> Effects:
    """Ablation: take away components of a model, in turn or together, and record `metric`.

    Args:
        model: Any model that mwi's tools take.
        games: Games or prompts, in any form that `prompts` takes.
        metric: A function from logits to a number for each game, as for `patch`.
        kind: What stands in for the component: `"zero"`; its `"mean"` over games at the same
            position; or, with `"resample"`, its value in another game that is at least as long.
        over: What to ablate in turn, as for `patch`.
        by_pos: Ablate each position separately, as for `patch`.
        layers: The layers to ablate. The default is all of them.
        method: `"exact"`, or `"attribution"` for a first-order estimate.
        reference: The games that give the mean or the other game. The default is `games`.
        seed: Of the other games that `"resample"` draws.
        pos: Ablate only at these [positions](hooks.md#positions), or at each of a dict of them.
        heads: The heads to ablate in every layer, or `(layer, head)` pairs. Each is its own cell.
        neurons: The neurons to ablate, in any form that `patch` takes.
        site: The site whose heads or neurons are meant, in place of their outputs.
        dictionary: One whose latents stand for the neurons, as for `patch`.
        together: Ablate all the cells in one run, and not each in turn.

    Returns:
        `Effects`, laid out as those of `patch`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), ["c2 b2", "c2 d2"]
        >>> metric = mwi.kl_divergence(model, games)
        >>> mwi.ablate(model, games, metric, heads=[(5, 3), (6, 0)]).df["head"].tolist()
        [3, 0]

    Guide: [ablation](patching.md#ablation).
    """
    require_one_of(kind, _ABLATIONS, "kind of ablation")
    measure = _method(method, together)
    text = prompts.whole(model, games)
    pool = (text if reference is None else prompts.fitted(model, reference))._right_padded()
    grid = Grid.of(
        model,
        text,
        over,
        site=site,
        by_pos=by_pos,
        layers=layers,
        pos=pos,
        heads=heads,
        neurons=neurons,
        dictionary=dictionary,
    )
    if kind == "zero":
        sources = Sources(fixed=lambda points, _: [torch.zeros(())] * len(points))
    elif kind == "mean":
        _require_others(text, pool, grid)
        sources = _means(model, pool, grid.points)
    else:
        sources = Sources(_resampled(text, pool, seed))
    return measure(run_for(Metric(model, text, metric), grid), sources)


def _method(name: str, together: bool) -> Callable[[Run, Sources], Effects]:
    require_one_of(name, _METHODS, "method")
    if together and name != "exact":
        raise ValueError("together=True takes one run, so it needs no estimate; leave out method=")
    return sweeps.together if together else _METHODS[name]


def _require_others(text: Prompts, pool: Prompts, grid: Grid) -> None:
    """Where no other game reaches, the mean would be a game's own value and ablate nothing."""
    whole, (own, theirs) = Batch.of(text, torch.arange(len(text))), splits.copies_among(text, pool)
    edited = torch.stack([whole.mask if (at := s.of(whole)) is None else at for s in grid.spans])
    reach = (edited.any(0) * torch.arange(1, whole.width + 1)).amax(1).numpy()
    lengths = pool._lengths.numpy()
    longest = theirs[lengths.argmax()]
    others = np.where(own == longest, lengths[theirs != longest].max(initial=0), lengths.max())
    if (short := reach > others).any():
        game = int(short.argmax())
        raise ValueError(
            f"no other game reaches position {reach[game] - 1} of game {game}, so there is no mean "
            "to put there; pass other games as long as that as reference=, or use kind='zero'"
        )


def _means(model: Hookable, pool: Prompts, points: list[Point]) -> Sources:
    shares = pool.mask / pool.mask.sum(0).clamp(min=1).double()
    total = torch.zeros((), dtype=torch.float64)
    for rows, acts in capture.stream(model, pool, points, "averaging"):
        acts[:, ~pool.mask[rows]] = 0
        total = total + torch.einsum(
            "lgp...,gp->lp...", acts.double(), shares[rows].to(acts.device)
        )
    means = dict(zip(points, total.float(), strict=True))

    def mean(point: Point, batch: Batch) -> Tensor:
        found = means[point][None, : batch.width]
        return found[..., : batch.width] if point.kind in sites.ATTENTION else found

    return Sources(fixed=lambda points, batch: [mean(point, batch) for point in points])


def _resampled(text: Prompts, pool: Prompts, seed: int) -> Prompts:
    """For each game another that is at least as long, cut to its length and laid out as it is."""
    rng, lengths, donors = np.random.default_rng(seed), pool._lengths.numpy(), []
    own, theirs = splits.copies_among(text, pool)
    for game, length in enumerate(text._lengths.tolist()):
        eligible = np.flatnonzero((lengths >= length) & (theirs != own[game]))
        if not eligible.size:
            raise ValueError(f"no other game is as long as game {game}; pass others as reference=")
        donors.append(rng.choice(eligible))
    tokens = pool.tokens[donors]
    if tokens.ndim > 2 or not tokens.is_floating_point():  # an agent's game may be one observation
        places = (text.mask.cumsum(1) - 1).clamp(min=0)
        tokens = tokens[torch.arange(len(text))[:, None], places]
    return replace(text, tokens=tokens)
