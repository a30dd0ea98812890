"""A hand as one seat sees it, with its true and decoded equity and belief."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mwi.explorer.explained import Explained
from mwi.explorer.view import MODEL, Control, Panel, chart, text
from mwi.studies.poker import replay_page
from mwi.viz import theme
from mwi.worlds.poker import vocab
from mwi.worlds.poker.narration import Moment, amount, moments, word_for
from mwi.worlds.poker.world import BUCKETS

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MIDDLES = [f"{(bucket + 0.5) / len(BUCKETS):.0%}" for bucket in range(len(BUCKETS))]
_LABELS = {"equity": "equity", "belief": "belief_buckets"}


class Hand(Explained):
    UNIT = "step"
    _told: tuple[list[Any], list[Moment]] = [], []

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self._given_probe is not None:
            raise ValueError("a poker hand is read by the model's own probes; leave out probe=")
        self.settings["layer"] = 2 * len(self._probe("equity").weight) // 3

    def panels(self) -> list[Panel]:
        probes = {name: self._probe(label) for name, label in _LABELS.items()}
        run, hand, layer = self._run(*probes.values()), self._game(), self.settings["layer"]
        truth = {name: hand.target(label) for name, label in _LABELS.items()}
        read = {
            name: probe.decode(run.acts[probe.site])[layer, 0].numpy()
            for name, probe in probes.items()
        }
        now = self._moments()[len(self.prefix) - 1]
        panels = [{"kind": "table", "html": str(replay_page.table(now))}, *self._usual_panels(run)]
        if len(turns := np.flatnonzero(truth["equity"].mask[0])):
            series = {
                "truth": (truth["equity"].values[0, turns], theme.TRUTH),
                "model": (read["equity"][turns], theme.MODEL),
            }
            streets = np.take(vocab.STREETS, vocab.streets(hand.tokens)[0, turns])
            at = [f"{turn}. {street}" for turn, street in enumerate(streets, start=1)]
            hint = f"Its chance of beating one random hand, at each of its turns; layer {layer}."
            panels.append(chart("the hero's equity", at, series, y_range=[0, 1], hint=hint))
        rivals = [i for i, seat in enumerate(now.seats) if i != now.hero]
        if len(now.seats) > 2:
            return [*panels, text("The exact belief about a rival is shown in hands of two seats.")]
        if now.seats[rivals[0]].folded:
            return [*panels, text("The rival has folded, so there is no belief to show.")]
        if not len(turns := np.flatnonzero(truth["belief"].mask[0])):
            return [*panels, text("The belief about the rival is shown from its first turn on.")]
        prior = hand.labels("belief_buckets", betting=False)[0, turns[-1]]
        series = {
            "cards alone": (prior, theme.CONTROLS[1]),
            "truth": (truth["belief"].values[0, turns[-1]], theme.TRUTH),
            "model": (read["belief"][turns[-1]], theme.MODEL),
        }
        hint = "The chance of each equity, at that seat's latest turn. The truth is Bayes's rule."
        return [*panels, chart(f"how strong is seat {rivals[0] + 1}?", _MIDDLES, series, hint=hint)]

    def plot(self) -> Figure:
        now = self._moments()[len(self.prefix) - 1]
        cards = " ".join(now.seats[now.hero].cards) if now.hero is not None else ""
        title = f"Hero: {cards}. Board: {' '.join(now.board) or 'none'}. Pot: {amount(now.pot)}."
        heading = {"text": f"{title} {now.sentence}", "font_size": 14, "y": 0.98, "yanchor": "top"}
        return super().plot().update_layout(title=heading, margin_t=110)

    def _moments(self) -> list[Moment]:
        if self._told[0] != (key := [self.settings["game"], self.line]):
            self._told = key, moments(self._game(len(self.line)))
        return self._told[1]

    def _names(self, tokens: list[int]) -> list[str]:
        return [*map(word_for, tokens)]

    def _line_names(self) -> list[str]:
        return [moment.word for moment in self._moments()]

    def _open(self, game: int) -> None:
        """At the last turn of the hand: after it there is nothing left to believe."""
        super()._open(game)
        if len(turns := np.flatnonzero(vocab.is_actor(np.array([self.line])))):
            self.settings["move"] = int(turns[-1]) + 1

    def _probe_controls(self) -> dict[str, Control]:
        return {"layer": Control("probe's layer", 0, len(self._probe("equity").weight) - 1)}

    def _setup_code(self) -> list[str]:
        probes = {name: self._probe(label) for name, label in _LABELS.items()}
        return [f"{name}_probe = {self._probe_code(probe)}" for name, probe in probes.items()]

    def _reading_code(self) -> list[str]:
        layer = self.settings["layer"]
        return [f"{name} = {name}_probe.predict({MODEL}, tokens)[{layer}, 0]" for name in _LABELS]


VIEW = Hand
