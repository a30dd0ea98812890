"""The circuit panel: a graph whose edges can be switched off, and whose nodes can be looked at."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.explorer.view import MODEL, Edit, Panel, call
from mwi.hooks.access.sites import Hookable
from mwi.hooks.circuits.circuit import DRAWN, Circuit, numbers_in
from mwi.hooks.circuits.edge_ablation import ablate_edges
from mwi.hooks.circuits.graph import Graph
from mwi.hooks.engine.transformer import transformer_of
from mwi.inputs import prompts
from mwi.viz import graphs, theme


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
        self.circuit, self.edges, table = circuit, circuit.edges[:DRAWN], circuit.df.head(DRAWN)
        self._peaks = table["pos"].tolist() if "pos" in table else [None] * len(table)
        self._places, self._lines, self._height = graphs.laid_out(table[["edge", "score"]])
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
        words = f"{off[0] if len(off) == 1 else f'{len(off)} edges'} switched off"
        return Edit(ablate_edges(self._model, off, other, replacement=kind), code, words)

    def written(
        self, mlp_out: Float[Tensor, " d"], among: Int[np.ndarray, " token"]
    ) -> Float[np.ndarray, " vocab"]:
        """What an MLP adds directly to the logits `among` these, as a share of the most.

        It is taken from their mean. Any other token has 0: one that is never played is lowered so
        far that every real one would seem to be raised.
        """
        with torch.no_grad():
            added = self._transformer.to_logits(mlp_out).cpu().numpy()
        shares = np.zeros_like(added)
        shares[among] = added[among] - added[among].mean()
        return shares / (abs(shares).max() or 1)

    def panel(
        self, off: Sequence[str], node: str, changed: Collection[str], words: Sequence[str]
    ) -> Panel:
        """`changed` are the heads that are scaled or steered, and `words` the game's tokens."""
        carried = "zero" if self._corrupt is None else "what it does in the corrupt game"
        edges = []
        for name, line, pos in zip(self.edges, self._lines, self._peaks, strict=True):
            tip, look = line.tip, (graphs.INTO[line.into][1], "2 4" if line.negative else "none")
            if pos is not None:
                tip += f", mostly at position {pos}"
                tip += f", here {words[pos]!r}" if -len(words) <= pos < len(words) else ""
            if name in off:
                tip, look = f"{tip} (off)", (theme.WRONG, "9 6")
            drawn = {"points": line.points.round(1).tolist(), "width": line.width}
            edges.append({"name": name, "tip": tip, "colour": look[0], "dashes": look[1], **drawn})
        about = f"An edge that is off carries {carried}."
        if any(line.negative for line in self._lines):
            about += " A dotted edge has a negative score."
        used = {line.into for line in self._lines}
        return {
            "kind": "graph",
            "name": "circuit",
            "title": f"{len(self.edges)} of the circuit's {len(self.circuit.edges):,} edges",
            "hint": "Click a head or an MLP to see it, or an edge to switch it off or on.",
            "about": about,
            "size": [graphs.WIDTH, self._height],
            "key": [
                *(entry for into, entry in graphs.INTO.items() if into in used),
                ("switched off", theme.WRONG),
            ],
            "nodes": [
                {"name": name, "label": name, "tip": name, "at": place, "chosen": name == node}
                | {"colour": theme.EDIT if name in changed else theme.INK}
                for name, place in self._places.items()
            ],
            "edges": edges,
        }
