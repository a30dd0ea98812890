"""A dictionary and its floors, as functions from the activations of single tokens to units."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mwi.hooks.access.sites import Point
from mwi.hooks.access.taps import Hook
from mwi.hooks.core.dictionaries import Dictionary

Encoder = Callable[[Float[Tensor, "n d"]], Float[Tensor, "n unit"]]


class ByToken:
    """What is read at `point` is all that a dictionary needs to encode each token alone.

    That is the activations, and for one that reads a token's context, its units after them.
    """

    def __init__(self, dictionary: Dictionary) -> None:
        self._dictionary, self._shape = dictionary, torch.Size()
        self.width = 0
        """Of the activations, once some have been read."""
        plain = dictionary.head is None and not dictionary.reads_context
        plain &= dictionary.reads.kind not in ("q", "k", "v", "z")
        self._plain = plain
        self.point = dictionary.reads if plain else dictionary.point._replace(via=self)

    def hooks(self, hook: Hook) -> list[tuple[Point, Hook]]:
        def read(acts: Tensor) -> None:
            own, self._shape = self._dictionary, acts.shape[2:]
            self.width = (x := own.seen(acts)).shape[2]
            hook(torch.cat([x, own.units(acts)], 2) if own.reads_context else x)

        return [(self._dictionary.reads, read)]

    def acts(self, rows: Float[Tensor, "n d"]) -> Float[Tensor, "n d"]:
        return rows[:, : self.width or None]

    def __call__(self, rows: Float[Tensor, "n d"]) -> Float[Tensor, "n unit"]:
        own = self._dictionary
        if own.reads_context:
            return rows[:, self.width :]
        if not self._plain:
            one = own.head is not None
            rows = rows[:, None].expand(-1, *self._shape) if one else rows.unflatten(1, self._shape)
        return own.units(rows[None])[0].float()


def constant(acts: Float[Tensor, "n d"]) -> Float[Tensor, "n 1"]:
    """One unit that is always on."""
    return torch.ones(len(acts), 1)


def random_directions(n_units: int, width: int, seed: int) -> Encoder:
    # Not torch's generator: with a model's own seed it would draw that model's embedding.
    noise = np.random.default_rng(seed).standard_normal((n_units, width), np.float32)
    return lambda acts: acts[:, :width] @ torch.from_numpy(noise).T
