"""An agent at one step of an episode: its species, their rates and its output, with one held."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from mwi import inputs
from mwi.choices import only_match
from mwi.dialogue.cards import CARDS
from mwi.explorer import objects
from mwi.explorer.view import AGENT, Control, Panel, View, call, chart, inside, text
from mwi.hooks.access import sites
from mwi.hooks.core import capture
from mwi.hooks.steering.knockouts import knock_out
from mwi.models.agent_loader import load_agent
from mwi.models.catalogue import shipped_agents
from mwi.reservoirs import networks
from mwi.reservoirs.tasks.rollouts import Rollouts
from mwi.viz import theme

_NONE = "none"
_MOST_SHOWN, _EPISODES, _STEPS = 24, 5, 500


class Episode(View):
    def __init__(self, agent: Any, games: inputs.Games) -> None:
        super().__init__()
        observations, self._mask = inputs.checked(agent, games)
        self._observations = observations if observations.ndim == 3 else observations[:, None]
        self.agent, self._card = agent, CARDS.get(agent.card["task"])
        self.settings = {"game": 0, "step": 0, "knock_out": _NONE, "level": 0.0}
        system = agent.reservoir
        self._species = dict(zip(system.species, system.species_names, strict=True))
        self._choices = {_NONE: "nothing", **self._species}
        self._choices |= {key: f"reaction: {name}" for key, name in system.reactions.items()}
        self._played: dict[Any, Rollouts] = {}

    def controls(self) -> dict[str, Control]:
        return {
            "game": Control("episode", 0, len(self._mask) - 1),
            "step": Control("step", 0, int(self._mask[self.settings["game"]].sum()) - 1),
            "knock_out": Control(
                "knock out", options=[*self._choices], labels=[*self._choices.values()]
            ),
            "level": Control("held at, times its mean", 0, 3, 0.1),
        }

    def set(self, name: str, value: Any) -> None:
        if name == "knock_out" and value not in self._choices:
            value = only_match(value, self._species, self.agent.reservoir.reactions)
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
        species = self.agent.reservoir.species_names[:_MOST_SHOWN]
        outputs = spaces.output_names
        if self._card and spaces.discrete:
            moves = {i: name for name, move in self._card.moves.items() for i in move.actions}
            outputs = tuple(f"{i} {moves[i]}" for i in range(spaces.n_outputs))

        def bars(title: str, site: str, names: Any, hint: str) -> Panel:
            series = {
                arm: (run[site][step, : len(names)], colour) for arm, (run, colour) in arms.items()
            }
            return chart(title, names, series, hint=hint)

        actions = {arm: spaces.action(run["output"]) for arm, (run, _) in arms.items()}
        said = [
            f"{'Here' if arm == 'agent' else 'Knocked out,'} it would {self._worded(taken[step])}"
            for arm, taken in actions.items()
        ]
        if held and spaces.discrete:
            said.append(f"They differ in {np.not_equal(*actions.values()).mean():.0%} of the steps")
        fields = (self._card and self._card.fields) or [*map(str, range(seen.shape[1]))]
        fields = fields[:_MOST_SHOWN]
        observed = {"truth": (seen[step, : len(fields)], theme.TRUTH)}
        unit = ", in deviations from its usual one" if self.agent.scales else ""
        return [
            text(self._introduction()),
            text(f"{'. '.join(said)}."),
            *self._outcome({arm: run["output"] for arm, (run, _) in arms.items()}, held),
            chart("observation", fields, observed, hint="What the agent sees."),
            bars("state", "state", species, f"The level that this sets each species to{unit}."),
            bars("rates", "rates", species, "How fast the equations say that each would change."),
            bars(
                "logits" if spaces.discrete else "action, before clipping",
                "output",
                outputs,
                "Read from the rates." + " The highest is chosen." * spaces.discrete,
            ),
        ]

    def _introduction(self) -> str:
        name, task = self.agent.reservoir.name, self.agent.card["task"]
        paper = networks.SYSTEMS.get(name)
        network = f"{name}, a {paper['family']} model," if paper else name
        aim = f": it has to {self._card.about}" if self._card else ""
        return f"An agent that acts through the network {network} plays {task}{aim}."

    def _outcome(self, outputs: dict[str, np.ndarray], held: dict[str, Any] | None) -> list[Panel]:
        """New episodes, played with and without the knock-out. They are kept while outputs are."""
        if not held:
            return []
        key = str(held), *(each.tobytes() for each in outputs.values())
        if (key, "agent") not in self._played:
            try:
                intact = self.agent.play(_EPISODES, steps=_STEPS)
            except ModuleNotFoundError as error:
                return [text(f"It cannot be played with the knock-out here: {error}.")]
            with knock_out(self.agent, **held):
                changed = self.agent.play(_EPISODES, steps=_STEPS)
            self._played.clear()
            self._played.update({(key, "agent"): intact, (key, "knocked out"): changed})
        intact, changed = (self._played[key, arm] for arm in outputs)
        said = (
            f"Over {_EPISODES} new episodes of up to {_STEPS} steps, its mean return goes from "
            f"{intact.returns.mean():,.0f} to {changed.returns.mean():,.0f}."
        )
        if self.agent.card["task"].startswith("CartPole"):
            up = [int((each.returns >= _STEPS).sum()) for each in (changed, intact)]
            said += f" The pole stays up in {up[0]} of them, and in {up[1]} without the knock-out."
        return [text(said)]

    def code(self) -> str:
        name, task = self.agent.card["reservoir"], self.agent.card["task"]
        observation = self._observations[self.settings["game"], self.settings["step"]].tolist()
        shipped = task in shipped_agents().get(name, ()) and objects.loads_again(
            self.agent, partial(load_agent, name, task), torch.tensor([observation])
        )
        agent = f"mwi.load_agent({name!r}, {task!r})" if shipped else objects.reference(self.agent)
        held = self._held()
        blocks = [call("mwi.knock_out", AGENT, **held)] if held else []
        shown = {key: self.settings[key] for key in ("knock_out", "level")}
        return objects.script(
            [
                *[f"{AGENT} = {agent}", f"observation = {observation}"],
                *inside(blocks, f"action = {AGENT}.act(observation)"),
                *["", call("mwi.explore", AGENT, "[observation]", **shown)],
            ]
        )

    def _held(self) -> dict[str, Any] | None:
        if (name := self.settings["knock_out"]) == _NONE:
            return None
        if name not in self._species:
            return {"species": name}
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
            return f"take the action {np.round(action.astype(float), 2).tolist()}"
        return self._card.moves[self._card.move(action, self.agent.spaces)].does
