"""What the fused pass needs of a model: its weights under one set of names, and its arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi.models import builders
from mwi.models.config import EPS, Config

Angles = Callable[[int], tuple[Float[Tensor, "pos rotated"], Float[Tensor, "pos rotated"]]]
"""From a number of positions to the cosines and sines of a rotary embedding."""
_NORMS = ("LayerNorm", "LayerNormPre", "RMSNorm", "RMSNormPre")
_REQUIRED = {
    "attention_dir": "causal",
    "n_devices": 1,
    "use_local_attn": False,
    "use_qk_norm": False,
    "use_normalization_before_and_after": False,
    "ungroup_grouped_query_attention": False,
    "use_dynamic_ntk_rope": False,
    "clip_qkv": None,
    "attn_scores_soft_cap": -1.0,
    "output_logits_soft_cap": -1.0,
}


class Design(NamedTuple):
    weights: Mapping[str, Tensor]
    """Under a HookedTransformer's names. A bias or a gain that is missing does nothing."""
    rms: bool
    eps: float
    attention_scales: Sequence[float]
    """One for each layer."""
    activation: Callable[[Tensor], Tensor]
    """It may write over its argument."""
    angles: Angles | None = None
    adjacent_pairs: bool = False
    parallel: bool = False
    """Whether a layer's MLP reads the stream beside its attention, and not after it."""

    @property
    def attn_only(self) -> bool:
        return "blocks.0.mlp.W_in" not in self.weights

    def normalise(self, name: str, x: Tensor) -> Tensor:
        gain, bias = (self.weights.get(f"{name}.{part}") for part in "wb")
        if not self.rms:
            return F.layer_norm(x, x.shape[-1:], gain, bias, self.eps)
        if x.requires_grad:
            return F.rms_norm(x, x.shape[-1:], gain, self.eps)
        # On a CPU, F.rms_norm makes several more passes over `x` than this.
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        x = x * length.square_().div_(x.shape[-1]).add_(self.eps).rsqrt_()
        return x if gain is None else x.mul_(gain)

    def to_logits(self, written: Float[Tensor, " d"]) -> Float[Tensor, " vocab"]:
        """What a vector in the stream adds directly to each logit, before the last norm's scale."""
        written = written.to(unembed := self.weights["unembed.W_U"])
        written = written if self.rms else written - written.mean()
        return written * self.weights.get("ln_final.w", 1) @ unembed

    def slope_before(self, name: str, x: Tensor, slope: Tensor) -> Tensor:
        """From a gradient after the norm `name` to that at its input `x`, which may broadcast."""
        if (gain := self.weights.get(f"{name}.w")) is not None:
            slope = slope * gain
        if not self.rms:
            x, slope = x - x.mean(-1, keepdim=True), slope - slope.mean(-1, keepdim=True)
        scale = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        along = torch.linalg.vecdot(slope, x)[..., None] * scale**3 / x.shape[-1]
        return (slope * scale).addcmul_(x, along, value=-1)


def required_design(model: Any, purpose: str) -> Design:
    """In float32 or better. Unlike `design_of`, it takes a model with any sites."""
    model = builders.uncompiled(model)
    inner = getattr(model, "module", None) or getattr(model, "original_model", model)
    design = design_of(model) or _of_hugging_face(inner)
    if design is None and builders.is_a(model, "TransformerBridge"):
        with suppress(ValueError, AttributeError):
            design = _of_config(
                model, Config(**{f.name: getattr(model.cfg, f.name) for f in fields(Config)})
            )
    if design is None:
        raise ValueError(
            f"{purpose} needs the weights of a known architecture, and {described(model)} is not "
            "one. Those known are pre-norm HookedTransformers, and Hugging Face's GPT-2, GPT-NeoX, "
            "Llama, Mistral and Qwen2"
        )
    dtype = torch.promote_types(design.weights["embed.W_E"].dtype, torch.float32)
    return design._replace(
        weights={name: w.detach().to(dtype) for name, w in design.weights.items()}
    )


def described(model: Any) -> str:
    """Its class and, for a HookedTransformer, the settings that are unusual."""
    inner = getattr(model, "module", None) or getattr(model, "original_model", model)
    settings = vars(model.cfg) if builders.is_a(model, "HookedTransformer") else {}
    odd = [
        f"{key}={settings[key]}"
        for key, value in _REQUIRED.items()
        if settings.get(key, value) != value
    ]
    return f"this {type(inner).__name__}" + (f" with {', '.join(odd)}" if odd else "")


def design_of(model: Any) -> Design | None:
    """None for an architecture that the fused pass does not know."""
    model = builders.uncompiled(model)
    if builders.is_a(model, "HookedTransformer"):
        return _of_hooked_transformer(model)
    if getattr(model, "_has_usual_sites", False):
        return _of_hugging_face(model.module)
    return None if (cfg := builders.config_of(model)) is None else _of_config(model, cfg)


def _of_hugging_face(module: Any) -> Design | None:
    with suppress(AttributeError):  # a Bridge may have taken the module apart
        if type(module).__name__ == "GPT2LMHeadModel":
            return _of_gpt2(module)
        if type(module).__name__ == "GPTNeoXForCausalLM":
            return _of_gpt_neox(module)
        if type(module).__name__ in ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM"):
            return _of_llama(module)
    return None


def _of_config(model: Any, cfg: Config) -> Design | None:
    if (weights := builders.weights_of(model, cfg)) is None:
        return None
    rms, scales = cfg.normalization_type == "RMSPre", [cfg.d_head**-0.5] * cfg.n_layers
    return Design(weights, rms, EPS, scales, _quickest(cfg.act_fn, F.gelu))


def _of_hooked_transformer(model: Any) -> Design | None:
    cfg, norms = model.cfg, [getattr(model, "ln_final", None), *(b.ln1 for b in model.blocks)]
    plain = (
        all(getattr(cfg, key, value) == value for key, value in _REQUIRED.items())
        and cfg.positional_embedding_type in ("standard", "rotary")
        and all(type(norm).__name__ in _NORMS for norm in norms)
        and (
            cfg.attn_only or all(type(b.mlp).__name__ in ("MLP", "GatedMLP") for b in model.blocks)
        )
    )
    if not plain:
        return None
    first = model.blocks[0]
    # Keys and values that heads share have names that start with an underscore.
    weights = {name.replace("._", "."): weight for name, weight in model.named_parameters()}

    def angles(n_pos: int) -> tuple[Tensor, Tensor]:
        return first.attn.rotary_cos[:n_pos], first.attn.rotary_sin[:n_pos]

    return Design(
        weights,
        type(first.ln1).__name__.startswith("RMS"),
        cfg.eps,
        [1 / float(block.attn.attn_scale) for block in model.blocks],
        F.relu if cfg.attn_only else _quickest(cfg.act_fn, first.mlp.act_fn),
        angles if cfg.positional_embedding_type == "rotary" else None,
        cfg.rotary_adjacent_pairs,
        cfg.parallel_attn_mlp and not cfg.attn_only,
    )


def _of_gpt2(module: Any) -> Design:
    body, n_heads = module.transformer, module.config.n_head
    weights = {
        "embed.W_E": body.wte.weight,
        "pos_embed.W_pos": body.wpe.weight,
        "ln_final.w": body.ln_f.weight,
        "ln_final.b": body.ln_f.bias,
        "unembed.W_U": module.lm_head.weight.T,
    }
    for layer, block in enumerate(body.h):
        attn, mlp = block.attn, block.mlp
        qkv = attn.c_attn.weight.unflatten(1, (3, n_heads, -1)).permute(1, 2, 0, 3)
        own = {
            **{f"attn.W_{part}": weight for part, weight in zip("QKV", qkv, strict=True)},
            **{f"attn.b_{p}": b for p, b in zip("QKV", attn.c_attn.bias.chunk(3), strict=True)},
            "attn.W_O": attn.c_proj.weight.unflatten(0, (n_heads, -1)),
            "attn.b_O": attn.c_proj.bias,
            **{"mlp.W_in": mlp.c_fc.weight, "mlp.b_in": mlp.c_fc.bias},
            **{"mlp.W_out": mlp.c_proj.weight, "mlp.b_out": mlp.c_proj.bias},
            **{"ln1.w": block.ln_1.weight, "ln1.b": block.ln_1.bias},
            **{"ln2.w": block.ln_2.weight, "ln2.b": block.ln_2.bias},
        }
        weights |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}
    scales = [(module.config.n_embd / n_heads) ** -0.5] * len(body.h)
    return Design(
        weights,
        False,
        body.ln_f.eps,
        scales,
        _quickest(module.config.activation_function, body.h[0].mlp.act),
    )


def _of_llama(module: Any) -> Design:
    body = module.model
    first = body.layers[0]
    d_head = first.self_attn.head_dim
    weights = {
        "embed.W_E": body.embed_tokens.weight,
        "ln_final.w": body.norm.weight,
        "unembed.W_U": module.lm_head.weight.T,
    }
    for layer, block in enumerate(body.layers):
        attn, mlp = block.self_attn, block.mlp
        own = {
            "attn.W_O": attn.o_proj.weight.T.unflatten(0, (-1, d_head)),
            "mlp.W_gate": mlp.gate_proj.weight.T,
            "mlp.W_in": mlp.up_proj.weight.T,
            "mlp.W_out": mlp.down_proj.weight.T,
            "ln1.w": block.input_layernorm.weight,
            "ln2.w": block.post_attention_layernorm.weight,
        }
        for part, linear in zip("QKV", (attn.q_proj, attn.k_proj, attn.v_proj), strict=True):
            own[f"attn.W_{part}"] = linear.weight.unflatten(0, (-1, d_head)).mT
            if linear.bias is not None:
                own[f"attn.b_{part}"] = linear.bias
        weights |= {f"blocks.{layer}.{name}": weight for name, weight in own.items()}

    scales = [d_head**-0.5] * len(body.layers)
    return Design(
        weights,
        True,
        module.config.rms_norm_eps,
        scales,
        _quickest(module.config.hidden_act, first.mlp.act_fn),
        _rotary(body),
    )


def _of_gpt_neox(module: Any) -> Design:
    body, cfg = module.gpt_neox, module.config
    weights = {
        "embed.W_E": body.embed_in.weight,
        "ln_final.w": body.final_layer_norm.weight,
        "ln_final.b": body.final_layer_norm.bias,
        "unembed.W_U": module.get_output_embeddings().weight.T,
    }
    d_head = cfg.hidden_size // cfg.num_attention_heads
    for layer, block in enumerate(body.layers):
        attn, mlp = block.attention, block.mlp
        own = {
            "attn.W_O": attn.dense.weight.T.unflatten(0, (-1, d_head)),
            "attn.b_O": attn.dense.bias,
            **{"mlp.W_in": mlp.dense_h_to_4h.weight.T, "mlp.b_in": mlp.dense_h_to_4h.bias},
            **{"mlp.W_out": mlp.dense_4h_to_h.weight.T, "mlp.b_out": mlp.dense_4h_to_h.bias},
        }
        for name, norm in {
            "ln1": block.input_layernorm,
            "ln2": block.post_attention_layernorm,
        }.items():
            own |= {f"{name}.w": norm.weight, f"{name}.b": norm.bias}
        fused = attn.query_key_value  # each head's query, key and value lie together
        for index, part in enumerate("QKV"):
            own[f"attn.W_{part}"] = fused.weight.unflatten(0, (-1, 3, d_head))[:, index].mT
            if fused.bias is not None:
                own[f"attn.b_{part}"] = fused.bias.unflatten(0, (-1, 3, d_head))[:, index]
        weights |= {f"blocks.{layer}.{name}": w for name, w in own.items() if w is not None}
    activation = _quickest(cfg.hidden_act, body.layers[0].mlp.act)
    scales, parallel = [d_head**-0.5] * len(body.layers), cfg.use_parallel_residual
    return Design(
        weights, False, cfg.layer_norm_eps, scales, activation, _rotary(body), parallel=parallel
    )


def _rotary(body: Any) -> Angles:
    def angles(n_pos: int) -> tuple[Tensor, Tensor]:
        like = next(body.parameters())
        cos, sin = body.rotary_emb(like, torch.arange(n_pos, device=like.device)[None])
        return cos[0], sin[0]

    return angles


def _quickest(name: str, own: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Models take more passes over the widest tensor, and more copies of it, than these need."""
    if name == "relu2":
        return lambda x: x.relu().square() if x.requires_grad else x.relu_().mul_(x)
    if name == "silu":
        return partial(F.silu, inplace=True)
    if name == "gelu_new":
        return partial(F.gelu, approximate="tanh")
    return getattr(own, "forward", own)  # a call of the module would run its hooks
