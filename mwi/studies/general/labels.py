"""Which of a world's labels can be read from its model? Any world with labels will do."""

from __future__ import annotations

from mwi import results
from mwi.hooks.probes.held_out import evaluate_probe
from mwi.results import Panel
from mwi.studies.context import StudyContext
from mwi.worlds.base import TEST_SEED, Episodes


def worth_probing(games: Episodes) -> list[str]:
    """The labels that these games have, but for any of one class, as in a mixture of one."""
    targets = {label: games[:20].target(label) for label in games.world.label_names}
    return [label for label, t in targets.items() if len(t.names) != 1 and t.mask.any()]


def labels(context: StudyContext) -> list[Panel]:
    games, panels = context.games(TEST_SEED, context.n_fit + context.n), []
    if not (names := worth_probing(games)):
        raise ValueError(f"{context.world.name} lists no labels to probe; set its label_names")
    for label in names:
        holdout = context.n / (context.n_fit + context.n)
        found = evaluate_probe(context.model, games, label, holdout=holdout)
        y = found.df["metric"].iloc[0]
        panels.append(results.curves(label, found.caption, found.df, x="layer", by="arm", y=y))
    return panels
