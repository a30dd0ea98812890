"""Can each variant's board be read from the model, and at which layers and moves?"""

from __future__ import annotations

import numpy as np

from mwi import results, stats
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.training import train_probe
from mwi.results import Panel
from mwi.studies.context import only
from mwi.studies.othello.context import OthelloContext
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED


def boards(context: OthelloContext) -> list[Panel]:
    model, by_layer, by_move, best = context.model, {}, {}, {}
    for variant in context.variants:
        probe = context.board_probe(variant)
        tuning = context.games(TUNE_SEED, context.n // 3, variant)
        layer = int(np.argmax(probe.score(model, tuning).accuracy))
        score = probe.score(model, context.games(TEST_SEED, variant=variant))
        by_layer[variant], by_move[variant] = only(score.df, metric="accuracy"), score.by_move()
        measures = {
            "per square": by_layer[variant],
            "occupied squares": score.among(["mine", "yours"]),
            "whole board": only(score.df, metric="all_correct"),
            "majority class": only(score.df, metric="majority"),
        }
        best[variant] = stats.stack(measures, "metric").query(f"layer == {layer}")

    first = context.variants[0]
    fitted, tested = (
        context.games(FIT_SEED, context.n_fit, first),
        context.games(TEST_SEED, variant=first),
    )
    with as_untrained(model, 0) as blank:
        control = train_probe(blank, fitted, "board").score(blank, tested)
    by_layer[f"untrained model, {first}"] = only(control.df, metric="accuracy")
    if context.world.size == 6:  # it needs many games to be fair to, which is slow on 8x8
        many = context.games(FIT_SEED, 10 * context.n, first)
        mlp = train_probe(model, many, "board", kind="mlp", hidden=256).score(model, tested)
        by_layer[f"MLP probe, {first}"] = only(mlp.df, metric="accuracy")
    return [
        results.curves(
            "accuracy",
            "Squares read right by each variant's linear probe, on that variant's games.",
            stats.stack(by_layer, "probe"),
            x="layer",
            by="probe",
            y="share right",
        ),
        Panel("best", "At the best layer, chosen on other games.", stats.stack(best, "variant")),
        *(
            Panel(
                f"{variant} by move",
                f"Squares read right in {variant} games, by layer and move.",
                table,
                "heatmap",
                {"x": "move", "y": "layer", "title": "right"},
            )
            for variant, table in by_move.items()
        ),
    ]
