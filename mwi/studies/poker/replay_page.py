"""A replay as one HTML page."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from markupsafe import Markup

from mwi.studies.html import pages
from mwi.studies.poker.replay import Replay
from mwi.worlds.poker import cards, narration, vocab


def table(now: narration.Moment) -> Markup:
    return Markup(pages.fragment("table.html", now=now, amount=narration.amount))


def render(replay: Replay) -> str:
    hand = replay.hands[replay.shown]
    moments, turns = narration.moments(hand), np.flatnonzero(vocab.is_actor(hand.tokens))
    steps = [
        {
            "table": table(moments[pos]),
            "then": moments[pos + 1].sentence,
            "rival": f"seat {row.rival[1:]}",
            "row": row,
            "beliefs": {kind: rows[index] for kind, rows in replay.beliefs.items()},
        }
        for index, (pos, row) in enumerate(zip(turns, replay.actions.itertuples(), strict=False))
    ]
    words = [vocab.VOCAB[token] for token in hand.tokens[hand.mask]]
    last = replace(moments[-1], actor=None, sentence=_ending(moments[-1], words))
    return pages.render(
        "replay.html",
        replay=replay,
        steps=steps,
        ending=table(last),
        words=words,
    )


def _ending(last: narration.Moment, words: list[str]) -> str:
    """Who won, as far as the hero's view tells it."""
    left = [last.called(index) for index, seat in enumerate(last.seats) if not seat.folded]
    if len(left) == 1:
        return f"{left[0].capitalize()} wins, as everyone else has folded."
    if "the hero" not in left:
        return "The hero has folded, and its view of the hand ends here."
    if "WIN" in words or "TIE" in words:
        return f"The hero {'wins' if 'WIN' in words else 'shares the pot at'} the showdown."
    if "LOSE" not in words:
        return "The record does not settle who won."
    return f"The hero loses the showdown. {_best_shown(words)}".strip()


def _best_shown(words: list[str]) -> str:
    show = words.index("SHOW")
    board = [word for word in words[vocab.HOLE + 2 : show] if word in cards.NAMES]
    held = {
        f"seat {words[pos][1:]}": [*words[pos + 1 : pos + 3], *board]
        for pos in range(show, len(words) - 1)
        if vocab.is_rival(np.array(vocab.TOKEN[words[pos]])) and words[pos + 1] != "MUCK"
    }
    strengths = {
        seat: cards.strength(int(cards.BIT[[*map(cards.NAMES.index, seven)]].sum()))
        for seat, seven in held.items()
        if "MUCK" not in seven
    }
    if not strengths:
        return ""
    best = max(strengths.values())
    seats = " and ".join(seat for seat in strengths if strengths[seat] == best)
    category = cards.CATEGORIES[best >> cards.CATEGORY_SHIFT]
    return f"The best hand shown is that of {seats} ({category})."
