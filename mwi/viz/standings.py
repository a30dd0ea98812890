"""The scoreboard's chart: a bar for each method, under each task."""

from __future__ import annotations

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mwi.viz import theme

_COLOURS = {
    "floor": theme.CONTROLS[0],
    "control": theme.CONTROLS[1],
    "built in": theme.MODEL,
    "yours": theme.EDIT,
    "ceiling": theme.TRUTH,
}
_ROW, _GAP = 20, 46


def standings(table: pd.DataFrame, *, title: str) -> go.Figure:
    tasks = table["task"].unique().tolist()
    height = _ROW * len(table) + _GAP * (len(tasks) - 1)
    figure = make_subplots(
        len(tasks), shared_xaxes=True, subplot_titles=tasks, vertical_spacing=_GAP / height
    )
    for row, (_, rows) in enumerate(table.groupby("task", sort=False), 1):
        failed = rows["problem"].map(lambda problem: " (failed)" if problem else "")
        names = (rows["method"].map(theme.as_text) + failed).tolist()
        for role, own in rows.assign(name=names).groupby("role", sort=False):
            spread = {"array": own["high"] - own["value"], "arrayminus": own["value"] - own["low"]}
            figure.add_bar(
                x=own["value"],
                y=own["name"],
                orientation="h",
                name=role,
                legendgroup=role,
                showlegend=row == 1,
                marker_color=_COLOURS[role],
                error_x={**spread, "thickness": 1, "width": 2, "color": theme.INK},
                row=row,
                col=1,
            )
        order = {"categoryarray": names, "range": [len(names) - 0.5, -0.5], "dtick": 1}
        figure.update_yaxes(type="category", automargin=True, **order, row=row)
    figure.update_layout(theme.LAYOUT).update_annotations(font_size=14)
    figure.update_xaxes(hoverformat=".3f", showticklabels=True)
    figure.update_xaxes(title=title, row=len(tasks))
    legend = {"y": 1 + 26 / height, "yanchor": "bottom"}
    margin = {"t": 60, "b": 50}
    return figure.update_layout(
        height=height + 110, margin=margin, legend=legend, barmode="overlay"
    )
