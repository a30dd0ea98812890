"""Grids of game boards, still or behind a slider.

All boards share one pair of axes, measured in squares, so a frame is a handful of traces.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Bool, Float, Int

from mwi.viz import theme

_WIDTH = 960
_GAP_ACROSS, _GAP_DOWN, _TOP = 1.3, 2.2, 1.7


@dataclass(frozen=True)
class Board:
    """One panel. Squares run row by row from the top left."""

    title: str
    discs: Int[np.ndarray, " square"]
    """0 none, 1 black, 2 white."""
    probs: Float[np.ndarray, " square"] | None = None
    legal: Bool[np.ndarray, " square"] | None = None
    wrong: Bool[np.ndarray, " square"] | None = None
    marked: int | None = None
    elsewhere: Bool[np.ndarray, " square"] | None = None
    """Legal under other rules."""
    shade: Float[np.ndarray, " square"] | None = None
    """Drawn under the discs, as attention is."""


@dataclass(frozen=True)
class _Grid:
    size: int
    n_boards: int
    columns: int
    width: int = _WIDTH

    @property
    def extent(self) -> tuple[float, float]:
        rows = math.ceil(self.n_boards / self.columns)
        return self.columns * (self.size + _GAP_ACROSS), rows * (self.size + _GAP_DOWN)

    @property
    def pixels(self) -> float:
        """The side of a square."""
        return self.width / self.extent[0]

    def corner(self, board: int) -> tuple[float, float]:
        row, column = divmod(board, self.columns)
        return column * (self.size + _GAP_ACROSS) + 1, row * (self.size + _GAP_DOWN) + _TOP

    def points(self, squares: Sequence[Bool[np.ndarray, " square"] | None]) -> dict[str, Any]:
        """The centres and names of the chosen squares of each board."""
        x, y, names = [], [], []
        for board, chosen in enumerate(squares):
            left, top = self.corner(board)
            for square in [] if chosen is None else np.flatnonzero(chosen).tolist():
                row, column = divmod(square, self.size)
                x.append(round(left + column + 0.5, 2))
                y.append(round(top + row + 0.5, 2))
                names.append(f"{chr(ord('a') + column)}{row + 1}")
        return {"x": x or [None], "y": y or [None], "text": names}


def still(boards: Sequence[Board], *, columns: int, marked: str, width: int = _WIDTH) -> go.Figure:
    """`marked` is the legend's name for the square that each board singles out."""
    grid = _Grid(math.isqrt(len(boards[0].discs)), len(boards), columns, width)
    traces = _shading(grid, boards) + _traces(grid, boards, marked)
    ring = {
        "symbol": "diamond-open",
        "size": 0.7 * grid.pixels,
        "color": theme.TRUTH,
        "line_width": 2,
    }
    rivals = {"name": "legal in another variant", "mode": "markers", "marker": ring}
    traces.append({"type": "scatter", **grid.points([b.elsewhere for b in boards]), **rivals})
    for trace in traces:
        trace["showlegend"] = "name" in trace and trace["x"] != [None]
    return go.Figure(traces + _coordinates(grid), _layout(grid, bottom=0))


def slider(
    frames: Mapping[str, Sequence[Board]], *, columns: int, marked: str, start: int
) -> go.Figure:
    """The same panels at each step of a slider, whose labels are the keys of `frames`."""
    shown = list(frames.values())[start]
    grid = _Grid(math.isqrt(len(shown[0].discs)), len(shown), columns)
    jump = {"mode": "immediate", "frame": {"duration": 0}, "transition": {"duration": 0}}
    control = {
        "active": start,
        "steps": [{"label": key, "method": "animate", "args": [[key], jump]} for key in frames],
        "currentvalue": {"prefix": "after move "},
        "transition": {"duration": 0},
        "pad": {"l": 16, "r": 16},
    }
    return go.Figure(
        _traces(grid, shown, marked) + _coordinates(grid),
        {**_layout(grid, bottom=105), "sliders": [control]},
        [{"name": key, "data": _traces(grid, boards, marked)} for key, boards in frames.items()],
    )


def _traces(grid: _Grid, boards: Sequence[Board], marked: str) -> list[dict[str, Any]]:
    def marks(name: str, squares: list[Any], symbol: str, scale: float, **style: Any) -> dict:
        marker = {"symbol": symbol, "size": round(scale * grid.pixels, 1), **style}
        look = {"mode": "markers", "marker": marker, "hovertemplate": "%{text}"}
        return {"type": "scatter", "name": name, **grid.points(squares), **look}

    probs = [np.zeros(grid.size**2) if b.probs is None else b.probs for b in boards]
    visible = [p >= 0.001 for p in probs]
    predicted = marks("predicted (area)", visible, "circle", 1, color=theme.MODEL, opacity=1)
    # Area in proportion to probability, the likeliest move of a board filling its ring.
    areas = np.concatenate([p[v] / max(p.max(), 0.05) for p, v in zip(probs, visible, strict=True)])
    predicted["marker"] |= {
        "size": (0.6 * grid.pixels * areas**0.5).round(1).tolist(),
        "line_width": 0,
    }
    predicted["customdata"] = np.concatenate(probs)[np.concatenate(visible)].round(4).tolist()
    predicted["hovertemplate"] = "%{text}: %{customdata:.1%}<extra></extra>"

    outline, thick = {"color": theme.BLACK, "width": 1}, {"width": 2.5}
    singled = [np.arange(grid.size**2) == board.marked for board in boards]
    x, y = np.array([grid.corner(i) for i in range(len(boards))]).T
    return [
        marks("black", [b.discs == 1 for b in boards], "circle", 0.78, color=theme.BLACK),
        marks(
            "white", [b.discs == 2 for b in boards], "circle", 0.76, color=theme.WHITE, line=outline
        ),
        predicted,
        marks(
            "legal", [b.legal for b in boards], "circle-open", 0.74, color=theme.TRUTH, line=thick
        ),
        marks("probe wrong", [b.wrong for b in boards], "x", 0.5, color=theme.WRONG),
        marks(marked, singled, "square-open", 0.96, color=theme.EDIT, line=thick),
        _text(x + grid.size / 2, y - 1.15, [board.title for board in boards], 12),
    ]


def _shading(grid: _Grid, boards: Sequence[Board]) -> list[dict[str, Any]]:
    shades = [
        board.shade / max(board.shade.max(), 0.05) for board in boards if board.shade is not None
    ]
    if not shades:
        return []
    squares = grid.points(
        [None if b.shade is None else np.ones(len(b.shade), bool) for b in boards]
    )
    look = {"symbol": "square", "size": grid.pixels, "color": theme.MODEL, "line_width": 0}
    marker = {**look, "opacity": np.concatenate(shades).round(3).tolist()}
    return [
        {"type": "scatter", "mode": "markers", "marker": marker, "hoverinfo": "skip", **squares}
    ]


def _text(x: Any, y: Any, text: list[str], size: int) -> dict[str, Any]:
    look = {"mode": "text", "textfont": {"size": size}, "hoverinfo": "skip", "showlegend": False}
    return {"type": "scatter", "x": list(x), "y": list(y), "text": text, **look}


def _coordinates(grid: _Grid) -> list[dict[str, Any]]:
    labels = []
    for left, top in map(grid.corner, range(grid.n_boards)):
        for i in range(grid.size):
            labels.append((left + i + 0.5, top - 0.35, chr(ord("a") + i)))
            labels.append((left - 0.35, top + i + 0.5, str(i + 1)))
    x, y, text = zip(*labels, strict=True)
    return [_text(x, y, list(text), 10)]


def _layout(grid: _Grid, *, bottom: int) -> dict[str, Any]:
    n, shapes = grid.size, []
    for left, top in map(grid.corner, range(grid.n_boards)):
        lines = "".join(
            f"M{left + i},{top}L{left + i},{top + n}M{left},{top + i}L{left + n},{top + i}"
            for i in range(n + 1)
        )
        face = {"x0": left, "x1": left + n, "y0": top, "y1": top + n, "fillcolor": theme.BOARD}
        look = {"layer": "below", "line": {"color": theme.GRID, "width": 1}}
        shapes += [{"type": "rect", **face, **look}, {"type": "path", "path": lines, **look}]
    width, height = grid.extent
    above = 40 if grid.width == _WIDTH else 70  # a narrow figure's legend has up to three rows
    axis = {"visible": False, "fixedrange": True}
    return {
        **theme.LAYOUT,
        "width": grid.width,
        "height": round(height * grid.pixels) + above + bottom,
        "margin": {"l": 0, "r": 0, "t": above, "b": bottom, "autoexpand": False},
        "legend": {**theme.LAYOUT["legend"], "y": 1, "itemsizing": "constant"},
        "xaxis": {**axis, "range": [0, width]},
        "yaxis": {**axis, "range": [height, 0]},
        "shapes": shapes,
        "hovermode": "closest",
    }
