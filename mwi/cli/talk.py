"""`mwi talk`: one message, or a line at a time from standard input."""

from __future__ import annotations

import argparse
import json
import sys
from itertools import count

import mwi
from mwi.cli.output import Output, say


def run(args: argparse.Namespace) -> Output | None:
    if args.base_url is None and (args.model or args.timeout is not None):
        raise ValueError("--model and --timeout go with --base-url")
    given = ("task", "router", "base_url", "model", "timeout")
    options = {key: value for key in given if (value := getattr(args, key)) is not None}
    if args.message is not None:
        turn = mwi.talk(args.agent, args.message, seed=args.seed, **options)
        return turn._plain(), [str(turn)]

    from mwi.dialogue.turns import agents_of

    tasks, at_a_terminal = agents_of(args.agent, args.task), sys.stdin.isatty()
    if at_a_terminal:
        print(f"{args.agent} plays {', '.join(tasks)}. Type quit to leave.", file=sys.stderr)
    for seed in count(args.seed):
        print("> " * at_a_terminal, end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        message = line.lstrip("\ufeff").strip()
        if not line or message.lower() in ("quit", "exit"):
            break
        try:
            if message:
                turn = mwi.talk(args.agent, message, seed=seed, **options)
                say(json.dumps(turn._plain()) if args.json else f"{turn}\n")
        except (OSError, ValueError) as error:
            if not at_a_terminal:
                raise
            print(f"mwi: {error}", file=sys.stderr)
    return None
