"""Games with a label, served batch by batch beside a model's activations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mwi import inputs
from mwi.choices import require_one_of
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.inputs import positions, prompts, splits
from mwi.inputs.positions import Positions
from mwi.inputs.prompts import Prompts
from mwi.inputs.splits import Groups
from mwi.worlds.base import Episodes, Target, as_array

Label: TypeAlias = str | Target | Callable[[Any], Target] | Sequence[Any] | np.ndarray | Tensor
Rows: TypeAlias = Int[np.ndarray, " game"]


@dataclass(frozen=True)
class Schema:
    kind: str
    names: tuple[str, ...]
    features: tuple[str, ...]
    shape: tuple[int, ...]
    """Of a probe's output at one position: `[*feature, class]`, or `[*feature]` for numbers."""

    @classmethod
    def of(cls, target: Target) -> Schema:
        classes = (len(target.names),) if target.kind == "classes" else ()
        shape = (*target.values.shape[2:], *classes)
        return cls(target.kind, tuple(target.names), tuple(target.features), shape)


@dataclass(frozen=True)
class Batch:
    """Where `mask` is false, activations and values are zero."""

    acts: Float[Tensor, "layer game pos d"]
    values: Shaped[Tensor, "game pos *feature"]
    mask: Bool[Tensor, "game pos"]
    groups: Groups
    real: Bool[np.ndarray, "game pos"]
    """False at padding alone."""

    def cpu(self) -> Batch:
        return replace(self, acts=self.acts.cpu(), values=self.values.cpu(), mask=self.mask.cpu())

    def by_place(self, values: Shaped[Tensor, "game ... pos"]) -> Shaped[Tensor, "game ... place"]:
        """With the padding moved to the right, so that each game's first token is at 0."""
        order = torch.from_numpy(np.argsort(~self.real, axis=1, kind="stable")).to(values.device)
        return values.take_along_dim(order.view(len(order), *[1] * (values.ndim - 2), -1), -1)

    def known(self, schema: Schema) -> tuple[Float[Tensor, "layer n d"], Float[Tensor, "n target"]]:
        """The unmasked positions, with classes one-hot."""
        values = self.values[self.mask]
        if schema.kind == "classes":
            values = F.one_hot(values, len(schema.names)).float()
        acts = self.acts.flatten(1, 2) if self.mask.all() else self.acts[:, self.mask]
        return acts, values.reshape(len(values), int(np.prod(schema.shape)))


@dataclass(frozen=True, eq=False)
class Labelled:
    """The positions that fit a model's context. A label is computed only for the batch at hand."""

    text: Prompts | None
    """None where the activations are at hand."""
    mask: Bool[np.ndarray, "game pos"]
    schema: Schema
    target: Callable[[Rows], Target]
    rows: Rows
    """The games served, in order."""
    label_rows: Rows
    """The game whose label each is given."""
    groups: Groups
    """Of all the games, and not only those served."""

    @classmethod
    def of(
        cls,
        model: Hookable,
        games: inputs.Games,
        label: Label,
        variant: str | None = None,
        pos: Positions = None,
        names: tuple[str, ...] = (),
    ) -> Labelled:
        """`names` are the classes that a label of one value for each game may have, if known."""
        if variant is not None and not isinstance(label, str):
            raise ValueError("variant= goes with a label's name, not with a Target or a function")
        text = prompts.fitted(model, games)
        if isinstance(label, str) or (callable(label) and inputs.world_of(model)):
            games = prompts.as_episodes(model, games)
        mask, games = text.mask.numpy(), games if isinstance(games, Episodes) else text
        if isinstance(label, str) or callable(label):
            found = cls._whole(text, mask, partial(_compute, games, text, label, variant))
        else:
            if not isinstance(label, Target):
                label, pos = _of_each_game(label, mask, names), -1 if pos is None else pos
            if label.mask[:, : mask.shape[1]].shape != mask.shape or (
                label.mask.shape != mask.shape and mask.shape[1] != inputs.size(model, "n_ctx")
            ):
                raise ValueError(f"the target covers {label.mask.shape} but the games {mask.shape}")
            found = cls.of_target(text, mask, label)
        if pos is not None:
            chosen = positions.in_text(pos, text).numpy()
            found = replace(found, target=partial(_only_at, found.target, chosen))
        return replace(found, groups=splits.copies(games))

    @classmethod
    def of_target(
        cls, text: Prompts | None, mask: Bool[np.ndarray, "game pos"], label: Target
    ) -> Labelled:
        target = partial(_select, _named(label))
        for start in range(0, len(mask), 1000):
            rows = np.arange(start, min(start + 1000, len(mask)))
            _checked(target(rows), mask[rows], rows)
        return cls._whole(text, mask, target)

    @classmethod
    def _whole(
        cls,
        text: Prompts | None,
        mask: Bool[np.ndarray, "game pos"],
        target: Callable[[Rows], Target],
    ) -> Labelled:
        rows = np.arange(len(mask))
        schema = Schema.of(_checked(target(rows[:1]), mask[:1], rows))
        return cls(text, mask, schema, target, rows, rows, rows)

    def checked(self, rows: Rows) -> Target:
        return _checked(self.target(rows), self.mask[rows], rows)

    def only(self, chosen: Rows) -> Labelled:
        return replace(self, rows=self.rows[chosen], label_rows=self.label_rows[chosen])

    def split(self, share: float, seed: int, named: Any = None) -> tuple[Labelled, Labelled]:
        """The games to fit on, and those held out. `named` is the user's `groups=`."""
        grouped = replace(self, groups=splits.joined(self.groups, named))
        fitted, held_out = splits.split(grouped.groups, share, seed)
        return grouped.only(fitted), grouped.only(held_out)

    def shuffled(self, seed: int) -> Labelled:
        """Each game with another's labels, so that only what position alone tells is left."""
        mixed = self.only(np.random.default_rng(seed).permutation(len(self.rows)))
        return replace(mixed, label_rows=np.roll(mixed.rows, 1))

    def batches(
        self, model: Hookable, points: list[Point], task: str, batch_size: int | None = None
    ) -> Iterator[Batch]:
        assert self.text is not None
        stream = capture.stream(model, self.text, points, task, self.rows, batch_size)
        return self.beside(stream, points[0].kind or points[0].name)

    def beside(
        self, stream: Iterable[tuple[slice, Float[Tensor, "layer game pos *d"]]], site: str
    ) -> Iterator[Batch]:
        """`stream` has slices of `rows`, each with activations that may be written to."""
        for chosen, acts in stream:
            rows = self.label_rows[chosen]
            target = self.checked(rows)
            if Schema.of(target) != self.schema:
                raise ValueError(f"the label changes its shape or its names at game {rows[0]}")
            if not np.array_equal(rows, own := self.rows[chosen]):
                target = _moved(target, self.mask[rows], self.mask[own])
            known = torch.from_numpy(target.mask & self.mask[own]).to(acts.device)
            # Small integers cross to the device as they are, and are widened there.
            values = torch.from_numpy(np.require(target.values, requirements=["C", "W"])).to(
                acts.device
            )
            blank = ~known.reshape(*known.shape, *[1] * (values.ndim - 2))
            values = values.masked_fill(blank, 0)
            values = values.long() if target.kind == "classes" else values.double()
            acts = acts.flatten(3)
            if not known.all():
                acts[:, ~known] = 0
            capture.require_finite(acts, site, own.min())
            yield Batch(acts, values, known, self.groups[own], self.mask[own])


def _moved(
    target: Target, source: Bool[np.ndarray, "game pos"], to: Bool[np.ndarray, "game pos"]
) -> Target:
    """Another game's labels, token for token, whichever side each game is padded on."""
    columns = np.argsort(~source, axis=1, kind="stable")
    index = np.arange(len(to))[:, None], np.take_along_axis(columns, (to.cumsum(1) - 1).clip(0), 1)
    return replace(target, values=target.values[index], mask=target.mask[index])


def _of_each_game(given: Any, mask: Bool[np.ndarray, "game pos"], names: tuple[str, ...]) -> Target:
    """One value for each game, at every position of it."""
    if not (values := as_array(given)).ndim:
        raise TypeError(
            "a label is a name, a Target, a function or one value for each game, not "
            f"{type(given).__name__}"
        )
    if len(values) != len(mask) or values.ndim > 2 or values.shape == mask.shape:
        raise ValueError(
            f"the label has shape {[*values.shape]}; give one value for each of the {len(mask)} "
            "games, or a Target with one for each position"
        )
    if (missing := pd.isna(values).reshape(len(values), -1).any(1)).any():
        raise ValueError(f"the label of game {missing.argmax()} is missing; leave that game out")
    kind: Any = "numbers" if values.dtype.kind == "f" else "classes"
    if values.dtype.kind not in "fiu":
        words = values.astype(str)
        names = names or tuple(np.unique(words).tolist())
        for word in np.unique(words).tolist():
            require_one_of(word, names, "class")
        values = np.vectorize(names.index)(words)
    every = np.broadcast_to(values[:, None], (*mask.shape, *values.shape[1:]))
    return Target(every, mask, kind, names if kind == "classes" else ())


def _only_at(
    target: Callable[[Rows], Target], chosen: Bool[np.ndarray, "game pos"], rows: Rows
) -> Target:
    found, n_pos = target(rows), chosen.shape[1]
    return replace(found, values=found.values[:, :n_pos], mask=found.mask[:, :n_pos] & chosen[rows])


def _select(target: Target, rows: Rows) -> Target:
    return replace(target, values=target.values[rows], mask=target.mask[rows])


def _compute(
    games: Any, text: Prompts, label: str | Callable[[Any], Target], variant: str | None, rows: Rows
) -> Target:
    """In the layout of `text`, which is the user's. A world's games are padded on the right."""
    some, options = games[rows], {} if variant is None else {"variant": variant}
    found = some.target(label, **options) if isinstance(label, str) else label(some)
    if text._starts_flush or not isinstance(found, Target):
        return found
    return _moved(found, as_array(some.mask), text.mask[rows].numpy())


def _named(target: Target) -> Target:
    """Classes with no names are numbered."""
    if target.kind != "classes" or target.names:
        return target
    top = np.nan_to_num(target.values[target.mask].max(initial=1), nan=1)
    if top > 100_000:
        raise ValueError(f"the label has a class {top}; a probe takes at most 100,000")
    return replace(target, names=tuple(map(str, range(int(top) + 1))))


def _checked(target: Target, mask: Bool[np.ndarray, "game pos"], rows: Rows) -> Target:
    """The target, cut to the positions in `mask` and masked at its padding."""
    if not isinstance(target, Target):
        raise TypeError(f"a label must come as a Target, not as a {type(target).__name__}")
    n_pos, kind = mask.shape[1], target.kind
    if target.mask[:, :n_pos].shape != mask.shape:
        raise ValueError(f"the target covers {target.mask.shape} but the games {mask.shape}")
    target = replace(target, values=target.values[:, :n_pos], mask=target.mask[:, :n_pos] & mask)
    known = target.values[target.mask]
    if known.dtype.kind not in "biuf":
        raise ValueError(f"a label's values must be numbers, not {known.dtype}")
    if kind == "classes" and (len(target.names) < 2 or known.ndim > 2):
        raise ValueError("a Target needs two or more names, and values [game, pos(, feature)]")
    if kind == "distributions" and known.ndim < 2:
        raise ValueError("a Target of distributions needs values [game, pos, outcome]")

    if kind == "classes":
        bad = ~((known >= 0) & (known < len(target.names)) & (known == np.floor(known)))
        why = f"is no class of this label, which has 0 to {len(target.names) - 1}"
    elif kind == "numbers":
        bad, why = ~np.isfinite(known), "is not a finite number"
    else:
        bad = ~((abs(known.sum(-1) - 1) < 1e-2) & (known >= 0).all(-1))
        why = "is no distribution, which sums to 1 with no part negative or NaN"
    if bad.any():
        game, pos = np.argwhere(target.mask)[np.argwhere(bad)[0, 0]]
        value = np.array2string(np.asarray(known[bad][0]), threshold=6).replace("nan", "NaN")
        raise ValueError(
            f"game {rows[game]}, position {pos}: {value} {why}; mask the positions that have none"
        )
    return target
