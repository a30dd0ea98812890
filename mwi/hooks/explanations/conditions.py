"""Labels as yes-or-no conditions with names, such as "c3 empty", at every token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool

from mwi import inputs
from mwi.hooks.access.sites import Hookable
from mwi.hooks.probes.labels import Label, Labelled
from mwi.inputs import prompts, tokenizing
from mwi.inputs.prompts import Prompts
from mwi.inputs.splits import Groups
from mwi.worlds.base import Target

Labels: TypeAlias = Label | Sequence[Label] | Mapping[str, Label]
_LEVELS = np.arange(1, 8) / 8  # the quantiles at which a number may be cut
_MOST_CLASSES, _MAX_ENTRIES = 1000, 2**29


class Condition(NamedTuple):
    subject: str
    """A feature of a label, or a label that has none."""
    yes: str
    no: str

    def said(self, holds: bool = True) -> str:
        return f"{self.subject} {self.yes if holds else self.no}"


@dataclass(frozen=True, eq=False)
class Conditions:
    text: Prompts
    groups: Groups
    named: list[Condition]
    holds: Bool[np.ndarray, "game pos condition"]
    known: Bool[np.ndarray, "game pos"]
    """Where every label is known."""

    @classmethod
    def of(cls, model: Hookable, games: inputs.Games, labels: Labels) -> Conditions:
        named: list[Condition] = []
        known: Any = np.True_
        columns = []
        for name, label in _by_name(labels).items():
            data = Labelled.of(model, games, _tokens(model, games) if _is_token(label) else label)
            target = data.checked(data.rows)
            known = known & target.mask
            found = [*_conditions(name, target)]
            if (size := (len(named) + len(found)) * target.mask.size) > _MAX_ENTRIES:
                raise ValueError(
                    f"these labels make {size:,} conditions by token, and the limit is "
                    f"{_MAX_ENTRIES:,}; use fewer games or labels"
                )
            # A name of the user's is always said, and any other where the words would be ambiguous.
            says = isinstance(labels, Mapping) or {*named} & {each for each, _ in found}
            for each, where in found:
                prefix = f"{name} " if says and each.subject != name else ""
                named.append(each._replace(subject=prefix + each.subject))
                columns.append(where)
        if not known.any():
            raise ValueError("there is no position at which every label is known")
        assert data.text is not None
        holds = np.stack([where() for where in columns], -1) & known[..., None]
        return cls(data.text, data.groups, named, holds, known)


def _by_name(labels: Any) -> dict[str, Any]:
    if not isinstance(labels, Mapping):
        listed = labels if isinstance(labels, list | tuple) else [labels]
        labels = {x if isinstance(x, str) else f"label {i}": x for i, x in enumerate(listed)}
    if not labels:
        raise ValueError("no label is given; name one or more, such as ['token']")
    return {str(name): label for name, label in labels.items()}


def _is_token(label: Any) -> bool:
    return isinstance(label, str) and label == "token"


def _tokens(model: Hookable, games: inputs.Games) -> Target:
    """The commonest tokens are classes of their own, and the rest share one."""
    text = prompts.fitted(model, games)
    if text.tokens.is_floating_point():
        raise ValueError("this model reads observations, so it has no label 'token'")
    seen, counts = text.tokens[text.mask].unique(return_counts=True)
    kept = seen[counts.argsort(descending=True, stable=True)[:_MOST_CLASSES]].sort().values
    places = torch.searchsorted(kept, text.tokens.contiguous())
    classes = places.where(torch.isin(text.tokens, kept), len(kept))
    names = (*map(repr, tokenizing.names(model, kept.tolist())), "rare")
    return Target(classes.numpy(), text.mask.numpy(), "classes", names)


def _conditions(name: str, target: Target) -> Iterator[tuple[Condition, Any]]:
    """Each with a function that computes it, so that they can be counted first."""
    values = target.values.reshape(*target.mask.shape, -1)
    subjects: Sequence[str] = target.features
    if target.kind == "distributions":
        subjects = [f"{name} of {outcome}" for outcome in target.names]
    if len(subjects) != (n := values.shape[2]):
        subjects = [name] if n == 1 else [f"{name} {index}" for index in range(n)]
    for subject, own in zip(subjects, np.moveaxis(values, 2, 0), strict=True):
        if target.kind != "classes":
            cuts = np.quantile(own[target.mask], _LEVELS) if target.mask.any() else []
            for cut in sorted({float(f"{cut:.3g}") for cut in cuts}):
                condition = Condition(subject, f"above {cut:g}", f"at most {cut:g}")
                yield condition, lambda own=own, cut=cut: own > cut
            continue
        binary = len(target.names) == 2
        for index, word in [*enumerate(target.names)][binary:]:
            condition = Condition(subject, word, target.names[0] if binary else f"not {word}")
            yield condition, lambda own=own, index=index: own == index
