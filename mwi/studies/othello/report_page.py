"""A `Report` as one HTML file that needs no network."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Int
from plotly.graph_objects import Figure

from mwi.hooks.steering.interventions import STRENGTH
from mwi.models.catalogue import is_published
from mwi.studies.html import pages
from mwi.studies.othello.board_edits import KINDS, EditScore
from mwi.studies.othello.report import PROBE_GAMES, Report, measure
from mwi.studies.reports import Page, Request
from mwi.viz import boards, charts
from mwi.viz.boards import Board
from mwi.worlds.base import Episodes
from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.variants import PAD, SWAPPED


def page(request: Request) -> Page:
    games, source = request.games("random")
    shown, n = (request.show or 1) - 1, request.probe_games or PROBE_GAMES
    report = measure(request.model, games, source, shown, probe_games=n, device=request.device)
    found, layer = report.summary(), report.best_layer
    lines = [
        f"{request.model} on {len(games):,} games {source}",
        f"  top move legal     {found['top1_legal']:.2%}",
        f"  alpha              {found['alpha']:.4f}",
        f"  board at layer {layer}   {found['probe_accuracy'][layer]:.2%} of squares "
        f"(untrained model: {found['probe_untrained_accuracy'][layer]:.2%})",
    ]
    if found["error_removed"] is not None:
        lines.append(f"  edits remove       {found['error_removed']:.0%} of the error")
    if found["games_past_context"]:
        lines.append(
            f"{found['games_past_context']} games outgrow the context and are scored as far as "
            f"they fit; {found['positions_past_context']} predictions are left out."
        )
    return Page(render(report), found, lines)


def render(report: Report) -> str:
    world = report.games.world
    assert isinstance(world, BoardWorld)
    figures = {
        "game": _game(report, world),
        "moves": report.evaluation.plot(),
        "layers": charts.curves(report.probes, x="layer", by="metric", y_title="share right"),
        "grid": charts.heatmap(report.probes_by_move, x="move", y="layer", title="right"),
    }
    if report.edits:
        examples = list(_examples(report.edits, report.games, world))
        figures["examples"] = boards.still(examples, columns=6, marked="edited square")
        figures["edits"] = report.edits.plot()

    return pages.render(
        "report.html",
        report=report,
        name=report.name if is_published(report.name) else Path(report.name).resolve().name,
        probes=report.probes.set_index(["metric", "layer"]),
        edits=report.edits and report.edits.df.set_index(["metric", "kind", "arm"]).sort_index(),
        figures={name: pages.embed(name, figure) for name, figure in figures.items()},
        probe_games=report.probe_games,
        tune_games=report.tune_games,
        strength=STRENGTH,
    )


def _discs(board: Int[np.ndarray, " square"], black_moved: bool) -> Int[np.ndarray, " square"]:
    """From mine and yours to black and white."""
    return board if black_moved else SWAPPED[board]


def _game(report: Report, world: BoardWorld) -> Figure:
    game = report.games[report.shown]
    variant = world._variant_of(game)
    truth = game.labels("board", variant=variant.name)[0]
    legal = game.labels("legal", variant=variant.name)[0] == 1
    tokens, black = world._move_tokens(variant), world._black_moved(game)[0]
    squares, passing = tokens[:-1], tokens[-1]
    names = dict(zip(tokens.tolist(), variant.move_index, strict=True))
    frames = {}
    for pos, probs in enumerate(report.probs):
        move, discs = names[game.tokens[0, pos]], _discs(truth[pos], black[pos])
        mover, other = ("Black", "White") if black[pos] else ("White", "Black")
        if passing == PAD and variant.legal_after(truth[None, pos])[0, variant.token_of_move[-1]]:
            other = mover  # with no token for a pass, a side that is stuck is skipped
        outlook = f"{other} next: {probs[legal[pos]].sum():.1%} on legal"
        if legal[pos, passing]:
            outlook = f"{other} must pass: {probs[passing]:.0%} on it"
        panels = [
            Board(f"<b>True board</b>: {mover} {move}", discs, marked=variant.move_index[move]),
            Board(
                f"<b>{outlook}</b>", discs, probs[squares] * (squares != PAD), legal[pos, squares]
            ),
        ]
        for layer, guess in enumerate(report.guesses[:, pos]):
            wrong = guess != truth[pos]
            title = f"Layer {layer}: {wrong.sum()} wrong"
            panels.append(Board(title, _discs(guess, black[pos]), wrong=wrong))
        frames[str(pos + 1)] = panels
    return boards.slider(frames, columns=5, marked="last move", start=len(frames) * 2 // 5)


def _examples(edits: EditScore, games: Episodes, world: BoardWorld) -> Iterator[Board]:
    """The first edit drawn of each kind, however it went."""
    kinds = [case.kind for case in edits._cases]
    for first in (kinds.index(kind) for kind in KINDS if kind in kinds):
        case, probs = edits._cases[first], edits._probs[first, [0, -1]]
        tokens = world._move_tokens(case.rules)
        squares, passing = tokens[:-1], tokens[-1]
        titles = f"After move {case.pos + 1}", f"<b>{case.kind} {world.squares[case.square]}</b>"
        for title, board, legal, p in zip(titles, case.boards, case.legal, probs, strict=True):
            title += " (pass)" if legal[passing] else ""
            discs = _discs(board, world._black_moved(games[case.game])[0, case.pos])
            yield Board(
                title, discs, p[squares] * (squares != PAD), legal[squares], marked=case.square
            )
