"""A poker hand from action to action."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from numpy.typing import ArrayLike
from plotly.subplots import make_subplots

from mwi.viz import theme


def beside(steps: Sequence[str], true: ArrayLike, decoded: ArrayLike, title: str) -> go.Figure:
    figure = go.Figure(layout=theme.LAYOUT)
    for name, values, colour in (("true", true, theme.TRUTH), ("decoded", decoded, theme.MODEL)):
        figure.add_scatter(x=steps, y=values, name=name, mode="lines+markers", line_color=colour)
    figure.update_yaxes(title=title, range=[-0.03, 1.03], hoverformat=".3f")
    return figure.update_xaxes(automargin=True).update_layout(hovermode="x unified")


def beliefs(
    steps: Sequence[str],
    buckets: Sequence[str],
    found: Mapping[str, Float[np.ndarray, "step bucket"]],
) -> go.Figure:
    """A heatmap for each, one above another, on one scale."""
    figure = make_subplots(len(found), shared_xaxes=True, subplot_titles=[*found])
    for row, chances in enumerate(found.values(), start=1):
        figure.add_heatmap(x=steps, y=buckets, z=chances.T, coloraxis="coloraxis", row=row, col=1)
    scale = {"colorscale": [[0, theme.WHITE], [1, theme.MODEL]], "cmin": 0}
    figure.update_layout(theme.LAYOUT | {"height": 520}, coloraxis=scale)
    figure.update_traces(hovertemplate="%{x}<br>equity %{y}: %{z:.1%}<extra></extra>")
    return figure.update_xaxes(automargin=True).update_yaxes(automargin=True)
