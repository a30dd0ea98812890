"""The library's probes, on vectors that were gathered once.

Most of a hand's positions carry no label, and every arm and kind of probe reads the same few. So
their vectors are kept, and served as the layers of a model whose tokens are row numbers.
"""

from __future__ import annotations

import warnings
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from mwi.hooks.core.wrapping import Wrapped, wrap
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.training import train_probe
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
    return train_probe(*_served(vectors), listed, kind=fitter, l2=_L2, epochs=_EPOCHS[kind])


def read(
    probe: Probe, vectors: Float[Tensor, "layer case d"]
) -> Shaped[np.ndarray, "case layer *feature"]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this probe was fitted on a model with other weights")
        return probe.predict(*_served(vectors))[:, :, 0].swapaxes(0, 1)


class _Rows(nn.Module):
    def __init__(self, vectors: Float[Tensor, "layer case d"]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Embedding.from_pretrained(layer) for layer in vectors)

    def forward(self, rows: Int[Tensor, "case 1"]) -> Float[Tensor, "case 1 d"]:
        return [layer(rows) for layer in self.layers][-1]


def _served(vectors: Float[Tensor, "layer case d"]) -> tuple[Wrapped, Int[Tensor, "case 1"]]:
    return wrap(_Rows(vectors), "layers.{layer}"), torch.arange(vectors.shape[1])[:, None]
