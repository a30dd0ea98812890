"""A transformer as a graph, under the names of MIB (Mueller et al., 2025).

The *writers* add to the residual stream: the embedding, each head and each MLP. The *readers* take
it in: each head's query, key and value, each MLP, and the logits. An *edge* joins a writer to any
later reader.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi.hooks.access import sites
from mwi.hooks.access.hooking import has_hooks
from mwi.hooks.access.sites import Hookable
from mwi.hooks.engine.block import precise
from mwi.hooks.engine.transformer import Transformer, checked
from mwi.inputs.batches import Batch
from mwi.inputs.prompts import Prompts

_MAX_EDGES = 2_000_000


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    d_model: int
    parallel_attn_mlp: bool = False
    attn_only: bool = False
    """Such a model's MLPs are still numbered, and have no edges."""

    def __post_init__(self) -> None:
        if (rough := 3 * (self.n_layers * self.n_heads) ** 2 // 2) > _MAX_EDGES:
            raise ValueError(f"this model has about {rough:,} edges; the limit is {_MAX_EDGES:,}")

    @classmethod
    def of(cls, engine: Transformer) -> Graph:
        own, attn_only = engine.anatomy, not any(b.parts.pre or b.parts.mlp for b in engine.blocks)
        parallel = own.family.parallel and not attn_only
        return cls(len(engine.blocks), own.n_heads, own.d_model, parallel, attn_only)

    @cached_property
    def writers(self) -> list[str]:
        names = ["input"]
        for layer in range(self.n_layers):
            names += [*(f"a{layer}.h{head}" for head in range(self.n_heads)), f"m{layer}"]
        return names

    @cached_property
    def readers(self) -> list[str]:
        names = []
        for layer in range(self.n_layers):
            names += [f"a{layer}.h{head}<{part}>" for part in "qkv" for head in range(self.n_heads)]
            names.append(f"m{layer}")
        return [*names, "logits"]

    @property
    def nodes(self) -> list[str]:
        return [
            name for name in [*self.writers, "logits"] if not (self.attn_only and name[0] == "m")
        ]

    def before(self, layer: int) -> int:
        """How many writers come before a layer's heads."""
        return 1 + layer * (self.n_heads + 1)

    def read_by_mlp(self, layer: int) -> int:
        """How many writers a layer's MLP reads."""
        return self.before(layer) + (0 if self.parallel_attn_mlp else self.n_heads)

    def among_writers(self, n: int) -> slice | list[int]:
        """Of the first `n` writers, those that have edges."""
        return [i for i in range(n) if self.writers[i][0] != "m"] if self.attn_only else slice(n)

    def heads_of(self, layer: int) -> slice:
        """The readers that are a layer's queries, keys and values. Its MLP is the next."""
        return slice(start := layer * (3 * self.n_heads + 1), start + 3 * self.n_heads)

    @cached_property
    def ends(self) -> Int[Tensor, "edge 2"]:
        """Each edge's writer and reader, in the order of the readers."""
        reach = []
        for layer in range(self.n_layers):
            reach += [self.before(layer)] * 3 * self.n_heads + [self.read_by_mlp(layer)]
        earlier = torch.tensor([*reach, len(self.writers)])[:, None] > torch.arange(
            len(self.writers)
        )
        if self.attn_only:
            earlier[3 * self.n_heads :: 3 * self.n_heads + 1] = False
            earlier[:, self.n_heads + 1 :: self.n_heads + 1] = False
        return earlier.nonzero().flip(1)

    @cached_property
    def edges(self) -> list[str]:
        return [f"{self.writers[w]}->{self.readers[r]}" for w, r in self.ends.tolist()]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.edges)}

    def numbers(self, given: Iterable[Any]) -> list[int]:
        """Of edges by name; or of all the edges among some heads, the MLPs and the two ends."""
        items: list[Any] = [given] if isinstance(given, str) else list(given)
        if all(isinstance(item, str) for item in items):
            for name in items:
                if name not in self._numbers:
                    same = [edge for edge in self.edges if edge.endswith(name[-4:])] or self.edges
                    nearest = ", ".join(get_close_matches(name, same[:5000], cutoff=0))
                    raise ValueError(f"there is no edge {name!r}; the nearest are {nearest}")
            return [self._numbers[name] for name in dict.fromkeys(items)]
        try:
            pairs = [(operator.index(layer), operator.index(head)) for layer, head in items]
        except (TypeError, ValueError):
            raise ValueError("list edges such as 'a0.h1->m2', or (layer, head) pairs") from None
        heads = set()
        for layer, head in pairs:
            sites.index(layer, self.n_layers, "layer")
            heads.add(f"a{layer}.h{sites.index(head, self.n_heads, 'head')}")
        kept = [
            torch.tensor([not name.startswith("a") or node_of(name) in heads for name in names])
            for names in (self.writers, self.readers)
        ]
        return (kept[0][self.ends[:, 0]] & kept[1][self.ends[:, 1]]).nonzero()[:, 0].tolist()

    def matrix(self, numbers: Any, *, others: bool = False) -> Bool[Tensor, "writer reader"]:
        """True at these edges or, with `others`, at all the rest."""
        chosen = torch.full((len(self.ends),), others)
        chosen[torch.as_tensor(numbers, dtype=torch.long)] = not others
        found = torch.zeros(len(self.writers), len(self.readers), dtype=torch.bool)
        found[*self.ends.T] = chosen
        return found


def node_of(reader: str) -> str:
    return reader.partition("<")[0]


def engine_of(model: Hookable, text: Prompts, purpose: str = "work on edges") -> Transformer:
    """The model part by part, so that one reader can be given an input of its own."""
    sites.hook_names(model)
    if has_hooks(model):
        raise ValueError(f"{purpose} needs a model with no hook on it; start this outside any edit")
    return checked(model, Batch.longest(text).tokens, purpose)


def outputs(engine: Transformer, tokens: Tensor) -> Float[Tensor, "game pos writer d"]:
    """What every writer adds to the stream. The bias of attention belongs to none of them."""
    graph, found = Graph.of(engine), torch.empty(0)
    for layer, state in enumerate(engine.states(tokens)):
        if not layer:
            embedded = precise(state["resid_pre"])
            found = embedded.new_empty(*tokens.shape, len(graph.writers), graph.d_model)
            found[:, :, 0] = embedded
        mlp = graph.before(layer) + graph.n_heads
        found[:, :, graph.before(layer) : mlp] = state.block.written(state["z"])
        found[:, :, mlp] = state["mlp_out"]
    return found
