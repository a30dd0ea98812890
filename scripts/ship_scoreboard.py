"""Run the built-in methods and store their rows: python scripts/ship_scoreboard.py TRACK...

The dictionaries track also stores the sparse autoencoder that it trains.
"""

import sys
from typing import Any

import torch

from mwi.models.catalogue import MODELS
from mwi.scoring.scoreboard import ordered, rows, rules_of
from mwi.scoring.tracks import dictionaries, stored


def kept_sae(task: dictionaries.DictionaryTask) -> Any:
    sae = dictionaries.BUILT_IN["SAE"].method(task)
    sae.save_inference_model(MODELS / "classic" / "sae")
    return sae


torch.set_num_threads(1)
for track in sys.argv[1:]:
    rules, tasks = rules_of(track), stored.read(track)
    entries = rules.BUILT_IN | ({"SAE": stored.Entry(kept_sae)} if rules is dictionaries else {})
    tables = [row for task in tasks.values() for row in rows(rules, task, entries)]
    board = ordered(track, [*tasks], tables)
    print(board, flush=True)
    board.save(stored.FOLDER / f"{track}.json")
