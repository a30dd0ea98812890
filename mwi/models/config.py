"""A GPT's shape, under the names that `HookedTransformerConfig` uses."""

from __future__ import annotations

from dataclasses import dataclass

EPS = 1e-5
NORMS = ("LN", "LNPre", "RMSPre")
ACTIVATIONS = ("relu2", "gelu", "gelu_new", "relu", "silu")


@dataclass(frozen=True)
class Config:
    n_layers: int
    n_heads: int
    d_model: int
    d_mlp: int
    """0 for a model of attention alone."""
    d_vocab: int
    n_ctx: int
    act_fn: str
    normalization_type: str

    def __post_init__(self) -> None:
        sizes = (self.n_layers, self.n_heads, self.d_model, self.d_vocab, self.n_ctx)
        if not all(isinstance(size, int) and size > 0 for size in (*sizes, self.d_mlp or 1)):
            raise ValueError(f"every size must be a whole number, 1 or more: {self}")
        if self.d_model % self.n_heads:
            raise ValueError(f"d_model {self.d_model} is no multiple of n_heads {self.n_heads}")
        if self.act_fn not in ACTIVATIONS or self.normalization_type not in NORMS:
            raise ValueError(f"unknown activation or normalisation: {self}")

    @property
    def d_head(self) -> int:
        return self.d_model // self.n_heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every parameter of the HookedTransformer."""
        d, heads, d_head = self.d_model, self.n_heads, self.d_head
        shapes: dict[str, tuple[int, ...]] = {
            "embed.W_E": (self.d_vocab, d),
            "pos_embed.W_pos": (self.n_ctx, d),
            "unembed.W_U": (d, self.d_vocab),
            "unembed.b_U": (self.d_vocab,),
        }
        block: dict[str, tuple[int, ...]] = {
            **{f"attn.W_{part}": (heads, d, d_head) for part in "QKV"},
            **{f"attn.b_{part}": (heads, d_head) for part in "QKV"},
            "attn.W_O": (heads, d_head, d),
            "attn.b_O": (d,),
            "mlp.W_in": (d, self.d_mlp),
            "mlp.b_in": (self.d_mlp,),
            "mlp.W_out": (self.d_mlp, d),
            "mlp.b_out": (d,),
        }
        if self.normalization_type == "LN":
            shapes |= {"ln_final.w": (d,), "ln_final.b": (d,)}
            block |= {f"{norm}.{part}": (d,) for norm in ("ln1", "ln2") for part in "wb"}
        if not self.d_mlp:
            block = {name: x for name, x in block.items() if not name.startswith(("mlp", "ln2"))}
        for layer in range(self.n_layers):
            shapes |= {f"blocks.{layer}.{name}": shape for name, shape in block.items()}
        return shapes
