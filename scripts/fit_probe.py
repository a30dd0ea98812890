"""Fit a model's probes and keep them beside the weights: fit_probe.py MODEL."""

import sys

from mwi.hooks.probe_training import train_probe
from mwi.hooks.probes import probe_path
from mwi.studies.metaothello.subject import Subject
from mwi.studies.report import PROBE_GAMES, fit_board_probe
from mwi.worlds.base import FIT_SEED

(name,) = sys.argv[1:]
subject = Subject.load(name, PROBE_GAMES, None)
fit_board_probe(subject.model, subject.world).save(probe_path(name, "board"), half=True)
for variant in subject.world.variants if len(subject.world.variants) > 1 else ():
    probe = subject.fit_board_probe(variant, PROBE_GAMES)
    probe.save(probe_path(name, "board", variant), half=True)
if len(subject.world.variants) > 1:
    games = subject.games(FIT_SEED)
    probe = train_probe(subject.model, games, "posterior", l2=len(games))
    probe.save(probe_path(name, "posterior"))
