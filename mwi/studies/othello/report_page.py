"""A `Report` as one HTML file that needs no network."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int
from plotly.graph_objects import Figure

from mwi.hooks.steering.interventions import STRENGTH
from mwi.scoring.board_edits import KINDS, EditScore
from mwi.studies.html import pages
from mwi.studies.othello.report import PROBE_GAMES, TUNE_GAMES, Report
from mwi.viz import boards, charts
from mwi.viz.boards import Board
from mwi.worlds.othello.world import Othello


def render(report: Report) -> str:
    world = report.games.world
    assert isinstance(world, Othello)
    figures = {
        "game": _game(report, world),
        "moves": report.evaluation.plot(),
        "layers": charts.curves(report.probes, x="layer", by="metric", y_title="share right"),
        "grid": charts.heatmap(report.probes_by_move, x="move", y="layer", title="right"),
    }
    if report.edits:
        examples = list(_examples(report.edits, world))
        figures["examples"] = boards.still(examples, columns=6, marked="edited square")
        figures["edits"] = report.edits.plot()

    return pages.render(
        "report.html",
        report=report,
        name=Path(report.name).resolve().name,
        probes=report.probes.set_index(["metric", "layer"]),
        edits=report.edits and report.edits.df.set_index(["metric", "kind", "arm"]).sort_index(),
        figures={name: pages.embed(name, figure) for name, figure in figures.items()},
        probe_games=PROBE_GAMES,
        tune_games=TUNE_GAMES,
        strength=STRENGTH,
    )


def _discs(board: Int[np.ndarray, " square"], pos: int) -> Int[np.ndarray, " square"]:
    """From mine and yours to black and white. Black moves at even positions."""
    return np.array([0, 2, 1] if pos % 2 else [0, 1, 2])[board]


def _game(report: Report, world: Othello) -> Figure:
    game = report.games[report.shown]
    variant = world._variant_of(game)
    truth = game.labels("board", variant=variant.name)[0]
    legal = game.labels("legal", variant=variant.name)[0] == 1
    squares, passing = variant.token_of_move[:-1], variant.token_of_move[-1]
    frames = {}
    for pos, probs in enumerate(report.probs):
        move, discs = variant.vocab[game.tokens[0, pos]], _discs(truth[pos], pos)
        mover, other = ("White", "Black") if pos % 2 else ("Black", "White")
        outlook = f"{other} next: {probs[legal[pos]].sum():.1%} on legal"
        if legal[pos, passing]:
            outlook = f"{other} must pass: {probs[passing]:.0%} on it"
        panels = [
            Board(f"<b>True board</b>: {mover} {move}", discs, marked=variant.move_index[move]),
            Board(f"<b>{outlook}</b>", discs, probs[squares], legal[pos, squares]),
        ]
        for layer, guess in enumerate(report.guesses[:, pos]):
            wrong = guess != truth[pos]
            title = f"Layer {layer}: {wrong.sum()} wrong"
            panels.append(Board(title, _discs(guess, pos), wrong=wrong))
        frames[str(pos + 1)] = panels
    return boards.slider(frames, columns=5, marked="last move", start=len(frames) * 2 // 5)


def _examples(edits: EditScore, world: Othello) -> Iterator[Board]:
    """The first edit drawn of each kind, however it went."""
    kinds = [case.kind for case in edits._cases]
    for first in (kinds.index(kind) for kind in KINDS if kind in kinds):
        case, probs = edits._cases[first], edits._probs[first, [0, -1]]
        *squares, passing = world._variant(case.variant).token_of_move
        titles = f"After move {case.pos + 1}", f"<b>{case.kind} {world.squares[case.square]}</b>"
        for title, board, legal, p in zip(titles, case.boards, case.legal, probs, strict=True):
            title += " (pass)" if legal[passing] else ""
            discs = _discs(board, case.pos)
            yield Board(title, discs, p[squares], legal[squares], marked=case.square)
