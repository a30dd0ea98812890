"""Any world's labels, each as it truly is beside what a probe reads."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxtyping import Shaped

from mwi.explorer.explained import Explained
from mwi.explorer.view import MODEL, PROBE, Control, Panel, chart, rounded, text
from mwi.hooks.probes.probe import Probe
from mwi.studies.general.labels import worth_probing
from mwi.viz import readings, simplices, theme
from mwi.worlds.base import Episodes, Target

_MOST_SHOWN = 24


class Labels(Explained):
    """With no label, or no residual stream to read one from, it shows just what its base does."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._labels, given = [], self._given_probe
        if isinstance(self.games, Episodes) and (given or self._points("resid_post")):
            self._labels = worth_probing(self.games)
        if given is not None:
            if given.label is None or not isinstance(self.games, Episodes):
                raise ValueError("probe= takes a probe that was fitted to a world's label by name")
            self._labels = [*dict.fromkeys([given.label, *self._labels])]
        if self._labels:
            self.settings["label"] = self._labels[0]
            self.settings["layer"] = len(self._chosen().weight) - 1

    def set(self, name: str, value: Any) -> None:
        super().set(name, value)
        if name == "label":  # a probe that was given may have fewer layers than the others
            self.settings["layer"] = min(self.settings["layer"], len(self._chosen().weight) - 1)

    def panels(self) -> list[Panel]:
        if not self._labels:
            return super().panels()
        probe, label, layer = self._chosen(), self.settings["label"], self.settings["layer"]
        run, options = self._run(probe), {"variant": probe.variant} if probe.variant else {}
        read = probe.decode(run.acts[probe.site][layer, 0], layer=layer).numpy()
        true = self._game().target(label, **options)
        return self._usual_panels(run, *_beside(label, true, read, f"probe at layer {layer}"))

    def _chosen(self) -> Probe:
        if self._given_probe is not None and self._given_probe.label == self.settings["label"]:
            return self._given_probe
        return self._probe(self.settings["label"])

    def _probe_controls(self) -> dict[str, Control]:
        if not self._labels:
            return {}
        layers = Control("probe's layer", 0, len(self._chosen().weight) - 1)
        return {"label": Control("label", options=self._labels), "layer": layers}

    def _setup_code(self) -> list[str]:
        if not self._labels or self._given_probe is not None:
            return []
        return [f"{PROBE} = {self._probe_code(self._chosen())}"]

    def _reading_code(self) -> list[str]:
        if not self._labels:
            return []
        probe = self._chosen()
        name = PROBE if self._given_probe in (None, probe) else self._probe_code(probe)
        return [f"read = {name}.predict({MODEL}, tokens)[{self.settings['layer']}, 0, -1]"]


VIEW = Labels


def _beside(
    label: str, true: Target, read: Shaped[np.ndarray, "pos *feature"], reader: str
) -> list[Panel]:
    """One value a position is drawn along the game. Of several, those of the last are drawn."""
    known, values = true.mask[0], true.values[0]
    along = values.ndim == 1
    if not (known.any() if along else known[-1]):
        return [text(f"The label {label} is not known here.")]
    x: list[Any] = [*range(1, len(known) + 1)]
    both = [np.where(known, each, np.nan) if along else each[-1].ravel() for each in (values, read)]
    if not along:
        weight = both[0] + both[1] if true.kind == "distributions" else np.zeros(len(both[0]))
        shown = np.sort(np.argsort(-weight, kind="stable")[:_MOST_SHOWN])
        x, both = np.take(readings.row_names(true), shown).tolist(), [each[shown] for each in both]
    series = {"truth": (both[0], theme.TRUTH), reader: (both[1], theme.MODEL)}
    hint = f"{_MOST_SHOWN} of its {values[0].size} values" if values[0].size > _MOST_SHOWN else ""
    panel = chart(label, x, series, x_title="token" if along else "", hint=hint)
    if true.kind == "classes":
        _as_classes(panel, true.names)
    if readings.in_a_simplex(true):
        return [panel, _path(label, true, {"truth": values[known], reader: read[known]})]
    return [panel]


def _as_classes(panel: Panel, names: tuple[str, ...]) -> None:
    """A class has no size, so it is a dot. The probe's lies within the truth's if it is right."""
    for series, size in zip(panel["data"], (13, 6), strict=True):
        series |= {"type": "scatter", "mode": "markers"}
        series["marker"]["size"] = size
    if len(names) <= 10:
        ticks = {"tickvals": [*range(len(names))], "ticktext": [*map(theme.as_text, names)]}
        panel["layout"]["yaxis"] = {"range": [-0.5, len(names) - 0.5], **ticks}
    panel["layout"]["yaxis"] |= {"automargin": True, "zeroline": False}


def _path(label: str, true: Target, paths: dict[str, np.ndarray]) -> Panel:
    """The way through the simplex so far, with a larger dot at its end."""
    names = [*map(theme.as_text, readings.row_names(true))]
    corners = simplices.corners(len(names))

    def trace(name: str, points: np.ndarray, colour: str, **look: Any) -> dict[str, Any]:
        line = {"line": {"color": colour, "width": 1}, "hoverinfo": "skip", "type": "scatter"}
        return {"name": name, "x": rounded(points[:, 0]), "y": rounded(points[:, 1])} | line | look

    sides = ["top center" if y > 0 else "bottom center" for _, y in corners]
    edge = {"mode": "lines+text", "text": [*names, ""], "textposition": [*sides, sides[0]]}
    data = [trace("simplex", corners[[*range(len(names)), 0]], theme.GRID, **edge)]
    data[0]["marker"] = {"color": theme.GRID}
    for (name, path), colour in zip(paths.items(), (theme.TRUTH, theme.MODEL), strict=True):
        marker = {"color": colour, "size": [4] * (len(path) - 1) + [11]}
        data.append(trace(name, path @ corners, colour, mode="lines+markers", marker=marker))
    across, up = [-1.9, 1.9], [corners[:, 1].min() - 0.35, 1.35]
    axes = {"xaxis": {"visible": False, "range": across}, "yaxis": {"visible": False, "range": up}}
    title = f"{label}, token by token"
    return {"kind": "chart", "title": title, "hint": "", "data": data, "layout": axes}
