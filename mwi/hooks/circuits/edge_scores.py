"""A score for each edge, and the circuits that are chosen by them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mwi import stats
from mwi.hooks.circuits.circuit import Circuit
from mwi.hooks.circuits.effects import with_words
from mwi.hooks.circuits.graph import Graph, node_of
from mwi.results import Panel, Result

_DRAWN = 30
_METHODS = {"exact": "exactly", "eap": "estimated by EAP", "eap-ig": "estimated by EAP-IG"}


@dataclass(frozen=True, eq=False, repr=False)
class EdgeScores(Result):
    """How much the metric falls when each edge alone is corrupted. `patch_edges` returns it.

    Attributes:
        edges: The edges' names, such as `"input->a0.h1<q>"`, `"a0.h1->m2"` and `"m7->logits"`.
        by_game: The score of each edge in each game, as a tensor `[game, edge]`.
        method: How they were scored.
        clean: The metric on the clean games.
        corrupt: The metric on the corrupt games.

    Examples:
        >>> model, clean, corrupt = mwi.load("classic-6x6"), ["c2 b2"], ["c2 d2"]
        >>> edges = mwi.patch_edges(model, clean, corrupt, mwi.logit_difference(model, "b3", "e3"))
        >>> len(edges.top(20).edges), sorted(edges.error(10))
        (20, ['correlation', 'max', 'mean', 'relative'])

    Guide: [circuits](circuits.md).
    """

    edges: list[str]
    by_game: Float[Tensor, "#game edge"]
    method: str
    clean: float
    corrupt: float
    _graph: Graph
    _by_pos: tuple[Sequence[Any], Float[Tensor, "#game pos edge"]] | None = None
    _peaks: list[int] | None = None
    _exact: Callable[[list[int]], Float[Tensor, "#game 1 edge"]] | None = None
    _words: Mapping[int, str] = field(default_factory=dict)

    @cached_property
    def df(self) -> pd.DataFrame:
        """A row for each `edge`, and for each `pos` if those were asked for, with its `score`."""
        values, axes = self.by_game, {"edge": self.edges}
        if self._by_pos:
            values, axes = self._by_pos[1].mT, axes | {"pos": [*self._by_pos[0]]}
        table = stats.plain_means(values.flatten(1).numpy(), axes)
        return with_words(table.rename(columns={"value": "score"}), self._words)

    def top(self, n: int, *, signed: bool = True, greedy: bool = False) -> Circuit:
        """Choose the best edges, and return them as a `Circuit`.

        Args:
            n: How many.
            signed: Take the edges that do most to bring the metric from its corrupt value to its
                clean one. If false, take the largest scores of either sign, which also finds the
                edges that work against the behaviour.
            greedy: Grow the circuit from the logits, always by the best edge into a component that
                is already in it.
        """
        if not isinstance(n, int | np.integer) or not 0 <= n <= len(self.edges):
            raise ValueError(f"n is {n!r}; it must be a whole number from 0 to {len(self.edges):,}")
        if not np.isfinite(self._scores).all():
            raise ValueError("some scores are NaN or infinite, so the edges cannot be ranked")
        worth = (
            self._scores * np.copysign(1, self.clean - self.corrupt)
            if signed
            else abs(self._scores)
        )
        chosen = self._grown(worth, n) if greedy else np.argsort(-worth, kind="stable")[:n].tolist()
        how = "greedily" if greedy else "from the top"
        how += ", by signed score" if signed else ", by size of score"
        peaks = dict(zip(self.edges, self._peaks or (), strict=False))
        scores, ranks = (
            dict(zip(self.edges, x.tolist(), strict=True)) for x in (self._scores, worth)
        )
        edges = [self.edges[i] for i in chosen]
        return Circuit(edges, f"chosen {how}", self._graph, scores, peaks, ranks, self._words)

    def error(self, n: int = 100, *, seed: int = 0) -> dict[str, float]:
        """Measure how far these scores are from exact ones, by patching a sample of the edges.

        Args:
            n: The size of the sample. A quarter of it is the largest edges, and the rest is random.
            seed: Of the random ones.

        Returns:
            The `max` and the `mean` absolute error of an edge, the `relative` error of the whole
            sample, and the `correlation` of the two kinds of score.
        """
        if not isinstance(n, int) or n < 2:
            raise ValueError(f"n is {n!r}; it must be a whole number, 2 or more")
        largest, rest = np.split(np.argsort(-abs(self._scores)), [max(n // 4, 1)])
        sample = [*largest, *np.random.default_rng(seed).permutation(rest)][:n]
        assert self._exact is not None
        exact = self._exact(self._graph.numbers(self.edges[i] for i in sample)).mean((0, 1))
        return stats.errors(self._scores[sample], exact.numpy())

    @property
    def caption(self) -> str:
        text = (
            f"For each of {len(self.edges):,} edges, the clean metric less that with the edge "
            f"corrupted, {_METHODS[self.method]}; the ten largest are shown. The metric is "
            f"{self.clean:.4g} on the clean games and {self.corrupt:.4g} on the corrupt ones."
        )
        return (
            text
            if self.method == "exact"
            else f"{text} error() checks a sample against exact scores."
        )

    @cached_property
    def _scores(self) -> Float[np.ndarray, " edge"]:
        return self.by_game.mean(0).numpy()

    def _grown(self, worth: Float[np.ndarray, " edge"], n: int) -> list[int]:
        into = defaultdict(list)
        for index, name in enumerate(self.edges):
            into[node_of(name.partition("->")[2])].append((-worth[index], index))
        frontier, chosen = sorted(into.pop("logits", [])), list[int]()
        while frontier and len(chosen) < n:
            chosen.append(heapq.heappop(frontier)[1])
            for candidate in into.pop(self.edges[chosen[-1]].partition("->")[0], []):
                heapq.heappush(frontier, candidate)
        return chosen

    def _figure(self) -> Panel:
        return self.top(min(_DRAWN, len(self.edges)), signed=False)._figure()

    def _summary(self) -> pd.DataFrame:
        return self.df.sort_values("score", key=abs, ascending=False, na_position="first").head(10)
