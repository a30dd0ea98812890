"""An affine map into a frozen system, one evaluation of its rates, and an affine map out."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Float32
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mwi.reservoirs.dynamics import Reservoir
from mwi.reservoirs.tasks.envs import Spaces, as_given
from mwi.reservoirs.tasks.play import Player

SITES = ("encoded", "state", "rates", "output")
"""In the order computed. The critic reads `encoded`, and so never sees the system."""


class Policy(nn.Module):
    """Observations `[..., n]` to logits, or to the mean of a Gaussian that is not yet clipped."""

    def __init__(self, reservoir: Reservoir, spaces: Spaces, *, seed: int = 0) -> None:
        super().__init__()
        self.spaces, self.scales, d = spaces, reservoir.scales, len(reservoir.species)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.encoder = nn.Sequential(_linear(spaces.n_observations, d), nn.BatchNorm1d(d))
            self.decoder = nn.Sequential(nn.BatchNorm1d(d), _linear(d, spaces.n_outputs, 0.01))
            body = _linear(d, 128), nn.SiLU(), _linear(128, 128), nn.SiLU(), _linear(128, 64)
            self.critic = nn.Sequential(*body, _linear(64, 1, 1.0))
            self.reservoir = copy.deepcopy(reservoir)
            for layer in getattr(self.reservoir, "layers", ()):  # a control differs by seed
                getattr(layer, "reset_parameters", lambda: None)()
        self.log_std = nn.Parameter(torch.zeros(0 if spaces.discrete else spaces.n_outputs))
        self.encoded, self.state, self.rates, self.output = (self._site() for _ in SITES)
        self.card: dict[str, Any] = {}
        self._rng = np.random.default_rng(0)
        self.eval()

    def forward(self, observations: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch output"]:
        z = self._encode(observations)
        x = self.state(self.scales.place(z) if self.scales else z)
        rates = self.rates(self.reservoir(x))
        return self.output(
            _rowwise(self.decoder, self.scales.read(rates) if self.scales else rates)
        )

    def value(self, observations: Float[Tensor, "*batch n"]) -> Float[Tensor, " *batch"]:
        """Return the critic's estimate of the return to come, in units of the scaled reward.

        Args:
            observations: A tensor `[..., n]`.
        """
        with self._as_trained():
            return self.critic(self._encode(observations)).squeeze(-1)

    def act(
        self,
        observation: ArrayLike | Mapping[str, ArrayLike],
        *,
        sample: bool = False,
        seed: int | None = None,
    ) -> Any:
        """Return the agent's action, in the form that `env.step` takes.

        Args:
            observation: One as the task gives it, or a batch of them, which gets an action for
                each.
            sample: Draw the action from the policy, as in training, and not take the likeliest.
            seed: Start the agent's stream of draws afresh from this. A loaded agent's starts at 0,
                and goes on from call to call.
        """
        flat = as_given(self.card["task"], self.spaces.n_observations, observation)
        if not np.isfinite(flat).all():
            raise ValueError("the observation holds NaN or infinite values")
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        player = self._sampling(self._outputs, self._rng) if sample else self._outputs
        action = self.spaces.action(player(flat))
        return action.item() if self.spaces.discrete and not action.ndim else action

    @torch.inference_mode()
    def _outputs(
        self, observations: Float32[np.ndarray, "*batch n"]
    ) -> Float32[np.ndarray, "*batch output"]:
        with self._as_trained():
            return self(torch.tensor(observations)).cpu().numpy()

    @contextmanager
    def _as_trained(self) -> Iterator[None]:
        """Whatever `train()` has set, use the stored statistics, and leave them as they are."""
        norms = [norm for norm in (self.encoder[1], self.decoder[0]) if norm.training]
        try:
            for norm in norms:
                norm.eval()
            yield
        finally:
            for norm in norms:
                norm.train()

    def _sampling(self, player: Player, seed: int | np.random.Generator) -> Player:
        """With Gumbel noise on the logits, their largest is a draw from their softmax."""
        rng, spread = np.random.default_rng(seed), self.log_std.detach().exp().cpu().numpy()

        def draw(observations: np.ndarray) -> np.ndarray:
            shape = (outputs := player(observations)).shape
            if self.spaces.discrete:
                return outputs + rng.gumbel(size=shape)
            return outputs + spread * rng.standard_normal(shape)

        return draw

    def _encode(self, observations: Float[Tensor, "*batch n"]) -> Float[Tensor, "*batch species"]:
        given = torch.as_tensor(observations).to(self.log_std)
        if given.shape[-1:] != (self.spaces.n_observations,):
            raise ValueError(
                f"an observation is {self.spaces.n_observations} numbers, "
                f"and this has shape {[*given.shape]}"
            )
        return self.encoded(_rowwise(self.encoder, given))

    def _site(self) -> nn.Module:
        return nn.Identity()


def _linear(n_in: int, n_out: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(n_in, n_out)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _rowwise(layers: nn.Module, x: Tensor) -> Tensor:
    """BatchNorm takes the second axis for the features, and ours is the last."""
    rows = layers(x.reshape(-1, x.shape[-1]))
    return rows.reshape(*x.shape[:-1], rows.shape[-1])
