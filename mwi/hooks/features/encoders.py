"""Whatever a user calls a dictionary, as a function from activations to units and one back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.core import edits

Encoder = Callable[[Float[Tensor, "n d"]], Float[Tensor, "n unit"]]


def encoder_of(dictionary: Any) -> Encoder:
    if isinstance(dictionary, str):
        if dictionary != "neurons":
            raise ValueError(f"unknown dictionary {dictionary!r}; the only name is 'neurons'")
        return torch.clone
    method = getattr(dictionary, "encode", None) or getattr(dictionary, "transform", dictionary)
    if not callable(method):
        method = partial(_project, edits.finite(dictionary, "the dictionary").cpu().float())
    return partial(_applied, dictionary, method)


def decoder_of(dictionary: Any) -> Encoder | None:
    name = "decode" if hasattr(dictionary, "encode") else "inverse_transform"
    method = getattr(dictionary, name, None)
    return method and partial(_applied, dictionary, method)


def constant(acts: Float[Tensor, "n d"]) -> Float[Tensor, "n 1"]:
    """One unit that is always on."""
    return torch.ones(len(acts), 1)


def random_directions(n_units: int, width: int, seed: int) -> Encoder:
    # Not torch's generator: with a model's own seed it would draw that model's embedding.
    noise = np.random.default_rng(seed).standard_normal((n_units, width), np.float32)
    return partial(_project, torch.from_numpy(noise))


def _applied(dictionary: Any, method: Callable[[Any], Any], rows: Tensor) -> Tensor:
    like = next(dictionary.parameters(), rows) if isinstance(dictionary, torch.nn.Module) else rows
    given = rows.numpy() if hasattr(dictionary, "fit") else rows.to(like)
    found = method(given)
    found = found.to_dense() if isinstance(found, Tensor) else found
    found = edits.finite(found, "the dictionary's output").cpu().float()
    if found.ndim != 2 or len(found) != len(rows):
        raise ValueError(
            f"the dictionary made {[*rows.shape]} into {[*found.shape]}, not [n, unit]"
        )
    return found


def _project(matrix: Float[Tensor, "unit d"], acts: Float[Tensor, "n d"]) -> Tensor:
    if matrix.shape[1:] != acts.shape[1:]:
        raise ValueError(
            f"the dictionary has shape {[*matrix.shape]}; give [unit, {acts.shape[1]}]"
        )
    return acts @ matrix.T
