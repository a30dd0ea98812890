"""Any model of tokens: its prediction, a head's attention, and that head scaled or steered."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mwi import inputs
from mwi.choices import require_one_of
from mwi.explorer import objects
from mwi.explorer.circuit import CircuitPanel
from mwi.explorer.forward import forward
from mwi.explorer.view import (
    CIRCUIT,
    DIRECTION,
    GAMES,
    MODEL,
    PROBE,
    WORLD,
    Control,
    Edit,
    Panel,
    View,
    buttons,
    call,
    chart,
    inside,
    text,
    tokens,
)
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import edits
from mwi.hooks.core.units import live_tokens
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.stored import load_probe
from mwi.hooks.probes.training import train_probe
from mwi.hooks.steering.directions import steer
from mwi.inputs import prompts, tokenizing
from mwi.models.catalogue import is_published, name_of
from mwi.models.loading import load
from mwi.viz import labels, theme
from mwi.worlds import registry
from mwi.worlds.base import FIT_SEED, Episodes

_SHOWN_TOKENS, _NAMED_CHANGES = 8, 3
_FIT_TOKENS = 12_000
_UNCHANGED = {"scale": 1.0, "steer": 0.0}


class Run(NamedTuple):
    probs: Float[np.ndarray, " vocab"]
    attention: Float[np.ndarray, " key"] | None
    acts: dict[str, Float[Tensor, "layer 1 pos d"]]
    """At each site that a probe reads."""
    changes: list[str]
    before: Float[np.ndarray, " vocab"] | None
    """The prediction without those changes, if there are any."""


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
        if probe is not None:
            probe._check(model)
        self._given_probe, self._probes = probe, dict[Any, Probe]()
        self._recipes: dict[int, str] = {}
        self._given_direction = None if direction is None else edits.finite(direction, "direction")
        self._patterns, self._heads = (self._points(site) for site in ("pattern", "z"))
        self.settings = {"game": 0, "head_layer": 0, "head": 0, "heads": {}, **_UNCHANGED}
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
        elif name == "heads":
            self._set_heads(value)
        else:
            super().set(name, value)
        if name in ("head_layer", "head") and self._circuit:
            self.settings["node"] = self._head
        if name == "game":
            self._open(self.settings["game"])
        if name in _UNCHANGED:
            own = {k: self.settings[k] for k in _UNCHANGED if self.settings[k] != _UNCHANGED[k]}
            every = self.settings["heads"] | {self._head: own}
            self.settings["heads"] = {head: changes for head, changes in every.items() if changes}
        # A change stays with its head, and the sliders show those of the head that is looked at.
        self.settings |= _UNCHANGED | self.settings["heads"].get(self._head, {})

    def click(self, panel: str, index: int) -> None:
        if panel == "buttons":
            self._press([*self._buttons()][index])
        elif self._circuit and panel == "circuit nodes":
            self.set("node", self._circuit.nodes[index])
        elif self._circuit and panel == "circuit edges":
            self.set("off", sorted({*self.settings["off"]} ^ {self._circuit.edges[index]}))
        else:
            self.set("move", index + 1)

    def panels(self) -> list[Panel]:
        return self._usual_panels(self._run())

    def code(self) -> str:
        given = {"probe": self._given_probe, "direction": self._given_direction}
        passed = [f"{name}=explored_{name}" for name, value in given.items() if value is not None]
        lines = [f"{MODEL} = {self._model_code()}"]
        if self.world:
            lines.append(f"{WORLD} = {self._world_code()}")
        if self._given_probe is not None:
            lines.append(f"{PROBE} = {self._probe_code(self._given_probe)}")
        if self._given_direction is not None:
            lines.append(f"{DIRECTION} = {objects.reference(self._given_direction)}")
        if self._circuit:
            lines.append(f"{CIRCUIT} = {objects.reference(self._circuit.circuit)}")
            partner = self._circuit.partner(self.settings["game"])
            passed += [f"circuit={CIRCUIT}", f"corrupt={partner and [partner]}"]
        device = inputs.device(self.model)
        place = {} if device.type == "cpu" else {"device": str(device)}
        lines += self._setup_code()
        lines.append(f"tokens = {call('torch.tensor', str([self.prefix]), **place)}")
        if self.prefix:
            blocks = [edit.code for edit in self._edits()]
            if any(isinstance(m, nn.Dropout) and m.training for m in inputs.modules(self.model)):
                blocks.append(f"mwi.inputs.without_dropout({MODEL})")
            body = [f"probs = {MODEL}(tokens)[0, -1].softmax(-1)", *self._reading_code()]
            lines += inside(blocks, ("\n    " if blocks else "\n").join(body))
            lines += self._explaining_code()
        shown = {name: value for name, value in self._state().items() if name != "game"}
        games = f"{WORLD}.from_tokens([{self.line}])" if self.world else str([self.line])
        again = call("mwi.explore", MODEL, GAMES, *passed, **shown)
        return objects.script([*lines, "", f"{GAMES} = {games}", again])

    @property
    def prefix(self) -> list[int]:
        return self.line[: self.settings["move"]]

    @property
    def _head(self) -> str:
        return "a{head_layer}.h{head}".format_map(self.settings)

    def _model_code(self) -> str:
        source, example = str(self.source), torch.tensor([self.line or [0]])
        # A published model was loaded here, by its name, so nothing else can have changed it.
        if is_published(self.source) or (
            self.source and objects.loads_again(self.model, partial(load, source), example)
        ):
            return f"mwi.load({source!r})"
        return objects.reference(self.model)

    def _world_code(self) -> str:
        assert self.world is not None
        named = registry.find(name := self.world.name)
        if name not in registry.registered and type(named) is type(self.world):
            return f"mwi.world({name!r})"
        return objects.reference(self.world)

    def _probe_code(self, probe: Probe) -> str:
        if self._checksum() != self._first_checksum:
            return f"{objects.reference(probe)}.crossed()"
        return self._recipes.get(id(probe)) or objects.reference(probe)

    def _checksum(self) -> float:
        """It notices a change of the weights, and takes far less time than their fingerprint."""
        return sum(float(weight.detach().sum()) for _, weight in self.model.named_parameters())

    def _buttons(self) -> dict[str, bool]:
        found = {"Reset the heads": self.settings["heads"]} if self._heads else {}
        return found | ({"Switch all edges on": self.settings["off"]} if self._circuit else {})

    def _press(self, label: str) -> None:
        self.set(*(("heads", {}) if label == "Reset the heads" else ("off", [])))

    def _open(self, game: int) -> None:
        self.line = self._tokens[game, self._mask[game]].tolist()
        self.settings["move"] = len(self.line)

    def _checked(self, tokens: Any) -> list[int]:
        games = self.world.from_tokens(tokens) if self.world else tokens
        given = prompts.whole(self.model, games)
        return given.tokens[0, given.mask[0]].tolist()

    def _state(self) -> dict[str, Any]:
        chosen = [name for name in ("off", "node") if self.settings[name]]
        chosen += ["heads"] if {*self.settings["heads"]} - {self._head} else []
        return {name: self.settings[name] for name in [*self.controls(), *chosen]}

    def _set_heads(self, heads: Any) -> None:
        if not isinstance(heads, Mapping) or not all(
            isinstance(x, Mapping) for x in heads.values()
        ):
            raise ValueError('heads maps each head to its changes, as {"a6.h0": {"scale": 0}} does')
        looked_at = {name: self.settings[name] for name in ("head_layer", "head", "node")}
        self.settings["heads"] = {}
        for head, changes in heads.items():
            for name, number in zip(("head_layer", "head"), _numbers(head), strict=True):
                self.set(name, number)
            for name, value in changes.items():
                require_one_of(name, _UNCHANGED, "change of a head")
                self.set(name, value)
        self.settings |= looked_at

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
        added = self._circuit.written(run.acts["mlp_out"][int(node[1:]), 0, -1], self._playable())
        return f"what {node} adds to the logits", added

    def _usual_panels(self, run: Run, *own: Panel) -> list[Panel]:
        shown = [buttons(self._buttons()), *self._notes(run), self._strip(run)]
        return [*shown, self._prediction(run), *own, *self._graph_panels(run)]

    def _notes(self, run: Run) -> list[Panel]:
        notes = []
        if run.before is not None:
            moved = np.argsort(-abs(run.probs - run.before))[:_NAMED_CHANGES].tolist()
            each = (
                f"{name.strip()} {run.before[token]:.1%} → {run.probs[token]:.1%}"
                for token, name in zip(moved, self._names(moved), strict=True)
            )
            notes.append(f"With {', '.join(run.changes)}, these move most: {', '.join(each)}.")
        if run.acts.keys() - self._sites_read() and self._checksum() != self._first_checksum:
            notes.append("The model's weights have changed, and its probes were not fitted again.")
        return [*map(text, notes)]

    def _graph_panels(self, run: Run, *, charted: bool = True) -> list[Panel]:
        if not self._circuit:
            return []
        off, node, heads = (self.settings[name] for name in ("off", "node", "heads"))
        panels = [self._circuit.panel(off, node, heads, self._line_names())]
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

    def _explaining_code(self) -> list[str]:
        return []

    def _towards(self) -> str:
        """What steering is along. Empty where there is nothing to steer along."""
        return "" if self._given_direction is None else "along your direction"

    def _directions(self) -> Tensor:
        assert self._given_direction is not None
        return self._given_direction

    def _edits(self) -> Iterator[Edit]:
        if self._circuit and self.settings["off"]:  # first, as it needs a model with no hook
            yield self._circuit.cut(self.settings["off"], self.settings["game"], self.prefix)
        for name, changes in self.settings["heads"].items():
            layer, head = _numbers(name)
            if "scale" in changes:
                scale = changes["scale"]
                options = {"layer": layer, "head": head, "mode": "scale", "strength": scale}
                code = call("mwi.steer", MODEL, **options)
                yield Edit(steer(self.model, **options), code, f"{name} scaled by {scale:g}")
            if strength := changes.get("steer"):
                options = {"layer": layer, "head": head, "strength": strength}
                vector, named = self._directions(), DIRECTION
                if vector.ndim == 3:
                    vector, named = vector[layer, head], f"{named}[{layer}, {head}]"
                block = steer(self.model, direction=vector, **options)
                code = call("mwi.steer", MODEL, f"direction={named}", **options)
                yield Edit(block, code, f"{name} steered by {strength:g}")

    def _sites_read(self) -> list[str]:
        """Besides those of the probes."""
        return ["mlp_out"] if self.settings["node"].startswith("m") else []

    def _run(self, *probes: Probe) -> Run:
        changes, settings = [*self._edits()], self.settings
        blocks = [edit.block for edit in changes]
        sites_read = {*self._sites_read(), *(probe.site for probe in probes)}
        pattern = self._patterns[settings["head_layer"] :][:1]
        probs, acts, patterns = forward(self.model, self.prefix, blocks, sites_read, pattern)
        attention = patterns[0][0, -1, settings["head"]].cpu().float().numpy() if patterns else None
        before = forward(self.model, self.prefix)[0] if changes else None
        return Run(probs, attention, acts, [edit.words for edit in changes], before)

    def _probe(self, label: str, variant: str | None = None) -> Probe:
        """The one kept with the model, or else one fitted now."""
        if (key := (label, variant)) in self._probes:
            return self._probes[key]
        named: dict[str, Any] = {} if variant is None else {"variant": variant}
        probe = None
        if self.source:
            with suppress(FileNotFoundError, ValueError):  # an imported file keeps none
                probe = load_probe(self.source, label, **named)
                code = call("mwi.load_probe", repr(str(self.source)), repr(label), **named)
        if probe is None:
            games, sampled = self._fitting_games
            probe = train_probe(self.model, games, label, **named)
            code = call("mwi.train_probe", MODEL, sampled, repr(label), **named)
        self._probes[key], self._recipes[id(probe)] = probe, code
        return probe

    @cached_property
    def _fitting_games(self) -> tuple[Episodes, str]:
        """And the code that gives them."""
        assert self.world is not None
        n = max(_FIT_TOKENS // int(self.world.sample(20, FIT_SEED).mask.sum(1).mean()), 2)
        return self.world.sample(n, FIT_SEED), f"{WORLD}.sample({n}, seed={FIT_SEED})"

    @cached_property
    def _played(self) -> Int[np.ndarray, " token"]:
        return live_tokens(self.model).numpy()

    def _playable(self) -> Int[np.ndarray, " token"]:
        """The tokens that a logit is fairly compared with."""
        return self._played

    def _names(self, tokens: list[int]) -> list[str]:
        if not self.world:
            return tokenizing.names(self.model, tokens)
        vocab = self.world.vocab  # which the model may not know of
        return [labels.visible(vocab[t]) if t < len(vocab) else str(t) for t in tokens]

    def _line_names(self) -> list[str]:
        return self._names(self.line)

    def _attention_title(self) -> str:
        return "attention of layer {head_layer}, head {head}".format_map(self.settings)

    def _strip(self, run: Run) -> Panel:
        now = len(self.prefix)
        look: dict[str, Any] = {"now": now - 1, "faded_from": now}
        if run.attention is not None:
            look["about"] = f"The tokens are shaded by the {self._attention_title()}."
        shade = np.empty(0) if run.attention is None else run.attention
        return tokens("tokens", "Click a token to go there.", self._line_names(), shade, **look)

    def _prediction(self, run: Run) -> Panel:
        series = {"model": (run.probs, theme.MODEL)}
        if run.before is not None:
            series["before your changes"] = run.before, theme.CONTROLS[1]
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


def _numbers(head: str) -> tuple[int, int]:
    """Its layer, and its number in that layer."""
    if not (found := re.fullmatch(r"a(\d+)\.h(\d+)", str(head))):
        raise ValueError(f"{head!r} is not a head's name, such as 'a6.h0'")
    return int(found[1]), int(found[2])
