"""Panels as HTML, for the live view and for the still that a saved notebook keeps."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from mwi.explorer.view import Panel
from mwi.studies.html import pages
from mwi.viz import theme

_HERE = Path(__file__).parent
TABLE_CSS = Path(pages.__file__).with_name("table.css").read_text(encoding="utf-8")


def live(panels: Sequence[Panel]) -> str:
    """All but the charts, which plotly draws in the page."""
    return _templates.get_template("live.html").render(panels=panels)


def still(panels: Sequence[Panel], controls: Sequence[dict[str, Any]]) -> str:
    """It needs no script, no style sheet and no inline SVG, which an untrusted notebook loses."""
    template = _templates.get_template("still.html")
    return template.render(panels=panels, controls=controls, table_css=Markup(TABLE_CSS))


def _as_image(svg: str, alt: str, style: str) -> Markup:
    drawn = re.sub(r"<title>.*?</title>| data-\w+=\"[^\"]*\"", "", svg)  # an image has no pointer
    source = quote(drawn.strip(), safe=" =/:,;()")
    return Markup('<img alt="{}" style="{}" src="data:image/svg+xml,{}">').format(
        alt, style, source
    )


_templates = Environment(
    loader=FileSystemLoader(_HERE / "html"),
    autoescape=True,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=StrictUndefined,
)
_templates.globals["theme"] = theme
_templates.filters["as_image"] = _as_image
