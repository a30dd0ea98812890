"""How often descriptions get a state that fits: python scripts/talk_accuracy.py test

With --base-url, a language model's server is measured too, on the same descriptions.
"""

import argparse

import pandas as pd

from mwi.dialogue import accuracy

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("split", choices=["tune", "test"])
parser.add_argument("--router", default="embedding", choices=["embedding", "words"])
parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth description")
parser.add_argument("--misses", action="store_true", help="show each one that talk does not fit")
parser.add_argument("--base-url")
parser.add_argument("--model", default="local")
args = parser.parse_args()

table, local = accuracy.descriptions(args.split)[:: args.every], {"router": args.router}
turns = {
    "talk": accuracy.answers(table, named=False, **local),
    "talk, task named": accuracy.answers(table, named=True, **local),
    "conversation": accuracy.in_conversation(table, **local),
}
if args.base_url:
    server = {"base_url": args.base_url, "model": args.model, "timeout": 600}
    turns["server"] = accuracy.answers(table, named=False, **local, **server)

arms: dict[str, list] = {arm: accuracy.fitted(table, found) for arm, found in turns.items()}
arms["another's state"] = accuracy.unrelated(table, turns["talk, task named"])
for arm in sorted({"talk", "server"} & turns.keys()):
    arms[f"{arm}: right task"] = list(table["task"] == [turn.task for turn in turns[arm]])
if args.base_url:
    arms["server: no fallback"] = [
        not any(note.startswith("The server's reply") for note in turn.notes)
        for turn in turns["server"]
    ]
    arms["server: its own state"] = [turn.state_from == "the server's" for turn in turns["server"]]
    arms["server: another's state"] = accuracy.unrelated(table, turns["server"])

if args.misses:
    arm = "server" if args.base_url else "talk"
    for row, turn, fit in zip(table.itertuples(), turns[arm], arms[arm], strict=True):
        if not fit:
            read = turn.understood if turn.task == row.task else f"routed to {turn.task}"
            print(f"{row.message}\n    {read}", *turn.notes)
with pd.option_context("display.max_rows", None):
    print(accuracy.by_task(table, arms).round(3).to_string(index=False))
