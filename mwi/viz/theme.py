"""Colours that mean the same in every figure, from Okabe and Ito's colour-blind-safe set."""

from __future__ import annotations

from typing import Any

MODEL, TRUTH, WRONG, EDIT = "#0072B2", "#E69F00", "#D55E00", "#CC79A7"
CONTROLS = ("#6B7280", "#B6BCC6", "#374151")
SERIES = (MODEL, "#009E73", "#56B4E9", EDIT)
BLACK, WHITE, INK, BOARD, GRID = "#1F2430", "#FFFFFF", "#1F2430", "#E3EBE4", "#BCC9BF"

LAYOUT: dict[str, Any] = {
    "template": "none",
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": INK},
    "margin": {"l": 64, "r": 16, "t": 40, "b": 48},
    "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "title": None},
    "height": 360,
}


def faded(colour: str, depth: float) -> str:
    """`colour` at a `depth` of 1, and white at 0."""
    return "#" + bytes(round(255 - depth * (255 - x)) for x in bytes.fromhex(colour[1:])).hex()


def as_text(name: Any) -> Any:
    """plotly reads tags in a label, and a notebook reads TeX between dollars."""
    if not isinstance(name, str):
        return name
    return name.replace("&", "&amp;").replace("<", "&lt;").replace("$", "&#36;")
