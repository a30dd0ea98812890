"""Run the built-in methods and store their rows: python scripts/ship_scoreboard.py TRACK...

Each method runs in a fresh process on one thread, so that it reuses no other's memory. The
dictionaries track also stores the sparse autoencoder that it trains.
"""

import multiprocessing
import sys
from typing import Any

import pandas as pd
import torch

from mwi.models.catalogue import MODELS
from mwi.scoring.scoreboard import ordered, rows, rules_of
from mwi.scoring.tracks import stored


def run(track: str, name: str) -> list[pd.DataFrame]:
    torch.set_num_threads(1)
    rules = rules_of(track)
    entry = original = rules.BUILT_IN[name]

    def keeping(task: Any) -> Any:
        (sae := original.method(task)).save_inference_model(MODELS / "classic" / "sae")
        return sae

    if name == "SAE":
        entry = entry._replace(method=keeping)
    found = [
        row for task in stored.read(track).values() for row in rows(rules, task, {name: entry})
    ]
    print(pd.concat(found).to_string(index=False), flush=True)
    assert not any(pd.concat(found)["problem"])
    return found


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for track in sys.argv[1:]:
            tables = [
                t for name in rules_of(track).BUILT_IN for t in pool.apply(run, (track, name))
            ]
            ordered(track, [*stored.read(track)], tables).save(stored.FOLDER / f"{track}.json")
