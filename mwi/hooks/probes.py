"""Linear probes for every layer, fitted in one pass over the games."""

from __future__ import annotations

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.fitters import RidgeFitter
from mwi.hooks.labels import labelled_batches
from mwi.hooks.probe_score import ProbeScore, tally
from mwi.hooks.sites import Hookable, capture, fingerprint
from mwi.store import Format
from mwi.train import checkpoint
from mwi.train.shelf import locate
from mwi.worlds.base import Episodes, Target

_FORMAT = Format(
    "mwi-probe", version=1, fields={"site": str, "names": list, "features": list, "model": str}
)


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """Scores `acts @ weight + bias` that approximate a one-hot class; the highest wins."""

    weight: Float[Tensor, "layer d *feature class"]
    bias: Float[Tensor, "layer *feature class"]
    counts: Int[Tensor, "*feature class"]
    """How often each class came up in fitting."""
    names: tuple[str, ...]
    features: tuple[str, ...]
    site: str
    label: str | None
    variant: str | None
    fingerprint: str
    """Of the model that it was fitted on."""

    def __repr__(self) -> str:
        n_layers, d = self.weight.shape[:2]
        return f"<probe for {self.label or 'a target'} at {self.site}: {n_layers} layers of {d}>"

    def predict(
        self, model: Hookable, games: inputs.Games
    ) -> Int[np.ndarray, "layer game pos *feature"]:
        """Each layer's guess, laid out as the labels are. Padding and what does not fit read -1."""
        self._check(model, expect_same=True)
        tokens, mask = inputs.tokens_and_mask(model, games)
        width = np.shape(games.tokens if isinstance(games, Episodes) else games)[-1]
        shape = (len(self.weight), len(tokens), width, *self.counts.shape[:-1])
        guesses = np.full(shape, -1, dtype=np.min_scalar_type(-len(self.names)))
        fitting = guesses[:, :, : tokens.shape[1]]
        for rows, batch in inputs.batches(model, tokens, "probing"):
            fitting[:, rows] = self._guess(capture(model, batch, self.site)).numpy()
        fitting[:, ~mask] = -1
        return guesses

    def score(
        self, model: Hookable, games: inputs.Games, label: str | Target | None = None
    ) -> ProbeScore:
        """Accuracy against the probe's own label, or `label`. Use games it was not fitted on."""
        self._check(model, expect_same=True)
        variant = self.variant if label is None else None
        if (label := label or self.label) is None:
            raise ValueError("this probe was fitted on a Target; pass the Target of these games")
        tallies = []
        for batch in labelled_batches(model, games, label, self.site, variant, "probing"):
            if (batch.names, batch.classes.shape[2:]) != (self.names, self.counts.shape[:-1]):
                raise ValueError(f"this label's classes or features are not those of {self}")
            guesses = self._guess(batch.acts)
            tallies.append(tally(guesses, self.counts.argmax(-1), batch, len(self.names)))
        return ProbeScore(self.names, *map(np.concatenate, zip(*tallies, strict=True)))

    def save(self, path: str | os.PathLike[str], *, half: bool = False) -> None:
        """Write one safetensors file, for `load_probe(path)`."""
        weight = self.weight.half() if half else self.weight
        if not weight.isfinite().all():
            raise ValueError("the probe's weights do not fit half precision; save with half=False")
        header = {
            key: getattr(self, key) for key in ("site", "names", "features", "label", "variant")
        }
        tensors = {"weight": weight, "bias": self.bias, "counts": self.counts}
        _FORMAT.write_tensors(Path(path), tensors, {**header, "model": self.fingerprint})

    def _guess(self, acts: Float[Tensor, "layer game pos d"]) -> Int[Tensor, "layer game pos *f"]:
        scores = self.bias.flatten(1)[:, None].baddbmm(acts.flatten(1, 2), self.weight.flatten(2))
        return scores.reshape(*acts.shape[:3], *self.counts.shape).argmax(-1)

    def _check(self, model: Hookable, *, expect_same: bool) -> None:
        n_layers, d = self.weight.shape[:2]
        if (n_layers, d) != (model.cfg.n_layers, model.cfg.d_model):
            raise ValueError(
                f"the probe is for {n_layers} layers of width {d}, "
                f"and the model has {model.cfg.n_layers} of width {model.cfg.d_model}"
            )
        if expect_same and fingerprint(model) != self.fingerprint:
            warnings.warn("this probe was fitted on a model with other weights", stacklevel=3)


def train_probe(
    model: Hookable,
    games: inputs.Games,
    label: str | Target,
    *,
    site: str = "resid_post",
    kind: str = "linear",
    variant: str | None = None,
    l2: float = 1.0,
) -> Probe:
    """Fit ridge regression from `site` to the one-hot classes of `label`, at every layer."""
    if kind != "linear":
        raise ValueError(f"unknown kind of probe {kind!r}; use 'linear'")
    if not 0 < l2 < math.inf:
        raise ValueError(f"l2 is {l2}; it must be positive and finite")
    fitter, counts = None, torch.tensor(0)
    for batch in labelled_batches(model, games, label, site, variant, "fitting probes"):
        one_hot = F.one_hot(batch.classes[batch.mask], len(batch.names))
        counts = counts + one_hot.sum(0)
        fitter = fitter or RidgeFitter(len(batch.acts), batch.acts.shape[-1], counts.numel())
        fitter.update(batch.acts[:, batch.mask], one_hot.flatten(1))
    if fitter is None or not counts.any():
        raise ValueError("nothing to fit: the label is masked at every position")
    weight, bias = (tensor.unflatten(-1, counts.shape) for tensor in fitter.solve(l2))
    name = label if isinstance(label, str) else None
    return Probe(
        weight, bias, counts, batch.names, batch.features, site, name, variant, fingerprint(model)
    )


def probe_path(model: str | os.PathLike[str], label: str, variant: str | None = None) -> Path:
    return locate(model) / ".".join(filter(None, [label, variant, "probe.safetensors"]))


def load_probe(
    model: str | os.PathLike[str], label: str | None = None, *, variant: str | None = None
) -> Probe:
    """The probe for `label` that is kept with a model. Without `label`, the probe in a file."""
    if label is None:
        if not Path(model).is_file():
            raise FileNotFoundError(f"no file {model}; for a model's probe, name its label too")
        return _read(Path(model))
    card = checkpoint.read_card(locate(model))
    # A world of one variant has one board, whether or not it is asked for by name.
    alone = variant is not None and card["world"] in (variant, f"{variant}-6x6")
    path = probe_path(model, label, None if alone else variant)
    if not path.is_file():
        raise FileNotFoundError(f"{model} has no {path.name}; fit one with mwi.train_probe")
    probe = _read(path)
    if probe.fingerprint != card["fingerprint"]:
        raise ValueError(f"{path} was fitted on other weights than those beside it")
    return probe


def _read(path: Path) -> Probe:
    tensors, header = _FORMAT.read_tensors(path)
    return Probe(
        tensors["weight"].float(),
        tensors["bias"],
        tensors["counts"],
        tuple(header["names"]),
        tuple(header["features"]),
        header["site"],
        header.get("label"),
        header.get("variant"),
        header["model"],
    )
