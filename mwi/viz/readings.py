"""A label of any kind, as it truly is beside what a probe reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Bool, Shaped
from plotly.subplots import make_subplots

from mwi.viz import simplices, theme

_CORNERS, _MOST_ROWS = range(3, 9), 64


def in_a_simplex(target: Any) -> bool:
    shape = target.values.shape
    return target.kind == "distributions" and len(shape) == 3 and shape[2] in _CORNERS


def row_names(target: Any) -> list[str]:
    """A name for each number that a `Target` has at one position."""
    n = int(np.prod(target.values.shape[2:]))
    names = target.names if target.kind == "distributions" else target.features
    return [*map(str, names if len(names) == n else range(n) if n > 1 else [""])]


def beside(
    true: Any,
    read: Shaped[np.ndarray, "game pos *feature"],
    tokens: Sequence[str],
    real: Bool[np.ndarray, " pos"],
) -> go.Figure:
    """`true` is a `Target`. The first game has the `tokens`, at the positions that are `real`."""
    if in_a_simplex(true):
        sets = {"true": true.values[true.mask], "read": read[true.mask]}
        return simplices.of_arrays(sets, row_names(true))

    known = true.mask[0, real, None]
    grids = {
        name: np.where(known, values[0, real].reshape(len(known), -1), np.nan).T[:_MOST_ROWS]
        for name, values in {"true": true.values, "read": read}.items()
    }
    ticks = {"tickvals": [*range(len(tokens))], "ticktext": [*map(theme.as_text, tokens)]}
    if true.kind == "numbers" and len(grids["true"]) == 1:
        figure = go.Figure(layout=theme.LAYOUT)
        for (name, grid), colour in zip(grids.items(), (theme.TRUTH, theme.MODEL), strict=True):
            figure.add_scatter(y=grid[0], name=name, line_color=colour, mode="lines+markers")
        return figure.update_xaxes(title="token", zeroline=False, automargin=True, **ticks)
    return _grids(true, grids).update_xaxes(
        zeroline=False, showgrid=False, automargin=True, **ticks
    )


def _grids(true: Any, grids: dict[str, np.ndarray]) -> go.Figure:
    """One above the other, with a column for each token. A class that is read wrong is crossed."""
    rows = [*map(theme.as_text, row_names(true)[:_MOST_ROWS])]
    height = 2 * (max(18 * len(rows), 30) + 30) + 70
    figure = make_subplots(
        2, shared_xaxes=True, subplot_titles=[*grids], vertical_spacing=36 / height
    )
    for row, grid in enumerate(grids.values(), start=1):
        cells = {"xgap": 1, "ygap": 1, "hovertemplate": "%{z:.3g}<extra></extra>"}
        figure.add_heatmap(z=grid, coloraxis="coloraxis", **cells, row=row, col=1)
    bar: dict[str, Any] = {"thickness": 12}
    scale: dict[str, Any] = {"colorscale": [[0, theme.BOARD], [1, theme.MODEL]], "colorbar": bar}
    if true.kind == "classes":
        y, x = np.nonzero((grids["true"] != grids["read"]) & ~np.isnan(grids["true"]))
        cross = {"symbol": "x", "color": theme.WRONG, "size": 9}
        figure.add_scatter(x=x, y=y, mode="markers", marker=cross, hoverinfo="skip", row=2, col=1)
        scale |= {"cmin": 0, "cmax": len(true.names) - 1}
        if len(true.names) <= 12:
            bar |= {
                "tickvals": [*range(len(true.names))],
                "ticktext": [*map(theme.as_text, true.names)],
            }
    figure.update_yaxes(tickvals=[*range(len(rows))], ticktext=rows, range=[len(rows) - 0.5, -0.5])
    figure.update_yaxes(zeroline=False, showgrid=False, automargin=True, ticks="")
    figure.update_xaxes(ticks="", range=[-0.5, grids["true"].shape[1] - 0.5])
    figure.update_layout(theme.LAYOUT, coloraxis=scale, showlegend=False)
    return figure.update_layout(height=height).update_annotations(font_size=13)
