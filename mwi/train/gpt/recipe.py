"""Everything that decides a training run's weights, apart from its world and seed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal

from mwi.choices import require_one_of

_COUNTS = ("steps", "games_per_step", "n_layers", "n_heads", "d_model", "d_mlp", "shard_tokens")
_SHARES = ("momentum", "decay_share", "curriculum_share", "telling_share", "lean")
_AMOUNTS = ("muon_rate", "adam_rate", "weight_decay", "clip", "warmup_steps", "dispute_weight")
_CHOICES = {
    "activation": ("relu2", "gelu"),
    "optimizer": ("muon", "adamw"),
    "targets": ("exact", "sampled"),
}


@dataclass(frozen=True)
class Recipe:
    """A GPT's shape and how to train it: all that decides its weights but the world and the seed.

    Pass one to `train_model` as `recipe`. `Recipe.preset` starts from one of the presets.

    Attributes:
        steps: How many optimiser steps to take.
        games_per_step: The batch size at full length. A step on shorter prefixes takes more games,
            so that every step has the same number of tokens.
        n_layers: The number of layers.
        n_heads: The number of attention heads in a layer.
        d_model: The width of the residual stream.
        d_mlp: The number of neurons in an MLP, or 0 for a model of attention alone.
        tied: Build the board's symmetries into the weights, where the world has them. The
            activation is then always `"relu2"`.
        tied_across_tokens: Tie them also where tokens name the squares in several ways, as in
            `classic+iago`.
        activation: The MLP's nonlinearity: `"relu2"`, the square of ReLU, or `"gelu"`.
        optimizer: What updates the layers' matrices, `"muon"` or `"adamw"`. AdamW takes the rest.
        targets: Train against the world's `"exact"` next-token distribution, if it has one, or
            against the `"sampled"` token.
        muon_rate: Muon's highest learning rate.
        adam_rate: AdamW's highest learning rate.
        betas: AdamW's two decay rates.
        momentum: Muon's momentum.
        weight_decay: Of the layers' matrices.
        clip: The largest norm that the gradient may have.
        warmup_steps: The steps over which the rates rise, at most a tenth of the run.
        decay_share: The last share of the run, over which the rates fall to zero.
        curriculum_share: The first share of the run, over which prefixes grow to whole games.
        dispute_weight: The extra weight in the loss of a move that one rule set allows and another
            does not.
        telling_share: The share of games that are drawn to reveal more than most. In Othello, their
            moves give the variant away.
        lean: Classic's share of those games, until it evens out in the third quarter of the run.
        shard_tokens: How many tokens a CPU thread takes at a time.
        folded: In an untied model, leave out LayerNorm's gains and every bias but those of the
            neurons and the logits. TransformerLens calls this form `LNPre`.
        muon_by_head: In an untied model, Muon treats each head's weights as a matrix of their own,
            and not all of a layer's heads as one.

    Examples:
        >>> recipe = mwi.Recipe(steps=5, games_per_step=8, n_layers=1, n_heads=2, d_model=32)
        >>> card = mwi.train_model("classic-6x6", "runs/small", recipe=recipe, test_games=10)
        >>> card["config"]["d_model"]
        32

    Guide: [training](training.md#your-own-recipe).
    """

    steps: int
    games_per_step: int
    n_layers: int = 8
    n_heads: int = 8
    d_model: int = 256
    d_mlp: int = 512
    tied: bool = True
    tied_across_tokens: bool = False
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
    curriculum_share: float = 0.55
    dispute_weight: float = 0.0
    telling_share: float = 0.0
    lean: float = 0.5
    shard_tokens: int = 256
    folded: bool = False
    muon_by_head: bool = True

    def __post_init__(self) -> None:
        for name in _COUNTS:
            least = 0 if name == "d_mlp" else 1
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} is {value!r}; it must be a whole number, {least} or more")
        for name in (*_SHARES, *_AMOUNTS):
            value, most = getattr(self, name), 1 if name in _SHARES else math.inf
            if not (isinstance(value, Real) and 0 <= float(value) <= most and value != math.inf):
                wanted = "from 0 to 1" if name in _SHARES else "finite, and 0 or more"
                raise ValueError(f"{name} is {value!r}; it must be {wanted}")
        for name, options in _CHOICES.items():
            require_one_of(getattr(self, name), options, name)

    @classmethod
    def preset(cls, name: str, *, world: Any = None, **changes: Any) -> Recipe:
        """Return the recipe of a preset, with any changes.

        Args:
            name: The preset's name, such as `"tiny"` or `"plain"`.
            world: A `World`, if it may have presets of its own, as `holdem` does.
            **changes: New values for any of the recipe's fields.
        """
        own = {} if world is None else world.training_presets()
        if name not in (presets := own or PRESETS):
            where = f" for {world.name}" if own else ""
            raise ValueError(f"unknown preset {name!r}{where}; use one of {', '.join(presets)}")
        return replace(cls(**own[name]) if own else PRESETS[name], **changes)

    def _rate_factor(self, step: int) -> float:
        warm = (step + 1) / max(min(self.warmup_steps, self.steps // 10), 1)
        return min(1.0, warm, (self.steps - step) / max(self.decay_share * self.steps, 1))

    def _classic_share(self, step: int) -> float:
        return 0.5 + (self.lean - 0.5) * min(max(3 - 4 * step / self.steps, 0), 1)

    def _batch_shape(self, step: int, n_ctx: int) -> tuple[int, int]:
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
    # An ordinary GPT on uniform games, for a GPU: no tying, no chosen games, no weighted moves.
    "plain": Recipe(
        31_400,
        1024,
        d_model=512,
        d_mlp=1024,
        tied=False,
        activation="gelu",
        muon_rate=0.01,
        adam_rate=0.003,
        momentum=0.95,
        weight_decay=0.03,
        warmup_steps=200,
        curriculum_share=0,
        folded=True,
        muon_by_head=False,
    ),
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
