"""Activation patching and ablation, over every cell of a site."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.hooks.circuits.effects import Effects
from mwi.hooks.circuits.sweeps import Grid, Run, run_for
from mwi.hooks.core import capture
from mwi.hooks.core.metrics import Metric, MetricFunction
from mwi.hooks.core.sites import Hookable

_METHODS = ("exact", "attribution")
_ABLATIONS = ("zero", "mean", "resample")


@torch.no_grad()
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
) -> Effects:
    """Put the clean run's activations into the corrupt run, a cell at a time; or `"noise"` it.

    `over` is a site, or `"head"` for `z`. `values` is `[layer, head]` at a site with heads,
    `[layer, pos]` at any other, and `[layer, pos, head]` or `[layer]` if `by_pos` says otherwise.
    In an agent, species stand where heads would.
    """
    require_one_of(method, _METHODS, "method")
    grid = Grid.over(model, over, by_pos, layers)
    tokens, donors, mask = paired(model, clean, corrupt, direction)
    with inputs.without_dropout(model):
        run = run_for(model, tokens, grid)
        (logits, acts), (donor_logits, sources) = run.start(), run.read(donors)
        measure = Metric(metric, mask, [logits, donor_logits])
        source = float(measure(donor_logits).mean())
        return _effects(run, logits, acts, sources, measure, method, source)


@torch.no_grad()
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
) -> Effects:
    """Replace each cell by zero, by its mean at that position, or by another game's (`resample`).

    The mean and the other game come from `reference`, or else from `games`.
    """
    require_one_of(kind, _ABLATIONS, "kind of ablation")
    require_one_of(method, _METHODS, "method")
    grid = Grid.over(model, over, by_pos, layers)
    tokens, mask = inputs.prompts(model, games)
    pool, known = inputs.tokens_and_mask(model, games if reference is None else reference)
    if known.shape[1] > mask.shape[1]:
        pool, known = pool[:, : mask.shape[1]], known[:, : mask.shape[1]]
    if kind != "zero":
        if known.shape != (len(pool), mask.shape[1]) or (mask.any(0) & ~known.any(0)).any():
            raise ValueError(
                f"the reference needs games as long as these, of {mask.shape[1]} tokens"
            )
        if reference is None and len(pool) < 2:
            raise ValueError(f"a {kind} ablation of one game needs others: pass reference=")

    with inputs.without_dropout(model):
        run = run_for(model, tokens, grid)
        logits, acts = run.start()
        measure = Metric(metric, mask, [logits])
        if kind == "zero":
            sources = [torch.zeros_like(layer) for layer in acts]
        elif kind == "mean":
            means = _means_by_position(model, pool, known, grid)
            sources = [mean.to(a).expand_as(a) for mean, a in zip(means, acts, strict=True)]
        else:
            donors = pool[_donors(mask, known, reference is None, seed)]
            sources = run.read(torch.tensor(donors, device=tokens.device))[1]
        return _effects(run, logits, acts, sources, measure, method, math.nan)


def paired(
    model: Hookable, clean: inputs.Games, corrupt: inputs.Games, direction: str
) -> tuple[Int[Tensor, "game pos"], Int[Tensor, "game pos"], Bool[np.ndarray, "game pos"]]:
    """The tokens of the run that is edited, those of the donor run, and their mask."""
    require_one_of(direction, ("denoise", "noise"), "direction")
    (good, mask), (bad, other) = inputs.prompts(model, clean), inputs.prompts(model, corrupt)
    if good.shape != bad.shape:
        raise ValueError(
            f"clean has shape {[*good.shape]} and corrupt {[*bad.shape]}; patching needs "
            "pairs of equal length"
        )
    if (differ := (mask != other).any(1)).any():
        game = differ.argmax()
        raise ValueError(
            f"pair {game} is of unequal length: {mask[game].sum()} clean tokens and "
            f"{other[game].sum()} corrupt"
        )
    return (bad, good, mask) if direction == "denoise" else (good, bad, mask)


def _effects(
    run: Run,
    logits: Tensor,
    acts: list[Tensor],
    sources: list[Tensor],
    metric: Metric,
    method: str,
    source: float,
) -> Effects:
    exact = method == "exact"
    values = run.exact(sources, metric) if exact else run.attribution(acts, sources, metric)
    return Effects(values, run.grid.axes(acts[0]), run.grid.site, metric(logits), source)


def _means_by_position(
    model: Hookable,
    tokens: Int[np.ndarray, "game pos"],
    mask: Bool[np.ndarray, "game pos"],
    grid: Grid,
) -> Tensor:
    shares = torch.from_numpy(mask / np.maximum(mask.sum(0), 1))
    total = torch.zeros((), dtype=torch.float64)
    for rows, acts in capture.stream(model, tokens, grid.points, "averaging"):
        acts[:, shares[rows] == 0] = 0
        total = total + torch.einsum("lgp...,gp->lp...", acts.double(), shares[rows])
    return total


def _donors(
    mask: Bool[np.ndarray, "game pos"], pool: Bool[np.ndarray, "other pos"], same: bool, seed: int
) -> list[int]:
    """For each game another that is at least as long, so that no padding is patched in."""
    rng, lengths, donors = np.random.default_rng(seed), pool.sum(1), []
    for game, length in enumerate(mask.sum(1)):
        eligible = np.setdiff1d(np.flatnonzero(lengths >= length), [game] * same)
        if not eligible.size:
            raise ValueError(f"no other game is as long as game {game}; pass reference=")
        donors.append(rng.choice(eligible))
    return donors
