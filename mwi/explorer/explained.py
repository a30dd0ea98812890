"""The view of tokens, in which a prediction opens its graph and an MLP opens its neurons."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from mwi import inputs
from mwi.explorer.explanation_panels import graph_panel, neurons_panel
from mwi.explorer.tokens import Run, Tokens
from mwi.explorer.view import MODEL, Control, Panel, call, text, tokens
from mwi.hooks.access.hooking import has_hooks, without_hooks
from mwi.hooks.core.usual_metrics import tokens_of
from mwi.hooks.engine.transformer import transformer_of
from mwi.hooks.explanations.rules import Rules, explain_neurons
from mwi.hooks.explanations.tracing import Trace, moved_by, trace
from mwi.studies.general.labels import worth_probing

_LIKELY, _LISTED, _MOST_VALUES = 6, 10, 128
_CLOSE = "Close the graph"


class Explained(Tokens):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.settings |= {"explain": None, "neurons": None, "row": None}
        self._layers, self._can_trace = self._points("mlp_post"), False
        with suppress(ValueError):
            self._can_trace = transformer_of(self.model, "a graph").has("mlp_post")
        # Both take seconds, and the next click is likely to need them again.
        self._traces: dict[Any, Trace] = {}
        self._rules: dict[Any, Rules] = {}

    def controls(self) -> dict[str, Control]:
        if not self._layers:
            return super().controls()
        layers = range(len(self._layers))
        menu = Control(
            "neurons of layer", options=[None, *layers], labels=["none", *map(str, layers)]
        )
        return super().controls() | {"neurons": menu}

    def set(self, name: str, value: Any) -> None:
        if name == "explain":
            self._explain(value)
            return
        super().set(name, value)
        if name in ("game", "move", "tokens", "variant"):  # a graph is of one position
            self._explain(None)
        elif name == "node" and value.startswith("m") and self._layers:
            self.set("neurons", int(value[1:]))
        elif name == "neurons":
            self.settings["row"] = None

    def click(self, panel: str, index: int) -> None:
        if panel == "likely":
            self._explain(self._likely[index])
        elif panel != "trace nodes":
            super().click(panel, index)
        elif (node := self._trace().nodes.iloc[index])["kind"] == "neuron":
            self.settings |= {"neurons": int(node["layer"]), "row": index}

    def _explain(self, token: int | str | None) -> None:
        if token is not None:
            if not (self._can_trace and self.prefix):
                raise ValueError("a graph needs a prediction by a transformer of a known family")
            token = self._number_of(token)
        self.settings |= {"explain": token, "row": None}

    def _number_of(self, token: int | str) -> int:
        if len(found := tokens_of(self.model, token)) != 1:
            raise ValueError(f"explain takes one token, and {token!r} is {len(found)}")
        return int(found)

    def _against(self) -> list[int] | None:
        """What the explained token is compared with. None stands for all the others."""
        return None

    def _buttons(self) -> dict[str, bool]:
        return super()._buttons() | ({} if self.settings["explain"] is None else {_CLOSE: True})

    def _press(self, label: str) -> None:
        if label == _CLOSE:
            self.settings |= {"explain": None, "neurons": None, "row": None}
        else:
            super()._press(label)

    def _state(self) -> dict[str, Any]:
        state = super()._state() | {"explain": self.settings["explain"]}
        # An MLP that is chosen in the circuit would open its neurons.
        kept = ["neurons"] if self.settings["node"].startswith("m") else []
        return {name: value for name, value in state.items() if value is not None or name in kept}

    def _sites_read(self) -> list[str]:
        return super()._sites_read() + ([] if self.settings["neurons"] is None else ["mlp_post"])

    def _explaining_code(self) -> list[str]:
        lines, layer = [], self.settings["neurons"]
        if layer is not None and self._rule_labels:
            given = MODEL, self._fitting_games[1], repr(self._rule_labels)
            lines.append(f"explored_rules = {call('mwi.explain_neurons', *given, layer=layer)}")
        if (token := self.settings["explain"]) is not None:
            traced = call("mwi.trace", MODEL, "tokens", token=token, against=self._against())
            lines.append(f"explored_graph = {traced}")
        return lines

    @cached_property
    def _rule_labels(self) -> list[str]:
        """A rule can only speak of labels that are known at nearly every token."""
        if self.world is None:
            return []
        games = self._fitting_games[0][:20]
        targets = {label: games.target(label) for label in worth_probing(games)}
        return [
            label
            for label, target in targets.items()
            if target.mask.sum() >= 0.9 * games.mask.sum()
            and target.values[0, 0].size <= _MOST_VALUES
        ]

    def _trace(self) -> Trace:
        token, against = self.settings["explain"], self._against()
        key = str([self.prefix, token, against, self._checksum(), has_hooks(self.model)])
        if key not in self._traces:
            self._traces = {key: trace(self.model, [self.prefix], token=token, against=against)}
        return self._traces[key]

    def _about(self, layer: int, neuron: Any) -> str:
        """Its rule if its layer is open, as to fit every layer's would take too long."""
        if layer != self.settings["neurons"] or not self._rule_labels:
            return moved_by(self.model, self._layers[layer], neuron, self._playable(), self._names)
        if (key := (layer, self._checksum())) not in self._rules:
            games, labels = self._fitting_games[0], self._rule_labels
            with without_hooks(inputs.modules(self.model)):
                self._rules[key] = explain_neurons(self.model, games, labels, layer=layer)
        return self._rules[key]._about(neuron.unit)

    def _usual_panels(self, run: Run, *own: Panel) -> list[Panel]:
        panels = super()._usual_panels(run, *own)
        if self._can_trace:
            self._likely = likely = np.argsort(-run.probs)[:_LIKELY].tolist()
            names = [
                f"{name} {run.probs[t]:.1%}"
                for t, name in zip(likely, self._names(likely), strict=True)
            ]
            chosen = likely.index(token) if (token := self.settings["explain"]) in likely else None
            hint, about = "Click one to explain it.", "These are the likeliest next tokens."
            panels.insert(1, tokens("likely", hint, names, [], now=chosen, about=about))
        return panels

    def _graph_panels(self, run: Run, *, charted: bool = True) -> list[Panel]:
        panels, graph = super()._graph_panels(run, charted=charted), None
        if (token := self.settings["explain"]) is not None:
            try:
                graph = self._trace()
            except ValueError as error:  # such as for a hook of the user's: the rest still holds
                panels.append(text(f"There is no graph: {error}."))
        if graph is not None:
            abouts = [
                self._about(node.layer, node) if node.kind == "neuron" else ""
                for node in graph.nodes.itertuples()
            ]
            names = self._names([token])[0], self._line_names()
            panel = graph_panel(graph, *names, abouts, self.settings["row"])
            panel["about"] = f"{panel['about']} {self._compared()}"
            if run.changes:
                panel["about"] += " This graph is of the model without your changes."
            panels.insert(0, panel)
        if self.settings["neurons"] is not None:
            panels.insert(1, self._neurons(run, graph))
        return panels

    def _compared(self) -> str:
        return "The lead is over the mean of the other tokens that are ever played."

    def _neurons(self, run: Run, graph: Trace | None) -> Panel:
        layer, chosen = self.settings["neurons"], None
        if graph is None:
            acts = run.acts["mlp_post"][layer, 0, -1].numpy()
            columns = {"unit": range(len(acts)), "pos": len(self.prefix) - 1, "activation": acts}
            table = pd.DataFrame(columns).sort_values("activation", key=abs, ascending=False)
            table = table.head(_LISTED)
        else:
            table = graph.df[graph.df["layer"] == layer]
            worth = table["effect"].fillna(table["score"]).abs()
            table = table.loc[worth.sort_values(ascending=False, kind="stable").index]
            table = table.head(max(_LISTED, (graph.nodes["layer"] == layer).sum()))
            if (row := self.settings["row"]) is not None:
                node = graph.nodes.iloc[row]
                chosen = int(
                    ((table["unit"] == node["unit"]) & (table["pos"] == node["pos"])).argmax()
                )
        table = table.assign(about=[self._about(layer, row) for row in table.itertuples()])
        return neurons_panel(layer, table, self._line_names(), bool(self._rule_labels), chosen)
