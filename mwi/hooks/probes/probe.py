"""A probe for every layer of a site: what it reads, and the directions that it reads along."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture, edits
from mwi.hooks.probes import ownership, probe_files
from mwi.hooks.probes.labels import Label, Labelled, Schema
from mwi.hooks.probes.probe_score import ProbeScore
from mwi.hooks.probes.regression_score import RegressionScore
from mwi.inputs import prompts
from mwi.inputs.positions import Positions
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
        mean: The label's mean in fitting, with classes one-hot; or NaN, if it is not known.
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
        pattern: For numbers and distributions, how the activations vary with the label: the slopes
            of their regression on it, in the shape of `weight`.
        n_heads: In a probe that was fitted `by_head`, their number. The first axis of its weights
            then runs over every head of layer 0, then those of layer 1, and so on.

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
    pattern: Float[Tensor, "layer d *output"] | None = None
    n_heads: int | None = None
    _witness: Float[Tensor, "layer d"] | None = None

    @classmethod
    def from_weights(
        cls,
        weight: Tensor | ArrayLike,
        bias: Tensor | ArrayLike | None = None,
        *,
        layer: int | None = None,
        site: str = "resid_post",
        names: Sequence[str] = (),
        features: Sequence[str] = (),
        label: str | None = None,
    ) -> Probe:
        """Make a probe from weights that were fitted elsewhere, such as Nanda's for Othello-GPT.

        It does not know its model, so it is taken to belong to any of its shape.

        Args:
            weight: `[d, *feature, class]` with a `layer` or a hook's full name, and otherwise
                `[layer, d, *feature, class]`. Several axes of features, such as a board's rows and
                columns, are laid end to end. A probe of numbers has no class axis.
            bias: The same without the axis `d`. The default is none.
            layer: The one layer that it reads.
            site: The place that it reads in that layer, or in each.
            names: The names of the classes, whose scores are taken as logits. Without them the
                probe reads numbers.
            features: The names of the features.
            label: The name of the world's label that it reads, for `score`.
        """
        if layer is not None:
            site = sites.template(site).replace("{layer}", str(operator.index(layer)))
        one_layer = layer is not None or Point.named(site).layer is not None
        given = edits.finite(weight, "weight").detach().cpu().float()
        shape, given = [*given.shape], given[None] if one_layer else given
        classes = (len(names),) if len(names) else ()
        if given.ndim < 2 + len(classes) or given.shape[given.ndim - len(classes) :] != classes:
            wanted = (
                f"{'d' if one_layer else 'layer, d'}, *feature{f', {len(names)}' * len(classes)}"
            )
            raise ValueError(f"weight has shape {shape}; give [{wanted}]")
        grid = given.shape[2 : given.ndim - len(classes)]
        if len(features) not in (0, grid.numel()):
            raise ValueError(
                f"weight of shape {shape} has {grid.numel()} features, not {len(features)}"
            )
        output = (*([grid.numel()] if grid else []), *classes)
        added = torch.zeros_like(given[:, 0]) if bias is None else edits.finite(bias, "bias")
        if added.numel() != given[:, 0].numel():
            raise ValueError(f"bias has shape {[*added.shape]}, for weight of shape {shape}")
        return cls(
            given.reshape(*given.shape[:2], *output).clone(),
            added.detach().cpu().float().reshape((len(given), *output)).clone(),
            torch.full(output, torch.nan, dtype=torch.float64),
            tuple(names),
            tuple(features),
            site,
            label,
            None,
            "",
            kind="logistic" if classes else "linear",
            predicts="classes" if classes else "numbers",
        )

    def __repr__(self) -> str:
        heads = f"{self.n_heads} heads of " if self.n_heads else ""
        shape = f"{len(self._layers)} layers of {heads}{self._width // (self.n_heads or 1)}"
        return f"<{self.kind} probe for {self.label or 'a target'} at {self.site}: {shape}>"

    def __call__(self, acts: Tensor | ArrayLike, *, layer: int | None = None) -> Tensor:
        """Compute the probe's scores for activations, on their device and with gradients.

        Args:
            acts: `[layer, ..., d]` with all of the probe's layers, or `[..., d]` with `layer`.
                At a site with heads, the last two axes may be `[head, d_head]`.
            layer: Which of the probe's layers to use. A probe of one layer needs none.

        Returns:
            A tensor with the last axis of `acts` replaced by `[*feature, class]`. In a probe that
            was fitted `by_head`, an axis of heads comes first, or after that of the layers.
        """
        x, width = edits.as_tensor(acts), self._width
        x = x.flatten(-2) if x.ndim > 1 and x.shape[-1] != width == x.shape[-2:].numel() else x
        if x.shape[-1:] != (width,):
            raise ValueError(f"{self} cannot read activations of shape {[*x.shape]}")
        if layer is not None or len(self._layers) == 1:
            first, n = self._place(layer or 0) * (self.n_heads or 1), self.n_heads or 1
            return self._by_head(self._scores(x[None], slice(first, first + n)))[0]
        if x.ndim < 2 or len(x) != len(self._layers):
            raise ValueError(
                f"the activations have shape {[*x.shape]}, and the probe has {len(self._layers)} "
                "layers; give them all along the first axis, or pass layer="
            )
        return self._by_head(self._scores(x, slice(None)))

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
            model: The model that the probe was fitted on. For another, use `crossed`.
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

    def score(
        self,
        model: Hookable,
        games: inputs.Games,
        label: Label | None = None,
        *,
        pos: Positions = None,
    ) -> Any:
        """Measure how well the probe reads the label, in each layer.

        Args:
            model: The model that the probe was fitted on.
            games: Games or prompts that it was not fitted on.
            label: In any form that `train_probe` takes. The default is the label that the probe
                was fitted to, if that was given by name.
            pos: The [positions](hooks.md#positions) to score, as for `train_probe`.

        Returns:
            A `ProbeScore` for classes, and otherwise a `RegressionScore`.
        """
        points = self._check(model)
        variant = self.variant if label is None else None
        if (label := self.label if label is None else label) is None:
            raise ValueError("this probe was fitted on a Target; pass the Target of these games")
        return self._score(
            model, points, Labelled.of(model, games, label, variant, pos, self.names)
        )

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
        rows = self._rows()[self._place(layer)]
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
        if self.n_heads or matrix.shape[:-1] not in ((d,), (n_layers, d)):
            raise ValueError(f"a rotation of shape {[*matrix.shape]} does not fit {self}")
        changes: Any = {
            name: torch.einsum("lde,ld...->le...", matrix.expand(n_layers, -1, -1), old)
            for name, old in self._along_d.items()
        }
        return replace(self.crossed(), **changes)

    def crossed(self) -> Probe:
        """Return the same probe, for use on a model that it was not fitted on.

        Every tool refuses another model's probe, which would give plausible and wrong readings.
        With this you say that trying it there is the point.
        """
        return replace(self, fingerprint="", processing=None, _witness=None)

    def of_head(self, layer: int, head: int) -> Probe:
        """Of a probe that was fitted `by_head`, return the ordinary probe that reads one head.

        Args:
            layer: The head's layer.
            head: Its number in that layer.
        """
        if not self.n_heads:
            raise ValueError(f"{self} reads all heads together; fit it with by_head=True")
        place, head = self._place(layer), sites.index(head, self.n_heads, "head")
        row, name = place * self.n_heads + head, self.site
        changes: Any = {
            name: x[row : row + 1]
            for name in ("weight", "bias", "margin", "hidden_bias")
            if (x := getattr(self, name)) is not None
        }
        for key, old in self._along_d.items():
            wide = old.new_zeros(self.n_heads, *old.shape[1:])
            wide[head] = old[row]
            changes[key] = wide.flatten(0, 1)[None]
        if Point.named(name).layer is None and (name in sites.KINDS or len(self._layers) > 1):
            name = sites.template(name).replace("{layer}", str(layer))
        seen = None if self._witness is None else self._witness[place : place + 1]
        return replace(self, **changes, site=name, n_heads=None, _witness=seen)

    def save(self, path: str | os.PathLike[str], *, half: bool = False) -> None:
        """Write the probe to one safetensors file, which `load_probe(path)` opens.

        Args:
            path: The file.
            half: Store the weights in half precision.
        """
        probe_files.write(Path(path).expanduser(), vars(self), half=half)

    @property
    def _width(self) -> int:
        return next(iter(self._along_d.values())).shape[1] * (self.n_heads or 1)

    @property
    def _along_d(self) -> dict[str, Tensor]:
        """The tensors whose second axis is that of the activations."""
        names = ("weight" if self.hidden_weight is None else "hidden_weight", "pattern")
        return {name: x for name in names if (x := getattr(self, name)) is not None}

    @property
    def _layers(self) -> list[int]:
        return sites.layers_of([Point.named(self.site)] * (len(self.weight) // (self.n_heads or 1)))

    @property
    def _axes(self) -> dict[str, Sequence[int]]:
        """What the first axis of the weights runs over."""
        return {"layer": self._layers, **({"head": range(self.n_heads)} if self.n_heads else {})}

    def _place(self, layer: int) -> int:
        return sites.place_among(self._layers, layer)

    def _by_head(self, values: Any) -> Any:
        return values.reshape(-1, self.n_heads, *values.shape[1:]) if self.n_heads else values

    @property
    def _schema(self) -> Schema:
        return Schema(self.predicts, self.names, self.features, tuple(self.mean.shape))

    @property
    def _seen(self) -> Bool[Tensor, "feature class"]:
        """Numbers count as features of one class each."""
        if self.predicts == "numbers":
            return torch.ones(self.mean.numel(), 1, dtype=torch.bool)
        return self.mean.reshape(-1, self.mean.shape[-1]) != 0

    def _centring(self) -> Float[Tensor, "feature class class"]:
        """Only differences between the scores of classes that occur mean anything."""
        seen = self._seen.double()
        if self.predicts == "numbers":
            return seen.diag_embed()
        return seen.diag_embed() - seen[:, :, None] * seen[:, None] / seen.sum(1)[:, None, None]

    def _require_directions(self) -> None:
        if self.hidden_weight is not None:
            raise ValueError("an MLP probe has no directions; use a linear or a logistic one")
        if self.n_heads:
            raise ValueError(
                f"{self} has directions for each head; take probe.of_head(layer, head)"
            )

    def _rows(self) -> Float[Tensor, "layer feature class d"]:
        self._require_directions()
        weight = self.weight.reshape(*self.weight.shape[:2], *self._seen.shape)
        return torch.einsum("ldfc,fck->lfkd", weight.double(), self._centring())

    @property
    def _feature_names(self) -> tuple[str, ...]:
        return self.features or tuple(map(str, range(len(self._seen))))

    def _features(self, feature: Choice | None) -> Int[Tensor, " n"]:
        if feature is None and len(self._seen) > 1:
            raise ValueError(f"name the feature, such as feature={self._feature_names[0]!r}")
        return indices(0 if feature is None else feature, self._feature_names, "feature")

    def _choose(
        self, feature: Choice | None, to: Choice | None
    ) -> tuple[Int[Tensor, " n"], Int[Tensor, " n"]]:
        features, names, n_classes = (
            self._features(feature),
            self._feature_names,
            self._seen.shape[1],
        )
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
        x = heads_apart(acts.reshape(len(acts), -1, acts.shape[-1]), self.n_heads)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.hidden_weight is not None and self.hidden_bias is not None:
            x = self.hidden_bias[layers, None].to(x).baddbmm(x, self.hidden_weight[layers].to(x))
            x = x.relu()
        weight = self.weight[layers].reshape(len(x), x.shape[2], -1).to(x)
        scores = self.bias[layers].reshape(len(x), 1, -1).to(x).baddbmm(x, weight)
        return scores.reshape((len(x), *acts.shape[1:-1], *self.mean.shape))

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
        points = self._check(model)
        text = prompts.fitted(model, games)
        mask, n_pos = (
            text.mask.numpy(),
            text._uncut.shape[1],
        )
        shape = (len(self.weight), len(text), n_pos, *self.mean.shape[: -1 if classes else None])
        blank, kind = (-1, np.min_scalar_type(-len(self.names))) if classes else (np.nan, "f4")
        guesses = np.full(shape, blank, dtype=kind)
        fitting = guesses[:, :, : mask.shape[1]]
        for rows, acts in capture.stream(model, text, points, "probing"):
            capture.require_finite(acts, self.site, rows.start)
            fitting[:, rows] = self._read(acts.flatten(3), classes=classes).cpu().numpy()
        fitting[:, ~mask] = blank
        return self._by_head(guesses)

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
        return (ProbeScore if classes else RegressionScore)(
            self._schema, self.mean, guessed, self._axes
        )

    def _check(self, model: Hookable) -> list[Point]:
        points = sites.resolve(model, self.site)
        self._require_shape(len(points), sites.width(model, points[0]) or self._width)
        if self.fingerprint and not ownership.is_own(
            model, self.site, self.fingerprint, self._witness
        ):
            state = sites.processing(model)
            hint = "" if self.processing in (None, state) else f" (those were {self.processing})"
            raise ValueError(
                f"{self} was fitted on a model with other weights{hint}. Load or fit this model's "
                "own probe or, to try this one here on purpose, pass probe.crossed()"
            )
        return points

    def _require_shape(self, n_layers: int, width: int) -> None:
        if (n_layers, width) != (len(self._layers), self._width):
            raise ValueError(
                f"the probe is for {len(self._layers)} layers of width {self._width}, "
                f"and the model has {n_layers} of width {width}"
            )


def heads_apart(acts: Float[Tensor, "layer n d"], n_heads: int | None) -> Float[Tensor, "row n _"]:
    """Each head of each layer as a layer of its own."""
    return rearrange(acts, "l n (h d) -> (l h) n d", h=n_heads) if n_heads else acts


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
