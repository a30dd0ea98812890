"""`mwi talk`: one message, or a line at a time from standard input."""

from __future__ import annotations

import argparse
import json
import sys

import mwi
from mwi.cli.output import AddFlag, Output, say

ABOUT = "talk with an agent, and ask it what comes next, why, and what if a gene is lost"
EXAMPLE = 'weimann2004 "I am about to fall over"'


def add_flags(add: AddFlag) -> None:
    add("agent", help="a reservoir with shipped agents, or the folder of a run")
    add("message", nargs="?", help="without one, each line of standard input is a message")
    add("--task", metavar="ID", help="in place of routing")
    add("--knock-out", action="append", metavar="GENE", help="a gene or a reaction, by id or name")
    add("--trace", action="store_true", help="at a terminal, show the steps to each reply too")
    add("--seed", type=int, default=0, metavar="N", help="of the state and the wording (0)")
    add("--router", choices=["embedding", "words"], help="words needs no download (embedding)")
    add(
        "--base-url",
        metavar="URL",
        help="an OpenAI-compatible server; its key is MWI_API_KEY, or OpenAI's is OPENAI_API_KEY",
    )
    add("--model", help="on that server (gpt-4o-mini)")
    add("--timeout", type=float, metavar="SECONDS", help="of each request to it (30)")


def run(args: argparse.Namespace) -> Output | None:
    if args.base_url is None and (args.model or args.timeout is not None):
        raise ValueError("--model and --timeout go with --base-url")
    given = ("task", "knock_out", "seed", "router", "base_url", "model", "timeout")
    options = {key: value for key in given if (value := getattr(args, key)) is not None}
    chat = mwi.conversation(args.agent, **options)
    if args.message is not None:
        turn = chat.say(args.message)
        return turn._plain(), [str(turn)]

    if at_a_terminal := sys.stdin.isatty():
        print(
            f'Describe a situation to {args.agent}, then ask "why?". Type quit to leave.',
            file=sys.stderr,
        )
    while True:
        if at_a_terminal:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        message = line.lstrip("\ufeff").strip()
        if not line or message.lower() in ("quit", "exit"):
            break
        try:
            if message:
                turn = chat.say(message)
                shown = turn._spoken() if at_a_terminal and not args.trace else turn
                say(json.dumps(turn._plain()) if args.json else f"{shown}\n")
        except (OSError, ValueError) as error:
            if not at_a_terminal:
                raise
            print(f"mwi: {error}", file=sys.stderr)
    return None
