"""Whole episodes of a task, played by anything that maps observations to outputs."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Float32

from mwi.reservoirs.tasks.envs import Envs, Observations, Spaces

Player = Callable[[Observations], Float[np.ndarray, "env output"]]

TUNING_SEED, TEST_SEED, PLAY_SEED = 2**40, 2**41, 2**42
"""Training draws its episodes from seeds below 2**32."""

MAX_STEPS = 30_000
"""An episode that lasts longer is cut there. Atari's own limit is 27,000."""


class Played(NamedTuple):
    rewards: Float[np.ndarray, "episode step"]
    mask: Bool[np.ndarray, "episode step"]
    observations: Float32[np.ndarray, "episode step n"]
    outputs: Float32[np.ndarray, "episode step output"]

    @property
    def returns(self) -> Float[np.ndarray, " episode"]:
        return self.rewards.sum(1)


def play(player: Player, envs: Envs, seed: int, *, steps: int = MAX_STEPS, keep: int = 0) -> Played:
    """One episode in each copy, which is then closed. The first `keep` steps are recorded."""
    with closing(envs):
        envs.reset(seed)
        live = np.ones(len(envs.observations), dtype=bool)
        rewards: list[np.ndarray] = []
        masks, seen, chosen = [], [], []
        while live.any() and len(rewards) < steps:
            outputs = np.asarray(player(envs.observations), dtype=np.float32)
            if len(rewards) < max(keep, 1):
                seen.append(envs.observations * live[:, None])
                chosen.append(outputs * live[:, None])
            after = envs.step(outputs, live)
            rewards.append(after.rewards * live)
            masks.append(live)
            live = live & ~(after.terminated | after.truncated)
    return Played(*(np.stack(series, 1) for series in (rewards, masks, seen, chosen)))


def random_player(spaces: Spaces, seed: int) -> Player:
    """Uniform over the choices or the box. A side of the box without an end is cut at 1,000."""
    rng = np.random.default_rng(seed)
    low, high = (0, 1) if spaces.discrete else np.clip([spaces.low, spaces.high], -1e3, 1e3)
    return lambda observations: rng.uniform(low, high, (len(observations), spaces.n_outputs))
