"""A figure as a file, at a size whose text can be read in one column of a paper."""

from __future__ import annotations

from importlib.util import find_spec

import plotly.graph_objects as go

KINDS = (".pdf", ".svg", ".png", ".html")
_COLUMN = 420
"""In pixels. Printed 3.3 inches wide, the figures' 13-pixel text is then over 7 points high."""


def drawn(figure: go.Figure, kind: str) -> bytes:
    if kind == ".html":
        return figure.to_html(config={"displaylogo": False}).encode()
    if find_spec("kaleido") is None:
        raise ModuleNotFoundError(
            f"a {kind} file needs Kaleido; in mwi's clone, run pip install '.[figures]'"
        )
    import kaleido

    figure = go.Figure(figure).update_xaxes(automargin=True).update_yaxes(automargin=True)
    width, height = figure.layout.width or _COLUMN, figure.layout.height or _COLUMN
    if width > _COLUMN and figure.layout.meta == "keeps its shape":
        height = round(height * _COLUMN / width)
    options = {
        "format": kind[1:],
        "width": _COLUMN,
        "height": height,
        "scale": 3 if kind == ".png" else 1,
    }
    return kaleido.calc_fig_sync(figure, options, kopts={"mathjax": False})
