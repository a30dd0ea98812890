"""Rewriting what a model represents, along a probe's directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mwi.hooks.probes import Probe
from mwi.hooks.sites import Hookable, hook_names

STRENGTH = 1.5  # the best on average over the shipped models: scripts/tune_strength.py

Choice = str | int | Sequence[str] | Sequence[int] | np.ndarray | Tensor
Positions = int | slice | Sequence[int] | np.ndarray | Tensor
Shift = Callable[[Float[Tensor, "game pos d"], int], Float[Tensor, "game pos d"]]
"""From the chosen positions' activations and the layer, to what is added to them."""


@contextmanager
def intervene(
    model: Hookable,
    probe: Probe,
    *,
    feature: Choice | None = None,
    to: Choice,
    pos: Positions = -1,
    layers: Iterable[int] | None = None,
    strength: float = STRENGTH,
) -> Iterator[None]:
    """Inside the block, make the model represent class `to` for `feature`, such as a square.

    Each of `layers` (all by default) gets the smallest change after which the probe reads `to`.
    At `strength` 1 the probe's scores become exactly one-hot; more overshoots, which helps as
    the model reads the earlier, unedited positions too. `feature`, `to` and `pos` are one value
    or one for each game, and `pos` may be a slice. In a padded batch, -1 is padding: give each
    game's own position.
    """
    probe._check(model, expect_same=False)
    with shifted(model, probe.site, towards(probe, feature, to, strength), pos, layers):
        yield


def towards(probe: Probe, feature: Choice | None, to: Choice, strength: float) -> Shift:
    if not math.isfinite(strength):
        raise ValueError(f"strength is {strength}; it must be finite")
    counts = probe.counts.reshape(-1, len(probe.names))
    names = probe.features or tuple(map(str, range(len(counts))))
    if feature is None and len(names) > 1:
        raise ValueError(f"name the feature to edit, such as feature={names[0]!r}")
    features = _indices(0 if feature is None else feature, names, "feature")
    classes = _indices(to, probe.names, "class")
    if len({len(features), len(classes)} - {1}) > 1:
        raise ValueError(f"{len(features)} features do not pair with {len(classes)} classes")
    features, classes = torch.broadcast_tensors(features, classes)
    for f, c in zip(features.tolist(), classes.tolist(), strict=True):
        if not counts[f, c]:
            raise ValueError(f"no direction: the probe never saw {names[f]} {probe.names[c]}")

    # Only differences between the scores of classes that occur mean anything: centre on those.
    seen = (counts[features] > 0).double()
    centre = seen.diag_embed() - seen[:, :, None] * seen[:, None] / seen.sum(1)[:, None, None]
    weight = probe.weight.reshape(*probe.weight.shape[:2], *counts.shape)[:, :, features].double()
    bias = probe.bias.reshape(-1, *counts.shape)[:, features].double()
    rows = einsum(weight, centre, "layer d game c, game c k -> layer game d k")
    goal = strength * F.one_hot(classes, len(probe.names)) - bias
    goal = einsum(goal, centre, "layer game c, game c k -> layer game k")[:, :, None]
    inverse = torch.linalg.pinv(rows, rtol=1e-6)

    def shift(acts: Float[Tensor, "game pos d"], layer: int) -> Float[Tensor, "game pos d"]:
        _require_one_each(len(features), len(acts), "edits")
        return (goal[layer].to(acts) - acts @ rows[layer].to(acts)) @ inverse[layer].to(acts)

    return shift


@contextmanager
def shifted(
    model: Hookable, site: str, shift: Shift, pos: Positions, layers: Iterable[int] | None = None
) -> Iterator[None]:
    """Add `shift` to the activations at `site`, inside the block."""
    names = hook_names(model, site)
    chosen = list(range(len(names)) if layers is None else layers)
    if not chosen or not all(0 <= layer < len(names) for layer in chosen):
        raise ValueError(f"layers are {chosen}; name one or more from 0 to {len(names) - 1}")

    def edit(acts: Float[Tensor, "game pos d"], hook: Any, layer: int) -> Tensor:
        games = torch.arange(len(acts), device=acts.device)[:, None]
        where = games, _positions(pos, *acts.shape[:2]).to(acts.device)
        # A new tensor: a cache taken by an outer block may still point at `acts`.
        return acts.index_put(where, acts[where] + shift(acts[where], layer))

    hooks = [(names[layer], partial(edit, layer=layer)) for layer in set(chosen)]
    with model.hooks(fwd_hooks=hooks):
        yield


def _positions(pos: Positions, n_games: int, n_pos: int) -> Int[Tensor, "#game chosen"]:
    if isinstance(pos, slice):
        index = torch.arange(n_pos)[None, pos]
    else:
        index = torch.as_tensor(pos, device="cpu").reshape(-1, 1)
        _require_one_each(len(index), n_games, "positions")
    if not index.numel() or not torch.isin(index, torch.arange(-n_pos, n_pos)).all():
        raise ValueError(f"pos is {pos}, and the input has positions 0 to {n_pos - 1}")
    return index.long()


def _require_one_each(given: int, n_games: int, what: str) -> None:
    if given not in (1, n_games):
        raise ValueError(f"{given} {what} for {n_games} games; give one, or one for each game")


def _indices(choice: Choice, names: tuple[str, ...], what: str) -> Int[Tensor, " n"]:
    indices = []
    for item in np.atleast_1d(choice.cpu() if isinstance(choice, Tensor) else choice).tolist():
        if isinstance(item, int) and 0 <= item < len(names):
            indices.append(item)
        elif item in names or str(item).lower() in names:
            indices.append(names.index(item if item in names else item.lower()))
        else:
            nearest = get_close_matches(str(item), names, cutoff=0)
            raise ValueError(f"unknown {what} {item!r}; the nearest are {', '.join(nearest)}")
    return torch.tensor(indices)
