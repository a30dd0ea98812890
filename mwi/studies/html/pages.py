"""HTML files that need no network. Whatever a user named stays text in them."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

if TYPE_CHECKING:
    from mwi.scoring.scoreboard import Scoreboard
    from mwi.studies.findings import Study


def render(template: str, **values: Any) -> str:
    """A whole page. Its sections are listed where it says `<nav></nav>`."""
    page = fragment(template, plotly=lambda: Markup(get_plotlyjs()), embed=embed, **values)
    head, _, body = page.rpartition("<nav></nav>")
    links: list[str] = []

    def listed(heading: re.Match[str]) -> str:
        name = heading[1] or f"section-{len(links) + 1}"
        links.append(f'<li><a href="#{name}">{heading[2]}</a></li>')
        return f'<h2 id="{name}">{heading[2]}'

    body = re.sub(r'<h2(?: id="([\w-]+)")?>([^<]*)', listed, body)
    return f"{head}<nav><b>Contents</b><ul>{''.join(links)}</ul></nav>{body}"


def fragment(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


@cache
def _templates() -> Environment:
    loader = PackageLoader("mwi.studies", "html")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"figure": _figure, "table": _table}
    return templates


def studies(name: str, found: Sequence[Study], claims: pd.DataFrame, notes: Sequence[str]) -> str:
    if name == "reservoirs":
        from mwi.studies.agents import overview

        values = {"overview": overview.of(found[0]), "study": found[0]}
        return render("reservoirs.html", title="Does the biology help an agent?", **values)
    return render(
        "studies.html", title=f"mwi study: {name}", studies=found, claims=claims, notes=notes
    )


def scoreboard(boards: Sequence[Scoreboard]) -> str:
    from mwi.scoring.scoreboard import rules_of
    from mwi.scoring.tracks import stored

    tracks = [(board, rules_of(board.track), stored.read(board.track)) for board in boards]
    return render("scoreboard.html", title="The mwi scoreboard", tracks=tracks)


def embed(name: str, figure: Figure) -> Markup:
    options: dict[str, Any] = {"full_html": False, "include_plotlyjs": False, "auto_play": False}
    config = {"displayModeBar": False, "responsive": figure.layout.width is None}
    drawn = figure.to_html(div_id=name, config=config, **options)
    return Markup(f'<div class="figure" data-width="{figure.layout.width or 0}">{drawn}</div>')


def _figure(value: float, spec: str) -> str:
    return format(value, spec) if math.isfinite(value) else "n/a"


def _table(table: pd.DataFrame) -> Markup:
    options = {"index": False, "border": 0, "na_rep": "n/a", "justify": "left"}
    return Markup(f'<div class="wide">{table.to_html(float_format=_cell, **options)}</div>')


def _cell(value: float) -> str:
    return format(value, ".2g" if 1e-9 < abs(value) < 0.001 else ".3f")
