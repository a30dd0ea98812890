"""Five tasks' situations: which side a state is on, how fast it is, and how near its goal.

A *situation* gives some of those three *aspects* a value. Each is a test on the observation alone.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

ASPECTS = {"goal": ("near", "far"), "side": ("left", "right"), "speed": ("slow", "fast")}
Situation = Mapping[str, str]
Rows = Float[np.ndarray, "*batch n"]

_CANDIDATES = 20_000


@dataclass(frozen=True)
class Scene:
    """A *state* is what the simulator holds, in which an angle is one number and not two."""

    draw: Callable[[np.random.Generator, int], Rows]
    measure: Callable[[Rows], tuple[Rows, Rows, Rows]]
    """From states, in the order of `ASPECTS`: the gap to the goal, the way right, and the speed."""
    cuts: tuple[tuple[float, float], ...]
    """Below the first of its two, an aspect has its first value, and above the second its other."""
    subject: str
    words: Mapping[str, str]
    ending: str = ""
    """What has happened if an episode ends before its time."""
    n_angles: int = 0
    """So many of a state's first entries are observed as a cosine and a sine."""
    symmetric: bool = False

    def observed(self, states: Rows) -> Rows:
        angles = states[..., : self.n_angles]
        pairs = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(*states.shape[:-1], -1)
        return np.concatenate([pairs, states[..., self.n_angles :]], -1)

    def state(self, seen: Rows) -> Rows:
        cosines, sines = (seen[..., first : 2 * self.n_angles : 2] for first in range(2))
        return np.concatenate([np.arctan2(sines, cosines), seen[..., 2 * self.n_angles :]], -1)

    def holds(self, seen: Rows) -> dict[str, Bool[np.ndarray, " *batch"]]:
        """For each value of each aspect."""
        found, measures = dict[str, np.ndarray](), self.measure(self.state(seen))
        for (first, second), x, (low, high) in zip(
            ASPECTS.values(), measures, self.cuts, strict=True
        ):
            found |= {first: x < low, second: x > high}
        return found

    def situation(self, seen: Rows) -> dict[str, str]:
        holds = self.holds(seen)
        return {aspect: v for aspect, values in ASPECTS.items() for v in values if holds[v]}

    def described(self, seen: Rows) -> str:
        situation = self.situation(seen)
        parts = [self.words[situation.get("goal", "between")]]
        parts += [
            self.words[situation[aspect]] for aspect in ("side", "speed") if aspect in situation
        ]
        return f"{self.subject} is {', '.join(parts[:-1])}{' and ' * (len(parts) > 1)}{parts[-1]}"

    def design(self, wanted: Situation, seed: int) -> tuple[Rows, list[str]]:
        """An observation in that situation, and the values that could not hold with the others."""
        seen, dropped = self.observed(self.draw(np.random.default_rng(seed), _CANDIDATES)), []
        for value in (wanted[aspect] for aspect in ASPECTS if aspect in wanted):
            if (fits := self.holds(seen)[value]).any():
                seen = seen[fits]
            else:
                dropped.append(value)
        holds = self.holds(seen)  # where the speed is left open, an ordinary one is best
        return seen[np.argmin(holds["slow"] | holds["fast"])], dropped

    def other_way(self, seen: Rows, seed: int) -> tuple[Rows, list[str]]:
        if self.symmetric:
            return self.observed(-self.state(seen)), []
        situation = self.situation(seen)
        situation["side"] = "right" if situation.get("side") == "left" else "left"
        found = self.design(situation, seed)
        return found if "left" not in found[1] else self.design({"side": "left"}, seed)


def _box(*ends: tuple[float, float]) -> Callable[[np.random.Generator, int], Rows]:
    low, high = np.transpose(ends)
    return lambda rng, n: rng.uniform(low, high, (n, len(ends)))


def _poles(rng: np.random.Generator, n: int) -> Rows:
    """A pole that leans is falling that way, and is seldom past saving."""
    states = _box((-0.3, 0.3), (-0.3, 0.3), (-0.14, 0.14), (0, 1))(rng, n)
    states[:, 3] *= (
        np.sign(states[:, 2]) * rng.random(n) * np.minimum(0.4 + 20 * abs(states[:, 2]), 1)
    )
    return states


def _tip(states: Rows) -> tuple[Rows, Rows, Rows]:
    upper, lower = states[..., 0], states[..., 0] + states[..., 1]
    return 1 + np.cos(upper) + np.cos(lower), np.sin(upper) + np.sin(lower), abs(states[..., 2])


def _chains(rng: np.random.Generator, n: int) -> Rows:
    states = _box((-2.2, 2.2), (-1.2, 1.2), (-4, 4), (-1, 1))(rng, n)
    states[:, 3] *= states[:, 2]
    return states[_tip(states)[0] > 0.05]


def _balls(rng: np.random.Generator, n: int) -> Rows:
    """The ball, its goal, the ball again and its velocity. The maze is a U of seven cells."""
    cells = np.array([(-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)])
    ball, goal = cells[rng.integers(len(cells), size=(2, n))] + rng.uniform(-0.25, 0.25, (2, n, 2))
    return np.hstack([ball, goal, ball, rng.uniform(-3, 3, (n, 2)) * rng.random((n, 1))])


def _words(near: str, between: str, far: str, side: str, moving: str) -> dict[str, str]:
    sides = {name: side.format(name) for name in ASPECTS["side"]}
    speeds = {"slow": "hardly moving", "fast": f"{moving} fast"}
    return {"near": near, "between": between, "far": far} | sides | speeds


SCENES = {
    "CartPole-v1": Scene(
        _poles,
        lambda x: (abs(x[..., 2]), x[..., 2], abs(x[..., 3])),
        ((0.025, 0.1), (-0.012, 0.012), (0.15, 0.6)),
        "the pole",
        _words("nearly upright", "tilted", "far over", "leaning {}", "tipping"),
        "the pole fell, or the cart ran off its track",
        symmetric=True,
    ),
    "Pendulum-v1": Scene(
        _box((-np.pi, np.pi), (-6, 6)),
        lambda x: (abs(x[..., 0]), -np.sin(x[..., 0]), abs(x[..., 1])),
        ((0.4, 2.6), (-0.15, 0.15), (0.8, 4)),
        "the pendulum",
        _words("near the top", "part of the way up", "near the bottom", "on the {}", "swinging"),
        n_angles=1,
        symmetric=True,
    ),
    "Acrobot-v1": Scene(
        _chains,
        _tip,
        ((0.6, 2.6), (-0.3, 0.3), (0.6, 2.5)),
        "the tip",
        _words("almost at the line", "part of the way up", "hanging low", "on the {}", "swinging"),
        "the tip cleared the line",
        n_angles=2,
        symmetric=True,
    ),
    "MountainCarContinuous-v0": Scene(
        _box((-1.1, 0.42), (-0.05, 0.05)),
        lambda x: (0.45 - x[..., 0], x[..., 0] + np.pi / 6, abs(x[..., 1])),
        ((0.2, 0.8), (-0.1, 0.1), (0.006, 0.035)),
        "the car",
        _words(
            "near the flag", "part of the way up", "far from the flag", "on the {} slope", "rolling"
        ),
        "the car reached the flag",
    ),
    "PointMaze_UMaze-v3": Scene(
        _balls,
        lambda x: (np.hypot(*(x[..., :2] - x[..., 2:4]).T), x[..., 0], np.hypot(*x[..., 6:].T)),
        ((0.7, 1.8), (-0.5, 0.5), (0.5, 2)),
        "the ball",
        _words("near the goal", "on its way", "far from the goal", "on the {}", "rolling"),
    ),
}
