"""Everything that decides a training run's weights, apart from its world and seed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Recipe:
    steps: int
    games_per_step: int
    """At full length. A step on short prefixes takes more games, for the same number of tokens."""
    n_layers: int = 8
    n_heads: int = 8
    d_model: int = 256
    d_mlp: int = 512
    tied: bool = True
    """Build the board's symmetries into the weights, where the world has them."""
    tied_across_tokens: bool = False
    """Tie them also where tokens name squares in several ways, as in `classic+iago`."""
    activation: Literal["relu2", "gelu"] = "relu2"
    optimizer: Literal["muon", "adamw"] = "muon"
    targets: Literal["exact", "sampled"] = "exact"
    muon_rate: float = 0.012
    adam_rate: float = 0.014
    betas: tuple[float, float] = (0.9, 0.99)
    momentum: float = 0.94
    weight_decay: float = 0.02
    clip: float = 1.0
    warmup_steps: int = 30
    decay_share: float = 0.75
    """The last share of the run, over which the rates fall to zero."""
    curriculum_share: float = 0.55
    """The first share of the run, over which prefixes grow to whole games."""
    dispute_weight: float = 0.0
    """The extra weight in the loss of a move that one rule set allows and another does not."""
    telling_share: float = 0.0
    """The share of games chosen to teach more than most: in Othello, to give their rules away."""
    lean: float = 0.5
    """The share of those that are classic, until it evens out in the third quarter of the run."""
    shard_tokens: int = 256
    """How many tokens a CPU thread takes at a time."""

    def __post_init__(self) -> None:
        for name in ("steps", "games_per_step", "n_layers", "n_heads", "d_model", "d_mlp"):
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} is {value!r}; it must be a whole number, 1 or more")

    def rate_factor(self, step: int) -> float:
        warm = (step + 1) / max(min(self.warmup_steps, self.steps // 10), 1)
        return min(1.0, warm, (self.steps - step) / max(self.decay_share * self.steps, 1))

    def lean_at(self, step: int) -> float:
        return 0.5 + (self.lean - 0.5) * min(max(3 - 4 * step / self.steps, 0), 1)

    def batch_shape(self, step: int, n_ctx: int) -> tuple[int, int]:
        """The length of a step's prefixes, and how many it takes."""
        shortest = min(12, n_ctx)
        grown = min(1.0, (step + 1) / max(self.curriculum_share * self.steps, 1))
        length = shortest + grown * (n_ctx - shortest)
        length = min(n_ctx, 4 * math.ceil(length / 4))  # the attention kernel works in fours
        return length, self.games_per_step * n_ctx // length


_SHORT = Recipe(
    12_000, 8, tied_across_tokens=True, muon_rate=0.018, adam_rate=0.018, curriculum_share=0.75
)

PRESETS = {
    "tiny": Recipe(900, 8, n_layers=4, d_model=128, d_mlp=256, muon_rate=0.024, adam_rate=0.02),
    "short": _SHORT,
    "identity": Recipe(
        16_000,
        12,
        tied_across_tokens=True,
        muon_rate=0.014,
        curriculum_share=0.75,
        dispute_weight=8,
        telling_share=0.8,
        lean=0.8,
    ),
    "identity-late": Recipe(
        12_000,
        24,
        tied_across_tokens=True,
        muon_rate=0.01,
        adam_rate=0.01,
        warmup_steps=100,
        curriculum_share=0,
        dispute_weight=16,
        telling_share=0.5,
    ),
    "finish": Recipe(
        2500, 24, tied_across_tokens=True, muon_rate=0.002, adam_rate=0.002, curriculum_share=0
    ),
    "laptop": Recipe(30_000, 16),
    # The MetaOthello paper's model and optimiser, for as many steps as 250 epochs of 16M games.
    "paper": Recipe(
        976_500,
        4096,
        d_model=512,
        d_mlp=2048,
        tied=False,
        activation="gelu",
        optimizer="adamw",
        targets="sampled",
        adam_rate=5e-4,
        betas=(0.9, 0.95),
        weight_decay=0.1,
        warmup_steps=19_530,
        decay_share=0.98,
        curriculum_share=0,
    ),
}

_HOLDEM = Recipe(
    10_000,
    48,
    n_layers=5,
    d_model=128,
    d_mlp=384,
    muon_rate=0.004,
    adam_rate=0.004,
    weight_decay=0.05,
    curriculum_share=0,
    telling_share=0.8,
    shard_tokens=768,
)

_OWN_PRESETS = {
    "holdem": {
        "tiny": replace(
            _HOLDEM, steps=700, games_per_step=32, n_layers=3, n_heads=4, d_model=64, d_mlp=192
        ),
        "short": replace(_HOLDEM, steps=3000),
        "laptop": _HOLDEM,
    }
}


def preset_for(world: str, name: str) -> Recipe:
    presets = _OWN_PRESETS.get(world, PRESETS)
    if name not in presets:
        raise ValueError(f"unknown preset {name!r} for {world}; use one of {', '.join(presets)}")
    return presets[name]
