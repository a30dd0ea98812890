"""An agent's episodes in the form that hooks take: observations stand where tokens would."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Float32
from scipy.signal import lfilter

from mwi.choices import require_one_of
from mwi.reservoirs.tasks.classic import make_envs
from mwi.reservoirs.tasks.envs import Spaces
from mwi.reservoirs.tasks.play import MAX_STEPS, PLAY_SEED, Player, play
from mwi.worlds.base import Episodes, Target, World, check_sample

_MAX_EPISODES = 1000
_DISCOUNT = 0.99  # as in training


@dataclass(frozen=True, eq=False, repr=False)
class Rollouts(Episodes):
    """Episodes of a task. Their labels are `observation`, `action` and `future_return`."""

    outputs: Float32[np.ndarray, "game pos output"] = field(kw_only=True)
    rewards: Float[np.ndarray, "game pos"] = field(kw_only=True)

    @property
    def observations(self) -> Float32[np.ndarray, "game pos n"]:
        return self.tokens

    @property
    def returns(self) -> Float[np.ndarray, " game"]:
        return self.rewards.sum(1)

    @property
    def df(self) -> pd.DataFrame:
        columns = {"steps": self.mask.sum(1), "return": self.returns}
        return pd.DataFrame(columns).rename_axis("episode").reset_index()

    def _select(self, rows: Any) -> Self:
        chosen = super()._select(rows)
        return replace(chosen, outputs=self.outputs[rows], rewards=self.rewards[rows])

    def __repr__(self) -> str:
        mean = self.returns.mean() if len(self) else np.nan
        return f"<{len(self)} episodes of {self.world.name}, mean return {mean:.1f}>"


class Playing(World):
    """A task with its player."""

    vocab = ()
    label_names = ("observation", "action", "future_return")

    def __init__(self, task: str, spaces: Spaces, player: Player, steps: int = MAX_STEPS) -> None:
        self.name, self._spaces, self._player, self._steps = task, spaces, player, steps

    def sample(self, n: int, seed: int = 0) -> Rollouts:
        check_sample(n, seed, _MAX_EPISODES, "episodes")
        if n < 1 or not 1 <= self._steps <= MAX_STEPS:
            raise ValueError(f"play one episode or more, of 1 to {MAX_STEPS:,} steps")
        envs, steps = make_envs(self.name, n), self._steps
        rewards, mask, seen, outputs = play(
            self._player, envs, PLAY_SEED + seed, steps=steps, keep=steps
        )
        return Rollouts(self, seen, mask, outputs=outputs, rewards=rewards)

    def target(self, games: Episodes, name: str, **options: Any) -> Target:
        assert isinstance(games, Rollouts)
        require_one_of(name, self.label_names, "label")
        if options:
            raise ValueError(f"the label {name!r} has no option {next(iter(options))!r}")
        if name == "observation":
            return Target(games.observations, games.mask, "numbers")
        if name == "future_return":
            to_come = lfilter([1], [1, -_DISCOUNT], games.rewards[:, ::-1])[:, ::-1]
            return Target(to_come, games.mask, "numbers")
        actions = self._spaces.action(games.outputs)
        if not self._spaces.discrete:
            return Target(actions.reshape(games.outputs.shape), games.mask, "numbers")
        choices = np.where(games.mask, actions - self._spaces.first, -1)
        return Target(choices, games.mask, "classes", self._spaces.output_names)
