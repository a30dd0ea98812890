"""While two variants are both possible, does the model hold both, and does it follow Bayes?"""

from __future__ import annotations

import numpy as np

from mwi import results, stats
from mwi.hooks.access import sites
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.training import train_probe
from mwi.results import Panel
from mwi.studies.context import means, only
from mwi.studies.othello.context import OthelloContext, implied_belief
from mwi.studies.othello.identity import belief, belief_probe, from_tokens_alone, late_belief
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED
from mwi.worlds.othello.ambiguous_prefixes import AmbiguousPrefixes

_SITES = ("resid_mid", "resid_post")


def ambiguity(context: OthelloContext) -> list[Panel]:
    context.require_rivals()
    prefixes = context.ambiguous_prefixes(TEST_SEED)
    return [*_both_boards(context, prefixes), *_identity(context), *_collapse(context, prefixes)]


def prior(context: OthelloContext) -> list[Panel]:
    context.require_rivals()
    prefixes = context.ambiguous_prefixes(TEST_SEED)
    beliefs = {
        "model": implied_belief(prefixes, context.logits(prefixes)),
        "exact posterior": prefixes.posterior()[:, 1],
        "prior": np.full(context.n, context.world.prior[1]),
    }
    about = (
        f"The probability of {context.titles[1]} on prefixes that both variants allow. The model's "
        "is the one that explains how it splits its probability between the disputed moves."
    )
    return [
        results.bars(
            "belief",
            about,
            means(beliefs).assign(prefixes="ambiguous"),
            x="prefixes",
            by="arm",
            y=f"P({context.variants[1]})",
        )
    ]


def _both_boards(context: OthelloContext, prefixes: AmbiguousPrefixes) -> list[Panel]:
    best = int(
        _read_both(context, context.ambiguous_prefixes(TUNE_SEED))["both right"].mean(0).argmax()
    )
    table = means(_read_both(context, prefixes), layer=context.layers)
    return [
        results.curves(
            "both boards",
            "Each variant's probe, on the squares where the two boards differ. With one board "
            "in the model, both are never right at once; by chance, one time in four.",
            table,
            x="layer",
            by="arm",
            y="share right",
        ),
        Panel(
            "both boards, best",
            "At the best layer, chosen on other prefixes.",
            table.query(f"layer == {best}"),
        ),
    ]


def _read_both(context: OthelloContext, prefixes: AmbiguousPrefixes) -> dict[str, np.ndarray]:
    truths, right = [], {}
    for variant in context.variants:
        truths.append(prefixes.last(prefixes.games.labels("board", variant=variant)))
        guesses = context.board_probe(variant).predict(context.model, prefixes.games)
        right[variant] = prefixes.last(np.moveaxis(guesses, 0, 2)) == truths[-1][:, None]
    right["both right"] = np.all([*right.values()], axis=0)
    differ = (truths[0] != truths[1])[:, None]
    return {arm: (hits & differ).sum(2) / differ.sum(2) for arm, hits in right.items()}


def _identity(context: OthelloContext) -> list[Panel]:
    # A game gives 64 labels a move for a board probe, and about one in all for this.
    model, fitted = context.model, context.games(FIT_SEED, 20 * context.n)
    games, tuning = context.games(TEST_SEED, 6 * context.n), context.games(TUNE_SEED, 2 * context.n)
    probes = {site: belief_probe(model, fitted, site) for site in _SITES}
    tuned = np.array([probe.score(model, tuning, late_belief).r2 for probe in probes.values()])
    site, best = _SITES[tuned.max(1).argmax()], int(tuned.max(0).argmax())
    scores = {name: probe.score(model, games, late_belief) for name, probe in probes.items()}
    with as_untrained(model, 0) as blank:
        scores["untrained model"] = belief_probe(blank, fitted).score(blank, games, late_belief)
    r2 = stats.stack({arm: only(score.df, metric="r2") for arm, score in scores.items()}, "arm")
    chosen = r2[(r2["layer"] == best) & r2["arm"].isin([site, "untrained model"])]

    truth, late = belief(games).values, late_belief(games).mask[0]
    point = sites.locate(model, site, best).name
    every_move = train_probe(model, fitted[: 6 * context.n], belief, site=point, l2=len(fitted))
    guesses = {
        f"probe at {site} {best}": every_move.predict(model, games)[0],
        "tokens alone": from_tokens_alone(fitted, belief(fitted), games),
        "always the mean": np.full(truth.shape, context.world.prior[1]),
    }
    fidelity = {arm: 1 - abs(guess.clip(0, 1) - truth) for arm, guess in guesses.items()}
    return [
        results.curves(
            "identity",
            "Variance of the exact posterior that a linear probe explains, in the second half of "
            "ordinary games.",
            r2,
            x="layer",
            by="arm",
            y="R²",
        ),
        Panel("identity, best", "At the best site and layer, chosen on other games.", chosen),
        results.curves(
            "fidelity",
            "One less the gap between a probe's probability and the exact posterior.",
            means(fidelity, move=range(1, truth.shape[1] + 1)),
            x="move",
            by="arm",
            y="fidelity",
        ),
        Panel(
            "late fidelity",
            "Its mean over the second half.",
            means({arm: f[:, late].mean(1) for arm, f in fidelity.items()}),
        ),
    ]


def _collapse(context: OthelloContext, prefixes: AmbiguousPrefixes) -> list[Panel]:
    """The prefixes differ in one move, so how the training games were drawn cannot give it away."""
    rng, steps = np.random.default_rng(TEST_SEED), range(5)
    first, second = (f"a {title}-only move" for title in context.titles)
    first_moves = {
        first: prefixes.only[:, 0],
        "a move that both allow": prefixes.both,
        second: prefixes.only[:, 1],
    }
    before = implied_belief(prefixes, context.logits(prefixes))
    beliefs = {}
    for arm, allowed in first_moves.items():
        onward, found = prefixes, [before]
        for step in steps[1:]:
            onward = onward.after(allowed if step == 1 else onward.both, rng)
            counted = onward.disputed & (onward.lengths == prefixes.lengths + step)
            with np.errstate(invalid="ignore"):
                believed = implied_belief(onward, context.logits(onward))
            found.append(np.where(counted, believed, np.nan))
        beliefs[arm] = np.stack(found, 1)
    gap = beliefs[second][:, 1:] - beliefs[first][:, 1:]
    gaps = np.nansum(gap, 1, keepdims=True), (~np.isnan(gap)).sum(1, keepdims=True)
    return [
        results.curves(
            "collapse",
            f"The probability of {context.titles[1]} that the model's output implies, after one "
            "move that settles the game or does not, and further moves that both boards allow. An "
            "exact predictor goes to 0 or 1 at once.",
            means(beliefs, moves=steps),
            x="moves",
            by="arm",
            y=f"P({context.variants[1]})",
        ),
        Panel(
            "collapse gap",
            "The gap between the two settled arms, pooled; exactly, it is 1.",
            stats.table(*gaps, {"arm": ["gap"]}),
        ),
    ]
