"""A plain HookedTransformer's forward pass without its hook points, which can start part way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mwi.hooks.core import sites
from mwi.hooks.core.sites import Hookable
from mwi.models.compiled import WORTH_COMPILING, Pass, compiled_pass

Stream: TypeAlias = Float[Tensor, "game pos d"]
Heads: TypeAlias = Float[Tensor, "game pos head d_head"]
State: TypeAlias = dict[str, Tensor]
"""One layer's activations, by kind of site."""

KINDS = tuple(kind for kind in sites.KINDS if kind != "attn_scores")

_MAX_PARAMETERS = 500_000_000  # the query, key and value weights are copied
_NORMS = ("LayerNorm", "LayerNormPre", "RMSNorm", "RMSNormPre")
_REQUIRED = {
    "positional_embedding_type": "standard",
    "attention_dir": "causal",
    "n_key_value_heads": None,
    "n_devices": 1,
    "attn_only": False,
    "parallel_attn_mlp": False,
    "use_local_attn": False,
    "use_qk_norm": False,
    "use_normalization_before_and_after": False,
    "clip_qkv": None,
    "attn_scores_soft_cap": -1.0,
    "output_logits_soft_cap": -1.0,
}


@torch.no_grad()
def shortcut(model: Hookable, tokens: Int[Tensor, "game pos"], work: int = 0) -> FastForward | None:
    """None unless the model is plain and unhooked, and gives the same logits on the first game.

    `work` is about how many tokens will go through `read` or `resume`.
    """
    if not sites.family(model, "HookedTransformer") or not _is_plain(model):
        return None
    fast, expected = FastForward(model), model(tokens[:1])
    *_, last = fast.states(tokens[:1])
    error = (fast.logits(last["resid_post"]) - expected).abs().max()
    if not error <= 1e-4 * expected.abs().max():
        return None
    fast.compiled = compiled_pass(model, tokens) if work >= WORTH_COMPILING else None
    return fast


def _is_plain(model: Any) -> bool:
    if any(getattr(model.cfg, key, value) != value for key, value in _REQUIRED.items()):
        return False
    weights = list(model.parameters())
    norms = [getattr(model, "ln_final", None), *(block.ln1 for block in model.blocks)]
    return (
        all(weight.dtype in (torch.float32, torch.float64) for weight in weights)
        and sum(weight.numel() for weight in weights) <= _MAX_PARAMETERS
        and all(type(norm).__name__ in _NORMS for norm in norms)
        and all(type(block.mlp).__name__ == "MLP" for block in model.blocks)
        and getattr(model.tokenizer, "padding_side", "right") == "right"
        and not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    )


def _normalise(norm: Any, x: Stream) -> Stream:
    gain = getattr(norm, "w", None)
    if type(norm).__name__.startswith("RMS"):
        return F.rms_norm(x, x.shape[-1:], gain, norm.eps)
    return F.layer_norm(x, x.shape[-1:], gain, getattr(norm, "b", None), norm.eps)


class _Block:
    def __init__(self, block: Any) -> None:
        attn = block.attn
        self.ln1, self.ln2, self.mlp = block.ln1, block.ln2, block.mlp
        self.n_heads, self.scale = len(attn.W_Q), 1 / float(attn.attn_scale)
        self.w_q = rearrange(attn.W_Q, "h d c -> d (h c)").T
        self.w_kv = rearrange([attn.W_K, attn.W_V], "part h d c -> d (part h c)").T
        self.b_q, self.b_kv = attn.b_Q.flatten(), torch.cat([attn.b_K, attn.b_V]).flatten()
        self.w_o, self.b_o = attn.W_O.flatten(0, 1), attn.b_O

    def qkv(self, x: Stream, skip: int = 0) -> tuple[Heads, Heads, Heads]:
        """The first `skip` positions get no query."""
        x = _normalise(self.ln1, x)
        q = F.linear(x[:, skip:], self.w_q, self.b_q).unflatten(-1, (self.n_heads, -1))
        k, v = F.linear(x, self.w_kv, self.b_kv).unflatten(-1, (2, self.n_heads, -1)).unbind(2)
        return q, k, v

    def attend(self, q: Heads, k: Heads, v: Heads) -> Heads:
        """The queries are those of the last positions."""
        whole = q.shape[1] == k.shape[1]
        mask = None if whole else _future(q, k)
        q, k, v = (part.transpose(1, 2) for part in (q, k, v))
        z = F.scaled_dot_product_attention(q, k, v, mask, is_causal=whole, scale=self.scale)
        return z.transpose(1, 2)

    def pattern(self, q: Heads, k: Heads) -> Float[Tensor, "game pos head key"]:
        scores = torch.einsum("bqhc,bkhc->bqhk", q, k) * self.scale
        return (scores + _future(q, k)[:, None]).softmax(-1)

    def write(self, z: Heads) -> Stream:
        return F.linear(z.flatten(2), self.w_o.T, self.b_o)

    def think(self, x: Stream) -> State:
        pre = F.linear(_normalise(self.ln2, x), self.mlp.W_in.T, self.mlp.b_in)
        post = self.mlp.act_fn(pre)
        out = F.linear(post, self.mlp.W_out.T, self.mlp.b_out)
        return {"mlp_pre": pre, "mlp_post": post, "mlp_out": out, "resid_post": x + out}

    def advance(self, x: Stream, before: State, start: int, skip: int) -> Stream:
        """The block's output from `start + skip` on, given its input from `start` on."""
        if skip and skip == x.shape[1] - 1:
            z = self._attend_last(torch.cat([before["resid_pre"][:, :start], x], 1))
        else:
            q, k, v = self.qkv(x, skip)
            if start:
                k = torch.cat([before["k"][:, :start], k], 1)
                v = torch.cat([before["v"][:, :start], v], 1)
            z = self.attend(q, k, v)
        return self.think(self.write(z).add_(x[:, skip:]))["resid_post"]

    def _attend_last(self, x: Stream) -> Heads:
        """One query needs no keys or values: it is carried back to the stream, and mixes that."""
        x = _normalise(self.ln1, x)
        q = F.linear(x[:, -1], self.w_q, self.b_q).unflatten(-1, (self.n_heads, -1))
        w_k, w_v = self.w_kv.unflatten(0, (2, self.n_heads, -1))
        pattern = (torch.einsum("bhc,hcd->bhd", q * self.scale, w_k) @ x.mT).softmax(-1)
        b_v = self.b_kv.unflatten(0, (2, self.n_heads, -1))[1]
        return (torch.einsum("bhd,hcd->bhc", pattern @ x, w_v) + b_v)[:, None]


def _future(q: Heads, k: Heads) -> Float[Tensor, "pos key"]:
    return q.new_full((q.shape[1], k.shape[1]), -torch.inf).triu(k.shape[1] - q.shape[1] + 1)


class FastForward:
    def __init__(self, model: Any) -> None:
        self._model, self._blocks = model, [_Block(block) for block in model.blocks]
        self.compiled: Pass | None = None

    def read(
        self, tokens: Int[Tensor, "game pos"], kind: str, layers: list[int]
    ) -> Float[Tensor, "layer game pos *d"]:
        n_layers = max(layers) + 1
        if self.compiled and kind == "resid_post":
            streams = self.compiled(self._embed(tokens), slice(n_layers), False)
            return streams if layers == [*range(n_layers)] else streams[layers]
        acts = [s[kind] for s in islice(self.states(tokens, pattern=kind == "pattern"), n_layers)]
        return torch.stack([acts[layer] for layer in layers])

    def _embed(self, tokens: Int[Tensor, "game pos"]) -> Stream:
        return self._model.embed(tokens) + self._model.pos_embed(tokens)

    def states(
        self, tokens: Int[Tensor, "game pos"], *, pattern: bool = False, edited: bool = False
    ) -> Iterator[State]:
        """If `edited`, the hooks on `z` and `resid_post` are run, and no others."""
        x = self._embed(tokens)
        for block, hooks in zip(self._blocks, self._model.blocks, strict=True):
            q, k, v = block.qkv(x)
            z = block.attend(q, k, v)
            z = hooks.attn.hook_z(z) if edited else z
            state = {"resid_pre": x, "q": q, "k": k, "v": v, "z": z, "attn_out": block.write(z)}
            state["resid_mid"] = x + state["attn_out"]
            if pattern:
                state["pattern"] = block.pattern(q, k)
            state |= block.think(state["resid_mid"])
            if edited:
                state["resid_post"] = hooks.hook_resid_post(state["resid_post"])
            yield state
            x = state["resid_post"]

    def logits(self, x: Stream) -> Float[Tensor, "game pos vocab"]:
        return self._model.unembed(_normalise(self._model.ln_final, x))

    def resume(
        self, states: Sequence[State], layer: int, kind: str, new: Tensor, first_read: int
    ) -> Float[Tensor, "game last_positions vocab"]:
        """The logits of the run `states` with `new` at one site, from where they can differ.

        Earlier layers and positions are reused, and logits before `first_read` are left out.
        """
        state, block = states[layer], self._blocks[layer]
        changed = (new != state[kind]).flatten(2).any(2).any(0).tolist()
        if True not in changed:
            return self.logits(state["resid_post"][:, :0])
        start = changed.index(True)
        skip = max(first_read - start, 0)

        entry, x = self._stream(block, state, kind, new)
        first, last = layer + (entry != "resid_pre"), len(self._blocks) - 1
        # The kernels are about four times as fast, but take every position.
        if self.compiled and first < last and 4 * start < 3 * len(changed):
            from_mid = entry == "resid_mid"
            x = self.compiled(x, slice(first - from_mid, None), from_mid)[-1]
            return self.logits(x[:, start + skip :])

        x = x[:, start + skip * (first > last) :]
        if entry == "resid_mid":
            x = block.think(x)["resid_post"]
        for later in range(first, last + 1):
            x = self._blocks[later].advance(x, states[later], start, skip if later == last else 0)
        return self.logits(x)

    def _stream(self, block: _Block, state: State, kind: str, new: Tensor) -> tuple[str, Stream]:
        """Where a change at any site first reaches the residual stream, and the stream there."""
        if kind in sites.STREAM:
            return kind, new
        if kind in ("q", "k", "v"):
            kind, new = "z", block.attend(*(new if p == kind else state[p] for p in "qkv"))
        elif kind == "pattern":
            kind, new = "z", torch.einsum("bqhk,bkhc->bqhc", new, state["v"])
        elif kind == "mlp_pre":
            kind, new = "mlp_post", block.mlp.act_fn(new)
        change = (new - state[kind]).flatten(2)
        if kind in ("z", "mlp_post"):
            used = change.flatten(0, 1).abs().amax(0) != 0  # one head's columns, as a rule
            change = change[..., used] @ (block.w_o if kind == "z" else block.mlp.W_out)[used]
        entry = "resid_mid" if kind in ("z", "attn_out") else "resid_post"
        return entry, state[entry] + change
