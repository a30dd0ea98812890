"""The `mwi` command: parse, call, print. Imports wait until they are needed, so help is instant."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import mwi
from mwi.store import check_writable, write_bytes
from mwi.studies.names import STUDIES, SUITES
from mwi.train.checkpoint import read_card
from mwi.train.recipe import PRESETS
from mwi.train.shelf import locate, shipped

_SAMPLED_GAMES = 500
_MAX_REPORT_GAMES = 50_000

Output = tuple[dict[str, Any], list[str]]
"""What a command found, for `--json` and as lines of text."""


def _list(args: argparse.Namespace) -> Output:
    from mwi.worlds.registry import NAMES

    cards = {name: read_card(locate(name)) for name in shipped()}
    lines = [
        f"Worlds: {', '.join(NAMES)}. Mix Othello's with +; add -6x6 for the small board.",
        "Models:",
    ]
    lines += [f"  {name:<23}{_describe(card)}" for name, card in cards.items()]
    return {"worlds": NAMES, "models": cards}, lines


def _train(args: argparse.Namespace) -> Output:
    from mwi.worlds.poker.world import Holdem

    world = mwi.world(args.world)
    out = args.out or Path("runs", f"{world.name}-{args.preset}".replace(":", "_"))
    given = ("preset", "steps", "seed", "init", "device", "half", "rate")
    options = {key: getattr(args, key) for key in given}
    games = None
    if args.games:
        every_view: dict[str, Any] = {"seat": "all"} if isinstance(world, Holdem) else {}
        games = world.read(args.games, skip_invalid=args.skip_invalid, **every_view)
    card = mwi.train_model(world, out, games=games, **options)
    found = {**card, "out": str(out)}
    if games is not None:
        found |= {"skipped": len(games.skipped), "skipped_reasons": games.skipped}
    return found, [_describe(card), *_skipped(games), f"Checkpoint: {out}"]


def _report(args: argparse.Namespace) -> Output:
    from mwi.worlds.base import TEST_SEED
    from mwi.worlds.othello.world import Othello
    from mwi.worlds.poker.world import Holdem

    world = mwi.world(read_card(locate(args.model))["world"])
    if not isinstance(world, Othello | Holdem):
        raise ValueError(f"a report needs a model in mwi's own tokens, not of {world.name}")
    if args.seat and not (args.games and isinstance(world, Holdem)):
        raise ValueError("--seat goes with a model of holdem and --games")
    _check_page(args.out)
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
    return {**found, "out": str(args.out)}, [*lines, *_skipped(games), f"Report: {args.out}"]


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
    from mwi.studies.report import measure
    from mwi.studies.report_page import render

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


def _study(args: argparse.Namespace) -> Output:
    out = args.out or Path(f"{args.name}.html")
    _check_page(out)
    given = ("model", "n", "layer", "head", "world", "keep", "address")
    options = {key: value for key in given if (value := getattr(args, key)) is not None}

    from mwi.studies import pages, suites
    from mwi.studies.metaothello.claims import verdicts

    studies, notes = suites.run(args.name, **options)
    claims = verdicts(studies)
    write_bytes(out, pages.studies(args.name, studies, claims, notes).encode(errors="replace"))
    lines = [
        f"{row.claim} ({row.model}): {row.verdict}. {row.measure}: {row.value:.3f} "
        f"({row.low:.3f} to {row.high:.3f})"
        for row in claims.itertuples()
    ]
    if args.name == "poker":
        summary = studies[0].tables["summary"].query("probe == 'linear'").drop(columns="probe")
        lines += ["Linear probes:", summary.to_string(index=False, float_format="{:.3f}".format)]
    found = {
        "studies": [study._plain() for study in studies],
        "claims": json.loads(claims.to_json(orient="records")),
        "notes": notes,
    }
    return {**found, "out": str(out)}, [*lines, *notes, f"Report: {out}"]


def _skipped(games: mwi.Episodes | None) -> list[str]:
    if games is None or not games.skipped:
        return []
    return [f"Skipped {len(games.skipped)} invalid; the first: {games.skipped[0]}"]


def _check_page(out: Path) -> None:
    check_writable(out)
    if out.exists() and out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out {out} would replace a file that is not HTML")


def _describe(card: dict[str, Any]) -> str:
    scores = "alpha {alpha:.3f}, top move legal {top1_legal:.2%}"
    if "alpha" not in card["metrics"]:
        scores = "loss {loss:.3f} on {games:,} held-out games"
    shape = "{n_layers} layers, width {d_model}".format_map(card["config"])
    return f"{shape}: {scores.format_map(card['metrics'])}"


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")
    return int(text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {' '.join(message.splitlines())}\n")


def _parser() -> _Parser:
    parser = _Parser(
        prog="mwi",
        description="Interpretability on worlds whose hidden state is known exactly.",
        epilog="example: mwi report classic",
        allow_abbrev=False,  # a shortened flag would break when a new one shares its start
    )
    parser.add_argument("--version", action="version", version=f"mwi {mwi.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[..., Output], about: str, example: str) -> Callable[..., Any]:
        name = run.__name__.lstrip("_")
        epilog = f"example: mwi {name} {example}"
        sub = commands.add_parser(
            name, help=about, description=about, epilog=epilog, allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print the result as JSON")
        sub.set_defaults(run=run)
        return sub.add_argument

    command(_list, "list the worlds and the shipped models", "--json")

    add = command(
        _report,
        "read a model's board or its poker beliefs, in an HTML report",
        "classic --games games.pgn",
    )
    add("model", help="a shipped model's name, or a checkpoint's folder")
    add("--games", type=Path, metavar="PATH", help="transcripts, PGN, .wtb, CSV, tokens, or PHH")
    add(
        "--seat", type=_count, metavar="N", help="in poker, whose view (the first with known cards)"
    )
    add("--skip-invalid", action="store_true", help="count invalid games and go on")
    add(
        "--sample",
        type=_count,
        default=_SAMPLED_GAMES,
        metavar="N",
        help="how many sampled games, without --games (%(default)s)",
    )
    add("--show", type=_count, metavar="N", help="the game to draw (1; in poker, the longest)")
    add("--out", type=Path, default=Path("report.html"), metavar="FILE", help="(%(default)s)")

    add = command(_train, "train a GPT on a world; run it again to resume", "classic --preset tiny")
    add("world", help="such as classic, holdem, iago-6x6 or classic:0.9+nomidflip:0.1")
    add(
        "--preset",
        choices=PRESETS,
        default="laptop",
        help="tiny takes a minute, short twenty, and laptop (the default) an hour or two",
    )
    add("--games", type=Path, metavar="PATH", help="train on these, in place of fresh games")
    add("--skip-invalid", action="store_true", help="count invalid games and go on")
    add("--steps", type=_count, metavar="N", help="in place of the preset's")
    add("--seed", type=int, default=0, metavar="N", help="(%(default)s)")
    add("--out", type=Path, metavar="DIR", help="(runs/WORLD-PRESET)")
    add("--init", metavar="MODEL", help="go on from these weights, with another seed")
    add("--rate", type=float, default=1.0, metavar="X", help="multiply the learning rates (1)")
    add("--device", help="such as cpu or cuda:1 (a GPU if there is one)")
    add("--half", action="store_true", help="store the weights in half precision")

    add = command(
        _study, "ask a question of a model, in an HTML report", "routing --layer 6 --head 2"
    )
    add("name", choices=[*STUDIES, *SUITES], metavar="NAME", help=", ".join([*STUDIES, *SUITES]))
    add("--model", help="a shipped name, a checkpoint, or a file to import (the study's own)")
    add("--world", help="of an imported file")
    add("--sample", dest="n", type=_count, metavar="N", help="games behind each figure (300)")
    add("--layer", type=int, metavar="N", help="with --head: in routing, steer this head")
    add("--head", type=int, metavar="N", help="counted from 0, as layers are")
    add(
        "--keep",
        type=Path,
        metavar="DIR",
        help="for metaothello and beyond: store and reuse results",
    )
    add("--address", help="run those on Ray: local, or a cluster's address")
    add("--out", type=Path, metavar="FILE", help="(NAME.html)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        found, lines = args.run(args)
    except OSError as error:
        parser.error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, FloatingPointError, ModuleNotFoundError) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        hint = "; the same command resumes" if args.run is _train else ""
        print(f"mwi: stopped{hint}", file=sys.stderr)
        return 130
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ["RANK"] != "0":
        return 0
    text = json.dumps(found, indent=2) if args.json else "\n".join(lines)
    encoding = sys.stdout.encoding or "utf-8"  # which may lack the letters of a file's name
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0
