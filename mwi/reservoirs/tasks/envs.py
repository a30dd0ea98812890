"""Any registered gymnasium task, several copies at a time, with flat observations."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import os
import reprlib
import sys
import warnings
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from jaxtyping import Bool, Float, Float32, Shaped

from mwi.reservoirs.tasks.suite import TASKS

MAX_OBSERVATION, MAX_OUTPUTS = 10_000, 1000
_MODULES = {
    "mujoco": ("mujoco", "imageio"),
    "robotics": ("gymnasium_robotics",),
    "dm": ("dm_control", "shimmy"),
    "atari": ("ale_py",),
}

Observations = Float32[np.ndarray, "env n"]


@dataclass(frozen=True)
class Spaces:
    """What a policy needs to know of a task, so that an agent opens without its simulator."""

    n_observations: int
    n_outputs: int
    first: int = 0
    """The lowest action, of a task with choices."""
    shape: tuple[int, ...] | None = None
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, env: gym.Env) -> Spaces:
        seen, acts, name = env.observation_space, env.action_space, env.spec and env.spec.id
        if not seen.is_np_flattenable or gym.spaces.flatdim(seen) > MAX_OBSERVATION:
            raise ValueError(
                f"{name} observes {seen}; it must flatten to {MAX_OBSERVATION:,} at most"
            )
        n = gym.spaces.flatdim(seen)
        if not isinstance(acts, gym.spaces.Discrete | gym.spaces.Box):
            raise ValueError(f"{name} acts in {acts}; only Discrete and Box are supported")
        if gym.spaces.flatdim(acts) > MAX_OUTPUTS:
            raise ValueError(f"{name} acts in {acts}; the limit is {MAX_OUTPUTS:,} outputs")
        if isinstance(acts, gym.spaces.Discrete):
            return cls(n, int(acts.n), int(acts.start))
        low, high = (tuple(np.nan_to_num(end).ravel().tolist()) for end in (acts.low, acts.high))
        return cls(n, math.prod(acts.shape), 0, acts.shape, low, high)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Spaces:
        given: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in plain.items()
        }
        return cls(**given)

    def plain(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def discrete(self) -> bool:
        return self.shape is None

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(f"action{self.first + index}" for index in range(self.n_outputs))

    def action(
        self, outputs: Float[np.ndarray, "*batch output"]
    ) -> Shaped[np.ndarray, "*batch ..."]:
        """The largest logit's action, or the mean clipped to the box."""
        if self.shape is None:
            return outputs.argmax(-1) + self.first
        clipped = np.minimum(np.maximum(outputs, self.low), self.high).astype(np.float32)
        return clipped.reshape((*outputs.shape[:-1], *self.shape))


class Transition(NamedTuple):
    observations: Observations
    """What the step led to. In a copy that ended, this is the episode's last."""
    rewards: Float[np.ndarray, " env"]
    terminated: Bool[np.ndarray, " env"]
    truncated: Bool[np.ndarray, " env"]


def make(task: str) -> gym.Env:
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        os.environ.setdefault("MUJOCO_GL", "disable")
    extra = _extra(task)
    try:
        # These register their tasks on import, and some print a notice as they do.
        with contextlib.redirect_stderr(io.StringIO()):
            modules = [importlib.import_module(module) for module in _MODULES.get(extra or "", ())]
    except ImportError as error:
        raise ModuleNotFoundError(
            f"{task} needs the extra mwi[{extra}]: in mwi's checkout, pip install '.[{extra}]'"
        ) from error
    if extra == "atari":
        modules[0].ALEInterface.setLoggerMode(modules[0].LoggerMode.Error)
    options: dict[str, Any] = {"obs_type": "ram"} if extra == "atari" else {}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # the paper's v4 tasks
            return gym.make(task, disable_env_checker=True, **options)
    except gym.error.DependencyNotInstalled as error:
        raise ModuleNotFoundError(f"{task}: {error}") from error
    except (gym.error.Error, ImportError) as error:
        raise ValueError(f"no task {task!r}: {error}") from error


def _extra(task: str) -> str | None:
    if task in TASKS:
        return TASKS[task].extra
    if task in gym.registry and "gymnasium.envs.mujoco" in str(gym.registry[task].entry_point):
        return "mujoco"
    starts = {"ALE/": "atari", "dm_control/": "dm", "PointMaze": "robotics", "Fetch": "robotics"}
    if named := next((extra for start, extra in starts.items() if task.startswith(start)), None):
        return named
    for extra in ("atari", "robotics", "dm"):  # one that is installed registers its tasks on import
        if task not in gym.registry and ":" not in task:
            with contextlib.suppress(ImportError), contextlib.redirect_stderr(io.StringIO()):
                importlib.import_module(_MODULES[extra][-1])
    is_atari = task in gym.registry and str(gym.registry[task].entry_point).startswith("ale_py")
    return "atari" if is_atari else None


def flatten(space: gym.Space, observation: Any) -> Any:
    if isinstance(space, gym.spaces.Box):
        return np.ravel(observation)
    return gym.spaces.flatten(space, observation)


def as_given(task: str, n: int, observation: Any) -> Float32[np.ndarray, "*batch n"]:
    """Flat observations as they are, and one as the task gives it, flattened."""
    with contextlib.suppress(TypeError, ValueError):
        if (array := np.asarray(observation, dtype=np.float32)).shape[-1:] == (n,):
            return array
    space = _observation_space(task)
    try:
        if space.shape is None or np.shape(observation) == space.shape:
            return np.asarray(flatten(space, observation), dtype=np.float32)
    except (IndexError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{reprlib.repr(observation)} is no observation of {task}, of {n} numbers")


@cache
def _observation_space(task: str) -> gym.Space:
    with contextlib.closing(make(task)) as env:
        return env.observation_space


class Envs:
    """Copies of a task. `observations` is always of a live episode: one that ends is reset at once.

    gymnasium's vector environments reset a step later by default, and that filler step would have
    to be kept out of every sum.
    """

    def __init__(self, task: str, n: int) -> None:
        self._envs = [make(task) for _ in range(n)]
        self.spaces, self._seen = Spaces.of(self._envs[0]), self._envs[0].observation_space
        self.observations = np.zeros((n, self.spaces.n_observations), dtype=np.float32)

    def reset(self, seed: int) -> None:
        seeds = np.random.SeedSequence(seed).generate_state(len(self._envs))
        for index, env in enumerate(self._envs):
            self.observations[index] = flatten(self._seen, env.reset(seed=int(seeds[index]))[0])

    def step(
        self,
        outputs: Float32[np.ndarray, "env output"],
        live: Bool[np.ndarray, " env"] | None = None,
    ) -> Transition:
        """Take the action that each row of `outputs` stands for, in the copies that are `live`."""
        n, actions = len(self._envs), self.spaces.action(outputs)
        after = Transition(self.observations.copy(), np.zeros(n), *np.zeros((2, n), dtype=bool))
        for index in range(n) if live is None else np.flatnonzero(live):
            env = self._envs[index]
            seen, after.rewards[index], terminated, truncated, _ = env.step(actions[index])
            after.observations[index] = self.observations[index] = flatten(self._seen, seen)
            if terminated or truncated:
                after.terminated[index], after.truncated[index] = terminated, truncated
                self.observations[index] = flatten(self._seen, env.reset()[0])
        return after

    def close(self) -> None:
        for env in self._envs:
            env.close()
