"""A replay as one HTML page."""

from __future__ import annotations

import numpy as np
from markupsafe import Markup

from mwi.studies.html import pages
from mwi.studies.poker.replay import Replay
from mwi.worlds.poker import narration, vocab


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
