"""Class labels, served batch by batch beside a model's activations."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi import inputs
from mwi.hooks.sites import Hookable, capture
from mwi.worlds.base import Target


@dataclass(frozen=True)
class Batch:
    acts: Float[Tensor, "layer game pos d"]
    classes: Int[Tensor, "game pos *feature"]
    mask: Bool[Tensor, "game pos"]
    names: tuple[str, ...]
    features: tuple[str, ...]


def labelled_batches(
    model: Hookable,
    games: inputs.Games,
    label: str | Target,
    site: str,
    variant: str | None,
    task: str,
) -> Iterator[Batch]:
    """The positions that fit the model's context. A named label is computed for each batch."""
    options = {} if variant is None else {"variant": variant}
    if isinstance(label, str):
        games = episodes = inputs.as_episodes(model, games)
    elif not isinstance(label, Target):
        raise TypeError(f"a label is a name or a Target, not {type(label).__name__}")
    tokens, mask = inputs.tokens_and_mask(model, games)
    n_pos = tokens.shape[1]
    if isinstance(label, Target):
        if label.mask[:, : model.cfg.n_ctx].shape != mask.shape:
            raise ValueError(f"the target covers {label.mask.shape} but the games {mask.shape}")
        _check_classes(label)

    for rows, batch in inputs.batches(model, tokens, task):
        if isinstance(label, Target):
            target = replace(label, values=label.values[rows], mask=label.mask[rows])
        else:
            target = episodes[rows].target(label, **options)
            _check_classes(target)
        known = torch.from_numpy(target.mask[:, :n_pos] & mask[rows])
        classes = torch.tensor(target.values[:, :n_pos]).long()
        classes[~known] = 0
        acts = capture(model, batch, site)
        acts[:, ~known] = 0
        if not acts.sum().isfinite():
            raise ValueError(f"the model's {site} is NaN or infinite, from game {rows.start} on")
        yield Batch(acts, classes, known, tuple(target.names), tuple(target.features))


def _check_classes(target: Target) -> None:
    if target.kind != "classes":
        raise ValueError(f"probes fit classes, and this label holds {target.kind}")
    if len(target.names) < 2 or target.values.ndim > 3:
        raise ValueError("a Target needs two or more names, and values [game, pos(, feature)]")
    known = target.values[target.mask]
    if (bad := ~np.isin(known, np.arange(len(target.names)))).any():
        raise ValueError(
            f"{known[bad][0]} is no class of this label, which has 0 to {len(target.names) - 1}; "
            "mask the positions that have none"
        )
