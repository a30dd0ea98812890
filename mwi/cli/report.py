"""`mwi report`."""

from __future__ import annotations

import argparse
from pathlib import Path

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

_SAMPLED_GAMES, _PAGE = 500, Path("report.html")

ABOUT = "read a model's board, its beliefs or its world's labels, in an HTML report"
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
        help=f"({_PAGE}; in poker, poker-report.html)",
    )


def run(args: argparse.Namespace) -> Output:
    from mwi import inputs
    from mwi.models.loading import read
    from mwi.studies.reports import Request
    from mwi.worlds import registry

    check_page(args.out)
    inputs.usable_device(args.device, "report")
    if "world" not in (card := read(args.model).card):
        raise ValueError(
            f"{args.model} does not say which world it plays; keep it in a folder named as "
            "MetaOthello's are, such as classic_nomidflip"
        )
    if (world := registry.of_card(card)) is None:
        raise ValueError(
            f"{args.model} is of the world {card['world']!r}, which is not known here; give the "
            "file that defines it as --plugin"
        )
    if args.seat and not args.games:
        raise ValueError("--seat goes with --games")
    games = args.games and read_games(world, args, world.read, seat=args.seat)
    options = (args.device, args.sample, args.show, args.probe_games)
    page = Request(args.model, world, *options, games, args.games and args.games.name).answer()
    out = Path(page.file) if args.out is _PAGE else args.out
    write_bytes(out, page.html.encode(errors="replace"))
    return {**page.found, "out": str(out)}, [*page.lines, *skipped(games), f"Report: {out}"]
