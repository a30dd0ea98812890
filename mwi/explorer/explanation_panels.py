"""The panels that explain a prediction: its attribution graph, and the neurons of one layer."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mwi.explorer.view import Panel
from mwi.hooks.explanations.tracing import Trace
from mwi.viz import theme

_NUMBERS = ("activation", "score", "effect")
_WIDTH, _ROW, _EDGES, _LETTERS = 500, 31, 36, 48


def graph_panel(
    graph: Trace, token: str, words: Sequence[str], abouts: Sequence[str], chosen: int | None
) -> Panel:
    """A row for each node, with the logit on top and later positions further right."""
    nodes, drawn = graph.nodes, []
    columns = nodes["pos"].rank(method="dense")
    xs = 150 - 70 * (columns.max() - columns) / max(columns.max() - 1, 1)
    for row, (node, x, about) in enumerate(zip(nodes.itertuples(), xs, abouts, strict=True)):
        label = f"{node.layer}.{node.unit}" if node.kind == "neuron" else node.kind
        place = f"of {token!r}" if row == 0 else f"at position {node.pos}, {words[node.pos]!r}"
        effect = "" if pd.isna(node.effect) else f" (really {node.effect:+.2f})"
        heading = f"{node.score:+.2f}{effect} {place}"
        drawn.append(
            {"name": node.node, "label": label, "at": [x, _ROW * (row + 0.5)]}
            | {"tip": f"{label}: {heading}. {about}", "chosen": row == chosen, "colour": theme.INK}
            | {"notes": [heading, textwrap.shorten(about, _LETTERS, placeholder=" …")]}
        )
    places, edges = {node["name"]: np.array(node["at"]) for node in drawn}, []
    t = np.linspace(0, 1, 15)[:, None]
    for edge in graph.edges.head(_EDGES).itertuples():
        start, end = places[edge.source], places[edge.target]
        bend = (start + end) / 2 - [min(50 + 0.4 * (start[1] - end[1]), start[0] + end[0] - 20), 0]
        points = (1 - t) ** 2 * start + 2 * t * (1 - t) * bend + t**2 * end
        edges.append(
            {"points": points.round(1).tolist(), "dashes": "none"}
            | {"width": 0.6 + 4 * abs(edge.score) / (graph.edges["score"].abs().max() or 1)}
            | {"colour": theme.MODEL if edge.score >= 0 else theme.WRONG}
            | {"tip": f"{edge.source} to {edge.target}: {edge.score:.3g}"}
        )
    return {
        "kind": "graph",
        "name": "trace",
        "title": f"how the model predicts {token!r}",
        "hint": "Click a neuron, named as layer.number, to open its layer.",
        "about": f"The {graph.caption}",
        "size": [_WIDTH, _ROW * len(drawn)],
        "key": [("adds to the lead", theme.MODEL), ("takes from it", theme.WRONG)],
        "nodes": drawn,
        "edges": edges,
    }


def neurons_panel(
    layer: int, table: pd.DataFrame, words: Sequence[str], ruled: bool, chosen: int | None
) -> Panel:
    """`table` has each neuron's `unit`, `pos`, `activation` and `about`, and may have a `score`."""
    shown = {
        "neuron": [f"{layer}.{unit}" for unit in table["unit"]],
        "at": [f"{pos} {words[pos]!r}" for pos in table["pos"]],
        **{x: table[x].map("{:.2f}".format).replace("nan", "") for x in _NUMBERS if x in table},
        "its rule" if ruled else "the tokens that it moves most": table["about"],
    }
    hint = (
        "Those that matter most in the graph." if "score" in table else "The most active ones here."
    )
    if ruled:
        hint += " A rule says when a neuron is on, and R² how much of it that explains elsewhere."
    return {
        "kind": "listing",
        "title": f"neurons of layer {layer}",
        "hint": hint,
        "columns": [*shown],
        "rows": [[*row] for row in zip(*shown.values(), strict=True)],
        "chosen": chosen,
    }
