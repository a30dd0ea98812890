"""The fused pass: a transformer run from its weights, without hook points, and from part way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import islice
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mwi import inputs
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.designs import Design, design_of
from mwi.hooks.access.hooking import has_hooks
from mwi.hooks.access.sites import Hookable

Stream: TypeAlias = Float[Tensor, "game pos d"]
Heads: TypeAlias = Float[Tensor, "game pos head d_head"]
State: TypeAlias = dict[str, Tensor]
"""One layer's activations, by kind of site."""
KINDS = tuple(kind for kind in sites.KINDS if kind != "attn_scores")
NEEDED = {
    **{kind: (kind,) for kind in sites.STREAM},
    **dict.fromkeys("qkv", ("q", "k", "v", "z", "resid_mid")),
    "pattern": ("pattern", "v", "z", "resid_mid"),
    **{kind: (kind, "resid_mid") for kind in ("z", "attn_out")},
    **dict.fromkeys(
        ("mlp_pre", "mlp_pre_linear"), ("mlp_pre", "mlp_pre_linear", "mlp_post", "resid_post")
    ),
    **{kind: (kind, "resid_post") for kind in ("mlp_post", "mlp_out")},
}
"""What `resume` needs of a layer's state, to go on from each kind of site."""
_MAX_PARAMETERS = 500_000_000  # the query, key and value weights are copied


class Earlier(NamedTuple):
    """Of an unedited run, what spares `resume` the positions before an edit."""

    keys_and_values: Sequence[tuple[Heads, Heads]]
    last_input: Stream
    last_output: Stream


@tool
def shortcut(model: Hookable, tokens: Int[Tensor, "game pos"]) -> FastForward | None:
    """None unless the model is of a known kind and unhooked, and agrees on the first game."""
    if has_hooks(model) or (design := design_of(model)) is None:
        return None
    if design.parallel or design.attn_only:  # only its edges' runs are resumed, not its sites'
        return None
    weights = design.weights.values()
    if sum(weight.numel() for weight in weights) > _MAX_PARAMETERS:
        return None
    if len({(weight.dtype, weight.device) for weight in weights}) > 1:
        return None
    if next(iter(weights)).dtype not in (torch.float32, torch.float64):
        return None
    fast = FastForward(design)
    return fast if agrees(fast, model, tokens) else None


@tool
def agrees(fast: FastForward, model: Hookable, tokens: Int[Tensor, "game pos"]) -> bool:
    with inputs.without_dropout(model):
        expected = model(tokens[:1].to(inputs.device(model)))
    *_, last = fast.states(tokens[:1])
    found, tolerance = (
        fast.logits(last["resid_post"]),
        max(1e-4, 8 * torch.finfo(expected.dtype).eps),
    )
    return found.shape == expected.shape and bool(
        (found - expected).abs().max() <= tolerance * expected.abs().max()
    )


class _Linear:
    def __init__(self, weight: Float[Tensor, "d_in d_out"], bias: Tensor | None = None) -> None:
        self.weight, self.bias = weight, bias.flatten() if bias is not None and bias.any() else None

    def __call__(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """With `onto`, the product is added to that, in place."""
        rows = x.flatten(0, 1)
        out = rows @ self.weight if onto is None else onto.flatten(0, 1).addmm_(rows, self.weight)
        return (out if self.bias is None else out.add_(self.bias)).unflatten(0, x.shape[:2])


class Block:
    def __init__(self, design: Design, layer: int) -> None:
        prefix = f"blocks.{layer}."
        own = {k.removeprefix(prefix): w for k, w in design.weights.items() if k.startswith(prefix)}
        self.ln1, self.ln2 = (partial(design.normalise, f"{prefix}ln{i}") for i in (1, 2))
        self.design, self.scale = design, design.attention_scales[layer]
        self.n_heads, _, self.d_head = own["attn.W_Q"].shape
        self.n_shared = len(own["attn.W_K"])
        self.q, self.k, self.v = (
            _Linear(rearrange(own[f"attn.W_{p}"], "h d c -> d (h c)"), own.get(f"attn.b_{p}"))
            for p in "QKV"
        )
        self.write = _Linear(own["attn.W_O"].flatten(0, 1), own.get("attn.b_O"))
        if design.attn_only:  # as an MLP with no neurons
            none = self.write.weight[:0]
            own |= {"mlp.W_in": none.T, "mlp.W_out": none}
        self.gated, self.b_in = "mlp.W_gate" in own, own.get("mlp.b_in")
        self.pre = _Linear(own["mlp.W_gate"]) if self.gated else _Linear(own["mlp.W_in"], self.b_in)
        self.pre_linear, self.out = (
            _Linear(own["mlp.W_in"]),
            _Linear(own["mlp.W_out"], own.get("mlp.b_out")),
        )

    def heads(self, linear: _Linear, normalised: Stream) -> Heads:
        return linear(normalised).unflatten(-1, (-1, self.d_head))

    def rotated(self, x: Heads, places: slice | Int[Tensor, "game 1"], n_pos: int) -> Heads:
        if self.design.angles is None:
            return x
        cos, sin = (table[places].unsqueeze(-2) for table in self.design.angles(n_pos))
        part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if self.design.adjacent_pairs:
            turned = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
        else:
            first, second = part.chunk(2, -1)
            turned = torch.cat([-second, first], -1)
        part = turned.mul_(sin).addcmul_(part, cos)
        return torch.cat([part, rest], -1) if rest.shape[-1] else part

    def attend(
        self, q: Heads, k: Heads, v: Heads, at: Int[Tensor, "game 1"] | None = None
    ) -> Heads:
        """The queries are those of the places `at`, or else of the last positions."""
        n_pos = k.shape[1]
        places = slice(n_pos - q.shape[1], None) if at is None else at
        q, k = self.rotated(q, places, n_pos), self.rotated(k, slice(None), n_pos)
        mask = None if at is None and q.shape[1] == n_pos else _seen(places, n_pos, q.device)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        shared = self.n_shared < self.n_heads
        z = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=self.scale, enable_gqa=shared
        )
        return z.transpose(1, 2)

    @cached_property
    def by_head(
        self,
    ) -> tuple[Float[Tensor, "part_and_head d d_head"], Float[Tensor, "part_and_head d_head"]]:
        """The weights and biases of every head's query, then of its key, then of its value."""
        rows = [
            torch.cat(
                [
                    p.weight,
                    p.weight.new_zeros(1, p.weight.shape[1]) if p.bias is None else p.bias[None],
                ]
            )
            for p in (self.q, self.k, self.v)
        ]
        heads = [self.for_each_head(part.view(1, len(part), -1, self.d_head)) for part in rows]
        whole = torch.cat(heads, 2)[0].transpose(0, 1).contiguous()
        return whole[:, :-1], whole[:, -1]

    def qkv(self, x: Stream) -> Float[Tensor, "game pos part_and_head d_head"]:
        """In the order of `by_head`, so that every head has keys and values of its own."""
        normalised = self.ln1(x)
        return torch.cat(
            [self.for_each_head(self.heads(p, normalised)) for p in (self.q, self.k, self.v)], 2
        )

    def each_head_writes(self, z: Heads) -> Float[Tensor, "game pos head d"]:
        return torch.einsum("bphc,hcd->bphd", z, self.write.weight.unflatten(0, (self.n_heads, -1)))

    def for_each_head(self, shared: Heads) -> Heads:
        return shared.repeat_interleave(self.n_heads // shared.shape[2], 2)

    def pattern(self, q: Heads, k: Heads) -> Float[Tensor, "game pos head key"]:
        q, k = (self.rotated(part, slice(None), k.shape[1]) for part in (q, k))
        scores = torch.einsum("bqhc,bkhc->bqhk", q, self.for_each_head(k)) * self.scale
        seen = _seen(slice(None), k.shape[1], q.device)[0, :, None]
        return scores.masked_fill(~seen, -torch.inf).softmax(-1)

    def neurons(self, pre: Tensor, pre_linear: Tensor | None) -> Tensor:
        """It may write over `pre`."""
        post = self.design.activation(pre)
        if pre_linear is None:
            return post
        return post.mul_(pre_linear) if self.b_in is None else post.mul_(pre_linear).add_(self.b_in)

    def think(self, x: Stream) -> State:
        normalised = self.ln2(x)
        state = {"mlp_pre": self.pre(normalised)}
        if self.gated:
            state["mlp_pre_linear"] = self.pre_linear(normalised)
        return state

    def mlp_post(self, x: Stream) -> Tensor:
        state = self.think(x)
        return self.neurons(state["mlp_pre"], state.get("mlp_pre_linear"))

    def add_mlp(self, x: Stream) -> Stream:
        return self.out(self.mlp_post(x), x)

    def _add_both(self, z: Tensor, x: Stream) -> Stream:
        if self.design.parallel:
            return self.write(z.flatten(2), self.add_mlp(x))
        return self.add_mlp(self.write(z.flatten(2), x))

    def advance(self, x: Stream, earlier: tuple[Heads, Heads] | None, start: int) -> Stream:
        """The block's output from `start` on, written over its input from there on."""
        normalised = self.ln1(x)
        q, k, v = (self.heads(linear, normalised) for linear in (self.q, self.k, self.v))
        if earlier:
            k, v = _after(earlier[0], start, k), _after(earlier[1], start, v)
        return self._add_both(self.attend(q, k, v), x)

    def finish(self, x: Stream, at: Int[Tensor, "game 1"]) -> Float[Tensor, "game 1 d"]:
        """The block's output at one place in each game."""
        normalised = self.ln1(x)
        q = self.heads(self.q, _at(normalised, at))
        if self.design.angles or self.n_shared < self.n_heads:
            z = self.attend(q, self.heads(self.k, normalised), self.heads(self.v, normalised), at)
        else:
            # One query needs no keys or values: it is carried back to the stream, and mixes that.
            w_k, w_v = (p.weight.unflatten(1, (self.n_heads, -1)) for p in (self.k, self.v))
            scores = torch.einsum("bhc,dhc->bhd", q[:, 0] * self.scale, w_k) @ normalised.mT
            seen = _seen(at, x.shape[1], x.device)[:, 0]
            mixed = scores.masked_fill(~seen, -torch.inf).softmax(-1) @ normalised
            z = torch.einsum("bhd,dhc->bhc", mixed, w_v).flatten(1)[:, None]
            z = z if self.v.bias is None else z + self.v.bias
        return self._add_both(z, _at(x, at))


def _seen(places: slice | Tensor, n_pos: int, device: torch.device) -> Tensor:
    """Which keys each query attends to, as `[1, query, key]` or `[game, 1, 1, key]`."""
    keys = torch.arange(n_pos, device=device)
    return (keys <= keys[places][..., None]).unsqueeze(-3)


def _at(x: Stream, at: Int[Tensor, "game 1"]) -> Float[Tensor, "game 1 d"]:
    return x.take_along_dim(at[..., None], 1)


class FastForward:
    def __init__(self, design: Design) -> None:
        self.design = design._replace(angles=design.angles and cache(design.angles))
        self.blocks = [Block(self.design, i) for i in range(len(design.attention_scales))]
        self._unembed = _Linear(design.weights["unembed.W_U"], design.weights.get("unembed.b_U"))

    @tool
    def read(self, tokens: Int[Tensor, "game pos"], kind: str, layers: list[int]) -> list[Tensor]:
        states = islice(self.states(tokens, pattern=kind == "pattern"), max(layers) + 1)
        acts = {layer: state[kind] for layer, state in enumerate(states) if layer in layers}
        return [acts[layer] for layer in layers]

    def to_logits(self, written: Tensor) -> Tensor:
        return self.design.to_logits(written)

    def embedded(self, tokens: Int[Tensor, "game pos"]) -> Stream:
        table, places = self.design.weights["embed.W_E"], self.design.weights.get("pos_embed.W_pos")
        x = table[tokens.to(table.device)]
        return x if places is None else x + places[: tokens.shape[1]]

    def states(self, tokens: Int[Tensor, "game pos"], *, pattern: bool = False) -> Iterator[State]:
        x = self.embedded(tokens)
        for block in self.blocks:
            normalised = block.ln1(x)
            q, k, v = (block.heads(linear, normalised) for linear in (block.q, block.k, block.v))
            state = {"resid_pre": x, "q": q, "k": k, "v": v, "z": block.attend(q, k, v)}
            state["attn_out"] = block.write(state["z"].flatten(2))
            state["resid_mid"] = x + state["attn_out"]
            if pattern:
                state["pattern"] = block.pattern(q, k)
            state |= block.think(x if self.design.parallel else state["resid_mid"])
            state["mlp_post"] = block.neurons(state["mlp_pre"].clone(), state.get("mlp_pre_linear"))
            state["mlp_out"] = block.out(state["mlp_post"])
            x = state["resid_post"] = state["resid_mid"] + state["mlp_out"]
            yield state

    def logits(
        self, x: Stream, at: Int[Tensor, "game 1"] | None = None
    ) -> Float[Tensor, "game pos vocab"]:
        return self._unembed(self.design.normalise("ln_final", x if at is None else _at(x, at)))

    def resume(
        self,
        state: State,
        layer: int,
        kind: str,
        news: Sequence[Tensor],
        at: Int[Tensor, "game 1"] | None,
        earlier: Earlier | None,
    ) -> list[Float[Tensor, "game pos vocab"] | None]:
        """The logits with each of `news` at one site: everywhere, or `at` one place in each game.

        The runs go through as one batch. Earlier layers are not run again, nor are earlier
        positions if `earlier` is given. Where nothing has changed, the result is None.
        """
        changes = [_changes(new, state[kind]) for new in news]
        if not (moved := [i for i, changed in enumerate(changes) if True in changed]):
            return [None] * len(news)
        entries, streams = zip(
            *(_stream(self.blocks[layer], state, kind, news[i]) for i in moved), strict=True
        )
        start = min(changes[i].index(True) for i in moved) if earlier else 0
        at = None if at is None else at.repeat(len(moved), 1)
        logits = self._onward(torch.cat(streams), layer, entries[0], at, earlier, start)
        found = dict(zip(moved, logits.chunk(len(moved)), strict=True))
        return [found.get(i) for i in range(len(news))]

    def _onward(
        self,
        x: Stream,
        layer: int,
        entry: str,
        at: Tensor | None,
        earlier: Earlier | None,
        start: int,
    ) -> Float[Tensor, "game pos vocab"]:
        """From the stream `entry` of a layer to the logits. It writes over `x`."""
        block, last = self.blocks[layer], len(self.blocks) - 1
        first = layer + (entry != "resid_pre")
        if first > last:
            x = x if at is None else _at(x, at)
            return self.logits(block.add_mlp(x) if entry == "resid_mid" else x)
        x = x[:, start:].contiguous()
        x = block.add_mlp(x) if entry == "resid_mid" else x
        for later in range(first, last + (at is None)):
            before = earlier.keys_and_values[later] if earlier and start else None
            x = self.blocks[later].advance(x, before, start)
        if earlier and start:
            x = _after(earlier.last_output if at is None else earlier.last_input, start, x)
        return self.logits(x if at is None else self.blocks[last].finish(x, at))


def _changes(new: Tensor, old: Tensor) -> list[bool]:
    """For each position, whether any game differs there."""
    return ((new - old).flatten(2).abs_().sum(2) != 0).any(0).tolist()


def _after(old: Tensor, start: int, new: Tensor) -> Tensor:
    """`new` may hold several runs of the games of `old`."""
    return torch.cat([torch.cat([old[:, :start]] * (len(new) // len(old))), new], 1)


def _stream(block: Block, state: State, kind: str, new: Tensor) -> tuple[str, Stream]:
    """Where a change at any site first reaches the residual stream, and the stream there."""
    if kind in sites.STREAM:
        return kind, new
    if kind in ("q", "k", "v"):
        kind, new = "z", block.attend(*(new if p == kind else state[p] for p in "qkv"))
    elif kind == "pattern":
        kind, new = "z", torch.einsum("bqhk,bkhc->bqhc", new, block.for_each_head(state["v"]))
    elif kind in ("mlp_pre", "mlp_pre_linear"):
        edited = state | {kind: new}
        kind, new = (
            "mlp_post",
            block.neurons(edited["mlp_pre"].clone(), edited.get("mlp_pre_linear")),
        )
    entry = "resid_mid" if kind in ("z", "attn_out") and not block.design.parallel else "resid_post"
    change = (new - state[kind]).flatten(2)
    if kind in ("attn_out", "mlp_out"):
        return entry, state[entry] + change
    used = (change.flatten(0, 1).abs().amax(0) != 0).nonzero()[:, 0].tolist() or [0]
    columns = slice(used[0], used[-1] + 1)  # one head's, as a rule
    weight = (block.write if kind == "z" else block.out).weight
    return entry, _Linear(weight[columns])(change[..., columns], state[entry].clone())
