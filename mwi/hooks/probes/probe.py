"""A probe for every layer of a site: what it reads, and the directions that it reads along."""

from __future__ import annotations

import os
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
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture, edits
from mwi.hooks.probes import probe_files
from mwi.hooks.probes.labels import Label, Labelled, Schema
from mwi.hooks.probes.probe_score import ProbeScore
from mwi.hooks.probes.regression_score import RegressionScore
from mwi.inputs import prompts
from mwi.worlds.base import as_array

Choice: TypeAlias = str | int | Sequence[str] | Sequence[int] | np.ndarray | Tensor

_LEAST_CHANCE = 1e-4  # of a uniform one: ridge outputs are clipped to it, which keeps KL finite


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A small model that reads a label from activations, with one set of weights for each layer.

    `train_probe`, `fit_probe` and `load_probe` make one. Its *scores* are `acts @ weight + bias`,
    with a hidden ReLU layer before that in an MLP probe. A label may have several *features* at
    one position, such as the squares of a board, and each feature has a score for each class.

    Attributes:
        weight: `[layer, d, *feature, class]`, with no class axis for numbers.
        bias: `[layer, *feature, class]`.
        mean: The label's mean in fitting, with classes one-hot.
        names: The names of the classes.
        features: The names of the features.
        site: The place in each layer that it reads.
        label: The name of the label, if it was given by name.
        variant: The variant whose rules gave the label, if one was named.
        fingerprint: A hash of the weights of the model that it was fitted on, or `""`.
        processing: Whether that model's LayerNorms were `"folded"` or `"unfolded"`.
        kind: `"linear"`, `"logistic"` or `"mlp"`.
        predicts: `"classes"`, `"numbers"` or `"distributions"`.
        counts: For classes, how often each came up in fitting.
        margin: Where scores are logits, the top score's mean lead in each layer.
        hidden_weight: `[layer, d, hidden]`, in an MLP probe.
        hidden_bias: `[layer, hidden]`, in an MLP probe.

    Examples:
        >>> model, probe = mwi.load("classic-6x6"), mwi.load_probe("classic-6x6", "board")
        >>> games = mwi.world("classic-6x6").sample(2)
        >>> probe.predict(model, games).shape  # layer, game, position, square
        (8, 2, 32, 36)
        >>> acts = mwi.activations(model, games, layers=[5])[0]
        >>> probe(acts, layer=5).shape  # a score for empty, mine and yours
        torch.Size([2, 32, 36, 3])
        >>> probe.direction(5, feature="c3", to="mine").shape
        torch.Size([256])

    Guide: [probes](probes.md).
    """

    weight: Float[Tensor, "layer d *output"]
    bias: Float[Tensor, "layer *output"]
    mean: Float[Tensor, "*output"]
    names: tuple[str, ...]
    features: tuple[str, ...]
    site: str
    label: str | None
    variant: str | None
    fingerprint: str
    processing: str | None = None
    kind: str = "linear"
    predicts: str = "classes"
    counts: Int[Tensor, "*feature class"] | None = None
    margin: Float[Tensor, " layer"] | None = None
    hidden_weight: Float[Tensor, "layer d hidden"] | None = None
    hidden_bias: Float[Tensor, "layer hidden"] | None = None

    def __repr__(self) -> str:
        shape = f"{len(self.weight)} layers of {self._width}"
        return f"<{self.kind} probe for {self.label or 'a target'} at {self.site}: {shape}>"

    def __call__(self, acts: Tensor | ArrayLike, *, layer: int | None = None) -> Tensor:
        """Compute the probe's scores for activations, on their device and with gradients.

        Args:
            acts: `[layer, ..., d]` with all of the probe's layers, or `[..., d]` with `layer`.
                At a site with heads, the last two axes may be `[head, d_head]`.
            layer: Which of the probe's layers to use. A probe of one layer needs none.

        Returns:
            A tensor with the last axis of `acts` replaced by `[*feature, class]`.
        """
        x, width = edits.as_tensor(acts), self._width
        x = x.flatten(-2) if x.ndim > 1 and x.shape[-1] != width == x.shape[-2:].numel() else x
        if x.shape[-1:] != (width,):
            raise ValueError(f"{self} cannot read activations of shape {[*x.shape]}")
        if layer is not None or len(self.weight) == 1:
            index = sites.index(layer or 0, len(self.weight), "layer")
            return self._scores(x[None], slice(index, index + 1))[0]
        if x.ndim < 2 or len(x) != len(self.weight):
            raise ValueError(
                f"the activations have shape {[*x.shape]}, and the probe has {len(self.weight)} "
                "layers; give them all along the first axis, or pass layer="
            )
        return self._scores(x, slice(None))

    def decode(self, acts: Tensor | ArrayLike, *, layer: int | None = None) -> Tensor:
        """Guess the label from activations, as `predict` does from a model and its games.

        Args:
            acts: As for calling the probe.
            layer: Which of the probe's layers to use, if `acts` are of one.

        Returns:
            Classes, numbers or distributions, with the last axis of `acts` replaced by the label's.
        """
        return self._guess(self(acts, layer=layer), classes=self.predicts == "classes")

    def predict(
        self, model: Hookable, games: inputs.Games
    ) -> Shaped[np.ndarray, "layer game pos *feature"]:
        """Run a model on some games, and guess the label at every position from each layer.

        Args:
            model: The model that the probe was fitted on. Any other gets a warning.
            games: Games or prompts, in any form that `prompts` takes.

        Returns:
            An array `[layer, game, pos, *feature]`. Padding, and what does not fit the context,
            reads -1 for classes and NaN otherwise.
        """
        return self._fill(model, games, classes=self.predicts == "classes")

    def probabilities(
        self, model: Hookable, games: inputs.Games
    ) -> Float[np.ndarray, "layer game pos *feature class"]:
        """Run a model on some games, and give each class's probability at every position.

        Only a logistic or an MLP probe is fitted so that these are calibrated.

        Args:
            model: The model that the probe was fitted on.
            games: Games or prompts, in any form that `prompts` takes.

        Returns:
            An array `[layer, game, pos, *feature, class]`, with NaN at padding.
        """
        if self.predicts == "numbers":
            raise ValueError(f"{self} predicts numbers, not probabilities")
        return self._fill(model, games, classes=False)

    def score(self, model: Hookable, games: inputs.Games, label: Label | None = None) -> Any:
        """Measure how well the probe reads the label, in each layer.

        Args:
            model: The model that the probe was fitted on.
            games: Games or prompts that it was not fitted on.
            label: A name, a `Target` or a function. The default is the label that the probe was
                fitted to, if that was given by name.

        Returns:
            A `ProbeScore` for classes, and otherwise a `RegressionScore`.
        """
        points = self._check(model, expect_same=True)
        variant = self.variant if label is None else None
        if (label := label or self.label) is None:
            raise ValueError("this probe was fitted on a Target; pass the Target of these games")
        return self._score(model, points, Labelled.of(model, games, label, variant))

    def direction(
        self, layer: int, *, feature: Choice | None = None, to: Choice | None = None
    ) -> Float[Tensor, "*n d"]:
        """Return the unit vector along which the probe reads one class, or one number.

        Args:
            layer: The probe's layer.
            feature: The feature's name or index, such as the square `"d3"`, if there are several.
            to: The class whose score the vector raises above the others, such as `"mine"`.

        Returns:
            A vector `[d]`; or `[n, d]`, with one for each, if `feature` or `to` is a list.
        """
        rows = self._rows()[sites.index(layer, len(self.weight), "layer")]
        features, classes = self._choose(feature, to)
        found = torch.nn.functional.normalize(rows[features, classes], dim=1).float()
        listed = any(np.ndim(as_array(choice)) for choice in (feature, to))
        return found if listed else found[0]

    def rotated(self, rotation: Tensor | ArrayLike) -> Probe:
        """Return the probe that reads `acts @ rotation` as this one reads `acts`.

        Args:
            rotation: An orthogonal matrix `[d, d_new]`, or one for each layer, as `align` finds.
        """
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
        """Write the probe to one safetensors file, which `load_probe(path)` opens.

        Args:
            path: The file.
            half: Store the weights in half precision.
        """
        probe_files.write(Path(path).expanduser(), vars(self), half=half)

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
        features = indices(0 if feature is None else feature, names, "feature")
        if self.predicts == "numbers":
            return features, torch.zeros_like(features)
        outcomes = self.names or tuple(map(str, range(n_classes)))
        if to is None:
            raise ValueError(f"name the class, such as to={outcomes[0]!r}")
        classes = indices(to, outcomes, "class")
        if len({len(features), len(classes)} - {1}) > 1:
            raise ValueError(f"{len(features)} features do not pair with {len(classes)} classes")
        features, classes = torch.broadcast_tensors(features, classes)
        for f, c in zip(features.tolist(), classes.tolist(), strict=True):
            if not self._seen[f, c]:
                raise ValueError(f"no direction: the probe never saw {names[f]} {outcomes[c]}")
        return features, classes

    def _scores(self, acts: Float[Tensor, "layer *batch d"], layers: slice) -> Tensor:
        x = acts.reshape(len(acts), -1, acts.shape[-1])
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.hidden_weight is not None and self.hidden_bias is not None:
            x = self.hidden_bias[layers, None].to(x).baddbmm(x, self.hidden_weight[layers].to(x))
            x = x.relu()
        weight = self.weight[layers].reshape(len(x), x.shape[2], -1).to(x)
        scores = self.bias[layers].reshape(len(x), 1, -1).to(x).baddbmm(x, weight)
        return scores.reshape((*acts.shape[:-1], *self.mean.shape))

    def _read(self, acts: Float[Tensor, "layer game pos d"], *, classes: bool) -> Tensor:
        self._require_shape(len(acts), acts.shape[3])
        return self._guess(self._scores(acts, slice(None)), classes=classes)

    def _guess(self, scores: Tensor, *, classes: bool) -> Tensor:
        if classes:
            return scores.max(-1).indices
        if self.predicts == "numbers":
            return scores
        if self.kind != "linear":
            return scores.softmax(-1)
        chances = scores.clamp(min=_LEAST_CHANCE / scores.shape[-1])
        return chances / chances.sum(-1, keepdim=True)

    @tool
    def _fill(self, model: Hookable, games: inputs.Games, *, classes: bool) -> np.ndarray:
        points = self._check(model, expect_same=True)
        text = prompts.fitted(model, games)
        mask, n_pos = text.mask.numpy(), text.mask.shape[1] + text._n_cut
        shape = (len(self.weight), len(text), n_pos, *self.mean.shape[: -1 if classes else None])
        blank, kind = (-1, np.min_scalar_type(-len(self.names))) if classes else (np.nan, "f4")
        guesses = np.full(shape, blank, dtype=kind)
        fitting = guesses[:, :, : mask.shape[1]]
        for rows, acts in capture.stream(model, text, points, "probing"):
            capture.require_finite(acts, self.site, rows.start)
            fitting[:, rows] = self._read(acts.flatten(3), classes=classes).cpu().numpy()
        fitting[:, ~mask] = blank
        return guesses

    @tool
    def _score(
        self, model: Hookable, points: list[Point], data: Labelled
    ) -> ProbeScore | RegressionScore:
        if replace(data.schema, features=self.features) != self._schema:
            raise ValueError(f"this label's classes or features are not those of {self}")
        classes = self.predicts == "classes"
        guessed = (
            (self._read(batch.acts, classes=classes), batch)
            for batch in data.batches(model, points, "probing")
        )
        return (ProbeScore if classes else RegressionScore)(self._schema, self.mean, guessed)

    def _check(self, model: Hookable, *, expect_same: bool) -> list[Point]:
        points = sites.resolve(model, self.site)
        self._require_shape(len(points), sites.width(model, points[0]) or self._width)
        if expect_same and self.fingerprint and sites.fingerprint(model) != self.fingerprint:
            state = sites.processing(model)
            hint = "" if self.processing in (None, state) else f": those were {self.processing}"
            inputs.warn(f"this probe was fitted on a model with other weights{hint}")
        return points

    def _require_shape(self, n_layers: int, width: int) -> None:
        if (n_layers, width) != (len(self.weight), self._width):
            raise ValueError(
                f"the probe is for {len(self.weight)} layers of width {self._width}, "
                f"and the model has {n_layers} of width {width}"
            )


def indices(choice: Choice, names: tuple[str, ...], what: str) -> Int[Tensor, " n"]:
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
