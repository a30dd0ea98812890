"""A circuit as a graph that runs upwards: heads on the left, and MLPs in a column on the right."""

from __future__ import annotations

import math
import re
import textwrap
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float

from mwi.viz import theme

WIDTH, ROW = 760, 38
_HEADS_IN_A_ROW = 4  # so that their labels stay apart in a figure of 400 pixels
INTO = {
    "q": ("into a query", theme.SERIES[1]),
    "k": ("into a key", theme.SERIES[3]),
    "v": ("into a value", theme.MODEL),
    "": ("into an MLP or the logits", theme.CONTROLS[0]),
}


class Line(NamedTuple):
    points: Float[np.ndarray, "point 2"]
    into: str
    width: float
    negative: bool
    tip: str


def laid_out(table: pd.DataFrame) -> tuple[dict[str, tuple[float, float]], list[Line], float]:
    """The nodes' places, each edge's line, and the height; in pixels from the top left."""
    ends = [re.findall(r"(.+)->([^<]+)<?(\w?)", edge)[0] for edge in table["edge"]]
    nodes = _places({node for writer, reader, _ in ends for node in (writer, reader)})
    scores = table["score"].to_numpy(float)
    largest = np.nanmax(abs(scores), initial=0) or np.nan
    lines = []
    for (writer, reader, into), row in zip(ends, table.to_dict("records"), strict=True):
        start, end = np.array(nodes[writer]), np.array(nodes[reader])
        bend = _bend(writer, reader, start, end)
        bend[0] += 9 * ("qkv".index(into) - 1) if into else 0
        t = np.linspace(0, 1, 15)[:, None]
        tip, score = row["edge"], row["score"]
        if not pd.isna(score):
            tip += f": {score:.3g}"
        if "pos" in row:
            tip += f", mostly at position {row['pos']}"
        if "token" in row:
            tip += f" ({row['token']})"
        width = np.nan_to_num(0.8 + 6 * abs(score) / largest, nan=1.5)
        lines.append(
            Line(
                (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end,
                into,
                float(width),
                bool(score < 0),
                tip,
            )
        )
    return nodes, lines, max((y for _, y in nodes.values()), default=0) + ROW / 2


def circuit(table: pd.DataFrame, *, title: str) -> go.Figure:
    nodes, lines, height = laid_out(table)
    figure, named = go.Figure(layout=theme.LAYOUT), set()
    for line in reversed(lines):
        name, colour = INTO[line.into]
        style = {"color": colour, "width": line.width, "dash": "dot" if line.negative else None}
        look = {
            "mode": "lines",
            "opacity": 0.8,
            "hoverinfo": "text",
            "legendgroup": name,
            "showlegend": False,
        }
        figure.add_scatter(
            x=line.points[:, 0],
            y=line.points[:, 1],
            line=style,
            text=theme.as_text(line.tip),
            **look,
        )
        named.add(line.into)
    keys = [(name, {"color": colour}) for into, (name, colour) in INTO.items() if into in named]
    if any(line.negative for line in lines):
        keys.append(("negative score", {"color": theme.INK, "dash": "dot"}))
    for name, style in keys:
        figure.add_scatter(
            x=[None], y=[None], mode="lines", name=name, legendgroup=name, line=style
        )
    for node, (x, y) in nodes.items():
        box = {"bgcolor": theme.WHITE, "bordercolor": theme.INK, "borderpad": 3, "showarrow": False}
        figure.add_annotation(x=x, y=y, text=theme.as_text(node), font_size=12, **box)
    hidden = {"visible": False, "fixedrange": True}
    figure.update_xaxes(range=[0, WIDTH], **hidden).update_yaxes(range=[height, 0], **hidden)
    lines_of_title = textwrap.wrap(title, 52)
    text = "<br>".join(map(theme.as_text, lines_of_title))
    heading = {"text": text, "font_size": 14, "x": 0.01, "y": 1, "pad_t": 18, "yanchor": "top"}
    top = 16 + 18 * len(lines_of_title)
    # It has no width of its own, and takes the page's.
    size = {"height": round(height) + top + 60, "margin": {"l": 0, "r": 0, "t": top, "b": 8}}
    key = {"y": 0, "yanchor": "top"}
    return figure.update_layout(title=heading, legend=key, hovermode="closest", **size)


def _bend(writer: str, reader: str, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """An edge meets a head from below or above, and passes other MLPs on their right."""
    if writer[0] == reader[0] == "a":
        return (start + end) / 2
    if "a" in (writer[0], reader[0]):
        head, other = (start, end) if writer[0] == "a" else (end, start)
        return np.array([head[0], other[1]], float)
    return (start + end) / 2 + [min(0.5 * (start[1] - end[1] - ROW), 0.45 * WIDTH), 0]


def _places(nodes: set[str]) -> dict[str, tuple[float, float]]:
    rows: dict[float, list[str]] = defaultdict(list)
    for node in sorted(nodes, key=_numbers):
        depth = {"input": -1, "logits": np.inf}.get(node) or 2 * _numbers(node)[0] + (
            node[0] == "m"
        )
        rows[depth].append(node)
    places = {}
    wrapped = [
        part.tolist()
        for _, row in sorted(rows.items(), reverse=True)
        for part in np.array_split(row, math.ceil(len(row) / _HEADS_IN_A_ROW))
    ]
    for index, row in enumerate(wrapped):
        y = ROW * (index + 0.5)
        for place, node in enumerate(row):
            # Rows of heads are set off from each other, so that edges seldom pass behind a node.
            share = (place + 0.3 + 0.2 * (index % 3)) / len(row)
            places[node] = (WIDTH * (0.04 + 0.56 * share if node[0] == "a" else 0.74), y)
    return places


def _numbers(node: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", node)]
