"""`mwi report`."""

from __future__ import annotations

import argparse
from typing import Any

import mwi
from mwi.cli.output import Output, check_page, skipped
from mwi.models.catalogue import locate
from mwi.models.checkpoint import read_card
from mwi.store import write_bytes

_MAX_REPORT_GAMES = 50_000


def run(args: argparse.Namespace) -> Output:
    from mwi.worlds.base import TEST_SEED
    from mwi.worlds.othello.world import Othello
    from mwi.worlds.poker.world import Holdem

    world = mwi.world(read_card(locate(args.model))["world"])
    if not isinstance(world, Othello | Holdem):
        raise ValueError(f"a report needs a model in mwi's own tokens, not of {world.name}")
    if args.seat and not (args.games and isinstance(world, Holdem)):
        raise ValueError("--seat goes with a model of holdem and --games")
    check_page(args.out)
    if args.games:
        seat = {"seat": args.seat} if args.seat else {}
        games = world.read(args.games, skip_invalid=args.skip_invalid, **seat)
        source = f"from {args.games.name}"
    else:
        games = world.sample(min(args.sample, _MAX_REPORT_GAMES + 1), TEST_SEED)
        play = "random" if isinstance(world, Othello) else "simulated"
        source = f"of {play} play, held out from training"
    if len(games) > _MAX_REPORT_GAMES:
        raise ValueError(f"a report takes at most {_MAX_REPORT_GAMES:,} games")
    if args.show and args.show > len(games):
        raise ValueError(f"--show is {args.show}, and there are {len(games)} games")

    write = _othello_report if isinstance(world, Othello) else _poker_report
    found, lines = write(args, games, source)
    return {**found, "out": str(args.out)}, [*lines, *skipped(games), f"Report: {args.out}"]


def _poker_report(args: argparse.Namespace, hands: Any, source: str) -> Output:
    from mwi.studies.poker.replay import measure
    from mwi.studies.poker.replay_page import render

    replay = measure(args.model, mwi.load(args.model), hands, source, args.show and args.show - 1)
    write_bytes(args.out, render(replay).encode(errors="replace"))
    columns = ["street", "actor", "token", *replay.actions.filter(regex="true|decoded")]
    return replay.summary(), [
        f"{args.model} on hand {replay.shown + 1} of {len(hands):,} {source}",
        replay.actions[columns].to_string(index=False, float_format="{:.2f}".format, na_rep="-"),
    ]


def _othello_report(args: argparse.Namespace, games: mwi.Episodes, source: str) -> Output:
    from mwi.studies.othello.report import measure
    from mwi.studies.othello.report_page import render

    report = measure(args.model, games, source, (args.show or 1) - 1)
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
