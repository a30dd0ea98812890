"""Fit linear probes and keep them beside a holdem model: fit_poker_probes.py MODEL."""

import sys
from dataclasses import replace

import mwi
from mwi.hooks.probes.stored import probe_path
from mwi.hooks.probes.training import fitted_on
from mwi.studies.catalogue import GAMES
from mwi.studies.poker import decoding, readout
from mwi.worlds.base import FIT_SEED

(name,) = sys.argv[1:]
model = mwi.load(name)
for label, draw in {
    "category": decoding.TASKS["category"].cases,
    "equity": decoding.TASKS["equity"].cases,
    "belief_buckets": decoding.TASKS["belief"].cases,
    "posterior_equity": decoding.posterior_equity,
}.items():
    cases = draw(GAMES, FIT_SEED)
    probe = readout.fit(cases.activations(model), cases.target, "linear")
    replace(fitted_on(model, probe), label=label).save(probe_path(name, label))
