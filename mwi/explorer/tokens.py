"""Any model of tokens: its prediction, a head's attention, and that head scaled or steered."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.explorer.circuit import CircuitPanel
from mwi.explorer.forward import forward
from mwi.explorer.view import (
    DIRECTION,
    GAMES,
    MODEL,
    Control,
    Edit,
    Panel,
    View,
    buttons,
    call,
    chart,
    inside,
    rounded,
    text,
)
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import has_hooks
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import edits
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.stored import load_probe
from mwi.hooks.probes.training import train_probe
from mwi.hooks.steering.directions import steer
from mwi.inputs import prompts
from mwi.models.catalogue import name_of
from mwi.viz import theme
from mwi.worlds import registry
from mwi.worlds.base import FIT_SEED, Episodes

_SHOWN_TOKENS = 8
_FIT_TOKENS = 12_000


class Run(NamedTuple):
    probs: Float[np.ndarray, " vocab"]
    attention: Float[np.ndarray, " key"] | None
    acts: dict[str, Float[Tensor, "layer 1 pos d"]]
    """At each site that a probe reads."""


class Tokens(View):
    UNIT, FIRST_MOVE = "token", 1

    def __init__(
        self,
        model: Hookable,
        games: inputs.Games,
        source: str | os.PathLike[str] | None,
        probe: Probe | None,
        direction: Tensor | ArrayLike | None,
        circuit: CircuitPanel | None,
    ) -> None:
        super().__init__()
        self.model, self.games, self.source = (
            model,
            games,
            source or name_of(sites.fingerprint(model)),
        )
        self.world = games.world if isinstance(games, Episodes) else None
        given = prompts.fitted(model, games)
        self._tokens, self._mask = given.tokens.numpy(), given.mask.numpy()
        self._given_probe, self._probes = probe, dict[Any, tuple[Probe, str]]()
        self._given_direction = None if direction is None else edits.finite(direction, "direction")
        self._patterns, self._heads = (self._points(site) for site in ("pattern", "z"))
        self.settings = {"game": 0, "head_layer": 0, "head": 0, "scale": 1.0, "steer": 0.0}
        self._circuit, self._first_checksum = circuit, self._checksum()
        self.settings |= {"off": [], "node": ""}
        self.line: list[int] = []
        self._open(0)

    def controls(self) -> dict[str, Control]:
        controls = {
            "game": Control("game", 0, len(self._tokens) - 1),
            "move": Control(self.UNIT, self.FIRST_MOVE, len(self.line)),
            **self._probe_controls(),
        }
        if points := self._heads or self._patterns:
            controls["head_layer"] = Control("head's layer", options=range(len(points)))
            controls["head"] = Control(
                "head", options=range(sites.n_heads(self.model, points[0]) or 1)
            )
        if self._heads:
            controls["scale"] = Control("scale it (0 ablates)", -2, 4, 0.1)
        if self._heads and (towards := self._towards()):
            controls["steer"] = Control(f"steer it {towards}", -16, 16, 0.25)
        return controls

    def set(self, name: str, value: Any) -> None:
        if name == "tokens":
            self.line = self._checked(value)
            self.settings["move"] = len(self.line)
            return
        if self._circuit and name in ("off", "node"):
            self._set_in_circuit(self._circuit, name, value)
            return
        super().set(name, value)
        if name in ("head_layer", "head") and self._circuit:
            self.settings["node"] = "a{head_layer}.h{head}".format_map(self.settings)
        if name == "game":
            self._open(self.settings["game"])

    def click(self, panel: str, index: int) -> None:
        if panel == "buttons":
            self._press([*self._buttons()][index])
        elif self._circuit and panel == "nodes":
            self.set("node", self._circuit.nodes[index])
        elif self._circuit and panel == "edges":
            self.set("off", sorted({*self.settings["off"]} ^ {self._circuit.edges[index]}))
        else:
            self.set("move", index + 1)

    def panels(self) -> list[Panel]:
        run = self._run()
        panels = [self._strip(run), self._prediction(run), *self._circuit_panels(run)]
        return [buttons(self._buttons()), *panels]

    def code(self) -> str:
        lines = ["import torch", "", "import mwi", ""]
        if self.source and self._is_as_loaded():
            lines.append(f"{MODEL} = mwi.load({str(self.source)!r})")
        else:
            lines.append(f"{MODEL} = model  # the one that you gave to explore")
        if self.world and self._world_code == "world":
            lines.append("# `world` is that of the games that you gave to explore.")
        if self._given_direction is not None:
            lines.append(f"{DIRECTION} = direction  # the one that you gave to explore")
        lines += [*self._setup_code(), f"tokens = torch.tensor([{self.prefix}])"]
        if self.prefix:
            blocks = [edit.code for edit in self._edits()]
            body = [f"probs = {MODEL}(tokens)[0, -1].softmax(-1)", *self._reading_code()]
            lines += inside(blocks, ("\n    " if blocks else "\n").join(body))
        shown = {name: value for name, value in self._state().items() if name != "game"}
        games = f"{self._world_code}.from_tokens([{self.line}])" if self.world else str([self.line])
        given = {"probe": self._given_probe, "direction": self._given_direction}
        passed = [f"{name}=explored_{name}" for name, value in given.items() if value is not None]
        if self._circuit:
            lines.append("# `circuit` is the one that you gave to explore.")
            partner = self._circuit.partner(self.settings["game"])
            passed += ["circuit=circuit", f"corrupt={partner and [partner]}"]
        return "\n".join(
            [
                *lines,
                "",
                f"{GAMES} = {games}",
                call("mwi.explore", MODEL, GAMES, *passed, **shown),
            ]
        )

    @property
    def prefix(self) -> list[int]:
        return self.line[: self.settings["move"]]

    def _is_as_loaded(self) -> bool:
        return not has_hooks(self.model) and self._checksum() == self._first_checksum

    def _checksum(self) -> float:
        """It notices a change of the weights, and takes far less time than their fingerprint."""
        return sum(float(weight.detach().norm()) for _, weight in self.model.named_parameters())

    def _buttons(self) -> dict[str, bool]:
        moved = (self.settings["scale"], self.settings["steer"]) != (1, 0)
        return {"Reset the head": moved} if self._heads else {}

    def _press(self, label: str) -> None:
        self.settings |= {"scale": 1.0, "steer": 0.0}

    def _open(self, game: int) -> None:
        self.line = self._tokens[game, self._mask[game]].tolist()
        self.settings["move"] = len(self.line)

    def _checked(self, tokens: Any) -> list[int]:
        games = self.world.from_tokens(tokens) if self.world else tokens
        given = prompts.whole(self.model, games)
        return given.tokens[0, given.mask[0]].tolist()

    def _state(self) -> dict[str, Any]:
        chosen = [name for name in ("off", "node") if self.settings[name]]
        return {name: self.settings[name] for name in [*self.controls(), *chosen]}

    def _set_in_circuit(self, circuit: CircuitPanel, name: str, value: Any) -> None:
        if name == "off":
            self.settings["off"] = [circuit.graph.edges[i] for i in circuit.graph.numbers(value)]
            return
        require_one_of(value, circuit.graph.nodes, "node")
        layer, _, head = value[1:].partition(".h")
        if head:
            self.settings |= {"head_layer": int(layer), "head": int(head)}
        elif value[0] == "m" and "layer" in self.settings:
            self.settings["layer"] = int(layer)
        self.settings["node"] = value

    def _written(self, run: Run) -> tuple[str, Float[np.ndarray, " vocab"]] | None:
        """If an MLP is chosen in the circuit, a title and what it adds to each logit."""
        if not self._circuit or not (node := self.settings["node"]).startswith("m"):
            return None
        added = self._circuit.written(run.acts["mlp_out"][int(node[1:]), 0, -1])
        return f"what {node} adds to the logits", added

    def _circuit_panels(self, run: Run, *, charted: bool = True) -> list[Panel]:
        if not self._circuit:
            return []
        panels = [self._circuit.panel(self.settings["off"], self.settings["node"])]
        if charted and (written := self._written(run)):
            title, added = written
            top = np.argsort(-abs(added))[:_SHOWN_TOKENS]
            series = {"share of the largest": (added[top], theme.MODEL)}
            panels.append(chart(title, self._names(top.tolist()), series))
        return panels

    def _points(self, site: str) -> list[Point]:
        try:
            return sites.resolve(self.model, site)
        except ValueError:
            return []

    def _probe_controls(self) -> dict[str, Control]:
        return {}

    def _setup_code(self) -> list[str]:
        return []

    def _reading_code(self) -> list[str]:
        return []

    def _towards(self) -> str:
        """What steering is along. Empty where there is nothing to steer along."""
        return "" if self._given_direction is None else "along your direction"

    def _directions(self) -> Tensor:
        assert self._given_direction is not None
        return self._given_direction

    def _edits(self) -> Iterator[Edit]:
        layer, head, scale, strength = (
            self.settings[k] for k in ("head_layer", "head", "scale", "steer")
        )
        if self._circuit and self.settings["off"]:  # first, as it needs a model with no hook
            yield self._circuit.cut(self.settings["off"], self.settings["game"], self.prefix)
        if scale != 1:
            options = {"layer": layer, "head": head, "mode": "scale", "strength": scale}
            yield Edit(steer(self.model, **options), call("mwi.steer", MODEL, **options))
        if strength:
            options, vectors = (
                {"layer": layer, "head": head, "strength": strength},
                self._directions(),
            )
            each = vectors.ndim == 3
            block = steer(
                self.model, direction=vectors[layer, head] if each else vectors, **options
            )
            named = f"direction={DIRECTION}[{layer}, {head}]" if each else f"direction={DIRECTION}"
            yield Edit(block, call("mwi.steer", MODEL, named, **options))

    def _run(self, *probes: Probe) -> Run:
        blocks = [edit.block for edit in self._edits()]
        sites_read, settings = {probe.site for probe in probes}, self.settings
        if settings["node"].startswith("m"):
            sites_read.add("mlp_out")
        pattern = self._patterns[settings["head_layer"] :][:1]
        logits, acts, patterns = forward(self.model, self.prefix, blocks, sites_read, pattern)
        attention = patterns[0][0, -1, settings["head"]].cpu().float().numpy() if patterns else None
        return Run(logits.float().softmax(-1).cpu().numpy(), attention, acts)

    def _probe(self, label: str, variant: str | None = None) -> tuple[Probe, str]:
        """The one kept with the model, or else one fitted now; and the code that gives it."""
        named: dict[str, Any] = {} if variant is None else {"variant": variant}
        if (key := (label, variant)) not in self._probes and self.source:
            with suppress(FileNotFoundError, ValueError):  # an imported file keeps none
                code = call("mwi.load_probe", repr(str(self.source)), repr(label), **named)
                self._probes[key] = load_probe(self.source, label, **named), code
        if key not in self._probes:
            assert self.world is not None
            n = max(_FIT_TOKENS // self._usual_length, 2)
            games = f"{self._world_code}.sample({n}, seed={FIT_SEED})"
            probe = train_probe(self.model, self.world.sample(n, FIT_SEED), label, **named)
            self._probes[key] = probe, call("mwi.train_probe", MODEL, games, repr(label), **named)
        return self._probes[key]

    @cached_property
    def _world_code(self) -> str:
        assert self.world is not None
        return f"mwi.world({self.world.name!r})" if registry.find(self.world.name) else "world"

    @cached_property
    def _usual_length(self) -> int:
        assert self.world is not None
        return int(self.world.sample(20, FIT_SEED).mask.sum(1).mean())

    def _names(self, tokens: list[int]) -> list[str]:
        if self.world:
            return [self.world.vocab[t] if t < len(self.world.vocab) else str(t) for t in tokens]
        tokenizer = getattr(self.model, "tokenizer", None)
        return [tokenizer.decode(token) if tokenizer else str(token) for token in tokens]

    def _line_names(self) -> list[str]:
        return self._names(self.line)

    def _attention_title(self) -> str:
        return "attention of layer {head_layer}, head {head}".format_map(self.settings)

    def _strip(self, run: Run) -> Panel:
        title = "Click a token to go there"
        if self._patterns:
            title += f"; shaded by the {self._attention_title()}"
        shade = [] if run.attention is None else rounded(run.attention)
        return {
            "kind": "tokens",
            "title": title,
            "names": self._line_names(),
            "shade": shade,
            "now": len(self.prefix),
        }

    def _prediction(self, run: Run) -> Panel:
        series = {"model": (run.probs, theme.MODEL)}
        if self.world:
            if not self.world.loss_weights(games := self._game())[0, -1]:
                return text("The model was not trained to predict what comes next here.")
            if self.world.probs_hold_for(games):
                exact = self.world.next_token_probs(games)[0, -1]
                series["truth"] = np.pad(exact, (0, len(run.probs) - len(exact))), theme.TRUTH
        summed = np.sum([probs for probs, _ in series.values()], 0)
        top = np.argsort(-summed)[: np.clip((summed > 1e-3).sum(), 2, _SHOWN_TOKENS)]
        shown = {name: (probs[top], colour) for name, (probs, colour) in series.items()}
        return chart("the next token", self._names(top.tolist()), shown)

    def _game(self, length: int | None = None) -> Episodes:
        """The game so far."""
        assert isinstance(self.games, Episodes)
        if self.line == self._tokens[game := self.settings["game"], self._mask[game]].tolist():
            return inputs.cut(self.games[game], length or len(self.prefix))
        return inputs.cut(self.games.world.from_tokens([self.line]), length or len(self.prefix))
