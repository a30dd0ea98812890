"""Random circuits that are connected, as controls (Shi et al., 2024).

Edges that are drawn one by one hardly ever join up, so they carry nothing whatever the model does.
A fair control is a union of random paths from the input to the logits.
"""

from __future__ import annotations

import numpy as np

from mwi.hooks.circuits.graph import Graph, node_of

_PATIENCE = 100


class Paths:
    """A path is a walk back from the logits, by a random edge into each component that it meets."""

    def __init__(self, graph: Graph) -> None:
        number = {name: index for index, name in enumerate([*graph.writers, "logits"])}
        self.writers, readers = graph.ends.numpy().T
        self.heads = np.array([number[node_of(name)] for name in graph.readers])[readers]
        self.into = {node: np.flatnonzero(self.heads == node) for node in np.unique(self.heads)}
        self.last = number["logits"]

    def one(self, rng: np.random.Generator) -> list[int]:
        path, node = [], self.last
        while node:
            path.append(edge := int(self.into[node][rng.integers(len(self.into[node]))]))
            node = self.writers[edge]
        return path


def random_circuit(graph: Graph, n_edges: int, rng: np.random.Generator) -> list[int]:
    """Exactly `n_edges` edges, each of which lies on a path from the input to the logits.

    Where a path adds nothing or too much, an edge between two components of the circuit is taken.
    """
    paths = Paths(graph)
    writers, heads = paths.writers, paths.heads
    kept, used = np.zeros(len(writers), bool), np.zeros(paths.last + 1, bool)
    room, misses = n_edges, 0
    while room:
        new = [edge for edge in paths.one(rng) if not kept[edge]]
        if not 0 < len(new) <= room:
            inner = np.flatnonzero(~kept & used[writers] & used[heads])
            # Once every component is in, paths have nothing more to connect.
            n = room if used.sum() == len(paths.into) + 1 else 1
            new = rng.permutation(inner)[:n].tolist()
        kept[new] = used[writers[new]] = used[heads[new]] = True
        room, misses = room - len(new), 0 if new else misses + 1
        if misses > _PATIENCE:  # no path is short enough for the room that is left
            return random_circuit(graph, n_edges, rng)
    return np.flatnonzero(kept).tolist()
