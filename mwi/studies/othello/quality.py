"""How well does the model predict each variant's games?"""

from __future__ import annotations

import pandas as pd

from mwi import stats
from mwi.evaluation import Evaluation, evaluate
from mwi.hooks.core.controls import untrained
from mwi.studies import findings
from mwi.studies.findings import Panel
from mwi.studies.othello.context import StudyContext, only
from mwi.worlds.base import TEST_SEED


def quality(context: StudyContext) -> list[Panel]:
    games = {v: context.games(TEST_SEED, variant=v) for v in context.world.variants}
    scores = {variant: evaluate(context.model, each) for variant, each in games.items()}
    with untrained(context.model, 0) as blank:
        scores["untrained model"] = evaluate(blank, context.games(TEST_SEED))
    overall = stats.stack({name: _overall(score) for name, score in scores.items()}, "games")
    by_move = stats.stack({variant: scores[variant].df for variant in games}, "games")
    axes = {"x": "move", "by": "games"}
    return [
        Panel("overall", "Against the exact distribution of the model's own world.", overall),
        findings.curves(
            "alpha", "Alpha by move.", only(by_move, metric="alpha"), y="alpha", **axes
        ),
        findings.curves(
            "legal",
            "How often the top move is legal in the variant that made the game.",
            only(by_move, metric="top1_legal"),
            y="share",
            **axes,
        ),
    ]


def _overall(score: Evaluation) -> pd.DataFrame:
    rows = [
        (name, getattr(score, name), *score.intervals[name]) for name in ("alpha", "top1_legal")
    ]
    return pd.DataFrame(rows, columns=["metric", "value", "low", "high"])
