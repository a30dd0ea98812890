"""PPO's settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from mwi.choices import require_one_of

_COUNTS = ("n_envs", "n_steps", "epochs", "minibatch", "freeze_after")
_MAX_ROLLOUT = 2**22


@dataclass(frozen=True)
class Settings:
    """The paper's by default. There is no entropy bonus, and the value is not clipped."""

    n_envs: int = 16
    n_steps: int = 512
    epochs: int = 10
    minibatch: int = 256
    learning_rate: float = 5e-4
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    value_weight: float = 0.5
    max_grad_norm: float = 0.5
    freeze_after: int | None = None
    """The rollouts after which updates normalise as rollouts do, by statistics that then stay."""

    @classmethod
    def of(cls, changes: Mapping[str, Any]) -> Settings:
        for name, value in changes.items():
            require_one_of(name, [field.name for field in fields(cls)], "setting")
            if name in _COUNTS:
                fits, wanted = type(value) is int and value > 0, "a whole number, 1 or more"
            else:
                most = 1 if name in ("gamma", "gae_lambda") else math.inf
                fits = isinstance(value, int | float) and 0 <= value <= most and value < math.inf
                wanted = "from 0 to 1" if most == 1 else "finite, and 0 or more"
            if not fits and (name, value) != ("freeze_after", None):
                raise ValueError(f"{name} is {value!r}; it must be {wanted}")
        typed: dict[str, Any] = {k: v if k in _COUNTS else float(v) for k, v in changes.items()}
        made = cls(**typed)
        if made.minibatch < 2 or made.rollout % made.minibatch or made.rollout > _MAX_ROLLOUT:
            raise ValueError(
                f"a rollout of n_envs times n_steps is {made.rollout:,} steps; it must be at most "
                f"{_MAX_ROLLOUT:,}, and a multiple of minibatch, which must be 2 or more"
            )
        return made

    @property
    def rollout(self) -> int:
        return self.n_envs * self.n_steps

    def plain(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
