"""Which of a world's labels can be read from its model? Any world with labels will do."""

from __future__ import annotations

from mwi import results
from mwi.hooks.probes.held_out import evaluate_probe
from mwi.results import Panel
from mwi.studies.othello.context import StudyContext
from mwi.worlds.base import TEST_SEED


def labels(context: StudyContext) -> list[Panel]:
    if not context.world.label_names:
        raise ValueError(f"{context.world.name} lists no labels to probe; set its label_names")
    games, panels = context.games(TEST_SEED, context.n_fit + context.n), []
    for label in context.world.label_names:
        if label in ("variant", "posterior") and len(getattr(context.world, "variants", "ab")) < 2:
            continue  # a world of one variant has nothing to tell apart
        found = evaluate_probe(context.model, games, label, holdout=context.n / len(games))
        y = found.df["metric"].iloc[0]
        panels.append(results.curves(label, found.caption, found.df, x="layer", by="arm", y=y))
    return panels
