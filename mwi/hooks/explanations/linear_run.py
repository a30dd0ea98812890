"""One game as a linear graph, from its tokens through some units to the logits.

1. The game is run through `held` blocks. Wherever there are nodes, their values are replaced by
   equal *leaves*, from which gradients go no further. So the gradient of a later node by a leaf is
   along direct paths alone: through the stream and attention, and through no other node.
2. A dictionary's latents are such nodes, and so is its *error*, the part of the activation that it
   does not rebuild.
3. The whole gradient is gathered from the last nodes to the first. Each hands what it has back to
   the leaves that feed it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.sites import Point
from mwi.hooks.core.dictionaries import Dictionary
from mwi.hooks.engine.block import State, precise
from mwi.hooks.engine.held import held, held_logits
from mwi.hooks.engine.transformer import Transformer


class Nodes(NamedTuple):
    kind: str
    """`"token"`, `"neuron"`, `"latent"` or `"error"`."""
    layer: int
    leaf: Tensor
    computed: Tensor | None = None
    """The same values, as a function of earlier leaves."""

    def summed(self, slope: Tensor) -> Tensor:
        """`[pos, unit]`: the value times a gradient. A token or an error is one unit."""
        found = (precise(self.leaf.detach()) * slope)[0].flatten(1)
        return found.sum(1, keepdim=True) if self.computed is None else found


class LinearRun:
    """Make and use it with gradients on."""

    def __init__(
        self, engine: Transformer, tokens: Int[Tensor, "1 pos"], units: Mapping[int, Point]
    ) -> None:
        x = _leaf(engine.embedded(tokens))
        self.nodes = [Nodes("token", -1, x)]
        for layer, block in enumerate(engine.blocks):
            state = held(block).state(resid_pre=x)
            if point := units.get(layer):
                site, new = self._cut(state, layer, point)
                state = state.edited(site, new)
            x = state["resid_post"]
        self.logits = held_logits(engine, x[0, -1])

    def direct(self, value: Tensor, weights: Tensor | None = None) -> list[Tensor]:
        """The gradient of one value by every leaf, along direct paths."""
        leaves = [each.leaf for each in self.nodes]
        found = torch.autograd.grad(value, leaves, weights, True, materialize_grads=True)
        return [precise(slope) for slope in found]

    def whole(self, value: Tensor) -> list[Tensor]:
        slopes = self.direct(value)
        for index, nodes in reversed([*enumerate(self.nodes)]):
            if nodes.computed is not None:
                handed = self.direct(nodes.computed, slopes[index].to(nodes.computed))
                slopes = [own + more for own, more in zip(slopes, handed, strict=True)]
        return slopes

    def _cut(self, state: State, layer: int, point: Point) -> tuple[str, Tensor]:
        if not isinstance(own := point.via, Dictionary):
            self.nodes.append(Nodes("neuron", layer, _leaf(state["mlp_post"]), state["mlp_post"]))
            return "mlp_post", self.nodes[-1].leaf
        read, written = (
            state[_step_at(own.reads, state)],
            state[site := _step_at(own.writes, state)],
        )
        if not (latents := own.units(read)).requires_grad:
            raise ValueError(f"{point.name} has no gradient; a graph needs a torch module")
        leaf = _leaf(latents)
        rebuilt = own.rebuilt(read, lambda _: leaf)
        error = _leaf(own.seen(written) - rebuilt)
        self.nodes += [Nodes("latent", layer, leaf, latents), Nodes("error", layer, error)]
        return site, own.put(written, rebuilt + error)


def _step_at(point: Point, state: State) -> str:
    if point.name == sites.MLP_SUM.format(layer=point.layer):
        return "neurons_sum"
    if point.kind in sites.ATTENTION or point.kind not in ("resid_pre", *state.block.steps):
        raise ValueError(
            f"a graph cannot have nodes at {point.name}; it takes dictionaries of the stream, the "
            "heads or the MLP, and transcoders that read mlp_in"
        )
    return point.kind or ""


def _leaf(values: Tensor) -> Tensor:
    return values.detach().clone().requires_grad_()
