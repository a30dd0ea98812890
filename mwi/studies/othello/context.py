"""What the studies of Othello share: ambiguous prefixes, board probes, and measures on those."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.probes.probe import Probe
from mwi.studies.context import StudyContext
from mwi.worlds.othello import ambiguous_prefixes
from mwi.worlds.othello.ambiguous_prefixes import AmbiguousPrefixes
from mwi.worlds.othello.board import BoardWorld


@dataclass(frozen=True, eq=False)
class OthelloContext(StudyContext):
    def __post_init__(self) -> None:
        if not isinstance(self.world, BoardWorld):
            raise ValueError(f"this study needs a model of Othello, not of {self.world.name}")

    @property
    def titles(self) -> list[str]:
        """The variants' names in a sentence."""
        return [variant.rule_set.title for variant in self.world._drawn()]

    def require_two(self) -> Any:
        if not len(self.variants) == len(drawn := self.world._drawn()) == 2:
            raise ValueError(f"this study needs a model of two variants, not of {self.world.name}")
        return drawn

    def require_rivals(self) -> None:
        first, second = self.require_two()
        if first.vocab != second.vocab:
            raise ValueError(
                "this study needs a model of two variants with the same tokens, not of "
                f"{self.world.name}"
            )

    def ambiguous_prefixes(
        self, seed: int, lengths: range | None = None, n: int | None = None
    ) -> AmbiguousPrefixes:
        """By default from move 6, when Classic and NoMidFlip can part, to two thirds of a game."""
        lengths = lengths or range(6, 2 * self.world.n_ctx // 3)
        return ambiguous_prefixes.ambiguous_prefixes(self.world, n or self.n, lengths, seed)

    def board_probe(self, variant: str) -> Probe:
        return self.probe("board", variant)

    def logits(self, prefixes: AmbiguousPrefixes) -> Float[Tensor, "game vocab"]:
        """At each prefix's end. Neighbours share a batch, which is cut to their length."""
        found, lengths = [], prefixes.lengths
        tokens = prefixes.games.tensor().to(inputs.device(self.model))
        for rows in np.array_split(np.arange(len(lengths)), -(-len(lengths) // 24)):
            logits = self.model(tokens[rows, : lengths[rows].max()])
            found.append(logits[range(len(rows)), lengths[rows] - 1])
        if (last := torch.cat(found).cpu().float()).isnan().any():
            raise ValueError("the model's logits are NaN")
        return last


def share(
    prefixes: AmbiguousPrefixes, logits: Float[Tensor, "game vocab"]
) -> Float[Tensor, " game"]:
    """The second variant's share of the probability on disputed moves."""
    masses = (
        logits[:, None]
        .masked_fill(torch.tensor(~prefixes.only, device=logits.device), -torch.inf)
        .logsumexp(2)
    )
    return masses.softmax(1)[:, 1]


def implied_belief(
    prefixes: AmbiguousPrefixes, logits: Float[Tensor, "game vocab"]
) -> Float[np.ndarray, " game"]:
    """The probability of the second variant at which an exact predictor has this `share`."""
    first, second = (prefixes.only.sum(2) / prefixes.legal.sum(2)).T
    found = share(prefixes, logits).double().numpy()
    return found * first / (found * first + (1 - found) * second)
