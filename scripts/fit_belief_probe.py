"""Fit the belief probe of a hidden Markov world's model: fit_belief_probe.py MODEL."""

import sys

from mwi.hooks.probes.stored import probe_path
from mwi.studies.context import StudyContext

(name,) = sys.argv[1:]
StudyContext.load(name, 0).fit_probe("belief", None, 5000).save(probe_path(name, "belief"))
