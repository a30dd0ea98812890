"""What the widget shows, as plain data: controls, panels, and the code that gives the same."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mwi.choices import require_one_of
from mwi.viz import theme

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

Panel: TypeAlias = dict[str, Any]
"""Its `kind` is a chart, or one that `html/live.html` draws: board, graph, text, and so on."""

MODEL, PROBE, DIRECTION, GAMES, AGENT, CIRCUIT, WORLD = (
    f"explored_{name}"
    for name in ("model", "probe", "direction", "games", "agent", "circuit", "world")
)
"""The copied code's variables, which leave the user's own `model`, `probe` and `games` alone."""


class Control(NamedTuple):
    """A menu of `options`, or else a slider. Without a `step`, it takes whole numbers."""

    label: str
    low: float = 0
    high: float = 0
    step: float | None = None
    options: Sequence[Any] | None = None
    labels: Sequence[str] | None = None
    """What the menu shows for each option, if not the option itself."""

    def checked(self, name: str, value: Any) -> Any:
        if self.options is not None:
            if value not in self.options:
                raise ValueError(f"{name} is {value!r}; use one of {[*self.options]}")
            return self.options[self.options.index(value)]
        whole = self.step is None
        if not (isinstance(value, Real) and self.low <= float(value) <= self.high) or (
            whole and float(value) % 1
        ):
            kind = "a whole number" if whole else "a number"
            raise ValueError(f"{name} is {value!r}; use {kind} from {self.low} to {self.high}")
        return int(float(value)) if whole else float(value)


class Edit(NamedTuple):
    block: AbstractContextManager[None]
    code: str
    words: str
    """Such as "a6.h0 scaled by 0"."""


class View(ABC):
    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}

    @abstractmethod
    def controls(self) -> dict[str, Control]:
        """In the order in which they are set: a game comes before its move."""

    def set(self, name: str, value: Any) -> None:
        controls = self.controls()
        require_one_of(name, controls, "setting")
        self.settings[name] = controls[name].checked(name, value)

    @abstractmethod
    def click(self, panel: str, index: int) -> None:
        """A ValueError's text is shown to the user."""

    @abstractmethod
    def panels(self) -> list[Panel]: ...

    @abstractmethod
    def code(self) -> str: ...

    def plot(self) -> Figure:
        from plotly.subplots import make_subplots

        charts = [panel for panel in self.panels() if panel["kind"] == "chart"]
        rows, titles = (
            max(math.ceil(len(charts) / 2), 1),
            [theme.as_text(c["title"]) for c in charts],
        )
        figure, named = make_subplots(rows, 2, subplot_titles=titles), set()
        for index, chart in enumerate(charts):
            place = {"row": index // 2 + 1, "col": index % 2 + 1}
            for trace in chart["data"]:
                figure.add_trace({**trace, "showlegend": trace["name"] not in named}, **place)
                named.add(trace["name"])
            figure.update_xaxes(chart["layout"]["xaxis"], **place)
            figure.update_yaxes(chart["layout"]["yaxis"], **place)
        layout = {**theme.LAYOUT, "legend": {**theme.LAYOUT["legend"], "y": 1 + 0.16 / rows}}
        return figure.update_layout(layout, height=320 * rows).update_annotations(font_size=13)


def text(words: str) -> Panel:
    return {"kind": "text", "text": words}


def buttons(labels: Mapping[str, bool]) -> Panel:
    """Each with whether it can be pressed. A click comes back as this panel's, by its number."""
    return {"kind": "buttons", "labels": [*labels], "enabled": [*map(bool, labels.values())]}


def tokens(name: str, hint: str, names: Sequence[str], shade: ArrayLike, **look: Any) -> Panel:
    """A row of tokens to click, of which the first `len(shade)` are shaded by that share."""
    shares = rounded(shade)
    tips = [f"{each}: {share:.1%}" for each, share in zip(names, shares, strict=False)]
    shown = {"names": [*names], "shade": shares, "tips": [*tips, *names[len(tips) :]]}
    look = {"about": "", "now": None, "faded_from": len(names)} | look
    return {"kind": "tokens", "name": name, "hint": hint, **shown, **look}


def chart(
    title: str,
    x: Sequence[Any],
    series: Mapping[str, tuple[ArrayLike, str]],
    *,
    x_title: str = "",
    y_range: Sequence[float] | None = None,
    hint: str = "",
) -> Panel:
    """Lines over numbers, or bars over names; a series is its values and its colour.

    It is plotly's JSON, written directly: a Figure takes longer to check than the model to run.
    """
    named = bool(x) and isinstance(x[0], str)
    lines = {"type": "scatter", "mode": "lines+markers" if len(x) <= 130 else "lines"}
    data = [
        {
            **({"type": "bar"} if named else {**lines, "connectgaps": True}),
            "name": theme.as_text(name),
            "x": [theme.as_text(item) for item in x] if named else list(x),
            "y": rounded(values),
            "marker": {"color": colour} if named else {"color": colour, "size": 5},
        }
        for name, (values, colour) in series.items()
    ]
    across: dict[str, Any] = {
        "title": {"text": x_title, "font": {"size": 12}},
        "type": "category" if named else "linear",
    }
    if not named and len(x) < 8:
        across["dtick"] = 1
    axes = {"xaxis": {**across, "automargin": True, "zeroline": False}, "yaxis": {"range": y_range}}
    return {"kind": "chart", "title": title, "hint": hint, "data": data, "layout": axes}


def rounded(values: ArrayLike) -> list[float | None]:
    """JSON has no NaN."""
    numbers = np.asarray(values, dtype=float).round(5).tolist()
    return [number if math.isfinite(number) else None for number in numbers]


def call(function: str, *arguments: str, **options: Any) -> str:
    named = (f"{name}={value!r}" for name, value in options.items())
    return f"{function}({', '.join([*arguments, *named])})"


def inside(blocks: Sequence[str], statement: str) -> list[str]:
    if len(blocks) > 1:
        return ["with (", *(f"    {block}," for block in blocks), "):", f"    {statement}"]
    return [f"with {blocks[0]}:", f"    {statement}"] if blocks else [statement]
