"""The report of any world: its predictions, and each label as it is beside what a probe reads."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mwi import inputs
from mwi.studies import catalogue
from mwi.studies.context import StudyContext
from mwi.studies.general.labels import worth_probing
from mwi.studies.html import pages
from mwi.studies.reports import Page, Request
from mwi.worlds.base import TUNE_SEED, Episodes

_MOST_DRAWN = 500


def page(request: Request) -> Page:
    catalogue.check("quality", request.sample)
    games, source = request.games("sampled")
    context = StudyContext.load(request.model, request.sample, device=request.device)
    context, labels = replace(context, given=request.recorded), worth_probing(games)
    studies = [catalogue.run(name, context) for name in ["quality", "labels"][: 1 + bool(labels)]]

    shown = (request.show or 1) - 1
    drawn = games[np.roll(np.arange(len(games)), -shown)[:_MOST_DRAWN]]
    drawn = inputs.cut(drawn, context.model.cfg.n_ctx)
    html = pages.render(
        "general.html",
        title=f"mwi report: {request.model}",
        studies=studies,
        games=games,
        source=source,
        shown=shown + 1,
        readings=[_reading(context, label, drawn, request.probe_games) for label in labels],
    )
    found = {"model": request.model, "world": request.world.name}
    scores = studies[0].tables["overall"].to_string(index=False, float_format="{:.3f}".format)
    return Page(html, {**found, "studies": [study._plain() for study in studies]}, [scores])


def _reading(context: StudyContext, label: str, games: Episodes, n: int | None) -> tuple:
    """The label, the layer that reads it best on other games, and the world's figure."""
    probe = context.probe(label, n=n)
    score = probe.score(context.model, context.games(TUNE_SEED))
    layer = int(np.argmax(score.accuracy if probe.predicts == "classes" else score.r2))
    read = probe.predict(context.model, games)[layer]
    return label, layer, context.world.plot_reading(games, label, read)
