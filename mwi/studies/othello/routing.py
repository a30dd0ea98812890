"""Which head carries the game's identity, and does steering it switch the rules?"""

from __future__ import annotations

from itertools import product

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi import results, stats
from mwi.hooks.access import sites
from mwi.hooks.circuits.patching import patch
from mwi.hooks.steering.directions import mean_activation, steer
from mwi.results import Panel
from mwi.studies.context import means, only
from mwi.studies.othello.context import OthelloContext, share
from mwi.studies.othello.identity import belief, belief_probe, late_belief
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED
from mwi.worlds.othello.ambiguous_prefixes import AmbiguousPrefixes

_SHORTLIST = 4
_STRENGTHS = (1, 2, 4, 8, 16, 32, 64)
_LEGAL_MASS_KEPT = 0.95
_MOVES_AFTER_THE_FORK = 2


def routing(
    context: OthelloContext, *, layer: int | None = None, head: int | None = None
) -> list[Panel]:
    """The head and the strength are chosen on one set of prefixes, and reported on another."""
    context.require_rivals()
    cfg = context.model.cfg
    if (layer is None) != (head is None):
        raise ValueError("name both a layer and a head to steer, or neither")
    if layer is None or head is None:
        moved = _patched(context, _triplets(context, TUNE_SEED), "head")
        best = moved.nlargest(_SHORTLIST, "value")
        candidates = [(int(row.layer), int(row.head)) for row in best.itertuples()]
    else:
        candidates = [
            (sites.index(layer, cfg.n_layers, "layer"), sites.index(head, cfg.n_heads, "head"))
        ]
    directions = _directions(context)
    layer, head, strength = _widest(context, candidates, directions)
    triplets = _triplets(context, TEST_SEED)
    first, second = context.titles
    heads, mlps = (_patched(context, triplets, over) for over in ("head", "mlp"))
    return [
        *_steering(context, layer, head, directions, strength),
        results.grid(
            "heads",
            f"Three games differ in one move, which makes the game {first}, makes it {second}, or "
            f"leaves it open. This is {second}'s share of the disputed moves in the open game "
            f"with a head patched from the {second} game, less that from the {first} one.",
            heads,
            x="head",
            title="difference",
        ),
        results.bars(
            "mlps",
            "The same for each MLP.",
            mlps.assign(site="mlp"),
            x="layer",
            by="site",
            y="difference",
        ),
        _origin(context),
    ]


def _patched(context: OthelloContext, triplets: list[AmbiguousPrefixes], over: str) -> pd.DataFrame:
    *settled, still_open = triplets

    def metric(logits: Tensor) -> Tensor:
        return share(still_open, logits[:, -1])

    first, second = (
        patch(context.model, source.games, still_open.games, metric, over=over, by_pos=False)
        for source in settled
    )
    return stats.means((second.by_game - first.by_game).numpy(), second.axes)


def _triplets(context: OthelloContext, seed: int) -> list[AmbiguousPrefixes]:
    """Games that part at one move, either variant's own or a shared one, and then go on alike."""
    rng, n = np.random.default_rng(seed), context.n // 2
    prefixes = context.ambiguous_prefixes(seed, range(6, context.world.n_ctx // 2), 10 * n)
    three = [
        prefixes.after(moves, rng)
        for moves in (prefixes.only[:, 0], prefixes.only[:, 1], prefixes.both)
    ]
    for step in range(_MOVES_AFTER_THE_FORK):
        allowed = three[0].both & three[1].both & three[2].both
        three = [one.after(allowed, np.random.default_rng([seed, step])) for one in three]
    whole = three[2].lengths == prefixes.lengths + 1 + _MOVES_AFTER_THE_FORK
    rows = np.sort(rng.permutation(np.flatnonzero(whole & three[2].disputed))[:n])
    if len(rows) < 2:
        raise ValueError(f"the games of {context.world.name} cannot part and then go on alike")
    return [one[rows] for one in three]


def _directions(context: OthelloContext) -> Float[Tensor, "layer head d_head"]:
    """Each head's mean output in games known to be of the second variant, less in the first's."""
    games, points = context.games(FIT_SEED, 2 * context.n_fit), sites.resolve(context.model, "z")
    posterior, found = belief(games).values, []
    for settled in (posterior == 1, posterior == 0):
        rows = settled.any(1)
        found.append(mean_activation(context.model, games[rows], settled[rows], points))
    return found[0] - found[1]


def _steered(
    context: OthelloContext, prefixes: AmbiguousPrefixes, layer: int, head: int, vector: Tensor
) -> Float[Tensor, "2 game"]:
    """The second variant's share, and the probability on moves that either variant allows."""
    with steer(context.model, layer=layer, head=head, direction=vector):
        logits = context.logits(prefixes)
    legal_mass = (logits.softmax(1) * torch.from_numpy(prefixes.legal.any(1))).sum(1)
    return torch.stack([share(prefixes, logits), legal_mass])


def _widest(
    context: OthelloContext, candidates: list[tuple[int, int]], directions: Tensor
) -> tuple[int, int, int]:
    """The head and strength with the widest steering range, of those that keep play legal."""
    prefixes = context.ambiguous_prefixes(TUNE_SEED, n=context.n // 3)
    floor = _LEGAL_MASS_KEPT * _steered(context, prefixes, 0, 0, 0 * directions[0, 0])[1].mean()
    ranges = {(*candidates[0], _STRENGTHS[0]): -torch.inf}
    for (layer, head), strength in product(candidates, _STRENGTHS):
        down, up = (
            _steered(context, prefixes, layer, head, s * directions[layer, head]).mean(1)
            for s in (-strength, strength)
        )
        if min(down[1], up[1]) >= floor:
            ranges[layer, head, strength] = float(up[0] - down[0])
    return max(ranges, key=ranges.__getitem__)


def _steering(
    context: OthelloContext, layer: int, head: int, directions: Tensor, strength: int
) -> list[Panel]:
    prefixes, name = context.ambiguous_prefixes(TEST_SEED), f"layer {layer}, head {head}"
    direction, doses = directions[layer, head], strength * np.linspace(-1, 1, 7)
    noise = torch.randn(direction.shape, generator=torch.Generator().manual_seed(0))
    arms = {name: direction, "random direction": F.normalize(noise, dim=0) * direction.norm()}
    runs = {
        arm: torch.stack(
            [_steered(context, prefixes, layer, head, dose * vector) for dose in doses], 2
        )
        for arm, vector in arms.items()
    }
    ranges = {arm: run[0, :, -1] - run[0, :, 0] for arm, run in runs.items()}

    few, others = prefixes[::4], {}
    for cell in product(context.layers, range(directions.shape[1])):
        down, up = (
            _steered(context, few, *cell, s * directions[cell])[0] for s in (-strength, strength)
        )
        others[cell] = up - down
    axes = {"layer": context.layers, "head": range(directions.shape[1])}
    every = stats.means(torch.stack([*others.values()], 1).numpy(), axes)
    del others[layer, head]
    rival = max(others, key=lambda cell: float(others[cell].mean()))
    summary = [
        means(ranges),
        means({"next best: layer {}, head {}".format(*rival): others[rival]}),
        means(
            {"median of the other heads": sorted(others.values(), key=torch.mean)[len(others) // 2]}
        ),
    ]
    curve = {"x": "strength", "by": "arm"}
    return [
        results.curves(
            "dose response",
            f"{context.titles[1]}'s share of the disputed probability on ambiguous prefixes, with "
            f"{name} steered at every position by a multiple of the difference between its mean "
            "outputs.",
            means({arm: run[0] for arm, run in runs.items()}, strength=doses.round(2)),
            y="share",
            **curve,
        ),
        Panel(
            "span",
            f"The steering range: that share's change from strength {-strength} to {strength}.",
            pd.concat(summary, ignore_index=True),
        ),
        results.curves(
            "legal mass",
            "The probability left on moves that either variant allows.",
            means({arm: run[1] for arm, run in runs.items()}, strength=doses.round(2)),
            y="probability",
            **curve,
        ),
        results.grid(
            "every head",
            "The steering range of every head, on a quarter of the prefixes.",
            every,
            x="head",
            title="range",
        ),
    ]


def _origin(context: OthelloContext) -> Panel:
    model, fitted, games = (
        context.model,
        context.games(FIT_SEED, 2 * context.n_fit),
        context.games(TEST_SEED),
    )
    scores = {
        site: only(
            belief_probe(model, fitted, site).score(model, games, late_belief).df, metric="r2"
        )
        for site in ("attn_out", "mlp_out")
    }
    about = "Variance of the exact posterior that a linear probe explains in what each part writes."
    return results.curves(
        "origin", about, stats.stack(scores, "site"), x="layer", by="site", y="R²"
    )
