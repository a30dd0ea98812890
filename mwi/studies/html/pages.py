"""HTML files that need no network. Whatever a user named stays text in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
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
    loader = PackageLoader("mwi.studies", "html")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters |= {"figure": _figure, "table": _table}
    page = templates.get_template(template)
    return page.render(plotly=lambda: Markup(get_plotlyjs()), embed=embed, **values)


def studies(name: str, found: Sequence[Study], claims: pd.DataFrame, notes: Sequence[str]) -> str:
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
    return Markup(figure.to_html(div_id=name, config={"displayModeBar": False}, **options))


def _figure(value: float, spec: str) -> str:
    return format(value, spec) if math.isfinite(value) else "n/a"


def _table(table: pd.DataFrame) -> Markup:
    return Markup(
        table.to_html(
            index=False, border=0, na_rep="n/a", float_format="{:.3f}".format, justify="left"
        )
    )
