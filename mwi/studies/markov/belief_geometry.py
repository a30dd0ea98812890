"""Does a model of a hidden Markov world hold the Bayesian belief linearly, and does it use it?

The first question is that of Shai et al. (arXiv 2405.15943). Short games share many prefixes, and a
prefix decides its activations. So a case here is a distinct prefix, and those are what is split.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs, results, stats
from mwi.hooks.core.activations import activations
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.training import fit_probe
from mwi.hooks.steering.interventions import run_arms, towards
from mwi.results import Panel
from mwi.studies.context import StudyContext, only
from mwi.viz import simplices
from mwi.worlds.base import TEST_SEED, Episodes
from mwi.worlds.markov import HiddenMarkov

ALL, UNTRAINED, NEXT = "all layers", "untrained model", "next-token baseline"
_TOKENS_PER_GAME_OF_N, _MOST_TOKENS, _LONGEST = 200, 200_000, 32
_PENALTIES = 10.0 ** np.arange(-6, 5, 2)
_MOST_DRAWN = 1500

Beliefs = Float[np.ndarray, "case state"]


def belief_geometry(context: StudyContext) -> list[Panel]:
    if not isinstance(context.world, HiddenMarkov) or len(context.world.start) < 2:
        raise ValueError(
            "this study needs a model of a hidden Markov world of two or more states, not of "
            f"{context.world.name}"
        )
    return [*_geometry(context), _edits(context)]


def distinct_prefixes(tokens: Int[np.ndarray, "game pos"]) -> tuple[np.ndarray, np.ndarray]:
    """The game and the position at which each different prefix first ends."""
    ids, firsts = np.zeros(len(tokens), dtype=np.int64), []
    for column in tokens.T:
        keys = ids * (tokens.max() + 1) + column
        _, first, ids = np.unique(keys, return_index=True, return_inverse=True)
        firsts.append(first)
    return np.concatenate(firsts), np.repeat(np.arange(len(firsts)), [*map(len, firsts)])


def _geometry(context: StudyContext) -> list[Panel]:
    world, rng = context.world, np.random.default_rng(TEST_SEED)
    n_tokens = min(_TOKENS_PER_GAME_OF_N * context.n, _MOST_TOKENS)
    games = inputs.cut(context.games(TEST_SEED, n_tokens // min(world.n_ctx, _LONGEST)), _LONGEST)
    game, pos = distinct_prefixes(games.tokens)
    if len(game) < 20:
        raise ValueError(f"{world.name} has only {len(game)} prefixes, too few to hold some out")
    order = rng.permutation(len(game))
    cases = game[order], pos[order]
    beliefs = games.labels("belief")[cases]

    def stream(model: Any) -> Float[Tensor, "case layer d"]:
        return activations(model, games).cpu()[:, *cases].transpose(0, 1)

    acts = stream(context.model)
    features = {f"layer {layer}": acts[:, layer] for layer in context.layers}
    features[ALL] = acts.flatten(1)
    with as_untrained(context.model, 0) as blank:
        features[UNTRAINED] = stream(blank).flatten(1)
    features[NEXT] = torch.tensor(world.predicted_from(beliefs))
    features["shuffled prefixes"] = features[ALL][rng.permutation(len(beliefs))]
    guesses = {arm: _held_out(each, beliefs) for arm, each in features.items()}

    truth = beliefs[-len(guesses[ALL]) :]
    errors = np.square(np.stack([*guesses.values()], 1) - truth[:, None]).mean(2)
    spread = np.square(truth - truth.mean(0)).mean(1, keepdims=True)
    axes = {"arm": [*guesses]}
    scores = {"r2": stats.table(spread - errors, spread, axes), "mse": stats.means(errors, axes)}
    table = stats.stack(scores, "metric")
    kinds = ["model" if "layer" in arm else "baseline" for arm in guesses]
    drawn = {"true": truth} | {arm: guesses[arm] for arm in (ALL, UNTRAINED, NEXT)}
    return [
        Panel(
            "simplex",
            "Each held-out prefix's belief, as it is and as an affine map gives it from all the "
            "model's layers, from an untrained model's, and from the exact next-token "
            "probabilities. A corner is certainty of one state. Colours are of the true belief.",
            simplices.table({arm: each[:_MOST_DRAWN] for arm, each in drawn.items()}, world.states),
            "simplex",
            {"by": "arm"},
        ),
        results.bars(
            "r2",
            f"The share of the belief's variance that a map explains in {len(truth):,} prefixes. "
            "It was fitted on three times as many others, with its penalty chosen on a third set. "
            "Only what the model has above both baselines shows more than prediction of the next "
            "token. Intervals are over prefixes.",
            only(table, metric="r2").assign(kind=kinds),
            x="arm",
            by="kind",
            y="R²",
        ),
        Panel(
            "mse",
            "The mean squared error of each state's probability.",
            only(table, metric="mse"),
        ),
    ]


def _held_out(features: Float[Tensor, "case d"], beliefs: Beliefs) -> Beliefs:
    """Ridge regression's guesses for the last fifth. Its penalty is chosen on the fifth before."""
    fifth = len(beliefs) // 5
    fitted, tuning = slice(-2 * fifth), slice(-2 * fifth, -fifth)
    probes = (fit_probe(features[fitted], beliefs[fitted], l2=l2) for l2 in _PENALTIES)
    guesses = [probe.decode(features).numpy() for probe in probes]
    return min(guesses, key=lambda guess: np.square(guess - beliefs)[tuning].mean())[-fifth:]


def _edits(context: StudyContext) -> Panel:
    world, n, rng = context.world, context.n, np.random.default_rng(TEST_SEED)
    games = inputs.cut(context.games(TEST_SEED + 1, 2 * n), _LONGEST)
    others, certain = games[n:].labels("belief"), np.eye(len(world.start))
    tables = {
        "another game's belief": _gap_closed(context, games[:n], others[:, -1], -1),
        "certainty of one state": _gap_closed(context, games[:n], rng.choice(certain, n), -1),
        "one token later": _gap_closed(context, games[:n], others[:, -2], -2),
    }
    return results.bars(
        "edit",
        "The belief is set in every layer at one position, as intervene does. This is the share of "
        "the way, in total variation, that the prediction then moves to Bayes's under that belief. "
        "In the last case the edit is one token earlier, so the model would have to update it.",
        stats.stack(tables, "case"),
        x="case",
        by="arm",
        y="share of the way",
    )


def _gap_closed(context: StudyContext, games: Episodes, beliefs: Beliefs, pos: int) -> pd.DataFrame:
    world, model, probe = context.world, context.model, context.probe("belief")
    final = beliefs if pos == -1 else np.einsum("gi,gij->gj", beliefs, world.T[games.tokens[:, -1]])
    possible = final.sum(1) > 0  # under the new belief, the last token may not be
    bayes = world.predicted_from(final[possible] / final[possible].sum(1, keepdims=True))
    output = partial(model, games[possible].tensor().to(inputs.device(model)))
    shift = {"probe": towards(probe, None, beliefs[possible], None)}
    arms = run_arms(model, output, probe.site, shift, pos, None, np.random.default_rng(0))
    before, *after = (
        abs(logits[:, -1].softmax(-1).cpu().numpy() - bayes).sum(1) for logits in arms.values()
    )
    closed = before[:, None] - np.stack(after, 1)
    return stats.table(closed, before[:, None], {"arm": [*arms][1:]})
