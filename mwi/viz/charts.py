"""Tidy tables with the columns value, low and high, as charts."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import cycle

import pandas as pd
import plotly.graph_objects as go

from mwi.viz import theme
from mwi.viz.attributions import attribution_graph as attribution_graph
from mwi.viz.graphs import circuit as circuit
from mwi.viz.simplices import simplex as simplex
from mwi.viz.squares import boards as boards
from mwi.viz.standings import standings as standings

_CONTROL_WORDS = (
    "majority",
    "untrained",
    "random",
    "no edit",
    "shuffled",
    "mean",
    "unaligned",
    "raw in",
    "controls",
    "baseline",
)


def _series(table: pd.DataFrame, by: str) -> Iterator[tuple[str, pd.DataFrame, str]]:
    """Each group with its colour. Controls are grey, and an arm's two kinds of probe match."""
    greys, colours = cycle(theme.CONTROLS), cycle(theme.SERIES)
    given: dict[str, str] = {}
    for key, rows in table.groupby(by, sort=False):
        arm = str(key).removesuffix(", linear").removesuffix(", mlp")
        if arm not in given:
            given[arm] = next(greys if any(word in arm for word in _CONTROL_WORDS) else colours)
        yield str(key), rows, given[arm]


def curves(table: pd.DataFrame, *, x: str, by: str, y_title: str) -> go.Figure:
    figure = go.Figure(layout=theme.LAYOUT)
    used: set[str] = set()
    for name, rows, colour in _series(table, by):
        band = rows.dropna()
        figure.add_scatter(
            x=[*band[x], *band[x][::-1]],
            y=[*band["low"], *band["high"][::-1]],
            mode="none",
            fill="toself",
            fillcolor=colour,
            opacity=0.2,
            hoverinfo="skip",
            legendgroup=name,
            showlegend=False,
        )
        dash = "dot" if name.endswith(", mlp") else "dash" if colour in used else None
        line, used = {"color": colour, "dash": dash}, {*used, colour}
        figure.add_scatter(x=rows[x], y=rows["value"], name=name, legendgroup=name, line=line)
    figure.update_xaxes(title=x, zeroline=False).update_yaxes(title=y_title, hoverformat=".4f")
    figure.update_yaxes(automargin=True)
    if not pd.api.types.is_numeric_dtype(table[x]):
        figure.update_xaxes(type="category")
    if x == "layer" and table[x].nunique() <= 16:
        figure.update_xaxes(dtick=1)
    return figure.update_layout(hovermode="x unified")


def bars(table: pd.DataFrame, *, x: str, by: str, y_title: str) -> go.Figure:
    figure = go.Figure(layout=theme.LAYOUT)
    for name, rows, colour in _series(table, by):
        spread = {"array": rows["high"] - rows["value"], "arrayminus": rows["value"] - rows["low"]}
        error = {**spread, "thickness": 1, "color": theme.INK}
        marker = {"color": colour, "pattern_shape": "/" if name.endswith(", mlp") else ""}
        figure.add_bar(x=rows[x], y=rows["value"], name=name, marker=marker, error_y=error)
    if table[x].is_unique:  # no bars stand side by side, so none needs room for another
        figure.update_layout(barmode="overlay")
    if not pd.api.types.is_numeric_dtype(table[x]):
        figure.update_xaxes(type="category")
    return figure.update_yaxes(title=y_title, hoverformat=".2f")


def points(table: pd.DataFrame, *, x: str, by: str, y_title: str) -> go.Figure:
    figure = go.Figure(layout=theme.LAYOUT)
    symbols = cycle(["circle", "diamond", "square", "cross", "x"])  # one more than the colours
    for name, rows, colour in _series(table, by):
        marker = {"color": colour, "symbol": next(symbols), "size": 5}
        figure.add_scatter(x=rows[x], y=rows["value"], name=name, mode="markers", marker=marker)
    return figure.update_xaxes(title=x).update_yaxes(title=y_title)


def heatmap(table: pd.DataFrame, *, x: str, y: str, title: str) -> go.Figure:
    grid = table.pivot(index=y, columns=x, values="value")
    cells = go.Heatmap(
        x=grid.columns,
        y=grid.index,
        z=grid.to_numpy(),
        zmax=1,
        zmin=min(0.9, table["value"].min()),
        colorscale=[[0, theme.WHITE], [1, theme.MODEL]],
        colorbar={"title": title, "tickformat": ".0%", "thickness": 12},
        hovertemplate=f"{y} %{{y}}, {x} %{{x}}: %{{z:.1%}}<extra></extra>",
    )
    figure = go.Figure(cells, layout=theme.LAYOUT)
    return figure.update_xaxes(title=x).update_yaxes(title=y, dtick=1, zeroline=False)


def signed_heatmap(table: pd.DataFrame, *, x: str, y: str, centre: float, title: str) -> go.Figure:
    """White at `centre`, with the first row on top."""
    grid = table.pivot(index=y, columns=x, values="value").loc[table[y].unique()]
    if not pd.api.types.is_numeric_dtype(table[x]):
        grid = grid[table[x].unique()]
    cells = go.Heatmap(
        x=grid.columns,
        y=grid.index,
        z=grid.to_numpy(),
        zmid=centre,
        colorscale=[[0, theme.WRONG], [0.5, theme.WHITE], [1, theme.MODEL]],
        colorbar={"title": title, "thickness": 12},
        hovertemplate=f"{y} %{{y}}, {x} %{{x}}: %{{z:.4g}}<extra></extra>",
    )
    height = max(360, 12 * len(grid), 90 + 19 * min(len(grid), 45))  # 19 leaves room for a label
    figure = go.Figure(cells, layout=theme.LAYOUT).update_layout(height=height)
    few = grid.shape[1] <= 16 and (table[x].dtype.kind not in "if" or table[x].max() < 100)
    figure.update_xaxes(title=x, zeroline=False, dtick=1 if few else None)
    figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
    return figure.update_yaxes(title=y, type="category", autorange="reversed")
