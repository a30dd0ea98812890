"""A replay as one HTML page."""

from __future__ import annotations

import numpy as np
from markupsafe import Markup

from mwi.models.loading import load
from mwi.studies.html import pages
from mwi.studies.poker.replay import PROBE_HANDS, Replay, measure
from mwi.studies.reports import Page, Request
from mwi.worlds.poker import narration, vocab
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


def table(now: narration.Moment) -> Markup:
    return Markup(pages.fragment("table.html", now=now, amount=narration.amount))


def render(replay: Replay) -> str:
    hand = replay.hands[replay.shown]
    moments, turns = narration.moments(hand), np.flatnonzero(vocab.is_actor(hand.tokens))
    steps = [
        {
            "table": table(moments[pos]),
            "then": moments[pos + 1].sentence,
            "rival": None if row.rival == "" else f"seat {row.rival[1:]}",
            "row": row,
            "beliefs": {kind: rows[index] for kind, rows in replay.beliefs.items()},
        }
        for index, (pos, row) in enumerate(
            zip(turns, replay.actions.fillna({"rival": ""}).itertuples(), strict=False)
        )
    ]
    believed = np.flatnonzero(replay.actions["true_strength"].notna())
    return pages.render(
        "replay.html",
        replay=replay,
        steps=steps,
        start=int(believed[-1]) if len(believed) else 0,
        words=[vocab.VOCAB[token] for token in hand.tokens[hand.mask]],
    )
