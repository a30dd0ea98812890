"""Going on to the logits from an edit at one site, computing only what the edit can change.

1. The edit is carried to the first site after which each position of its layer is treated alone.
2. Edits that change nothing are dropped, and the rest are joined into one batch.
3. Positions before the first change are left out. Later layers take their keys and values from the
   unedited run.
4. If the metric reads one place in each game, the last layer is computed there alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mwi.hooks.access.parts import Heads, Linear
from mwi.hooks.engine.block import Block, State, Stream
from mwi.hooks.engine.fused import Attention
from mwi.hooks.engine.transformer import Transformer

_SUMS = {"z": ("o", "heads_sum"), "mlp_post": ("down", "neurons_sum")}
_INTO_Z = ("q", "k", "v", "pattern")


class Earlier(NamedTuple):
    """Of an unedited run, what spares `resume` the positions before an edit."""

    keys_and_values: Sequence[tuple[Heads, Heads]]
    last_input: Stream
    last_output: Stream


def kept_for(state: State, kind: str) -> State:
    """As much of a layer's state as `resume` needs, to go on from this kind of site."""
    onward = "z" if kind in _INTO_Z else kind
    sites = {kind, onward, *state.block.needed_after(onward)}
    sites |= {*"qkv"} if kind in _INTO_Z else set()
    return state.only(sites | {*_SUMS.get(onward, ())[1:]})


def resume(
    engine: Transformer,
    state: State,
    kind: str,
    news: Sequence[Tensor],
    at: Int[Tensor, "game 1"] | None,
    earlier: Earlier | None,
) -> list[Float[Tensor, "game pos vocab"] | None]:
    """The logits with each of `news` at one site: everywhere, or `at` one place in each game.

    Where nothing has changed, the result is None.
    """
    changes = [(new != state[kind]).flatten(2).any(2).any(0).tolist() for new in news]
    if not (moved := [i for i, changed in enumerate(changes) if True in changed]):
        return [None] * len(news)
    first = engine.blocks.index(state.block) + (kind != "resid_pre")
    later = engine.blocks[first:]
    start = min(changes[i].index(True) for i in moved) if earlier and later else 0
    at = None if at is None else at.repeat(len(moved), 1)

    if kind == "resid_pre":
        x = torch.cat([news[i][:, start:] for i in moved])
    else:
        runs = [_carried(state, kind, news[i]) for i in moved]
        joined = {
            site: torch.cat([run[site][:, start:] for run in runs])
            for site in runs[0].keys() - {"at"}
        }
        if at is not None and not later:
            joined = {site: _at(acts, at) for site, acts in joined.items()}
        x = state.block.state(**joined).spent()
    for layer, block in enumerate(later if at is None else later[:-1], first):
        onward = block.state(resid_pre=x)
        if earlier and start:
            for part, old in zip("kv", earlier.keys_and_values[layer], strict=True):
                onward[part] = _after(old, start, onward[part])
        x = onward.spent()
    if earlier and start:
        x = _after(earlier.last_output if at is None else earlier.last_input, start, x)
    logits = engine.logits(_finished(later[-1], x, at) if later and at is not None else x)
    found = dict(zip(moved, logits.chunk(len(moved)), strict=True))
    return [found.get(i) for i in range(len(news))]


def _carried(state: State, kind: str, new: Tensor) -> State:
    block = state.block
    if kind == "pattern":
        kind, new = "z", block.mixed(new, state["v"])
    elif kind in _INTO_Z:
        kind, new = "z", block.state(**{part: state[part] for part in "qkv"} | {kind: new})["z"]
    if kind in _SUMS and new.itemsize >= 4:
        projection, total = getattr(block.parts, _SUMS[kind][0]), _SUMS[kind][1]
        if isinstance(projection, Linear):  # as a rule, only one head's or neuron's rows are needed
            change = (new - state[kind]).flatten(2)
            used = change.flatten(0, 1).any(0).nonzero()[:, 0].tolist() or [0]
            rows = slice(used[0], used[-1] + 1)
            kind, new = total, (change[..., rows] @ projection.matrix[rows]).add_(state[total])
    return state.edited(kind, new)


def _finished(block: Block, x: Stream, at: Int[Tensor, "game 1"]) -> Float[Tensor, "game 1 d"]:
    """The block's output at one place in each game."""
    whole, attention = block.state(resid_pre=x), block.parts.attention
    one = block.state(resid_pre=_at(x, at), attn_in=_at(whole["attn_in"], at), at=at)
    z = None
    if isinstance(attention, Attention):
        z = attention.of_one_query(one["q"], whole["attn_in"], block.parts, at)
    one.update({"k": whole["k"], "v": whole["v"]} if z is None else {"z": z})
    return one["resid_post"]


def _at(x: Tensor, at: Int[Tensor, "game 1"]) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], at]


def _after(old: Tensor, start: int, new: Tensor) -> Tensor:
    """`new` may hold several runs of the games of `old`."""
    return torch.cat([torch.cat([old[:, :start]] * (len(new) // len(old))), new], 1)
