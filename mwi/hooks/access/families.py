"""A short record for each architecture, which names a layer's parts among its own submodules.

The sites and the engine's wiring both follow from the record, so a new family is one entry in
`HUGGING_FACE` and one row of the conformance suite.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from mwi.hooks.access.sites import MLP_SUM


@dataclass(frozen=True)
class Family:
    """Each text is a path from one layer, as `wrap` takes it. The defaults are Llama's."""

    layers: str = "layers"
    """This and `final_norm` are paths from the base model."""
    final_norm: str | None = "norm"
    before_attention: str | None = "input_layernorm"
    attention: str = "self_attn"
    q: str = "self_attn.q_proj"
    k: str = "self_attn.k_proj"
    v: str = "self_attn.v_proj"
    o: str = "self_attn.o_proj"
    after_attention: str | None = None
    """A norm on what attention writes, before that joins the stream."""
    before_mlp: str | None = "post_attention_layernorm"
    mlp: str | None = "mlp"
    pre: str | None = "mlp.gate_proj"
    """Without it, the MLP is one node that has no neurons, as in a mixture of experts."""
    pre_linear: str | None = "mlp.up_proj"
    activation: str | None = "mlp.act_fn"
    down: str | None = "mlp.down_proj"
    after_mlp: str | None = None
    parallel: bool = False
    """Whether the MLP reads the stream beside attention, and not after it."""
    sums: bool = True
    """Whether the stream is a sum of what was written. It is not where a norm acts on it."""
    fused: bool = False
    """Whether the fused pass knows its attention."""

    def sites(self) -> dict[str, str]:
        """Where each site is in a layer."""
        found = {
            "resid_pre": ":input",
            **{"q": self.q, "k": self.k, "v": self.v, "z": _input(self.o)},
            **{site: f"{self.attention}:{site}" for site in ("attn_scores", "pattern")},
            "attn_out": self.after_attention or self.o,
            "mlp_in": _input(self.mlp or self.pre),
            **{"mlp_pre": self.pre, "mlp_pre_linear": self.pre_linear},
            "mlp_post": _input(self.down),
            "mlp_out": self.after_mlp or self.down or self.mlp,
            "resid_post": "",
        }
        if self.sums and not self.parallel:
            found["resid_mid"] = _input(self.before_mlp or self.mlp)
        if self.after_mlp:
            found[MLP_SUM] = self.mlp
        return {site: path for site, path in found.items() if path is not None}


def _input(path: str | None) -> str | None:
    return path and f"{path}:input"


def _thirds(path: str, option: str = "") -> dict[str, Any]:
    return {part: f"{path}:{i}/3{option}" for i, part in enumerate("qkv")}


_LLAMA = Family(fused=True)
_GEMMA2 = replace(
    _LLAMA,
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_EXPERTS = replace(_LLAMA, pre=None, pre_linear=None, activation=None, down=None)
_ENCODER = Family(
    final_norm=None, before_attention=None, before_mlp=None, mlp=None, pre_linear=None, sums=False
)
_BERT = replace(
    _ENCODER,
    layers="encoder.layer",
    attention="attention.self",
    q="attention.self.query",
    k="attention.self.key",
    v="attention.self.value",
    o="attention.output.dense",
    pre="intermediate.dense",
    down="output.dense",
)
HUGGING_FACE = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3_text"), _GEMMA2),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe"), _EXPERTS),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "gpt2": Family(
        layers="h",
        final_norm="ln_f",
        before_attention="ln_1",
        attention="attn",
        **_thirds("attn.c_attn"),
        o="attn.c_proj",
        before_mlp="ln_2",
        pre="mlp.c_fc",
        pre_linear=None,
        activation="mlp.act",
        down="mlp.c_proj",
        fused=True,
    ),
    "gpt_neox": Family(
        final_norm="final_layer_norm",
        attention="attention",
        **_thirds("attention.query_key_value", ":in_heads"),
        o="attention.dense",
        pre="mlp.dense_h_to_4h",
        pre_linear=None,
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        fused=True,
    ),
    "opt": Family(
        layers="decoder.layers",
        final_norm="decoder.final_layer_norm",
        before_attention="self_attn_layer_norm",
        o="self_attn.out_proj",
        before_mlp="final_layer_norm:flat",
        mlp=None,
        pre="fc1:flat",
        pre_linear=None,
        activation="activation_fn",
        down="fc2:flat",
        fused=True,
    ),
    "phi3": Family(
        **_thirds("self_attn.qkv_proj"),
        pre="mlp.gate_up_proj:0/2",
        pre_linear="mlp.gate_up_proj:1/2",
        activation="mlp.activation_fn",
        fused=True,
    ),
    "olmo2": replace(_GEMMA2, before_attention=None, before_mlp=None, fused=False),
    "distilbert": replace(
        _ENCODER,
        layers="transformer.layer",
        attention="attention",
        q="attention.q_lin",
        k="attention.k_lin",
        v="attention.v_lin",
        o="attention.out_lin",
        pre="ffn.lin1",
        down="ffn.lin2",
    ),
}
"""By `config.model_type`."""

BRIDGE = Family(
    layers="blocks",
    final_norm="ln_final",
    before_attention="ln1",
    attention="attn",
    q="attn.q",
    k="attn.k",
    v="attn.v",
    o="attn.o",
    after_attention="ln1_post",
    before_mlp="ln2",
    pre="mlp.gate",
    pre_linear="mlp.in",
    activation=None,
    down="mlp.out",
    after_mlp="ln2_post",
)
"""TransformerLens gives every architecture these names, and leaves out the parts that it lacks."""


def of_hugging_face(module: nn.Module) -> tuple[str, Any, Family] | None:
    """The path of the base model in `module`, that model, and its family as it is configured."""
    for path, base in module.named_modules():
        config: Any = vars(base).get("config")
        family = HUGGING_FACE.get(getattr(config, "model_type", ""))
        if family and family.layers.partition(".")[0] in base._modules:
            parallel = getattr(config, "use_parallel_residual", False)
            sums = family.sums and getattr(config, "do_layer_norm_before", True)
            return path, base, replace(family, parallel=parallel, sums=sums)
    return None


def usual_sites(module: nn.Module) -> dict[str, str]:
    if (found := of_hugging_face(module)) is None:
        raise ValueError(
            f"the sites of a {type(module).__name__} are not known; name them with sites=. They "
            f"are known for Hugging Face models of the types {', '.join(HUGGING_FACE)}"
        )
    base, _, family = found
    layer = f"{base}.{family.layers}.{{layer}}".lstrip(".")
    return {
        site: f"{layer}.{path}" if path.partition(":")[0] else layer + path
        for site, path in family.sites().items()
    }
