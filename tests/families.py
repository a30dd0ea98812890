"""One small GPT in every form that the hooks accept, and a forward pass written apart from them.

All hold the same weights, so one set of expected logits and activations serves every form, on
every version of transformer-lens.
"""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mwi

LAYERS, HEADS, D, D_HEAD, D_MLP, VOCAB, CONTEXT = 3, 4, 32, 8, 48, 20, 12
SIZES = {"n_layers": LAYERS, "n_heads": HEADS, "d_model": D, "d_head": D_HEAD, "d_mlp": D_MLP}
SIZES |= {"d_vocab": VOCAB, "n_ctx": CONTEXT, "act_fn": "gelu"}


def mingpt_weights(layers=LAYERS, d=D, d_mlp=D_MLP, vocab=VOCAB, context=CONTEXT):
    rng = torch.Generator().manual_seed(0)
    linears = dict.fromkeys(("attn.query", "attn.key", "attn.value", "attn.proj"), (d, d))
    linears |= {"mlp.0": (d_mlp, d), "mlp.2": (d, d_mlp), "ln1": (d,), "ln2": (d,)}
    shapes = {f"blocks.{i}.{name}": s for i in range(layers) for name, s in linears.items()}
    weights = {}
    for name, shape in {**shapes, "ln_f": (d,)}.items():
        noise = torch.randn(shape, generator=rng)
        weights[f"{name}.weight"] = noise / shape[1] ** 0.5 if shape[1:] else 1 + noise / 5
        weights[f"{name}.bias"] = torch.randn(shape[0], generator=rng) / 5
    weights["tok_emb.weight"] = torch.randn(vocab, d, generator=rng)
    weights["pos_emb"] = torch.randn(1, context, d, generator=rng)
    weights["head.weight"] = torch.randn(vocab, d, generator=rng) / d**0.5
    return weights


WEIGHTS = mingpt_weights()


def forward(tokens, tap=lambda site, layer, acts: acts, w=WEIGHTS, heads=HEADS):
    """`tap` sees every activation in TransformerLens's layout, and returns what goes on."""

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    n = tokens.shape[1]
    x = w["tok_emb.weight"][tokens] + w["pos_emb"][:, :n]
    for i in range(sum(name.endswith("ln1.bias") for name in w)):
        x, b = tap("resid_pre", i, x), f"blocks.{i}"
        q, k, v = (
            tap(
                part[0],
                i,
                linear(f"{b}.attn.{part}", norm(f"{b}.ln1", x)).unflatten(2, (heads, -1)),
            )
            for part in ("query", "key", "value")
        )
        scores = torch.einsum("bqhc,bkhc->bhqk", q, k) / q.shape[3] ** 0.5
        scores = tap("attn_scores", i, scores + torch.full((n, n), -torch.inf).triu(1))
        z = torch.einsum("bhqk,bkhc->bqhc", tap("pattern", i, scores.softmax(3)), v)
        written = linear(f"{b}.attn.proj", tap("z", i, z).flatten(2))
        x = tap("resid_mid", i, x + tap("attn_out", i, written))
        hidden = F.gelu(tap("mlp_pre", i, linear(f"{b}.mlp.0", norm(f"{b}.ln2", x))))
        written = linear(f"{b}.mlp.2", tap("mlp_post", i, hidden))
        x = tap("resid_post", i, x + tap("mlp_out", i, written))
    return norm("ln_f", x) @ w["head.weight"].T


def activations(tokens, tap=lambda site, layer, acts: acts):
    seen = {}
    forward(tokens, lambda s, i, acts: seen.setdefault((s, i), tap(s, i, acts)))
    return seen


def edited(tokens, site, layer, change):
    return forward(tokens, lambda s, i, acts: change(acts) if (s, i) == (site, layer) else acts)


def hooked_transformer(**options):
    """With random weights of its own. Skips on transformer-lens 4."""
    try:
        from transformer_lens import HookedTransformer
    except ImportError:
        pytest.skip("transformer-lens 4 has no HookedTransformer")
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        return HookedTransformer({**SIZES, "seed": 0, "device": "cpu", **options})


def _loaded(folder, load):
    torch.save(WEIGHTS, folder / "gpt.ckpt")
    return load(folder / "gpt.ckpt", n_heads=HEADS)


def _hooked(folder):
    hooked_transformer()
    return _loaded(folder, mwi.load)


def _bridge_without_card(folder):
    """As any Bridge that mwi did not load, which gets no fused pass."""
    model = _loaded(folder, mwi.load_bridge)
    del model.card
    return model


def _root(folder):
    from transformer_lens import HookedRootModule
    from transformer_lens.hook_points import HookPoint

    def holder(*sites):
        module = nn.Module()
        for site in sites:
            module.add_module(f"hook_{site}", HookPoint())
        return module

    class Root(HookedRootModule):
        def __init__(self):
            super().__init__()
            self.cfg = SimpleNamespace(**SIZES)
            self.weights = nn.ParameterList(weight.clone() for weight in WEIGHTS.values())
            self.blocks = nn.ModuleList()
            for i in range(LAYERS):
                block = holder("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
                block.attn = holder("q", "k", "v", "attn_scores", "pattern", "z")
                block.attn.W_O = WEIGHTS[f"blocks.{i}.attn.proj.weight"].T.reshape(HEADS, -1, D)
                block.mlp = holder("pre", "post")
                self.blocks.append(block)
            self.setup()

        def forward(self, tokens):
            def tap(site, layer, acts):
                block = self.blocks[layer]
                if site in ("mlp_pre", "mlp_post"):
                    return getattr(block.mlp, f"hook_{site[4:]}")(acts)
                return getattr(
                    block if hasattr(block, f"hook_{site}") else block.attn, f"hook_{site}"
                )(acts)

            return forward(tokens, tap, dict(zip(WEIGHTS, self.weights, strict=True)))

    return Root()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.proj = (nn.Linear(D, D) for _ in range(4))
        self.drop = nn.Dropout(0.5)

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in [*self.children()][:3])
        future = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)
        pattern = self.drop((q @ k.mT / D_HEAD**0.5 + future).softmax(3))
        return self.proj((pattern @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(D), Attention(), nn.LayerNorm(D)
        self.mlp = nn.Sequential(nn.Linear(D, D_MLP), nn.GELU(), nn.Linear(D_MLP, D))

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class PlainGPT(nn.Module):
    """As people write their own: no config, dropout, and a loss returned beside the logits."""

    def __init__(self):
        super().__init__()
        self.tok_emb, self.pos_emb = (
            nn.Embedding(VOCAB, D),
            nn.Parameter(torch.zeros(1, CONTEXT, D)),
        )
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.ln_f, self.head = nn.LayerNorm(D), nn.Linear(D, VOCAB, bias=False)
        self.load_state_dict(WEIGHTS)

    def forward(self, tokens):
        x = self.tok_emb(tokens) + self.pos_emb[:, : tokens.shape[1]]
        return self.head(self.ln_f(self.blocks(x))), None


def _plain(folder):
    paths = {
        "resid_pre": ":input",
        "resid_mid": ".ln2:input",
        "resid_post": "",
        "attn_out": ".attn",
    }
    paths |= {"q": ".attn.query", "k": ".attn.key", "v": ".attn.value", "pattern": ".attn.drop"}
    paths |= {"z": ".attn.proj:input", "mlp_pre": ".mlp.0", "mlp_post": ".mlp.1", "mlp_out": ".mlp"}
    sites = {site: "blocks.{layer}" + path for site, path in paths.items()}
    return mwi.wrap(PlainGPT().eval(), sites=sites, n_heads=HEADS)


GPT2_SITES = {
    "resid_pre": "transformer.h.{layer}:input",
    **{part: f"transformer.h.{{layer}}.attn.c_attn:{i}/3" for i, part in enumerate("qkv")},
    "z": "transformer.h.{layer}.attn.c_proj:input",
    "attn_out": "transformer.h.{layer}.attn",
    "resid_mid": "transformer.h.{layer}.ln_2:input",
    "mlp_pre": "transformer.h.{layer}.mlp.c_fc",
    "mlp_post": "transformer.h.{layer}.mlp.act",
    "mlp_out": "transformer.h.{layer}.mlp",
    "resid_post": "transformer.h.{layer}",
}


def _gpt2(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {
        "n_positions": CONTEXT,
        "n_embd": D,
        "n_layer": LAYERS,
        "n_head": HEADS,
        "n_inner": D_MLP,
    }
    options = {"activation_function": "gelu", "tie_word_embeddings": False}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=VOCAB, **sizes, **options, **ends))
    state = {"wte.weight": WEIGHTS["tok_emb.weight"], "wpe.weight": WEIGHTS["pos_emb"][0]}
    names = {"ln_1": ["ln1"], "ln_2": ["ln2"], "mlp.c_fc": ["mlp.0"], "mlp.c_proj": ["mlp.2"]}
    names |= {"attn.c_attn": ["attn.query", "attn.key", "attn.value"], "attn.c_proj": ["attn.proj"]}
    for end in ("weight", "bias"):
        state[f"ln_f.{end}"] = WEIGHTS[f"ln_f.{end}"]
        for i in range(LAYERS):
            for theirs, ours in names.items():
                parts = [WEIGHTS[f"blocks.{i}.{name}.{end}"] for name in ours]
                state[f"h.{i}.{theirs}.{end}"] = torch.cat(parts).t()
    model.transformer.load_state_dict(state)
    model.lm_head.weight.data = WEIGHTS["head.weight"].clone()
    return mwi.wrap(model.eval(), sites=GPT2_SITES)


FAMILIES = {
    "hooked": _hooked,
    "bridge": _bridge_without_card,
    "loaded bridge": lambda folder: _loaded(folder, mwi.load_bridge),
    "root": _root,
    "plain": _plain,
    "gpt2": _gpt2,
}


def n_hooks(model):
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "fwd_hooks", "bwd_hooks")
    points = [point for point in model.hook_dict.values() if isinstance(point, nn.Module)]
    return sum(len(vars(m).get(kind, ())) for m in [*model.modules(), *points] for kind in kinds)


def exported(model, **card):
    """One of the trainer's GPTs, as `mwi.load` would give it."""
    from mwi.models import builders
    from mwi.models.checkpoint import Checkpoint

    return builders.hooked_transformer(Checkpoint(card, model.cfg, model.export()), "cpu")
