"""An attribution graph with a row for each node, so that its words can be read at any width."""

from __future__ import annotations

import textwrap

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mwi.viz import theme

_ROW, _LETTERS = 35, 54
_SYMBOLS = {"logit": "star", "token": "square", "error": "diamond"}


def attribution_graph(table: pd.DataFrame, *, most_edges: int) -> go.Figure:
    """The logit is on top, and later positions are further right. `part` tells nodes from edges."""
    nodes, edges = (table[table["part"] == part] for part in ("node", "edge"))
    column = nodes["pos"].rank(method="dense")
    x = (1 - 0.6 * (column.max() - column) / max(column.max() - 1, 1)).to_numpy()
    places = dict(zip(nodes["node"], np.stack([x, np.arange(len(x))], 1), strict=True))
    figure, t = go.Figure(layout=theme.LAYOUT), np.linspace(0, 1, 20)[:, None]
    largest = edges["score"].abs().max()
    for edge in [*edges[:most_edges].itertuples()][::-1]:
        start, end, size = places[edge.source], places[edge.target], abs(edge.score) / largest
        bend = (start + end) / 2 - [min(0.14 * (start[1] - end[1]), start[0] + end[0]), 0]
        points = (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end
        figure.add_scatter(
            x=points[:, 0],
            y=points[:, 1],
            mode="lines",
            line={"color": _colour(edge.score), "width": 0.6 + 4 * size},
            opacity=0.35 + 0.45 * size,
            hoverinfo="text",
            text=theme.as_text(f"{edge.source} to {edge.target}: {edge.score:.3g}"),
        )
    figure.add_scatter(
        x=x,
        y=np.arange(len(x)),
        mode="markers",
        marker={
            "symbol": [_SYMBOLS.get(kind, "circle") for kind in nodes["kind"]],
            "color": [*map(_colour, nodes["score"])],
            "size": 11,
            "line": {"color": theme.WHITE, "width": 1},
        },
        hoverinfo="text",
        text=[theme.as_text(text) for text in nodes["node"] + " " + nodes["about"]],
    )
    for row, node in enumerate(nodes.itertuples()):
        about = theme.as_text(textwrap.shorten(node.about, _LETTERS, placeholder=" …"))
        effect = "" if pd.isna(node.effect) else f", really {node.effect:+.2g}"
        figure.add_annotation(
            x=1.1,
            y=row,
            text=f"<b>{theme.as_text(node.node)}</b> {node.score:+.2g}{effect}"
            + f"<br>{about}" * bool(about),
            xanchor="left",
            align="left",
            showarrow=False,
            font_size=12,
        )
    hidden = {"visible": False, "fixedrange": True}
    figure.update_xaxes(range=[-0.1, 1.1], **hidden)
    figure.update_yaxes(range=[len(x) - 0.5, -0.5], **hidden)
    margin = {"l": 4, "r": 330, "t": 4, "b": 4}
    return figure.update_layout(
        showlegend=False, hovermode="closest", width=560, height=_ROW * len(x) + 8, margin=margin
    )


def _colour(score: float) -> str:
    return theme.MODEL if score >= 0 else theme.WRONG
