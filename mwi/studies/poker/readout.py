"""The probes of the poker study, on vectors that were gathered once.

Most of a hand's positions carry no label, and every arm and kind of probe reads the same few.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Float, Shaped
from torch import Tensor

from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.training import fit_probe
from mwi.worlds.base import Target

_L2 = 0.1
_EPOCHS = {"linear": 30, "mlp": 12}


def fit(
    vectors: Float[Tensor, "layer case d"], target: Target, kind: str, *, shuffled: bool = False
) -> Probe:
    """`"linear"` is ridge regression for numbers, and otherwise logistic."""
    truth = target.values[target.mask]
    truth = np.random.default_rng(0).permutation(truth) if shuffled else truth
    listed = replace(target, values=truth[:, None], mask=np.ones((len(truth), 1), dtype=bool))
    fitter = "logistic" if kind == "linear" and target.kind != "numbers" else kind
    return fit_probe(vectors[:, :, None], listed, kind=fitter, l2=_L2, epochs=_EPOCHS[kind])


def read(
    probe: Probe, vectors: Float[Tensor, "layer case d"]
) -> Shaped[np.ndarray, "case layer *feature"]:
    return probe.decode(vectors).numpy().swapaxes(0, 1)
