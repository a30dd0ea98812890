"""Where the sites are in the usual Hugging Face models, so that `wrap` needs to be told none."""

from __future__ import annotations

from typing import Any

from torch import nn

_STREAM = {"resid_pre": ":input", "resid_post": ""}
_GPT2 = {
    **{part: f".attn.c_attn:{i}/3" for i, part in enumerate("qkv")},
    "z": ".attn.c_proj:input",
    "attn_out": ".attn",
    "resid_mid": ".ln_2:input",
    "mlp_pre": ".mlp.c_fc",
    "mlp_post": ".mlp.c_proj:input",
    "mlp_out": ".mlp",
}
_PROJECTIONS = {part: f".self_attn.{part}_proj" for part in "qkv"}
_LLAMA = _PROJECTIONS | {
    "z": ".self_attn.o_proj:input",
    "attn_out": ".self_attn",
    "resid_mid": ".post_attention_layernorm:input",
    "mlp_pre": ".mlp.gate_proj",
    "mlp_pre_linear": ".mlp.up_proj",
    "mlp_post": ".mlp.down_proj:input",
    "mlp_out": ".mlp",
}
# These normalise what attention and the MLP write, before it is added to the stream.
_GEMMA2 = _LLAMA | {
    "attn_out": ".post_attention_layernorm",
    "resid_mid": ".pre_feedforward_layernorm:input",
    "mlp_out": ".post_feedforward_layernorm",
}
_NEOX = {
    **{part: f".attention.query_key_value:{i}/3:in_heads" for i, part in enumerate("qkv")},
    "z": ".attention.dense:input",
    "attn_out": ".attention",
    "resid_mid": ".post_attention_layernorm:input",
    "mlp_pre": ".mlp.dense_h_to_4h",
    "mlp_post": ".mlp.dense_4h_to_h:input",
    "mlp_out": ".mlp",
}
_OPT = _PROJECTIONS | {
    "z": ".self_attn.out_proj:input",
    "attn_out": ".self_attn",
    "resid_mid": ".final_layer_norm:input:flat",
    "mlp_pre": ".fc1:flat",
    "mlp_post": ".fc2:input:flat",
    "mlp_out": ".fc2:flat",
}
_BERT = {
    **{name[0]: f".attention.self.{name}" for name in ("query", "key", "value")},
    "z": ".attention.output.dense:input",
    "attn_out": ".attention.output.dense",
    "mlp_pre": ".intermediate.dense",
    "mlp_post": ".output.dense:input",
    "mlp_out": ".output.dense",
}
_DISTILBERT = {
    **{part: f".attention.{part}_lin" for part in "qkv"},
    "z": ".attention.out_lin:input",
    "attn_out": ".attention.out_lin",
    "mlp_pre": ".ffn.lin1",
    "mlp_post": ".ffn.lin2:input",
    "mlp_out": ".ffn.lin2",
}
_FAMILIES = {
    "gpt2": ("h", _GPT2),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), ("layers", _LLAMA)),
    **dict.fromkeys(("gemma2", "gemma3_text"), ("layers", _GEMMA2)),
    "gpt_neox": ("layers", _NEOX),
    "opt": ("decoder.layers", _OPT),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), ("encoder.layer", _BERT)),
    "distilbert": ("transformer.layer", _DISTILBERT),
}
"""By `config.model_type`: the path of the layers in the base model, and of the sites in a layer."""


def usual_sites(module: nn.Module) -> dict[str, str]:
    config: Any = getattr(module, "config", None)
    if (kind := getattr(config, "model_type", None)) not in _FAMILIES:
        raise ValueError(
            f"the sites of a {type(module).__name__} are not known; name them with sites=. They "
            f"are known for Hugging Face models of the types {', '.join(_FAMILIES)}"
        )
    layers, paths = _FAMILIES[kind]
    base = next(name for name, child in module.named_modules() if child is module.base_model)
    block, paths = f"{base}.{layers}.{{layer}}".lstrip("."), _STREAM | paths
    side_by_side = kind == "gpt_neox" and config.use_parallel_residual
    if side_by_side or not getattr(config, "do_layer_norm_before", True):
        del paths["resid_mid"]  # there is no stream between attention and the MLP
    return {site: block + path for site, path in paths.items()}
