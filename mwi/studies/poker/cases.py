"""The positions that probes read, and what each arm of a comparison sees there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int, Num, Shaped
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import capture
from mwi.worlds.base import Episodes, Target
from mwi.worlds.poker import vocab
from mwi.worlds.poker.vocab import ACTION, CARD, HOLE, ME

_BATCH_TOKENS, _GROUPS = 2000, 1000
STREETS = ("all", *vocab.STREETS)


@dataclass(frozen=True, eq=False)
class Cases:
    hands: Episodes
    target: Target
    """Its mask picks the cases. They are listed hand by hand."""

    @classmethod
    def of(cls, hands: Episodes, label: str, **options: Any) -> Cases:
        return cls(hands, hands.target(label, **options))

    def only(self, mask: Bool[np.ndarray, "game pos"]) -> Cases:
        return replace(self, target=replace(self.target, mask=self.mask & mask))

    @property
    def mask(self) -> Bool[np.ndarray, "game pos"]:
        return self.target.mask

    @property
    def truth(self) -> Shaped[np.ndarray, "case *feature"]:
        return self.target.values[self.mask]

    def batches(self) -> Iterator[tuple[Int[np.ndarray, " case"], Int[Tensor, "game pos"], Tensor]]:
        """Which cases, their hands' tokens, and where they are. Hands go by length, for speed."""
        lengths = (self.mask * np.arange(1, self.mask.shape[1] + 1)).max(1)
        index = self.mask.cumsum().reshape(self.mask.shape) - 1
        order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        with inputs.progress("reading", len(order), "hand") as bar:
            while len(order):
                n_pos = lengths[order[0]]
                rows, order = np.split(order, [_BATCH_TOKENS // n_pos + 1])
                at, tokens = self.mask[rows, :n_pos], self.hands.tokens[rows, :n_pos]
                yield index[rows, :n_pos][at], torch.from_numpy(tokens), torch.from_numpy(at)
                bar.update(len(rows))

    def activations(self, model: Hookable) -> Float[Tensor, "layer case d"]:
        points, found, order = sites.resolve(model, "resid_post"), [], []
        for cases, tokens, at in self.batches():
            layers = capture.record(model, tokens.to(inputs.device(model)), points, whole=False)
            found.append(torch.stack([layer.cpu()[at] for layer in layers]))
            order.append(cases)
        return torch.cat(found, 1)[:, np.concatenate(order).argsort()]

    def raw_inputs(self) -> Float[Tensor, "1 case d"]:
        """Bags of the hole and the board, rank and suit counts, the street, and action counts."""
        hand, pos = self.mask.nonzero()
        tokens = self.hands.tokens[hand] * (np.arange(self.mask.shape[1]) <= pos[:, None])
        street, by_rival = vocab.streets(tokens), np.roll(tokens, 1, axis=1) != ME
        card, on_board = tokens - CARD, np.arange(tokens.shape[1]) > HOLE + 1
        dealt, acted = vocab.is_card(tokens), (tokens >= ACTION) & (tokens < vocab.SHOW)
        bags = [
            _counts(card + 52 * on_board, dealt, 104),
            _counts(card // 4, dealt, 13),
            _counts(card % 4, dealt, 4),
            _counts((2 * street + by_rival) * len(vocab.ACTIONS) + tokens - ACTION, acted, 56),
            _counts(tokens[:, :HOLE], tokens[:, :HOLE] > 0, CARD),
            np.eye(4)[street[:, -1]],
        ]
        return torch.from_numpy(np.hstack(bags, dtype=np.float32))[None]

    def by_street(self) -> Bool[np.ndarray, "case street"]:
        """Which of `STREETS` each case counts in."""
        street = vocab.streets(self.hands.tokens)[self.mask]
        return np.column_stack([street >= 0, *(street == index for index in range(4))])

    def by_hand(self, values: Num[np.ndarray, "case *cell"]) -> Float[np.ndarray, "group *cell"]:
        """Sums over groups of whole hands, which are what the bootstrap resamples."""
        sums = np.zeros((min(len(self.mask), _GROUPS), *values.shape[1:]))
        np.add.at(sums, self.mask.nonzero()[0] % _GROUPS, values)
        return sums

    def correlation(
        self,
        x: Float[np.ndarray, "case *#cell"],
        y: Float[np.ndarray, "case *#cell"],
        counted: Bool[np.ndarray, "case *#cell"],
        axes: Mapping[str, Sequence[Any]],
    ) -> pd.DataFrame:
        x, y, counted = np.broadcast_arrays(x, y, counted)
        moments = (self.by_hand(counted * term) for term in (1, x, y, x * x, y * y, x * y))
        return stats.tidy(stats.bootstrap(_pearson, *moments), axes)


def _pearson(*sums: np.ndarray) -> np.ndarray:
    n, x, y, xx, yy, xy = sums
    spread = (n * xx - x * x) * (n * yy - y * y)
    return (n * xy - x * y) / np.sqrt(np.where(spread > 1e-12 * n * n * xx * yy, spread, np.nan))


def _counts(
    kinds: Int[np.ndarray, "case pos"], counted: Bool[np.ndarray, "case pos"], n_kinds: int
) -> Int[np.ndarray, "case kind"]:
    cells = n_kinds * counted.nonzero()[0] + kinds[counted]
    return np.bincount(cells, minlength=len(kinds) * n_kinds).reshape(-1, n_kinds)
