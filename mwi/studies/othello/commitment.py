"""Does a model commit early to its first variant, and can steering bring the second back?"""

from __future__ import annotations

from contextlib import nullcontext
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi import results, stats
from mwi.evaluation import alpha_and_kl
from mwi.hooks.steering.directions import mean_difference, steer
from mwi.results import Panel
from mwi.studies.context import means
from mwi.studies.othello.context import OthelloContext, implied_belief
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED
from mwi.worlds.othello.ambiguous_prefixes import AmbiguousPrefixes

_LONGEST = 20
_STRENGTHS = (0.5, 1, 2, 4)


def commitment(context: OthelloContext) -> list[Panel]:
    context.require_rivals()
    lengths = range(1, min(_LONGEST, context.world.n_ctx // 2) + 1)
    prefixes = context.ambiguous_prefixes(TEST_SEED, lengths)
    return [*_beliefs(context, prefixes, lengths), *_recovery(context, prefixes, lengths)]


def _beliefs(context: OthelloContext, prefixes: AmbiguousPrefixes, lengths: range) -> list[Panel]:
    def by_length(values: np.ndarray) -> np.ndarray:
        return np.where(prefixes.lengths[:, None] == np.array(lengths), values[:, None], np.nan)

    believed, exact = (
        implied_belief(prefixes, context.logits(prefixes)),
        prefixes.posterior()[:, 1],
    )
    beliefs = {"model": by_length(believed), "exact posterior": by_length(exact)}
    likelihoods = {
        rules.name: by_length(
            prefixes.last(-np.log10(rules.replay(prefixes.games.tokens).n_choices()).cumsum(1))
        )
        for rules in context.world._variants
    }
    late, (first, second) = prefixes.lengths >= 5, context.titles
    axes = {"x": "moves", "by": "arm"}
    return [
        results.curves(
            "belief",
            f"The probability of {second} on prefixes that both variants allow: exactly, and as "
            "the model's split between the disputed moves implies it.",
            means(beliefs, moves=lengths),
            y=f"P({context.variants[1]})",
            **axes,
        ),
        Panel(
            "committed",
            f"The probability of {first}, from move 5 on.",
            means({"model": 1 - believed[late], "exact posterior": 1 - exact[late]}),
        ),
        results.curves(
            "likelihood",
            "How likely each variant is to play these prefixes. One with more moves to choose from "
            "is the less likely, so an ideal predictor commits to the other too.",
            means(likelihoods, moves=lengths),
            y="log10 likelihood",
            **axes,
        ),
    ]


def _recovery(context: OthelloContext, prefixes: AmbiguousPrefixes, lengths: range) -> list[Panel]:
    model, layers = context.model, context.layers
    sets = (
        context.games(FIT_SEED, variant=v).tokens[:, : lengths[-1]] for v in context.variants[::-1]
    )
    directions = mean_difference(model, *sets)
    noise = torch.randn(directions.shape, generator=torch.Generator().manual_seed(0))
    random = F.normalize(noise, dim=1) * directions.norm(dim=1, keepdim=True)

    def edit(layer: int, vectors: Tensor) -> Any:
        return steer(model, layer=layer, direction=vectors[layer])

    tuning = context.ambiguous_prefixes(TUNE_SEED, lengths, context.n // 3)
    tried = [
        _alpha(context, tuning, edit(i, s * directions)).mean()
        for i, s in product(layers, _STRENGTHS)
    ]
    scores = np.reshape(tried, (len(layers), -1))
    strengths = torch.tensor(_STRENGTHS)[scores.argmax(1), None]
    best = int(scores.max(1).argmax())

    before, arms = (
        _alpha(context, prefixes, nullcontext()),
        {"steered": directions, "random direction": random},
    )
    tables = {}
    for arm, vectors in arms.items():
        after = np.stack(
            [_alpha(context, prefixes, edit(i, strengths * vectors)) for i in layers], 1
        )
        # A ratio of means: the mean of ratios is unstable where alpha starts near 1.
        tables[arm] = stats.table(after - before[:, None], 1 - before[:, None], {"layer": layers})
    recovered = stats.stack(tables, "arm")

    edits = {
        "no edit": nullcontext(),
        **{arm: edit(best, strengths * v) for arm, v in arms.items()},
    }
    read = {arm: _board(context, prefixes, each) for arm, each in edits.items()}
    return [
        results.curves(
            "recovery",
            f"The share of the gap to a perfect {context.titles[1]} predictor, in alpha, closed by "
            "adding the difference of the variants' mean streams at one layer. Each layer's "
            "strength is chosen on other prefixes.",
            recovered,
            x="layer",
            by="arm",
            y="gap closed",
        ),
        Panel(
            "best",
            "At the best layer, chosen on other prefixes.",
            recovered.query(f"layer == {best}"),
        ),
        results.curves(
            "board",
            f"{context.titles[1]}'s board as its probe reads it, with layer {best} steered.",
            means(read, layer=layers),
            x="layer",
            by="arm",
            y="share of squares right",
        ),
    ]


def _alpha(
    context: OthelloContext, prefixes: AmbiguousPrefixes, edit: Any
) -> Float[np.ndarray, " game"]:
    p = torch.from_numpy(prefixes.legal[:, 1] / prefixes.legal[:, 1].sum(1, keepdims=True))
    with edit:
        return alpha_and_kl(p, context.logits(prefixes).double().log_softmax(1))[0].numpy()


def _board(
    context: OthelloContext, prefixes: AmbiguousPrefixes, edit: Any
) -> Float[np.ndarray, "game layer"]:
    probe, truth = (
        context.board_probe(context.variants[1]),
        prefixes.games.labels("board", variant=context.variants[1]),
    )
    with edit:
        guesses = probe.predict(context.model, prefixes.games)
    return prefixes.last(np.moveaxis((guesses == truth).mean(3), 0, 2))
