"""A probe for every layer of a site: what it reads, and the directions that it reads along."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.hooks.core import capture, edits, sites
from mwi.hooks.core.sites import Hookable, Point
from mwi.hooks.probes import probe_files
from mwi.hooks.probes.labels import Label, Labelled, Schema
from mwi.hooks.probes.probe_score import ProbeScore
from mwi.hooks.probes.regression_score import RegressionScore
from mwi.models import checkpoint
from mwi.models.catalogue import locate
from mwi.worlds import registry
from mwi.worlds.base import Episodes

Choice: TypeAlias = str | int | Sequence[str] | Sequence[int] | np.ndarray | Tensor

_LEAST_CHANCE = 1e-4  # of a uniform one: ridge outputs are clipped to it, which keeps KL finite


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """Scores `acts @ weight + bias`. An MLP probe puts a hidden ReLU layer before that."""

    weight: Float[Tensor, "layer d *output"]
    """The output axes are `[*feature, class]`, or `[*feature]` for numbers."""
    bias: Float[Tensor, "layer *output"]
    mean: Float[Tensor, "*output"]
    """Of the label in fitting, with classes one-hot."""
    names: tuple[str, ...]
    features: tuple[str, ...]
    site: str
    label: str | None
    variant: str | None
    fingerprint: str
    """Of the model that it was fitted on."""
    processing: str | None = None
    kind: str = "linear"
    predicts: str = "classes"
    counts: Int[Tensor, "*feature class"] | None = None
    """How often each class came up in fitting."""
    margin: Float[Tensor, " layer"] | None = None
    """The usual lead of the top score, where scores are logits."""
    hidden_weight: Float[Tensor, "layer d hidden"] | None = None
    hidden_bias: Float[Tensor, "layer hidden"] | None = None

    def __repr__(self) -> str:
        shape = f"{len(self.weight)} layers of {self._width}"
        return f"<{self.kind} probe for {self.label or 'a target'} at {self.site}: {shape}>"

    def predict(
        self, model: Hookable, games: inputs.Games
    ) -> Shaped[np.ndarray, "layer game pos *feature"]:
        """Each layer's guess, laid out as the labels are.

        Padding, and what does not fit the context, reads -1 for classes and NaN otherwise.
        """
        return self._fill(model, games, classes=self.predicts == "classes")

    def probabilities(
        self, model: Hookable, games: inputs.Games
    ) -> Float[np.ndarray, "layer game pos *feature class"]:
        """Each class's probability. Only a logistic or an MLP probe is fitted to calibrate them."""
        if self.predicts == "numbers":
            raise ValueError(f"{self} predicts numbers, not probabilities")
        return self._fill(model, games, classes=False)

    def score(self, model: Hookable, games: inputs.Games, label: Label | None = None) -> Any:
        """Against the probe's own label, or `label`. Use games that it was not fitted on."""
        points = self._check(model, expect_same=True)
        variant = self.variant if label is None else None
        if (label := label or self.label) is None:
            raise ValueError("this probe was fitted on a Target; pass the Target of these games")
        return self._score(model, points, Labelled.of(model, games, label, variant))

    def direction(
        self, layer: int, *, feature: str | int | None = None, to: str | int | None = None
    ) -> Float[Tensor, " d"]:
        """The unit vector that raises the score of class `to` above the others, or a number."""
        rows = self._rows()[sites.index(layer, len(self.weight), "layer")]
        features, classes = self._choose(feature, to)
        return torch.nn.functional.normalize(rows[features[0], classes[0]], dim=0).float()

    def rotated(self, rotation: Tensor | ArrayLike) -> Probe:
        """The probe for activations `acts @ rotation`: `[d, d_new]`, or one for each layer."""
        matrix = edits.finite(rotation, "the rotation").detach().cpu().float()
        n_layers, d = len(self.weight), self._width
        if matrix.shape[:-1] not in ((d,), (n_layers, d)):
            raise ValueError(f"a rotation of shape {[*matrix.shape]} does not fit {self}")
        name = "weight" if self.hidden_weight is None else "hidden_weight"
        old = getattr(self, name)
        new = matrix.mT @ old.reshape(n_layers, d, -1)
        changes: Any = {name: new.reshape(n_layers, -1, *old.shape[2:])}
        return replace(self, **changes, fingerprint="", processing=None)

    def save(self, path: str | os.PathLike[str], *, half: bool = False) -> None:
        """Write one safetensors file, for `load_probe(path)`."""
        probe_files.write(Path(path), vars(self), half=half)

    @property
    def _width(self) -> int:
        return (self.weight if self.hidden_weight is None else self.hidden_weight).shape[1]

    @property
    def _schema(self) -> Schema:
        return Schema(self.predicts, self.names, self.features, tuple(self.mean.shape))

    @property
    def _seen(self) -> Bool[Tensor, "feature class"]:
        """Numbers count as features of one class each."""
        if self.predicts == "numbers":
            return torch.ones(self.mean.numel(), 1, dtype=torch.bool)
        return self.mean.reshape(-1, self.mean.shape[-1]) > 0

    def _centring(self) -> Float[Tensor, "feature class class"]:
        """Only differences between the scores of classes that occur mean anything."""
        seen = self._seen.double()
        if self.predicts == "numbers":
            return seen.diag_embed()
        return seen.diag_embed() - seen[:, :, None] * seen[:, None] / seen.sum(1)[:, None, None]

    def _rows(
        self, features: Tensor | slice = slice(None)
    ) -> Float[Tensor, "layer feature class d"]:
        if self.hidden_weight is not None:
            raise ValueError("an MLP probe has no directions; use a linear or a logistic one")
        weight = self.weight.reshape(*self.weight.shape[:2], *self._seen.shape)[:, :, features]
        return torch.einsum("ldfc,fck->lfkd", weight.double(), self._centring()[features])

    def _choose(
        self, feature: Choice | None, to: Choice | None
    ) -> tuple[Int[Tensor, " n"], Int[Tensor, " n"]]:
        n_features, n_classes = self._seen.shape
        names = self.features or tuple(map(str, range(n_features)))
        if feature is None and n_features > 1:
            raise ValueError(f"name the feature, such as feature={names[0]!r}")
        features = _indices(0 if feature is None else feature, names, "feature")
        if self.predicts == "numbers":
            return features, torch.zeros_like(features)
        outcomes = self.names or tuple(map(str, range(n_classes)))
        if to is None:
            raise ValueError(f"name the class, such as to={outcomes[0]!r}")
        classes = _indices(to, outcomes, "class")
        if len({len(features), len(classes)} - {1}) > 1:
            raise ValueError(f"{len(features)} features do not pair with {len(classes)} classes")
        features, classes = torch.broadcast_tensors(features, classes)
        for f, c in zip(features.tolist(), classes.tolist(), strict=True):
            if not self._seen[f, c]:
                raise ValueError(f"no direction: the probe never saw {names[f]} {outcomes[c]}")
        return features, classes

    def _scores(
        self, acts: Float[Tensor, "layer game pos d"]
    ) -> Float[Tensor, "layer game pos *o"]:
        self._require_shape(len(acts), acts.shape[3])
        x, n_layers = acts.flatten(1, 2), len(acts)
        if self.hidden_weight is not None and self.hidden_bias is not None:
            x = self.hidden_bias[:, None].baddbmm(x, self.hidden_weight).relu()
        weight = self.weight.reshape(n_layers, x.shape[2], -1)
        scores = self.bias.reshape(n_layers, 1, -1).baddbmm(x, weight)
        return scores.reshape(*acts.shape[:3], *self.mean.shape)

    def _guess(self, acts: Float[Tensor, "layer game pos d"], *, classes: bool) -> Tensor:
        scores = self._scores(acts)
        if classes:
            return scores.max(-1).indices
        if self.predicts == "numbers":
            return scores
        if self.kind != "linear":
            return scores.softmax(-1)
        chances = scores.clamp(min=_LEAST_CHANCE / scores.shape[-1])
        return chances / chances.sum(-1, keepdim=True)

    def _fill(self, model: Hookable, games: inputs.Games, *, classes: bool) -> np.ndarray:
        points = self._check(model, expect_same=True)
        tokens, mask = inputs.tokens_and_mask(model, games)
        given = games.tokens if isinstance(games, Episodes) else games
        n_pos = np.shape(given)[-1] if inputs.size(model, "n_ctx") else mask.shape[1]
        shape = (len(self.weight), len(tokens), n_pos, *self.mean.shape[: -1 if classes else None])
        blank, kind = (-1, np.min_scalar_type(-len(self.names))) if classes else (np.nan, "f4")
        guesses = np.full(shape, blank, dtype=kind)
        fitting = guesses[:, :, : mask.shape[1]]
        for rows, acts in capture.stream(model, tokens, points, "probing"):
            acts[:, torch.from_numpy(~mask[rows])] = 0
            capture.require_finite(acts, self.site, rows.start)
            fitting[:, rows] = self._guess(acts.flatten(3), classes=classes).numpy()
        fitting[:, ~mask] = blank
        return guesses

    def _score(
        self, model: Hookable, points: list[Point], data: Labelled
    ) -> ProbeScore | RegressionScore:
        if replace(data.schema, features=self.features) != self._schema:
            raise ValueError(f"this label's classes or features are not those of {self}")
        classes = self.predicts == "classes"
        guessed = (
            (self._guess(batch.acts, classes=classes), batch)
            for batch in data.batches(model, points, "probing")
        )
        return (ProbeScore if classes else RegressionScore)(self._schema, self.mean, guessed)

    def _check(self, model: Hookable, *, expect_same: bool) -> list[Point]:
        points = sites.resolve(model, self.site)
        self._require_shape(len(points), sites.width(model, points[0]) or self._width)
        if expect_same and self.fingerprint and sites.fingerprint(model) != self.fingerprint:
            state = sites.processing(model)
            hint = f": those were {self.processing}" * (self.processing not in (None, state))
            warnings.warn(
                f"this probe was fitted on a model with other weights{hint}", stacklevel=3
            )
        return points

    def _require_shape(self, n_layers: int, width: int) -> None:
        if (n_layers, width) != (len(self.weight), self._width):
            raise ValueError(
                f"the probe is for {len(self.weight)} layers of width {self._width}, "
                f"and the model has {n_layers} of width {width}"
            )


def _indices(choice: Choice, names: tuple[str, ...], what: str) -> Int[Tensor, " n"]:
    indices = []
    for item in np.atleast_1d(choice.cpu() if isinstance(choice, Tensor) else choice).tolist():
        if isinstance(item, int) and 0 <= item < len(names):
            indices.append(int(item))
        elif item in names or (isinstance(item, str) and item.lower() in names):
            indices.append(names.index(item if item in names else item.lower()))
        else:
            nearest = get_close_matches(str(item), names, cutoff=0)
            raise ValueError(f"unknown {what} {item!r}; the nearest are {', '.join(nearest)}")
    return torch.tensor(indices)


def probe_path(model: str | os.PathLike[str], label: str, variant: str | None = None) -> Path:
    return locate(model) / ".".join(filter(None, [label, variant, "probe.safetensors"]))


def load_probe(
    model: str | os.PathLike[str], label: str | None = None, *, variant: str | None = None
) -> Probe:
    """The probe for `label` that is kept with a model. Without `label`, the probe in a file."""
    if label is None:
        if not Path(model).is_file():
            raise FileNotFoundError(f"no file {model}; for a model's probe, name its label too")
        return Probe(**probe_files.read(Path(model)))
    card = checkpoint.read_card(locate(model))
    # A world of one variant has one board, whether or not it is asked for by name.
    alone = variant is not None and registry.is_only(variant, card["world"])
    path = probe_path(model, label, None if alone else variant)
    if not path.is_file():
        kept = sorted(file.name.rsplit(".", 2)[0] for file in path.parent.glob("*.probe.*"))
        hint = f", or use one of {', '.join(kept)}" * bool(kept)
        raise FileNotFoundError(f"{model} has no {path.name}; fit one with mwi.train_probe{hint}")
    probe = Probe(**probe_files.read(path))
    if probe.fingerprint != card["fingerprint"]:
        raise ValueError(f"{path} was fitted on other weights than those beside it")
    return probe
