"""Distributions as points in their simplex, whose corners are the outcomes."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from mwi.viz import theme

MOST_POINTS = 4000
_SIDE = 330


def corners(n: int) -> Float[np.ndarray, "outcome 2"]:
    """Of a regular polygon. With more than three, different distributions can share a point."""
    angles = np.pi / 2 + 2 * np.pi * np.arange(n) / n
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def table(
    sets: Mapping[str, Float[np.ndarray, "*batch outcome"]], names: Sequence[str]
) -> pd.DataFrame:
    """A row for each `arm` and point, and a column for each outcome. Long sets are cut short."""
    rows = {arm: values.reshape(-1, len(names))[:MOST_POINTS] for arm, values in sets.items()}
    points = pd.DataFrame(
        np.vstack([*rows.values()]).astype(float).round(4),
        columns=[name + " " * (name == "arm") for name in names],
    )
    points.insert(0, "arm", [arm for arm, own in rows.items() for _ in own])
    return points


def of_arrays(
    sets: Mapping[str, Float[np.ndarray, "*batch outcome"]], names: Sequence[str]
) -> go.Figure:
    return simplex(table({theme.as_text(str(arm)): each for arm, each in sets.items()}, names))


def simplex(table: pd.DataFrame, *, by: str = "arm") -> go.Figure:
    """One for each value of `by`. A point has the colour that it has in the first of them."""
    arms = {arm: rows.iloc[:, 1:].to_numpy() for arm, rows in table.groupby(by, sort=False)}
    names = [theme.as_text(str(name)) for name in table.columns[1:]]
    polygon, first = corners(len(names)), np.nan_to_num(next(iter(arms.values())))
    hues = np.array([colorsys.hsv_to_rgb(i / len(names), 1, 230) for i in range(len(names))])
    colours = ["rgb({},{},{})".format(*rgb) for rgb in (first @ hues).clip(0, 255).astype(int)]
    size = 3 if len(np.unique(first, axis=0)) > 200 else 7
    # A name runs from its corner towards the middle, so that a narrow figure does not cut it off.
    sides = [
        f"{'top' if y > 0 else 'bottom'} {'left' if x > 0.7 else 'right' if x < -0.7 else 'center'}"
        for x, y in polygon
    ]
    labels = {"text": names, "mode": "text", "textposition": sides, "textfont_size": 11}

    figure = make_subplots(1, len(arms), subplot_titles=[*arms], horizontal_spacing=0.01)
    for column, values in enumerate(arms.values(), start=1):
        (x, y), place = (values @ polygon).T, {"row": 1, "col": column}
        edge, named = np.vstack([polygon, polygon[:1]]).T, 1.16 * polygon.T
        figure.add_scatter(x=edge[0], y=edge[1], mode="lines", line_color=theme.GRID, **place)
        figure.add_scatter(x=named[0], y=named[1], **labels, **place)
        figure.add_scatter(
            x=x, y=y, mode="markers", marker={"color": colours, "size": size}, **place
        )
        figure.update_yaxes(scaleanchor=f"x{column if column > 1 else ''}", **place)
    figure.update_traces(hoverinfo="skip")
    figure.update_xaxes(visible=False, range=[-1.2, 1.2], constrain="domain")
    up = [polygon[:, 1].min() - 0.5, 1.55]
    figure.update_yaxes(visible=False, range=up, constrain="domain", constraintoward="top")
    margin = {"l": 0, "r": 0, "t": 30, "b": 0}
    figure.update_layout(theme.LAYOUT, showlegend=False, margin=margin)
    return figure.update_layout(height=_SIDE).update_annotations(font_size=13)
