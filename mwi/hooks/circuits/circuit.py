"""A set of edges, which can be drawn, run, and stored in MIB's JSON."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from mwi import inputs
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits import circuit_files
from mwi.hooks.circuits.circuit_files import Stored
from mwi.hooks.circuits.edge_ablation import Cutter
from mwi.hooks.circuits.effects import with_words
from mwi.hooks.circuits.graph import Graph, node_of
from mwi.hooks.engine.transformer import transformer_of
from mwi.results import Panel, Result

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

DRAWN = 40


@dataclass(frozen=True, eq=False, repr=False)
class Circuit(Result):
    """Some edges of a model's graph, which are claimed to be enough for one behaviour.

    `EdgeScores.top`, `circuit` and `load_circuit` make one, and `faithfulness` tests the claim.
    `save` writes it, with every edge's score, in the JSON of the MIB benchmark.

    Attributes:
        edges: The edges' names, the best first.
        origin: How they were chosen, in words.

    Examples:
        >>> circuit = mwi.circuit(mwi.load("classic-6x6"), ["input->m0", "m0->logits"])
        >>> circuit.nodes
        ['input', 'm0', 'logits']
        >>> figure = circuit.plot()

    Guide: [circuits](circuits.md#choosing-a-circuit).
    """

    edges: list[str]
    origin: str
    _graph: Graph
    _scores: Mapping[str, float] = field(default_factory=dict)
    _peaks: Mapping[str, int] = field(default_factory=dict)
    _worth: Mapping[str, float] = field(default_factory=dict)
    """What the edges were ranked by, highest first. It may be the score's negative, or its size."""
    _words: Mapping[int, str] = field(default_factory=dict)

    @property
    def nodes(self) -> list[str]:
        """The components at the ends of the edges, in the model's order."""
        used = {node_of(end) for edge in self.edges for end in edge.split("->")}
        return [name for name in self._graph.nodes if name in used]

    @cached_property
    def df(self) -> pd.DataFrame:
        """Each `edge`, its `score` and, for an estimate, the `pos` of its largest effect."""
        table = pd.DataFrame({"edge": self.edges}, dtype=str)
        table["score"] = [self._scores.get(edge, math.nan) for edge in self.edges]
        if self._peaks:
            table["pos"] = table["edge"].map(self._peaks)
        return with_words(table, self._words)

    @property
    def caption(self) -> str:
        return (
            f"A circuit of {len(self.edges):,} of the model's {len(self._graph.edges):,} edges, "
            f"{self.origin}. The first ten are shown."
        )

    def top(self, n: int) -> Circuit:
        """Return the circuit of the first `n` of these edges, which are the best."""
        if not isinstance(n, int) or not 0 <= n <= len(self.edges):
            raise ValueError(f"n is {n!r}; it must be a whole number from 0 to {len(self.edges):,}")
        return replace(self, edges=self.edges[:n])

    def plot(self, n: int = DRAWN) -> Figure:
        """Draw the circuit from the input up to the logits, and return the plotly figure.

        Args:
            n: How many of its edges to draw, from the best. Many more than 40 are hard to read.
        """
        return self._figure(n).plot()

    @contextmanager
    def running(
        self, model: Hookable, corrupt: inputs.Games, *, replacement: str = "corrupt"
    ) -> Iterator[None]:
        """Inside a `with` block, run the circuit alone: every other edge of the model is cut.

        Args:
            model: The model that it is a circuit of, with no hook on it yet.
            corrupt: A partner of the same length for each game that will be run in the block.
            replacement: What a cut edge carries, as for `ablate_edges`.
        """
        cutter = Cutter(model, corrupt, replacement)
        with cutter.cutting(cutter.graph.matrix(numbers_in(cutter.graph, self), others=True)):
            yield

    def _save_whole(self, path: Path) -> None:
        """In MIB's JSON. It takes the highest scores first, so those are the edges' worth."""
        worth = self._worth or dict.fromkeys(self.edges, 1.0)
        tables = self._scores, self._peaks, worth, self._words
        fields = Stored(self._graph, self.edges, self.origin, *tables)
        return circuit_files.write(path, fields)

    def _figure(self, n: int = DRAWN) -> Panel:
        title = f"{min(n, len(self.edges))} of {len(self.edges):,} edges, {self.origin}"
        return Panel("figure", title, self.df.head(n), "circuit", {"title": title})

    def _summary(self) -> pd.DataFrame:
        return self.df.head(10)


def circuit(model: Hookable, parts: Iterable[str] | Iterable[tuple[int, int]]) -> Circuit:
    """Make a `Circuit` from your own list of edges or of heads.

    Args:
        model: A transformer of a [known family](models.md#what-works-where).
        parts: The names of edges; or `(layer, head)` pairs, which stand for all the edges among
            those heads, the embedding, every MLP and the logits.

    Returns:
        A `Circuit`.

    Examples:
        >>> len(mwi.circuit(mwi.load("classic-6x6"), [(6, 0), (6, 5)]).edges)
        93

    Guide: [circuits](circuits.md#choosing-a-circuit).
    """
    graph = Graph.of(transformer_of(model, "a circuit"))
    return Circuit([graph.edges[number] for number in graph.numbers(parts)], "as listed", graph)


def load_circuit(path: str | os.PathLike[str]) -> Circuit:
    """Open a circuit that was saved by mwi, or by anything else that writes MIB's JSON.

    Args:
        path: The file, of up to 256 MB.

    Returns:
        A `Circuit` of the edges that are marked `in_graph`. A file that scores the edges and marks
        none, such as MIB's `importances.json`, gives them all, the highest first; `top` cuts that.

    Examples:
        >>> mwi.circuit(mwi.load("classic-6x6"), ["input->logits"]).save("circuit.json")
        >>> mwi.load_circuit("circuit.json").edges
        ['input->logits']

    Guide: [circuits](circuits.md#choosing-a-circuit).
    """
    found = circuit_files.read(Path(path).expanduser())
    return Circuit(found.edges, found.origin, found.graph, *found[3:])


def numbers_in(
    graph: Graph, given: Circuit | Iterable[str] | Iterable[tuple[int, int]]
) -> list[int]:
    if isinstance(given, Circuit) and given._graph != graph:
        raise ValueError(f"the circuit is of a {given._graph}, and the model is a {graph}")
    return graph.numbers(given.edges if isinstance(given, Circuit) else given)
