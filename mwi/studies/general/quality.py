"""How well does the model predict each variant's games?"""

from __future__ import annotations

import math

import pandas as pd

from mwi import results, stats
from mwi.evaluation import Evaluation, evaluate
from mwi.hooks.core.controls import as_untrained
from mwi.results import Panel
from mwi.studies.context import StudyContext, only
from mwi.worlds.base import TEST_SEED


def quality(context: StudyContext) -> list[Panel]:
    games = {v: context.games(TEST_SEED, variant=v) for v in context.variants}
    scores = {variant: evaluate(context.model, each) for variant, each in games.items()}
    with as_untrained(context.model, 0) as blank:
        scores["untrained model"] = evaluate(blank, context.games(TEST_SEED))
    overall = stats.stack({name: _overall(score) for name, score in scores.items()}, "games")
    by_move = stats.stack({variant: scores[variant].df for variant in games}, "games")
    axes = {"x": "move", "by": "games"}
    if not context.world.probs_hold_for(context.games(TEST_SEED)):
        about = "The loss on the tokens played, in nats, as no exact distribution holds for them."
        loss = results.curves("loss", "By move.", only(by_move, metric="loss"), y="loss", **axes)
        return [Panel("overall", about, overall), loss]
    return [
        Panel("overall", "Against the exact distribution of the model's own world.", overall),
        results.curves("alpha", "Alpha by move.", only(by_move, metric="alpha"), y="alpha", **axes),
        results.curves(
            "legal",
            "How often the top move is legal in the variant that made the game.",
            only(by_move, metric="top1_legal"),
            y="share",
            **axes,
        ),
    ]


def _overall(score: Evaluation) -> pd.DataFrame:
    names = ("loss",) if math.isnan(score.alpha) else ("alpha", "top1_legal")
    rows = [(name, getattr(score, name), *score.intervals[name]) for name in names]
    return pd.DataFrame(rows, columns=["metric", "value", "low", "high"])
