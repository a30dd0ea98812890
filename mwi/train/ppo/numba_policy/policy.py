"""A whole policy on the fast layers, sharing its memory with the torch one."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float32
from torch import nn

from mwi.reservoirs.dynamics import Equations, Network, Reservoir
from mwi.reservoirs.equations.compiled import Compiled
from mwi.reservoirs.policy import Policy
from mwi.reservoirs.tasks.play import Player
from mwi.train.ppo.numba_policy.layers import (
    Chain,
    Layer,
    Linear,
    Norm,
    Place,
    Read,
    SiLU,
    Torch,
    TwoToOne,
    shared,
)

_LAYERS_BEFORE = {"state": 1, "rates": 2}


class NumbaPolicy:
    """The whole policy. Its trained parameters and their gradients become views of two vectors."""

    def __init__(self, policy: Policy) -> None:
        trained = [p for p in policy.parameters() if p.requires_grad]
        weights = torch.cat([p.detach().flatten() for p in trained])
        gradients, sizes = torch.zeros_like(weights), [p.numel() for p in trained]
        for p, own, grad in zip(trained, weights.split(sizes), gradients.split(sizes), strict=True):
            p.data, p.grad = own.view_as(p), grad.view_as(p)
        self.weights, self.gradients = weights.numpy(), gradients.numpy()
        self.log_std, self.log_std_gradient = shared(policy.log_std)

        system = [_system(policy.reservoir)]
        if policy.scales:
            system = [Place(policy.scales), *system, Read(policy.scales)]
        reads, *rest = policy.encoder
        self.encoder = Chain([Linear(reads, first=True), *_mirrored(rest)])
        self.actor = Chain([*system, *_mirrored(policy.decoder)])
        *body, wide, narrow = policy.critic
        self.critic = Chain([*_mirrored(body), TwoToOne(wide, narrow)])
        self._norms = [x for x in self.encoder.layers + self.actor.layers if isinstance(x, Norm)]

    def train(self, mode: bool) -> None:
        for norm in self._norms:
            norm.training = mode

    def __call__(
        self, observations: Float32[np.ndarray, "env n"]
    ) -> Float32[np.ndarray, "env out"]:
        return self.actor.forward(self.encoder.forward(observations.T.copy())).T

    def read(
        self, site: str, observations: Float32[np.ndarray, "env n"]
    ) -> Float32[np.ndarray, "env species"]:
        """The `state` or the `rates` of a system with scales."""
        before = self.actor.layers[: _LAYERS_BEFORE[site]]
        return Chain([self.encoder, *before]).forward(observations.T.copy()).T

    def holding(self, site: str, species: int, value: float) -> Player:
        """The policy under `mwi.knock_out`, without torch's overhead."""
        cut = _LAYERS_BEFORE[site]
        before, after = (
            Chain([self.encoder, *self.actor.layers[:cut]]),
            Chain(self.actor.layers[cut:]),
        )

        def player(observations: Float32[np.ndarray, "env n"]) -> Float32[np.ndarray, "env out"]:
            held = before.forward(observations.T.copy())
            held[species] = value
            return after.forward(held).T

        return player

    def value(self, observations: Float32[np.ndarray, "env n"]) -> Float32[np.ndarray, " env"]:
        parts = np.split(observations, range(256, len(observations), 256))  # each fits the cache
        return np.concatenate(
            [self.critic.forward(self.encoder.forward(p.T.copy()))[0] for p in parts]
        )


def _mirrored(modules: Iterable[nn.Module]) -> list[Layer]:
    kinds = {nn.Linear: Linear, nn.BatchNorm1d: Norm, nn.SiLU: SiLU}
    return [kinds[type(module)](module) for module in modules]


def _system(reservoir: Reservoir) -> Layer:
    if isinstance(reservoir, Equations):
        return Compiled(reservoir.program)
    return (
        Chain(_mirrored(reservoir.layers)) if isinstance(reservoir, Network) else Torch(reservoir)
    )
