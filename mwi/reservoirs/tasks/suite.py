"""The paper's 16 tasks."""

from __future__ import annotations

from typing import NamedTuple


class Task(NamedTuple):
    extra: str | None
    """Of mwi, which installs its simulator."""
    budget: int
    """The paper's, in environment steps."""


TASKS = {
    "CartPole-v1": Task(None, 650_000),
    "Acrobot-v1": Task(None, 200_000),
    "MountainCarContinuous-v0": Task(None, 600_000),
    "Pendulum-v1": Task(None, 1_000_000),
    "Reacher-v4": Task("mujoco", 600_000),
    "Pusher-v5": Task("mujoco", 900_000),
    "Swimmer-v4": Task("mujoco", 2_500_000),
    "Hopper-v4": Task("mujoco", 3_700_000),
    "HalfCheetah-v4": Task("mujoco", 6_200_000),
    "HumanoidStandup-v4": Task("mujoco", 6_000_000),
    "PointMaze_UMaze-v3": Task("robotics", 550_000),
    "dm_control/finger-spin-v0": Task("dm", 2_000_000),
    "ALE/BankHeist-v5": Task("atari", 10_500_000),
    "ALE/KungFuMaster-v5": Task("atari", 8_000_000),
    "ALE/CrazyClimber-v5": Task("atari", 10_000_000),
    "ALE/Kangaroo-v5": Task("atari", 8_000_000),
}
CLASSIC = tuple(name for name, task in TASKS.items() if task.extra is None)


def slug(name: str) -> str:
    """A task's or a reservoir's name, as part of a file's."""
    return "".join(c if c.isalnum() or c in "-_." else "_" for c in name)
