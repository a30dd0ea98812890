"""What `mwi report` says of a poker model."""

from __future__ import annotations

from mwi.models.loading import load
from mwi.studies.poker.replay import PROBE_HANDS, measure
from mwi.studies.poker.replay_page import render
from mwi.studies.reports import Page, Request
from mwi.worlds.poker.world import Hands


def page(request: Request) -> Page:
    hands, source = request.games("simulated")
    name, shown = request.model, request.show and request.show - 1
    model, n = load(name, device=request.device), request.probe_games or PROBE_HANDS
    assert isinstance(hands, Hands)
    replay = measure(name, model, hands, source, shown, probe_hands=n)
    columns = ["street", "actor", "token", *replay.actions.filter(regex="true|decoded")]
    tables = {
        f"{name} on hand {replay.shown + 1} of {len(hands):,} {source}": replay.actions[columns],
        "The probes:": replay.scores,
        "Beliefs against the cards really held, in nats:": replay.revealed,
        "Loss by kind of token, in nats:": replay.losses,
    }
    lines = [
        f"{title}\n{rows.to_string(index=False, float_format='{:.2f}'.format, na_rep='-')}\n"
        for title, rows in tables.items()
        if rows is not None
    ]
    return Page(render(replay), replay.summary(), lines, "poker-report.html")
