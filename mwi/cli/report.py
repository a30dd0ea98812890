"""`mwi report`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import mwi
from mwi.cli.output import (
    AddFlag,
    Output,
    check_page,
    column,
    path,
    read_games,
    skipped,
    whole_number,
)
from mwi.store import write_bytes

_SAMPLED_GAMES, _MAX_REPORT_GAMES = 500, 50_000
_PAGE, _POKER_PAGE = Path("report.html"), Path("poker-report.html")

ABOUT = "read a model's board or its poker beliefs, in an HTML report"
EXAMPLE = "classic --games games.pgn"


def add_flags(add: AddFlag) -> None:
    add("model", help="a model's name, a checkpoint's folder, or a file to import")
    add("--games", type=path, metavar="PATH", help="a file or a folder of games, or of PHH hands")
    add(
        "--seat",
        type=lambda text: text if text == "all" else whole_number(text),
        metavar="N",
        help="in poker, whose view, or all (the first with known cards)",
    )
    add("--column", type=column, metavar="NAME", help="of a table of games, or its number from 1")
    add("--skip-invalid", action="store_true", help="count invalid games and go on")
    add(
        "--sample",
        type=whole_number,
        default=_SAMPLED_GAMES,
        metavar="N",
        help="how many sampled games, without --games (%(default)s)",
    )
    add(
        "--show", type=whole_number, metavar="N", help="the game to draw (1; in poker, the longest)"
    )
    add(
        "--probe-games",
        type=whole_number,
        metavar="N",
        help="to fit probes on (1000; in poker, 2400)",
    )
    add("--device", default="cpu", help="such as cuda (%(default)s)")
    add(
        "--out",
        type=path,
        default=_PAGE,
        metavar="FILE",
        help=f"({_PAGE}; in poker, {_POKER_PAGE})",
    )


def run(args: argparse.Namespace) -> Output:
    from mwi import inputs
    from mwi.models.loading import read
    from mwi.worlds.base import TEST_SEED
    from mwi.worlds.othello.board import BoardWorld
    from mwi.worlds.poker.world import Holdem

    check_page(args.out)
    inputs.usable_device(args.device, "report")
    if "world" not in (card := read(args.model).card):
        raise ValueError(
            f"{args.model} does not say which world it plays; keep it in a folder named as "
            "MetaOthello's are, such as classic_nomidflip"
        )
    world = mwi.world(card["world"])
    if args.seat and not (args.games and isinstance(world, Holdem)):
        raise ValueError("--seat goes with a model of holdem and --games")
    if not isinstance(world, BoardWorld | Holdem):
        return _general_report(args, world)
    if args.games:
        seat = {"seat": args.seat} if args.seat else {}
        games = read_games(world, args, world.read, **seat)
        source = f"from {args.games.name}"
    else:
        games = world.sample(min(args.sample, _MAX_REPORT_GAMES + 1), TEST_SEED)
        play = "random" if isinstance(world, BoardWorld) else "simulated"
        source = f"of {play} play, held out from training"
    if len(games) > _MAX_REPORT_GAMES:
        raise ValueError(f"a report takes at most {_MAX_REPORT_GAMES:,} games")
    if args.show and args.show > len(games):
        raise ValueError(f"--show is {args.show}, and there are {len(games)} games")

    write = _othello_report if isinstance(world, BoardWorld) else _poker_report
    found, lines = write(args, games, source)
    return {**found, "out": str(args.out)}, [*lines, *skipped(games), f"Report: {args.out}"]


def _general_report(args: argparse.Namespace, world: mwi.World) -> Output:
    """For a world with no page of its own: its predictions, and a probe for each of its labels."""
    from mwi.studies.html import pages

    if args.games or args.show or args.probe_games:
        raise ValueError(f"a report of {world.name} takes no --games, --show or --probe-games")
    names = ["quality", "labels"] if world.label_names else ["quality"]
    studies = [mwi.study(name, args.model, n=args.sample, device=args.device) for name in names]
    page = pages.render(
        "studies.html", title=f"mwi report: {args.model}", studies=studies, claims=[], notes=[]
    )
    write_bytes(args.out, page.encode(errors="replace"))
    found = {"model": args.model, "world": world.name, "studies": [s._plain() for s in studies]}
    scores = studies[0].tables["overall"].to_string(index=False, float_format="{:.3f}".format)
    return {**found, "out": str(args.out)}, [scores, f"Report: {args.out}"]


def _poker_report(args: argparse.Namespace, hands: Any, source: str) -> Output:
    from mwi.studies.poker.replay import PROBE_HANDS, measure
    from mwi.studies.poker.replay_page import render

    model = mwi.load(args.model, device=args.device)
    shown, n = args.show and args.show - 1, args.probe_games or PROBE_HANDS
    replay = measure(args.model, model, hands, source, shown, probe_hands=n)
    page = render(replay).encode(errors="replace")
    if args.out is _PAGE:
        args.out = _POKER_PAGE
    write_bytes(args.out, page)
    columns = ["street", "actor", "token", *replay.actions.filter(regex="true|decoded")]
    tables = {
        f"{args.model} on hand {replay.shown + 1} of {len(hands):,} {source}": replay.actions[
            columns
        ],
        "The probes:": replay.scores,
        "Beliefs against the cards really held, in nats:": replay.revealed,
        "Loss by kind of token, in nats:": replay.losses,
    }
    return replay.summary(), [
        f"{title}\n{table.to_string(index=False, float_format='{:.2f}'.format, na_rep='-')}\n"
        for title, table in tables.items()
        if table is not None
    ]


def _othello_report(args: argparse.Namespace, games: mwi.Episodes, source: str) -> Output:
    from mwi.studies.othello.report import PROBE_GAMES, measure
    from mwi.studies.othello.report_page import render

    options = {"probe_games": args.probe_games or PROBE_GAMES, "device": args.device}
    report = measure(args.model, games, source, (args.show or 1) - 1, **options)
    write_bytes(args.out, render(report).encode(errors="replace"))
    found, layer = report.summary(), report.best_layer
    lines = [
        f"{args.model} on {len(games):,} games {source}",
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
    return found, lines
