"""Does one variant's probe edit the board in the other variant's games?"""

from __future__ import annotations

from mwi import results, stats
from mwi.results import Panel
from mwi.studies.context import only
from mwi.studies.othello.board_edits import score_edits
from mwi.studies.othello.context import OthelloContext
from mwi.worlds.base import TEST_SEED


def cross_probes(context: OthelloContext) -> list[Panel]:
    context.require_two()
    tables, variants = {}, context.variants
    for own, other in (variants, variants[::-1]):
        games, others = (
            context.games(TEST_SEED, variant=own),
            {"cross probe": context.board_probe(other)},
        )
        edits = score_edits(
            context.model, context.board_probe(own), games, n=context.n, others=others
        )
        tables[own] = edits.df.replace({"arm": {"probe": "matched probe"}})
    table = stats.stack(tables, "games")
    return [
        results.bars(
            "error",
            "Wrong or missing moves on an edited board, for edits that change the legal moves. "
            "Every arm gets the same edits.",
            only(table, metric="error", kind="all"),
            x="games",
            by="arm",
            y="error",
        ),
        Panel(
            "removed",
            "The share of the no-edit error removed.",
            only(table, metric="removed", kind="all"),
        ),
        Panel(
            "by kind",
            "The error for each kind of edit.",
            only(table, metric="error").query("kind != 'all'"),
        ),
    ]
