"""The circuit panel: a graph whose edges can be switched off, and whose nodes can be looked at."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs
from mwi.explorer.view import MODEL, Edit, Panel, call
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.circuit import DRAWN, Circuit, numbers_in
from mwi.hooks.circuits.edge_ablation import ablate_edges
from mwi.hooks.circuits.graph import Graph
from mwi.hooks.engine.transformer import transformer_of
from mwi.inputs import prompts
from mwi.viz import graphs


class CircuitPanel:
    def __init__(
        self, model: Hookable, circuit: Circuit, corrupt: inputs.Games | None, n_games: int
    ) -> None:
        if not isinstance(circuit, Circuit):
            raise TypeError("circuit= takes a Circuit, which mwi.circuit makes from a list")
        self._model, self._transformer = model, transformer_of(model, "a circuit")
        self.graph = Graph.of(self._transformer)
        numbers_in(self.graph, circuit)
        self._corrupt = None if corrupt is None else prompts.whole(model, corrupt)
        if self._corrupt is not None and len(self._corrupt) != n_games:
            raise ValueError(f"corrupt has {len(self._corrupt)} games, for {n_games}")
        self.edges, self._n_edges = circuit.edges[:DRAWN], len(circuit.edges)
        self._places, self._lines, self._height = graphs.laid_out(circuit.df.head(DRAWN))
        self.nodes = [*self._places]

    def partner(self, game: int) -> list[int] | None:
        text = self._corrupt
        return None if text is None else text.tokens[game, text.mask[game]].tolist()

    def cut(self, off: Sequence[str], game: int, prefix: list[int]) -> Edit:
        if (partner := self.partner(game)) is not None and len(partner) < len(prefix):
            raise ValueError(
                f"the corrupt game has {len(partner)} tokens; switch the edges on first"
            )
        other = [(partner or prefix)[: len(prefix)]]
        kind = "corrupt" if partner else "zero"
        code = call("mwi.ablate_edges", MODEL, repr([*off]), str(other), replacement=kind)
        return Edit(ablate_edges(self._model, off, other, replacement=kind), code)

    def written(self, mlp_out: Float[Tensor, " d"]) -> Float[np.ndarray, " vocab"]:
        """What an MLP adds directly to each logit, as a share of the most that it adds to any."""
        with torch.no_grad():
            added = self._transformer.to_logits(mlp_out).cpu().numpy()
        return (added - added.mean()) / (abs(added - added.mean()).max() or 1)

    def panel(self, off: Sequence[str], node: str) -> Panel:
        carried = "zero" if self._corrupt is None else "what it does in the corrupt game"
        return {
            "kind": "circuit",
            "title": f"{len(self.edges)} of the circuit's {self._n_edges:,} edges",
            "hint": f"Click a head or an MLP to see it. Click an edge, and it carries {carried}.",
            "size": [graphs.WIDTH, self._height],
            "key": [*graphs.INTO.values()],
            "nodes": [
                {"name": name, "at": place, "chosen": name == node}
                for name, place in self._places.items()
            ],
            "edges": [
                {
                    **line._asdict(),
                    "points": line.points.round(1).tolist(),
                    "colour": graphs.INTO[line.into][1],
                    "name": name,
                    "off": name in off,
                }
                for name, line in zip(self.edges, self._lines, strict=True)
            ],
        }
