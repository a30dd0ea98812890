"""Each task's *scene*: the quantities that a sentence can set, and the states that are possible.

A *state* is what the simulator holds. It differs from the observation where that shows an angle as
a cosine and a sine, or shows one thing twice. States are what is designed, so that every
observation is one that the task could give.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np
from jaxtyping import Float

from mwi.dialogue import states
from mwi.dialogue.cards import CARDS
from mwi.dialogue.quantities import Quantity, Rows, Values, Wording

DESCRIBED = tuple(task for task, card in CARDS.items() if card.fields)
"""The tasks whose observations have names. An Atari game's memory has none."""


def _same(rows: Rows) -> Rows:
    return rows


@dataclass(frozen=True, eq=False)
class Scene:
    quantities: Mapping[str, Quantity]
    usual: Float[np.ndarray, "state n"]
    """Ordinary states. What a sentence leaves open is taken from one of them."""
    limits: Float[np.ndarray, "2 free"]
    """The least and the most of a state's first entries, which are those that can be set."""
    observed: Callable[[Rows], Rows] = _same
    state: Callable[[Rows], Rows] = _same
    blocked: Callable[[Rows], Values] = lambda states: np.zeros(states.shape[:-1])
    """How deep a state is inside a wall."""
    together: Sequence[tuple[str, str]] = ()
    """A place and its rate, which are on the same side unless a sentence says otherwise."""
    told: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each thing that a reply speaks of, its quantities. Only such a scene can be played on."""
    ending: str = ""
    """What has happened if an episode ends before its time."""
    symmetric: bool = False
    """Whether the negative of a state is its mirror image."""
    constants: Collection[str] = ()
    """The names of observations that never vary, and so are no quantities."""

    def described(self, seen: Rows) -> str:
        """An observation in words."""
        words = {name: q.worded(q.found(seen)) for name, q in self.quantities.items()}
        return ", and ".join(
            f"{thing} is {' and '.join(words[name] for name in names)}"
            for thing, names in self.told.items()
        )


@cache
def scene(task: str) -> Scene:
    return _BUILDERS.get(task, _recorded)(task)


_LEFT_RIGHT = ("to the left", "to one side", "to the right")
_RIGHT_LEFT = _LEFT_RIGHT[::-1]
_TURNING = ("clockwise", "", "anticlockwise")
_PLACE = Wording(_LEFT_RIGHT, ("in the middle", "a little {}", "part of the way {}", "far {}"))
_SIDE = Wording(_LEFT_RIGHT, ("vertical", "a little {}", "out {}", "straight out {}"))
_HEIGHT = Wording(("low", "high or low", "high"), ("level", "a little {}", "fairly {}", "very {}"))
_DISTANCE = Wording(("", "", ""), ("nothing", "small", "moderate", "large"))
_NORTH = ("to the south", "north or south", "to the north")
_SINE, _COSINE = (0.04, 0.3, 0.9, 1.0), (0.06, 0.4, 0.94, 1.0)


def _entry(index: int) -> Callable[[Rows], Values]:
    return lambda seen: seen[..., index]


def _rate(
    measure: Callable[[Rows], Values],
    cuts: tuple[float, float, float, float],
    verb: str,
    sides: tuple[str, str, str] = ("left", "", "right"),
    unit: str = "",
) -> Quantity:
    sizes = ("still", f"{verb} slowly {{}}", f"{verb} steadily {{}}", f"{verb} fast {{}}")
    return Quantity(measure, cuts, Wording(sides, sizes, f"{verb} {{}}"), unit=unit, is_rate=True)


def _angle(cos: int, sin: int, zero: str, sides: tuple[str, str, str], sign: int = 1) -> Quantity:
    """Counted from where the cosine is `sign`."""
    return Quantity(
        lambda seen: np.arctan2(sign * seen[..., sin], sign * seen[..., cos]),
        (0.04, 0.35, 1.9, np.pi),
        Wording(sides, (zero, "a little {}", "well {}", "far {}")),
        unit="rad",
    )


def _ordinary(*ends: tuple[float, float]) -> Float[np.ndarray, "state n"]:
    low, high = np.transpose(ends)
    return np.random.default_rng(0).uniform(low, high, (256, len(ends)))


def _within(*reach: float) -> Float[np.ndarray, "2 free"]:
    return np.outer([-1, 1], reach)


def _with_angles(n: int, states: Rows) -> Rows:
    """The observation of a state whose first `n` entries are angles."""
    pairs = np.stack([np.cos(states[..., :n]), np.sin(states[..., :n])], -1)
    return np.concatenate([pairs.reshape(*states.shape[:-1], -1), states[..., n:]], -1)


def _from_angles(n: int, seen: Rows) -> Rows:
    angles = np.arctan2(seen[..., 1 : 2 * n : 2], seen[..., : 2 * n : 2])
    return np.concatenate([angles, seen[..., 2 * n :]], -1)


def _cart_pole(task: str) -> Scene:
    leans = ("upright", "leaning a little {}", "tilted {}", "far over {}")
    lean = Wording(_LEFT_RIGHT, leans, "leaning {}")
    return Scene(
        {
            "cart position": Quantity(_entry(0), (0.08, 0.6, 1.6, 2.3), _PLACE, unit="m"),
            "cart velocity": _rate(_entry(1), (0.02, 0.28, 1.4, 2.4), "moving", unit="m"),
            "pole angle": Quantity(_entry(2), (0.008, 0.032, 0.13, 0.2), lean, unit="rad"),
            "pole spin": _rate(_entry(3), (0.02, 0.2, 1.3, 2.4), "tipping", unit="rad/s"),
        },
        _ordinary((-0.07, 0.07), (-0.02, 0.02), (-0.03, 0.03), (-0.02, 0.02)),
        states.bank(task).bounds,
        together=[("pole angle", "pole spin")],
        told={
            "the cart": ["cart position", "cart velocity"],
            "the pole": ["pole angle", "pole spin"],
        },
        ending="the pole fell, or the cart ran off its track",
        symmetric=True,
    )


def _pendulum(task: str) -> Scene:
    """The angle is 0 at the top, and grows anticlockwise: the sine is positive on the left."""
    cuts, vertical = (0.1, 0.8, 5.0, 7.8), ("down", "", "up")
    hanging = _ordinary((2.0, 3.0), (-0.7, 0.7))
    return Scene(
        {
            "cos": Quantity(_entry(0), _COSINE, _HEIGHT),
            "sin": Quantity(_entry(1), _SINE, _SIDE._replace(sides=_RIGHT_LEFT)),
            "spin": _rate(_entry(2), cuts, "turning", _TURNING, "rad/s"),
            "angle": _angle(0, 1, "upright", _RIGHT_LEFT),
            "angle from the bottom": _angle(0, 1, "hanging", _LEFT_RIGHT, -1),
            "sideways velocity": _rate(lambda s: -s[..., 0] * s[..., 2], cuts, "swinging"),
            "upward velocity": _rate(lambda s: -s[..., 1] * s[..., 2], cuts, "swinging", vertical),
        },
        np.vstack([hanging, -hanging]),
        _within(np.pi, 8),
        partial(_with_angles, 1),
        partial(_from_angles, 1),
        told={"the pendulum": ["cos", "sin", "spin"]},
        symmetric=True,
    )


def _acrobot(task: str) -> Scene:
    """The upper angle is 0 when hanging, and the lower one when in line with the upper link."""

    def lower(seen: Rows) -> Values:
        return _from_angles(2, seen)[..., :2].sum(-1)

    def tip_height(seen: Rows) -> Values:
        return -seen[..., 0] - np.cos(lower(seen))

    cuts, bends = (0.1, 0.8, 4.0, 7.0), ("clockwise", "one way", "anticlockwise")
    fold = Wording(("folded", "folded or straight", "straight"), ("square", *_HEIGHT.sizes[1:]))
    bend = Wording(bends, ("in line", "bent a little {}", "bent well {}", "bent square {}"))
    line = Wording(("below", "off", "above"), ("at it", "just {} it", "{} it", "far {} it"))
    return Scene(
        {
            "upper cos": Quantity(_entry(0), _COSINE, _HEIGHT._replace(sides=_HEIGHT.sides[::-1])),
            "upper sin": Quantity(_entry(1), _SINE, _SIDE),
            "lower cos": Quantity(_entry(2), _COSINE, fold),
            "lower sin": Quantity(_entry(3), _SINE, bend._replace(any_size="bent {}")),
            "upper spin": _rate(_entry(4), cuts, "turning", _TURNING, "rad/s"),
            "lower spin": _rate(_entry(5), (0.1, 0.8, 7.0, 13.0), "turning", _TURNING, "rad/s"),
            "upper angle": _angle(0, 1, "hanging", _LEFT_RIGHT),
            "lower angle": _angle(2, 3, "straight", bends),
            "lower height": Quantity(lambda seen: -np.cos(lower(seen)), _COSINE, _HEIGHT),
            "lower side": Quantity(lambda seen: np.sin(lower(seen)), _SINE, _SIDE),
            "tip height": Quantity(tip_height, (0.1, 0.6, 1.8, 2.0), _HEIGHT),
            "tip side": Quantity(
                lambda seen: seen[..., 1] + np.sin(lower(seen)), (0.1, 0.8, 1.6, 2.0), _PLACE
            ),
            "tip against the line": Quantity(tip_height, (0.05, 0.4, 2.6, 3.0), line, centre=1),
            "sideways velocity": _rate(lambda s: s[..., 0] * s[..., 4], cuts, "swinging"),
        },
        _ordinary((-0.2, 0.2), (-0.2, 0.2), (-0.5, 0.5), (-0.5, 0.5)),
        _within(np.pi, np.pi, 4 * np.pi, 9 * np.pi),
        partial(_with_angles, 2),
        partial(_from_angles, 2),
        told={
            "the tip": ["tip height", "tip side"],
            "the upper link": ["upper spin"],
            "the lower link": ["lower spin"],
        },
        ending="the tip cleared the line",
        symmetric=True,
    )


def _mountain_car(task: str) -> Scene:
    floor, flag, cuts = -np.pi / 6, 0.45, (0.001, 0.008, 0.042, 0.068)
    slopes = ("at the bottom", "low on {} slope", "half way up {} slope", "high on {} slope")
    slope = Wording(("the left", "a", "the right"), slopes, "on {} slope")
    return Scene(
        {
            "position": Quantity(_entry(0), (0.04, 0.25, 0.8, 0.96), slope, floor, below=0.68),
            "velocity": _rate(_entry(1), cuts, "rolling"),
            "uphill velocity": _rate(
                lambda seen: np.sign(seen[..., 0] - floor) * seen[..., 1],
                cuts,
                "rolling",
                ("downhill", "", "uphill"),
            ),
            "distance to the flag": Quantity(
                lambda seen: flag - seen[..., 0], (0.02, 0.17, 0.85, 1.6), _DISTANCE, signed=False
            ),
        },
        _ordinary((-0.6, -0.4), (-0.005, 0.005)),
        states.bank(task).bounds,
        told={"the car": ["position", "velocity"]},
        ending="the car reached the flag",
    )


def _maze(task: str) -> Scene:
    """A state is the ball, the goal and the ball's velocity. The maze is a U, open to the left."""

    def in_the_wall(states: Rows) -> Values:
        x, y = states[..., 0:4:2], states[..., 1:4:2]
        return np.minimum(0.65 - x, 0.65 - abs(y)).clip(0).sum(-1)

    def length(vectors: Rows) -> Values:
        return np.linalg.norm(vectors, axis=-1)

    def observed(states: Rows) -> Rows:
        return states[..., [0, 1, 2, 3, 0, 1, 4, 5]]

    def state(seen: Rows) -> Rows:
        return seen[..., [0, 1, 2, 3, 6, 7]]

    places, cuts = (0.1, 0.55, 0.95, 1.3), (0.05, 0.5, 2.5, 4.5)
    wordings = [_PLACE, _PLACE._replace(sides=_NORTH)] * 2
    names = ["ball x", "ball y", "goal x", "goal y"]
    away = ("at the goal", "near the goal", "on its way", "far from the goal")
    usual = state(states.bank(task).visited) * [1, 1, 1, 1, 0.2, 0.2]
    return Scene(
        {name: Quantity(_entry(i), places, wordings[i]) for i, name in enumerate(names)}
        | {
            "velocity x": _rate(_entry(6), cuts, "rolling"),
            "velocity y": _rate(_entry(7), cuts, "rolling", ("south", "", "north")),
            "speed": replace(_rate(lambda s: length(s[..., 6:]), cuts, "rolling"), signed=False),
            "distance to the goal": Quantity(
                lambda seen: length(seen[..., :2] - seen[..., 2:4]),
                (0.15, 0.7, 1.9, 3.0),
                Wording(("", "", ""), away),
                signed=False,
            ),
        },
        usual,
        _within(1.35, 1.35, 1.35, 1.35, 5, 5),
        observed,
        state,
        in_the_wall,
        told={"the ball": ["distance to the goal", "ball x", "speed"]},
    )


def _recorded(task: str) -> Scene:
    """Low and high are the ends of what the task's recorded states have."""
    bank, names, quantities = states.bank(task), CARDS[task].fields, {}
    for index, name in enumerate(names):
        values = bank.visited[:, index].astype(float)
        low, high = values.min(), values.max()
        if low == high:
            continue
        is_rate = "velocity" in name or name.endswith("spin")
        is_length = name.endswith(("height", " x", " y", " z")) or "velocity" in name
        is_angle = not is_length and not name.endswith(("cos", "sin"))
        if is_rate or min(-low, high) > (high - low) / 4:
            centre, sides = 0.0, ("negative", "off zero", "positive")
            low, high = (-max(-low, high), max(-low, high)) if is_rate else (low, high)
        else:
            centre, sides = (low + high) / 2, ("low", "high or low", "high")
        reach = high - centre
        quantities[name] = Quantity(
            _entry(index),
            (0.02 * reach, 0.2 * reach, 0.7 * reach, reach),
            Wording(sides, ("middling" if centre else "zero", *Wording(sides).sizes[1:])),
            centre,
            below=(centre - low) / reach,
            unit=f"rad{'/s' * is_rate}" if is_angle else "m" * is_length,
            is_rate=is_rate,
        )
    limits = bank.bounds[:, : len(names)]
    return Scene(quantities, bank.visited, limits, constants={*names} - quantities.keys())


def _reacher(task: str) -> Scene:
    """A state is two angles, the target and two spins. The gap is from target to fingertip."""

    def observed(states: Rows) -> Rows:
        angles = states[..., :2]
        arm = [wave(angles.cumsum(-1)) @ [0.1, 0.11] for wave in (np.cos, np.sin)]
        gap = np.stack(arm, -1) - states[..., 2:4]
        parts = [np.cos(angles), np.sin(angles), states[..., 2:], gap, np.zeros_like(gap[..., :1])]
        return np.concatenate(parts, -1)

    def state(seen: Rows) -> Rows:
        return np.concatenate([np.arctan2(seen[..., 2:4], seen[..., :2]), seen[..., 4:8]], -1)

    plain = _recorded(task)
    angles = {
        f"{joint} angle": _angle(index, index + 2, "zero", ("clockwise", "turned", "anticlockwise"))
        for index, joint in enumerate(["shoulder", "elbow"])
    }
    limits = _within(np.pi, 3, 0.27, 0.27, *plain.limits[1, 6:8])
    quantities, usual = {**plain.quantities, **angles}, state(plain.usual)
    return Scene(quantities, usual, limits, observed, state, constants=plain.constants)


def _finger(task: str) -> Scene:
    """A state has the spinner's angle, where an observation has the two coordinates of its tip."""

    def observed(states: Rows) -> Rows:
        tip = 0.13 * _with_angles(1, states[..., 2:3])
        return np.concatenate([states[..., :2], tip, states[..., 3:]], -1)

    def state(seen: Rows) -> Rows:
        return np.concatenate([seen[..., :2], _from_angles(1, seen[..., 2:])], -1)

    plain = _recorded(task)
    return Scene(plain.quantities, state(plain.usual), _within(1.92, 1.92, np.pi), observed, state)


_BUILDERS = {
    "CartPole-v1": _cart_pole,
    "Pendulum-v1": _pendulum,
    "Acrobot-v1": _acrobot,
    "MountainCarContinuous-v0": _mountain_car,
    "PointMaze_UMaze-v3": _maze,
    "Reacher-v4": _reacher,
    "dm_control/finger-spin-v0": _finger,
}
