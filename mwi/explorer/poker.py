"""A hand as one seat sees it, with its true and decoded equity and belief."""

from __future__ import annotations

from typing import Any

import numpy as np

from mwi.explorer.tokens import Tokens
from mwi.explorer.view import Control, Panel, chart, text
from mwi.viz import theme
from mwi.worlds.poker import vocab
from mwi.worlds.poker.world import BUCKETS

_MIDDLES = [f"{(bucket + 0.5) / len(BUCKETS):.2f}" for bucket in range(len(BUCKETS))]
_LABELS = {"equity": "equity", "belief": "belief_buckets"}


class Hand(Tokens):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self._given_probe is not None:
            raise ValueError("a poker hand is read by the model's own probes; leave out probe=")
        self.settings["layer"] = len(self._probe("equity")[0].weight) // 2

    def panels(self) -> list[Panel]:
        probes = {name: self._probe(label)[0] for name, label in _LABELS.items()}
        run, hand, layer = self._run(*probes.values()), self._game(), self.settings["layer"]
        truth = {name: hand.target(label) for name, label in _LABELS.items()}
        read = {
            name: probe.decode(run.acts[probe.site])[layer, 0].numpy()
            for name, probe in probes.items()
        }
        panels = [self._strip(run), self._prediction(run), *self._circuit_panels(run)]
        if len(turns := np.flatnonzero(truth["equity"].mask[0])):
            series = {
                "truth": (truth["equity"].values[0, turns], theme.TRUTH),
                "model": (read["equity"][turns], theme.MODEL),
            }
            title, at = f"equity at the hero's turns, probed at layer {layer}", (turns + 1).tolist()
            panels.append(chart(title, at, series, x_title="token", y_range=[-0.04, 1.04]))
        if not len(turns := np.flatnonzero(truth["belief"].mask[0])):
            return [
                *panels,
                text("The belief is exact, and shown, at a rival's turns in a hand of two."),
            ]
        series = {
            "prior": (
                hand.labels("belief_buckets", betting=False)[0, turns[-1]],
                theme.CONTROLS[1],
            ),
            "truth": (truth["belief"].values[0, turns[-1]], theme.TRUTH),
            "model": (read["belief"][turns[-1]], theme.MODEL),
        }
        title = f"belief at the rival's last turn, token {turns[-1] + 1}"
        return [*panels, chart(title, _MIDDLES, series, x_title="the rival's equity")]

    def _open(self, game: int) -> None:
        """At the last turn of the hand: after it there is nothing left to believe."""
        super()._open(game)
        if len(turns := np.flatnonzero(vocab.is_actor(np.array([self.line])))):
            self.settings["move"] = int(turns[-1]) + 1

    def _probe_controls(self) -> dict[str, Control]:
        return {"layer": Control("probe's layer", 0, len(self._probe("equity")[0].weight) - 1)}

    def _setup_code(self) -> list[str]:
        return [f"{name}_probe = {self._probe(label)[1]}" for name, label in _LABELS.items()]

    def _reading_code(self) -> list[str]:
        layer = self.settings["layer"]
        return [f"{name} = {name}_probe.predict(model, tokens)[{layer}, 0]" for name in _LABELS]
