"""Board edits at several strengths, on the tuning games: tune_strength.py MODEL."""

import sys

import mwi
from mwi.worlds.base import TUNE_SEED

(name,) = sys.argv[1:]
model, probe = mwi.load(name), mwi.load_probe(name, "board")
games = mwi.world(model.card["world"]).sample(300, TUNE_SEED)
for strength in (1, 1.5, 2, 2.5, 3):
    removed = mwi.score_edits(model, probe, games, strength=strength).error_removed
    print(f"strength {strength:<4} removes {removed:.1%} of the error", flush=True)
