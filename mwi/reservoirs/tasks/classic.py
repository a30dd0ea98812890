"""The four classic-control tasks, compiled. Tests hold them to gymnasium's, step by step."""

from __future__ import annotations

from math import cos, pi, sin

import numpy as np
from jaxtyping import Bool, Float, Float32, Int

from mwi.jit import njit
from mwi.reservoirs.tasks.envs import Envs, Observations, Spaces, Transition, make
from mwi.reservoirs.tasks.suite import CLASSIC

State = Float[np.ndarray, " 4"]

_CARTPOLE, _ACROBOT, _MOUNTAIN_CAR, _PENDULUM = range(4)
_STARTS = np.array(  # the lowest and highest first states, in the order of CLASSIC
    [
        [[-0.05] * 4, [0.05] * 4],
        [[-0.1] * 4, [0.1] * 4],
        [[-0.6, 0, 0, 0], [-0.4, 0, 0, 0]],
        [[-pi, -1, 0, 0], [pi, 1, 0, 0]],
    ]
)

_kernel = njit(nogil=True)


class Classic(Envs):
    def __init__(self, task: str, n: int) -> None:
        with make(task) as env:
            self.spaces, self._limit = Spaces.of(env), env.spec and env.spec.max_episode_steps
        self._envs, self._task = [], CLASSIC.index(task)
        self.states, self._ages = np.zeros((n, 4)), np.zeros(n, dtype=np.int64)
        self.observations = np.zeros((n, self.spaces.n_observations), dtype=np.float32)

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._restart(np.arange(len(self.states)))

    def step(
        self,
        outputs: Float32[np.ndarray, "env output"],
        live: Bool[np.ndarray, " env"] | None = None,
    ) -> Transition:
        outputs = np.ascontiguousarray(outputs, dtype=np.float32)
        *after, ended = _step(
            self._task, self.states, self._ages, self._limit, outputs, self.observations
        )
        if len(ended):
            self._restart(ended)
        return Transition(*after)

    def _restart(self, copies: Int[np.ndarray, " ended"]) -> None:
        low, high = _STARTS[self._task]
        self.states[copies] = low + (high - low) * self._rng.random((len(copies), 4))
        self._ages[copies] = 0
        _observe(self._task, self.states, self.observations)


def make_envs(task: str, n: int) -> Envs:
    """The fastest there are."""
    return Classic(task, n) if task in CLASSIC else Envs(task, n)


@_kernel
def _step(
    task: int,
    states: Float[np.ndarray, "env 4"],
    ages: Int[np.ndarray, " env"],
    limit: int,
    outputs: Float32[np.ndarray, "env output"],
    observations: Observations,
) -> tuple[np.ndarray, ...]:
    rewards, terminated = np.zeros(len(states)), np.zeros(len(states), dtype=np.bool_)
    for i, state in enumerate(states):
        if task == _CARTPOLE:
            rewards[i], terminated[i] = _cartpole(state, 20.0 * outputs[i].argmax() - 10)
        elif task == _ACROBOT:
            rewards[i], terminated[i] = _acrobot(state, outputs[i].argmax() - 1.0)
        elif task == _MOUNTAIN_CAR:
            rewards[i], terminated[i] = _mountain_car(state, _within(outputs[i, 0], 1.0))
        else:
            rewards[i], terminated[i] = _pendulum(state, _within(outputs[i, 0], 2.0))
    ages += 1
    truncated = ages >= limit
    _observe(task, states, observations)
    return (
        observations.copy(),
        rewards,
        terminated,
        truncated,
        np.flatnonzero(terminated | truncated),
    )


@_kernel
def _observe(task: int, states: Float[np.ndarray, "env 4"], out: Observations) -> None:
    n_angles = 2 if task == _ACROBOT else 1 if task == _PENDULUM else 0
    for i, state in enumerate(states):
        for j in range(n_angles):
            out[i, 2 * j], out[i, 2 * j + 1] = cos(state[j]), sin(state[j])
        for j in range(2 * n_angles, out.shape[1]):
            out[i, j] = state[j - n_angles]


@_kernel
def _within(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)


@_kernel
def _wrapped(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


@_kernel
def _cartpole(state: State, force: float) -> tuple[float, bool]:
    """Barto, Sutton and Anderson (1983): a pole of 0.1 kg and 1 m on a 1 kg cart, at 50 Hz."""
    x, speed, angle, spin = state
    push = (force + 0.05 * spin**2 * sin(angle)) / 1.1
    swing = (9.8 * sin(angle) - cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * cos(angle) ** 2 / 1.1))
    state[0], state[1] = x + 0.02 * speed, speed + 0.02 * (push - 0.05 * swing * cos(angle) / 1.1)
    state[2], state[3] = angle + 0.02 * spin, spin + 0.02 * swing
    return 1.0, abs(state[0]) > 2.4 or abs(state[2]) > pi / 15


@_kernel
def _acrobot_rates(state: State, torque: float) -> State:
    """Sutton (1996): two links of unit length, mass and moment of inertia."""
    upper, lower, upper_spin, lower_spin = state
    inertia, coupling, bend = 3.5 + cos(lower), 1.25 + 0.5 * cos(lower), 0.5 * sin(lower)
    lower_pull = 4.9 * sin(upper + lower)
    upper_pull = 14.7 * sin(upper) + lower_pull - bend * lower_spin * (lower_spin + 2 * upper_spin)
    driving = torque + coupling / inertia * upper_pull - bend * upper_spin**2 - lower_pull
    lower_swing = driving / (1.25 - coupling**2 / inertia)
    upper_swing = -(coupling * lower_swing + upper_pull) / inertia
    return np.array([upper_spin, lower_spin, upper_swing, lower_swing])


@_kernel
def _acrobot(state: State, torque: float) -> tuple[float, bool]:
    """One Runge-Kutta step of 0.2 s."""
    k1 = _acrobot_rates(state, torque)
    k2 = _acrobot_rates(state + 0.1 * k1, torque)
    k3 = _acrobot_rates(state + 0.1 * k2, torque)
    k4 = _acrobot_rates(state + 0.2 * k3, torque)
    state += 0.2 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    state[0], state[1] = _wrapped(state[0]), _wrapped(state[1])
    state[2], state[3] = _within(state[2], 4 * pi), _within(state[3], 9 * pi)
    up = -cos(state[0]) - cos(state[0] + state[1]) > 1
    return 0.0 if up else -1.0, up


@_kernel
def _mountain_car(state: State, force: float) -> tuple[float, bool]:
    """Moore (1990), with a force of any size."""
    speed = _within(state[1] + 0.0015 * force - 0.0025 * cos(3 * state[0]), 0.07)
    x = min(max(state[0] + speed, -1.2), 0.6)
    state[0], state[1] = x, 0.0 if x == -1.2 and speed < 0 else speed
    arrived = x >= 0.45 and speed >= 0
    return 100.0 * arrived - 0.1 * force**2, arrived


@_kernel
def _pendulum(state: State, torque: float) -> tuple[float, bool]:
    """A rod of 1 kg and 1 m, upright at angle 0; 20 steps a second."""
    cost = _wrapped(state[0]) ** 2 + 0.1 * state[1] ** 2 + 0.001 * torque**2
    state[1] = _within(state[1] + 0.05 * (15 * sin(state[0]) + 3 * torque), 8.0)
    state[0] += 0.05 * state[1]
    return -cost, False
