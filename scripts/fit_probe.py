"""Fit a model's board probe and keep it beside the weights: fit_probe.py MODEL."""

import sys

import mwi
from mwi.hooks.probes import probe_path
from mwi.studies.report import fit_board_probe

(name,) = sys.argv[1:]
model = mwi.load(name)
fit_board_probe(model, mwi.world(model.card["world"])).save(probe_path(name, "board"), half=True)
