"""Fit an Othello model's probes and keep them beside the weights: fit_probe.py MODEL."""

import sys

from mwi.hooks.core.controls import untrained
from mwi.hooks.probes.stored import probe_path
from mwi.hooks.probes.training import train_probe
from mwi.studies.othello.context import OthelloContext
from mwi.studies.othello.report import PROBE_GAMES, control_probe, fit_board_probe
from mwi.worlds.base import FIT_SEED

(name,) = sys.argv[1:]
context = OthelloContext.load(name, PROBE_GAMES)
fit_board_probe(context.model, context.world).save(probe_path(name, "board"), half=True)
control_probe(name, untrained(context.model), context.world, PROBE_GAMES, keep=True)
for variant in context.variants if len(context.variants) > 1 else ():
    probe = context.fit_probe("board", variant, PROBE_GAMES)
    probe.save(probe_path(name, "board", variant), half=True)
if len(context.variants) > 1:
    games = context.games(FIT_SEED)
    probe = train_probe(context.model, games, "posterior", l2=len(games))
    probe.save(probe_path(name, "posterior"))
