"""Small models of every family and in every form, and what plain torch hooks say of them.

A new family is one row of `ROWS`. Norms' gains and all biases are moved from their first values,
and every window is shorter than the prompts.
"""

import contextlib
import copy
import warnings
from importlib import import_module
from typing import NamedTuple

import pytest
import torch
import transformers

import mwi
from tests import families

VOCAB, D, HEADS, D_MLP = 30, 32, 4, 24


class Row(NamedTuple):
    """How to make a model, and the paths of a layer's parts. The defaults are Llama's."""

    options: dict
    hooked: tuple | None = None
    """TransformerLens's converter for it, and its settings there."""
    layers: str = "model.layers"
    norms: tuple = ("input_layernorm", "post_attention_layernorm")
    after: tuple = (None, None)
    qkv: tuple = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    o: str = "self_attn.o_proj"
    mlp: tuple = ("mlp", "mlp")
    """The module that takes the MLP's input, and the one that gives its output."""
    down: str | None = "mlp.down_proj"


_GATED = {"intermediate_size": D_MLP, "num_key_value_heads": 2, "head_dim": 8}
_WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_ROTARY = {"positional_embedding_type": "rotary", "rotary_dim": 8, "rotary_base": 10_000}
_LLAMA = _ROTARY | {"normalization_type": "RMS", "eps": 1e-6, "final_rms": True}
_LLAMA |= {"gated_mlp": True, "act_fn": "silu", "n_key_value_heads": 2}
_LOCAL = {"use_local_attn": True, "window_size": 3, "attn_types": ["local", "global"]}
_GEMMA = _LLAMA | {"act_fn": "gelu_pytorch_tanh"}
_GEMMA2 = _GEMMA | _LOCAL | {"use_normalization_before_and_after": True, "attn_scale": 5**0.5}
_BOTH_SIDES = {
    "norms": ("input_layernorm", "pre_feedforward_layernorm"),
    "after": ("post_attention_layernorm", "post_feedforward_layernorm"),
}
_CAPS = {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 6.0}
ROWS = {
    "gpt2": Row(
        {"n_inner": D_MLP},
        ("gpt2", {"act_fn": "gelu_new"}),
        layers="transformer.h",
        norms=("ln_1", "ln_2"),
        qkv=("attn.c_attn",) * 3,
        o="attn.c_proj",
        down="mlp.c_proj",
    ),
    "gpt_neox": Row(
        {"intermediate_size": D_MLP},
        ("neox", _ROTARY | {"rotary_dim": 2, "parallel_attn_mlp": True}),
        layers="gpt_neox.layers",
        qkv=("attention.query_key_value",) * 3,
        o="attention.dense",
        down="mlp.dense_4h_to_h",
    ),
    "opt": Row(
        {"ffn_dim": D_MLP, "init_std": 0.2},
        ("opt", {"act_fn": "relu"}),
        layers="model.decoder.layers",
        norms=("self_attn_layer_norm", "final_layer_norm"),
        o="self_attn.out_proj",
        mlp=("fc1", "fc2"),
        down="fc2",
    ),
    "llama": Row(_GATED, ("llama", _LLAMA)),
    "mistral": Row(
        _GATED | {"sliding_window": 3}, ("mistral", _LLAMA | _LOCAL | {"attn_types": ["local"] * 2})
    ),
    "qwen2": Row(_GATED, ("qwen2", _LLAMA)),
    "qwen3": Row(_GATED, ("qwen3", _LLAMA | {"use_qk_norm": True})),
    "gemma": Row(_GATED, ("gemma", _GEMMA)),
    "gemma2": Row(
        _GATED | _WINDOW | _CAPS | {"query_pre_attn_scalar": 5, "attn_implementation": "eager"},
        ("gemma", _GEMMA2 | {"attn_scores_soft_cap": 4.0, "output_logits_soft_cap": 6.0}),
        **_BOTH_SIDES,
    ),
    "gemma3_text": Row(
        _GATED | _WINDOW | {"query_pre_attn_scalar": 5},
        (
            "gemma",
            _GEMMA2 | {"use_qk_norm": True, "rotary_base": 10**6, "rotary_base_local": 10**4},
        ),
        **_BOTH_SIDES,
    ),
    "phi3": Row(_GATED, ("phi3", _LLAMA | {"eps": 1e-5}), qkv=("self_attn.qkv_proj",) * 3),
    "olmo2": Row(
        {"intermediate_size": D_MLP},
        (
            "olmo2",
            _LLAMA
            | {"eps": 1e-5, "n_key_value_heads": None, "original_architecture": "Olmo2ForCausalLM"},
        ),
        norms=(None, None),
        after=_BOTH_SIDES["after"],
    ),
    "mixtral": Row(
        _GATED | {"num_local_experts": 4},
        (
            "mixtral",
            _LLAMA
            | {"eps": 1e-5, "rotary_base": 10**6, "num_experts": 4, "experts_per_token": 2}
            | {"norm_topk_prob": True},
        ),
        down=None,
    ),
    "qwen3_moe": Row(
        _GATED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, down=None
    ),
}
FORMS = ("wrapped", "LoRA", "bfloat16", "Bridge", "HookedTransformer")


def built(family, **options):
    sizes = {"vocab_size": VOCAB, "hidden_size": D, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": HEADS, "max_position_embeddings": 32, "initializer_range": 0.2}
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    options = ROWS[family].options | options
    config = transformers.AutoConfig.for_model(family, **sizes, **ends, **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config).eval()
        for weight in module.parameters():
            weight.data += torch.randn_like(weight) / 5 * (weight.ndim == 1)
    return module


def in_form(family, form):
    """The model to test, and an oracle on a Hugging Face model that computes the same."""
    module, row = built(family), ROWS[family]
    if form.startswith("LoRA"):
        from peft import LoraConfig, get_peft_model

        linear = (torch.nn.Linear, transformers.Conv1D)
        names = [n for n, m in module.named_modules() if isinstance(m, linear) and row.layers in n]
        with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
            torch.manual_seed(0)
            lora = LoraConfig(r=2, init_lora_weights=False, target_modules=names, lora_dropout=0.5)
            adapted = get_peft_model(module, lora).eval()
        adapted(torch.tensor([[1]]), output_hidden_states=True)  # which leaves hooks on it
        return mwi.wrap(adapted), Oracle(copy.deepcopy(adapted).merge_and_unload().eval(), row)
    if form.endswith("bfloat16"):
        module = module.to(torch.bfloat16)
    oracle = Oracle(copy.deepcopy(module).float(), row)
    if form.startswith("Bridge"):
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        options = {"hf_config": module.config, "dtype": module.dtype}
        return build_bridge_from_module(module, type(module).__name__, **options), oracle
    if form.startswith("HookedTransformer"):
        if row.hooked is None:
            pytest.skip("TransformerLens has no HookedTransformer of this family")
        name, settings = row.hooked
        sizes = {"n_layers": 2, "d_mlp": D_MLP, "d_vocab": VOCAB, "n_ctx": 32}
        model = families.hooked_transformer(**sizes | settings, dtype=module.dtype)
        converters = import_module("transformer_lens.pretrained.weight_conversions")
        state = getattr(converters, f"convert_{name}_weights")(module, model.cfg)
        for weight in model.parameters():
            weight.data.zero_()
        model.load_state_dict(state, strict=False)
        return model, oracle
    return mwi.wrap(module), oracle


class Oracle:
    def __init__(self, module, row):
        self.module, self.row, config = module.requires_grad_(False), row, module.config
        self.n_heads = config.num_attention_heads
        self.n_shared = getattr(config, "num_key_value_heads", None) or self.n_heads
        self.parallel = getattr(config, "use_parallel_residual", False)

    def part(self, layer, path=""):
        return self.module.get_submodule(f"{self.row.layers}.{layer}.{path}".rstrip("."))

    def run(self, tokens, *hooks):
        """Each hook is a module, "in" or "out", and a function that may return a new tensor."""

        def through(function, value):
            acts = value[0] if isinstance(value, tuple) else value
            new = function(acts.reshape(*tokens.shape, -1))
            new = acts if new is None else new.reshape(acts.shape)
            return (new, *value[1:]) if isinstance(value, tuple) else new

        with contextlib.ExitStack() as stack:
            for module, side, f in hooks:
                if side == "in":
                    handle = module.register_forward_pre_hook(lambda _, x, f=f: through(f, x))
                else:
                    handle = module.register_forward_hook(lambda _, x, y, f=f: through(f, y))
                stack.enter_context(handle)
            return self.module(tokens).logits

    def read(self, tokens, module, side, *hooks):
        seen = []
        self.run(tokens, *hooks, (module, side, seen.append))
        return seen[0]

    def at(self, site, layer):
        row = self.row
        path, side = {
            "resid_pre": ("", "in"),
            "z": (row.o, "in"),
            "attn_out": (row.after[0] or row.o, "out"),
            "mlp_in": (row.mlp[0], "in"),
            "mlp_post": (row.down, "in"),
            "mlp_out": (row.after[1] or row.mlp[1], "out"),
            "resid_post": ("", "out"),
        }[site]
        return self.part(layer, path), side

    def acts(self, tokens, site, layer):
        return self.read(tokens, *self.at(site, layer))

    def patterns(self, tokens):
        eager = copy.deepcopy(self.module)
        eager.set_attn_implementation("eager")
        return torch.stack(eager(tokens, output_attentions=True).attentions).transpose(2, 3)

    def columns(self, part, head, width):
        """Of a projection's output, those of one head's query, key or value."""
        counts, fused = (self.n_heads, self.n_shared, self.n_shared), len({*self.row.qkv}) == 1
        size = width // (sum(counts) if fused else counts[part])
        index = head * counts[part] // self.n_heads
        if "query_key_value" in self.row.qkv[0]:
            index = 3 * head + part
        elif fused:
            index += sum(counts[:part])
        return slice(index * size, (index + 1) * size)

    def of_head(self, z, head):
        return (torch.arange(z.shape[-1]) * self.n_heads // z.shape[-1]) == head

    def written(self, tokens, writer):
        if writer == "input":
            return self.acts(tokens, "resid_pre", 0)
        layer, _, head = writer[1:].partition(".h")
        if not head:
            return self.acts(tokens, "mlp_out", layer)
        z, o = self.acts(tokens, "z", layer), self.part(layer, self.row.o)
        own = o(z * self.of_head(z, int(head))) - o(0 * z)
        return own * self.acts(tokens, "attn_out", layer) / o(z)  # what any norm multiplies by

    def cut(self, clean, corrupt, edge, share=1.0):
        """The logits with one edge moved that share of the way to what it carries on `corrupt`."""
        writer, reader = edge.split("->")
        gap = share * (self.written(corrupt, writer) - self.written(clean, writer))
        if reader == "logits":
            last = self.module.config.num_hidden_layers - 1
            return self.run(clean, (self.part(last), "out", lambda x: x + gap))
        layer, _, rest = reader[1:].partition(".h")
        path = self.row.norms[not rest]
        norm, x = (
            self.part(layer, path) if path else torch.clone,
            self.acts(clean, "resid_pre", layer),
        )
        if not rest:
            new = norm(x + gap + (0 if self.parallel else self.acts(clean, "attn_out", layer)))
            return self.run(clean, (*self.at("mlp_in", layer), lambda _: new))
        head, part = int(rest[:-3]), "qkv".index(rest[-2])
        new = (projection := self.part(layer, self.row.qkv[part]))(norm(x + gap))
        own = torch.zeros(new.shape[-1], dtype=torch.bool)
        own[self.columns(part, head, len(own))] = True
        hook = (projection, "out", lambda old: new.where(own, old))
        if self.n_shared == self.n_heads:
            return self.run(clean, hook)
        z = self.read(clean, *self.at("z", layer), hook)  # the other heads of its group are spared
        return self.run(
            clean, (*self.at("z", layer), lambda old: z.where(self.of_head(z, head), old))
        )
