"""Train `holdem-pluribus` if it is missing, and score it: python scripts/pluribus.py HANDS

HANDS holds the Pluribus hands of the PHH dataset. Every figure is of the tenth of them that
training holds out, with all six views of a hand on one side.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import mwi
from mwi.models import checkpoint
from mwi.models.catalogue import MODELS
from mwi.studies.poker import revealed
from mwi.train.gpt import recorded

CREDIT = (
    "The games are 9,000 hands of the Pluribus experiment (Brown and Sandholm, Science 2019), from "
    "the PHH dataset of the University of Toronto's Computer Poker Research Group (MIT licence, "
    "doi 10.5281/zenodo.10796885)."
)
world, folder = mwi.world("holdem"), MODELS / "holdem-pluribus"
views = world.read(sys.argv[1], seat="all")
if not folder.exists():
    with tempfile.TemporaryDirectory() as run:
        options = {"steps": 1500, "seed": 1, "rate": 0.5, "half": True, "test_games": 5400}
        mwi.train_model(world, run, games=views, init="holdem", **options)
        made = checkpoint.read(Path(run))
    card = made.card | {"notes": [CREDIT, *made.card["notes"]]}
    checkpoint.write(folder, made.weights, card, half=True)

trained_on, held_out = recorded.split(views, world)
hand = np.unique(trained_on.origins, return_inverse=True)[1]
for name in ("holdem", "holdem-pluribus"):
    model = mwi.load(name)
    print(name, mwi.evaluate(model, held_out).by_kind.round(3).to_string(), sep="\n")
    with torch.no_grad():
        table = revealed.probed(
            model, trained_on[hand % 2 == 0], trained_on[hand % 20 == 1], held_out
        )
    print(table.round(3).to_string(), flush=True)
