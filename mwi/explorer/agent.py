"""An agent at one step of an episode: its species, their rates and its output, with one held."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from mwi import inputs
from mwi.dialogue.cards import CARDS
from mwi.explorer.view import Control, Panel, View, call, chart, inside, text
from mwi.hooks.core import capture, sites
from mwi.hooks.steering.knockouts import knock_out
from mwi.models import agent_file
from mwi.models.catalogue import shipped_agents
from mwi.viz import theme

_NONE = "none"
_MOST_SHOWN = 24


class Episode(View):
    def __init__(self, agent: Any, games: inputs.Games) -> None:
        super().__init__()
        observations, self._mask = inputs.tokens_and_mask(agent, games)
        self._observations = observations if observations.ndim == 3 else observations[:, None]
        self.agent, self._card = agent, CARDS.get(agent.card["task"])
        self.settings = {"game": 0, "step": 0, "knock_out": _NONE, "level": 0.0}

    def controls(self) -> dict[str, Control]:
        return {
            "game": Control("episode", 0, len(self._mask) - 1),
            "step": Control("step", 0, int(self._mask[self.settings["game"]].sum()) - 1),
            "knock_out": Control("knock out", options=[_NONE, *self.agent.reservoir.species]),
            "level": Control("held at, times its mean", 0, 3, 0.1),
        }

    def set(self, name: str, value: Any) -> None:
        super().set(name, value)
        if name == "game":
            self.settings["step"] = 0

    def click(self, panel: str, index: int) -> None:
        raise ValueError("nothing here takes a click")

    def panels(self) -> list[Panel]:
        game, step, spaces = self.settings["game"], self.settings["step"], self.agent.spaces
        seen = self._observations[game, self._mask[game]]
        arms = {"agent": (self._read(seen, None), theme.MODEL)}
        if held := self._held():
            arms["knocked out"] = self._read(seen, held), theme.EDIT
        species = self.agent.reservoir.species[:_MOST_SHOWN]
        outputs = spaces.output_names
        if self._card and spaces.discrete:
            moves = {i: name for name, move in self._card.moves.items() for i in move.actions}
            outputs = tuple(f"{i} {moves[i]}" for i in range(spaces.n_outputs))

        def bars(title: str, site: str, names: Any) -> Panel:
            series = {
                arm: (run[site][step, : len(names)], colour) for arm, (run, colour) in arms.items()
            }
            return chart(title, names, series)

        actions = {arm: spaces.action(run["output"]) for arm, (run, _) in arms.items()}
        said = [
            f"{arm.capitalize()}: {self._worded(taken[step])}" for arm, taken in actions.items()
        ]
        if held and spaces.discrete:
            said.append(f"They differ in {np.not_equal(*actions.values()).mean():.0%} of the steps")
        fields = (self._card and self._card.fields) or [*map(str, range(seen.shape[1]))]
        fields = fields[:_MOST_SHOWN]
        observed = {"truth": (seen[step, : len(fields)], theme.TRUTH)}
        return [
            text(f"{'. '.join(said)}."),
            chart("observation", fields, observed),
            bars(
                "state, in deviations from the mean" if self.agent.scales else "state",
                "state",
                species,
            ),
            bars("rates", "rates", species),
            bars("logits" if spaces.discrete else "action, before clipping", "output", outputs),
        ]

    def code(self) -> str:
        name, task = self.agent.card["reservoir"], self.agent.card["task"]
        loading = "# `agent` is the one that you gave to explore."
        if task in shipped_agents().get(name, ()):
            shipped = agent_file.read_card(agent_file.locate(name, task))["fingerprint"]
            if shipped == self.agent.card["fingerprint"]:
                loading = f"agent = mwi.load_agent({name!r}, {task!r})"
        observation = self._observations[self.settings["game"], self.settings["step"]].tolist()
        held = self._held()
        blocks = [call("mwi.knock_out", "agent", **held)] if held else []
        shown = {key: self.settings[key] for key in ("knock_out", "level")}
        return "\n".join(
            [
                *["import mwi", "", loading, f"observation = {observation}"],
                *inside(blocks, "action = agent.act(observation)"),
                *["", call("mwi.explore", "agent", "[observation]", **shown)],
            ]
        )

    def _held(self) -> dict[str, Any] | None:
        if (name := self.settings["knock_out"]) == _NONE:
            return None
        index, scales = self.agent.reservoir.species.index(name), self.agent.scales
        return {
            "species": name,
            "to": round(self.settings["level"] * (scales.mean[index] if scales else 1), 9),
        }

    def _read(self, seen: np.ndarray, held: dict[str, Any] | None) -> dict[str, np.ndarray]:
        names = ("state", "rates", "output")
        points = [sites.locate(self.agent, name, None) for name in names]
        with torch.inference_mode(), knock_out(self.agent, **held) if held else nullcontext():
            acts = capture.record(
                self.agent, torch.tensor(seen, device=inputs.device(self.agent)), points
            )
        found = {name: values[:, 0].cpu().numpy() for name, values in zip(names, acts, strict=True)}
        if scales := self.agent.scales:
            found["state"] = (found["state"] - scales.mean) / scales.deviation
        return found

    def _worded(self, action: np.ndarray) -> str:
        if self._card is None:
            return f"action {np.round(action.astype(float), 2).tolist()}"
        return self._card.moves[self._card.move(action, self.agent.spaces)].does
