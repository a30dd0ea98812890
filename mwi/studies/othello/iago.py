"""Where two variants differ only in their tokens, as Classic and Iago do, is the second's
representation the first's, turned by one rotation?"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.stats import ortho_group

from mwi import results, stats
from mwi.evaluation import alpha_and_kl
from mwi.hooks.geometry.alignment import align, rotate
from mwi.inputs import prompts
from mwi.inputs.batches import batches
from mwi.results import Panel
from mwi.studies.context import means, only
from mwi.studies.othello.context import OthelloContext
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED, Episodes


def iago(context: OthelloContext) -> list[Panel]:
    one, other = context.require_two()
    if not one.rule_set.plays_as(other.rule_set) or one.vocab == other.vocab:
        raise ValueError(
            "this study needs a model of two variants that differ only in their tokens, such as "
            f"classic+iago, not of {context.world.name}"
        )
    first, second = context.titles
    model, layers = context.model, context.layers
    fitted = context.games(FIT_SEED, context.n_fit, one.name)
    fit = align(model, fitted, model, _respelt(context, fitted), shared=True)
    tuning = context.games(TUNE_SEED, context.n // 3, one.name)
    best = int(_by_layer(context, tuning, fit.rotation).mean(0).argmax())

    games = context.games(TEST_SEED, variant=one.name)
    flat = np.ones(len(layers))
    arms = {
        "one rotation": _by_layer(context, games, fit.rotation),
        "random rotation": _by_layer(
            context, games, ortho_group.rvs(len(fit.rotation), random_state=0)
        ),
        "no edit": np.outer(_alpha(context, games, _respelt(context, games)), flat),
        f"{second}'s own tokens": np.outer(_alpha(context, *[_respelt(context, games)] * 2), flat),
    }
    table = means(arms, layer=layers)
    return [
        results.curves(
            "alpha",
            f"Alpha against {second}'s next tokens, for {first} games with one layer's stream "
            "rotated. The rotation is the same for all layers, and fitted on other games.",
            table,
            x="layer",
            by="arm",
            y="alpha",
        ),
        Panel("best", "At the best layer, chosen on other games.", table.query(f"layer == {best}")),
        Panel(
            "early layers",
            "The mean over all layers but the last.",
            stats.means(
                arms["one rotation"][:, :-1].mean(1, keepdims=True), {"arm": ["one rotation"]}
            ),
        ),
        results.curves(
            "cosine",
            f"Cosine of the rotated {first} stream with the {second} stream of the same game.",
            only(fit.df, metric="cosine"),
            x="layer",
            by="arm",
            y="cosine",
        ),
    ]


def _respelt(context: OthelloContext, games: Episodes) -> Episodes:
    one, other = context.world._drawn()
    tokens = other.token_of_move[np.argsort(one.token_of_move)[games.tokens - 1]]
    return replace(games, tokens=tokens, variant=None)


def _by_layer(
    context: OthelloContext, games: Episodes, rotation: Any
) -> Float[np.ndarray, "game layer"]:
    edits = (rotate(context.model, rotation, layer=layer) for layer in context.layers)
    return np.stack([_alpha(context, games, _respelt(context, games), edit) for edit in edits], 1)


def _alpha(
    context: OthelloContext, fed: Episodes, meant: Episodes, edit: Any = None
) -> Float[np.ndarray, " game"]:
    scores = []
    with edit or nullcontext():
        for batch in batches(context.model, prompts.whole(context.model, fed.tokens[:, :-1])):
            p = torch.from_numpy(context.world.next_token_probs(meant[batch.span])[:, :-1])
            log_q = batch.run(context.model).cpu().double().log_softmax(-1)
            scores.append(alpha_and_kl(p, log_q)[0].mean(1))
    return torch.cat(scores).numpy()
