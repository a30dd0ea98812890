"""A number for each square, drawn as boards side by side."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mwi.viz import theme

_SIDE = 160


def boards(table: pd.DataFrame, *, by: str, title: str) -> go.Figure:
    """A board for each value of `by`, on one scale with white at 0. `feature` names the square."""
    table = table[table["feature"].str.fullmatch("[a-h][1-8]")]
    size, groups = table["feature"].str[1].astype(int).max(), table.groupby(by, sort=False)
    n_columns = (
        2 if groups.ngroups == 4 else min(groups.ngroups, 3)
    )  # as many as fit a paper's column
    n_rows, letters = math.ceil(groups.ngroups / n_columns), [*"abcdefgh"[:size]]
    titles = [theme.as_text(str(name)) for name, _ in groups]
    figure = make_subplots(
        n_rows,
        n_columns,
        subplot_titles=titles,
        horizontal_spacing=0.08,
        vertical_spacing=0.26 / n_rows,
    )
    for index, (_, rows) in enumerate(groups):
        cells = np.full((size, size), np.nan)
        for square, value in zip(rows["feature"], rows["value"], strict=True):
            cells[int(square[1]) - 1, letters.index(square[0])] = value
        look = {
            "coloraxis": "coloraxis",
            "xgap": 1,
            "ygap": 1,
            "hovertemplate": "%{x}%{y}: %{z:.3g}<extra></extra>",
        }
        place = {"row": index // n_columns + 1, "col": index % n_columns + 1}
        figure.add_heatmap(x=letters, y=[*range(1, size + 1)], z=cells, **look, **place)
        figure.update_yaxes(scaleanchor=f"x{index + 1 if index else ''}", **place)
    top = table["value"].abs().max() or 1
    colours = (
        [theme.WRONG, theme.WHITE, theme.MODEL]
        if table["value"].min() < 0
        else [theme.WHITE, theme.MODEL]
    )
    scale = {"colorscale": colours, "cmin": -top if len(colours) > 2 else 0, "cmax": top}
    bar = {
        "title": theme.as_text(title),
        "thickness": 12,
        "lenmode": "pixels",
        "len": _SIDE,
        "y": 1,
        "yanchor": "top",
    }
    side = _SIDE if groups.ngroups > 1 else 1.5 * _SIDE
    figure.update_layout(
        theme.LAYOUT, coloraxis={**scale, "colorbar": bar}, plot_bgcolor=theme.GRID
    )
    figure.update_layout(
        height=n_rows * (side + 30) + 25,
        margin={"l": 28, "r": 90, "t": 30, "b": 28},
    )
    axis: dict[str, object] = {
        "showgrid": False,
        "zeroline": False,
        "fixedrange": True,
        "tickfont_size": 11,
    }
    # The figure takes the page's width, and a board stays square within its share of that.
    axis |= {"constrain": "domain", "type": "category", "tickangle": 0}
    figure.update_xaxes(**axis).update_yaxes(
        autorange="reversed", dtick=1, constraintoward="top", **axis
    )
    return figure.update_annotations(font_size=13)
