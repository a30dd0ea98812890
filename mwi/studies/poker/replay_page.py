"""A replay as one HTML page."""

from __future__ import annotations

from mwi.studies.html import pages
from mwi.studies.poker.replay import Replay
from mwi.viz import hand as draw
from mwi.worlds.poker import vocab
from mwi.worlds.poker.world import BUCKETS


def render(replay: Replay) -> str:
    actions, tokens = replay.actions, replay.hands[replay.shown].tokens[0]
    steps = [f"{i + 1}. {row.actor} {row.token}" for i, row in enumerate(actions.itertuples())]
    figures = {
        "equity": draw.beside(steps, actions["true_equity"], actions["decoded_equity"], "equity"),
        "belief": draw.beliefs(steps, BUCKETS, replay.beliefs),
    }
    return pages.render(
        "replay.html",
        replay=replay,
        actions=actions.rename(columns=lambda name: name.replace("_", " ")),
        words=[vocab.VOCAB[token] for token in tokens if token != vocab.PAD],
        figures={name: pages.embed(name, figure) for name, figure in figures.items()},
    )
