"""The fused pass: a plain GPT run from its weights, without hook points, and from part way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from mwi.hooks.core import sites
from mwi.hooks.core.sites import Hookable
from mwi.models import lens
from mwi.models.config import EPS
from mwi.models.gpt import ACTIVATIONS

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


class _Design(NamedTuple):
    """A model's weights, under a HookedTransformer's names, and what they do not tell."""

    weights: Mapping[str, Tensor]
    n_layers: int
    rms: bool
    eps: float
    attention_scales: Sequence[float]
    activation: Callable[[Tensor], Tensor]

    def normalise(self, name: str, x: Stream) -> Stream:
        gain, bias = (self.weights.get(f"{name}.{part}") for part in "wb")
        if self.rms:
            return F.rms_norm(x, x.shape[-1:], gain, self.eps)
        return F.layer_norm(x, x.shape[-1:], gain, bias, self.eps)


@torch.no_grad()
def shortcut(model: Hookable, tokens: Int[Tensor, "game pos"]) -> FastForward | None:
    """None unless the model is plain and unhooked, and gives the same logits on the first game."""
    read = _of_hooked_transformer if lens.is_a(model, "HookedTransformer") else _of_card
    if (design := read(model)) is None or _has_hooks(model):
        return None
    weights = design.weights.values()
    if sum(weight.numel() for weight in weights) > _MAX_PARAMETERS:
        return None
    if any(weight.dtype not in (torch.float32, torch.float64) for weight in weights):
        return None
    fast, expected = FastForward(design), model(tokens[:1])
    *_, last = fast.states(tokens[:1])
    error = (fast.logits(last["resid_post"]) - expected).abs().max()
    return fast if error <= 1e-4 * expected.abs().max() else None


def _of_hooked_transformer(model: Any) -> _Design | None:
    cfg, norms = model.cfg, [getattr(model, "ln_final", None), *(b.ln1 for b in model.blocks)]
    plain = (
        all(getattr(cfg, key, value) == value for key, value in _REQUIRED.items())
        and all(type(norm).__name__ in _NORMS for norm in norms)
        and all(type(block.mlp).__name__ == "MLP" for block in model.blocks)
        and getattr(model.tokenizer, "padding_side", "right") == "right"
    )
    if not plain:
        return None
    first, weights = model.blocks[0], dict(model.named_parameters())
    rms = type(first.ln1).__name__.startswith("RMS")
    scale = [1 / float(block.attn.attn_scale) for block in model.blocks]
    return _Design(weights, len(model.blocks), rms, cfg.eps, scale, first.mlp.act_fn)


def _of_card(model: Any) -> _Design | None:
    if (cfg := lens.config_of(model)) is None or (weights := lens.weights_of(model, cfg)) is None:
        return None
    rms = cfg.normalization_type == "RMSPre"
    return _Design(
        weights, cfg.n_layers, rms, EPS, [cfg.d_head**-0.5] * cfg.n_layers, ACTIVATIONS[cfg.act_fn]
    )


def _has_hooks(model: Hookable) -> bool:
    """A Bridge puts hooks of its own before its norms, and those do not count."""
    return any(
        module._forward_hooks
        or any(
            not str(getattr(hook, "__module__", "")).startswith("transformer_lens")
            for hook in module._forward_pre_hooks.values()
        )
        for module in model.modules()
    )


class _Block:
    def __init__(self, design: _Design, layer: int) -> None:
        def own(name: str) -> Tensor:
            return design.weights[f"blocks.{layer}.{name}"]

        self.ln1, self.ln2 = (partial(design.normalise, f"blocks.{layer}.ln{i}") for i in (1, 2))
        self.n_heads, self.scale = len(own("attn.W_Q")), design.attention_scales[layer]
        self.w_q = rearrange(own("attn.W_Q"), "h d c -> d (h c)").T
        self.w_kv = rearrange([own("attn.W_K"), own("attn.W_V")], "part h d c -> d (part h c)").T
        self.b_q = own("attn.b_Q").flatten()
        self.b_kv = torch.cat([own("attn.b_K"), own("attn.b_V")]).flatten()
        self.w_o, self.b_o = own("attn.W_O").flatten(0, 1), own("attn.b_O")
        self.w_in, self.b_in, self.activation = own("mlp.W_in"), own("mlp.b_in"), design.activation
        self.w_out, self.b_out = own("mlp.W_out"), own("mlp.b_out")

    def qkv(self, x: Stream, skip: int = 0) -> tuple[Heads, Heads, Heads]:
        """The first `skip` positions get no query."""
        x = self.ln1(x)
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
        pre = F.linear(self.ln2(x), self.w_in.T, self.b_in)
        post = self.activation(pre)
        out = F.linear(post, self.w_out.T, self.b_out)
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
        x = self.ln1(x)
        q = F.linear(x[:, -1], self.w_q, self.b_q).unflatten(-1, (self.n_heads, -1))
        w_k, w_v = self.w_kv.unflatten(0, (2, self.n_heads, -1))
        pattern = (torch.einsum("bhc,hcd->bhd", q * self.scale, w_k) @ x.mT).softmax(-1)
        b_v = self.b_kv.unflatten(0, (2, self.n_heads, -1))[1]
        return (torch.einsum("bhd,hcd->bhc", pattern @ x, w_v) + b_v)[:, None]


def _future(q: Heads, k: Heads) -> Float[Tensor, "pos key"]:
    return q.new_full((q.shape[1], k.shape[1]), -torch.inf).triu(k.shape[1] - q.shape[1] + 1)


class FastForward:
    def __init__(self, design: _Design) -> None:
        self._design = design
        self._blocks = [_Block(design, layer) for layer in range(design.n_layers)]

    def read(
        self, tokens: Int[Tensor, "game pos"], kind: str, layers: list[int]
    ) -> Float[Tensor, "layer game pos *d"]:
        states = islice(self.states(tokens, pattern=kind == "pattern"), max(layers) + 1)
        acts = [state[kind] for state in states]
        return torch.stack([acts[layer] for layer in layers])

    def states(self, tokens: Int[Tensor, "game pos"], *, pattern: bool = False) -> Iterator[State]:
        weights = self._design.weights
        x = weights["embed.W_E"][tokens] + weights["pos_embed.W_pos"][: tokens.shape[1]]
        for block in self._blocks:
            q, k, v = block.qkv(x)
            z = block.attend(q, k, v)
            state = {"resid_pre": x, "q": q, "k": k, "v": v, "z": z, "attn_out": block.write(z)}
            state["resid_mid"] = x + state["attn_out"]
            if pattern:
                state["pattern"] = block.pattern(q, k)
            state |= block.think(state["resid_mid"])
            yield state
            x = state["resid_post"]

    def logits(self, x: Stream) -> Float[Tensor, "game pos vocab"]:
        weights, x = self._design.weights, self._design.normalise("ln_final", x)
        return F.linear(x, weights["unembed.W_U"].T, weights["unembed.b_U"])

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
            kind, new = "mlp_post", block.activation(new)
        change = (new - state[kind]).flatten(2)
        if kind in ("z", "mlp_post"):
            used = change.flatten(0, 1).abs().amax(0) != 0  # one head's columns, as a rule
            change = change[..., used] @ (block.w_o if kind == "z" else block.w_out)[used]
        entry = "resid_mid" if kind in ("z", "attn_out") else "resid_post"
        return entry, state[entry] + change
