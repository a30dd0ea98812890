"""A GPT with a square board's eight symmetries built in, so that one game teaches eight."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn

from mwi.models import symmetry
from mwi.models.config import EPS, Config
from mwi.models.gpt import embedded, in_precision
from mwi.models.symmetry import ORDER, change_basis
from mwi.worlds.square import QUOTIENT

_N_WAVES = 6


def _normalise(x: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
    return F.rms_norm(x, x.shape[-1:], eps=EPS)


def _block(
    x: Float[Tensor, "game pos d"],
    weights: Sequence[Tensor],
    bias: Float[Tensor, " m"],
    fourier: Float[Tensor, "8 8"],
    n_heads: int,
) -> Float[Tensor, "game pos d"]:
    """One layer. `weights` holds the signs and then the plane of q, k, v, out and any MLP's two."""
    pairs = zip(weights[::2], weights[1::2], strict=True)
    matrices = [torch.block_diag(*signs, plane, plane) for signs, plane in pairs]
    qkv, (out, *mlp) = matrices[:3], matrices[3:]
    # Each head reads every component, so a symmetry leaves its pattern as it was.
    seen = _normalise(x)
    q, k, v = (
        torch.stack([seen @ w for w in qkv]).unflatten(3, (-1, n_heads)).permute(0, 1, 4, 2, 3)
    )
    z = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + z.permute(0, 2, 3, 1).flatten(2) @ out
    if not mlp:
        return x

    # The nonlinearity acts in the plain basis, where a symmetry only permutes the neurons.
    up, down = mlp
    hidden = change_basis(_normalise(x) @ up, fourier.T) + bias.repeat(ORDER)
    return x + change_basis(hidden.relu().square(), fourier) @ down


class TiedLinear(nn.Module):
    """One tied matrix for each layer, stacked so that the optimiser takes them in one call."""

    def __init__(self, n_layers: int, d_in: int, d_out: int, rng: torch.Generator | None) -> None:
        """Without `rng` the weights start at zero."""
        super().__init__()

        def start(*shape: int) -> nn.Parameter:
            if rng is None:
                return nn.Parameter(torch.zeros(n_layers, *shape))
            return nn.Parameter(torch.randn(n_layers, *shape, generator=rng) / shape[-2] ** 0.5)

        m, n = d_in // ORDER, d_out // ORDER
        self.signs, self.plane = start(4, m, n), start(2 * m, 2 * n)

    def dense(self, layer: int) -> Float[Tensor, "d_in d_out"]:
        return symmetry.to_dense(self.signs[layer], self.plane[layer])

    def set_dense(self, layer: int, matrix: Float[Tensor, "d_in d_out"]) -> None:
        self.signs[layer], self.plane[layer] = symmetry.from_dense(matrix)


class TiedGPT(nn.Module):
    """Where tokens name squares in several ways, each way has its own tables, which are summed.

    A trainer may replace `block` by a compiled one, and set the `precision` of its products.
    """

    rows: Int[Tensor, "map vocab 8"]
    waves: Float[Tensor, "pos wave"]
    fourier: Float[Tensor, "8 8"]

    def __init__(
        self, cfg: Config, images: Int[Tensor, "map 8 vocab"], rng: torch.Generator
    ) -> None:
        super().__init__()
        n, n_ctx, d, m = cfg.n_layers, cfg.n_ctx, cfg.d_model, cfg.d_model // ORDER
        if d % (ORDER * cfg.n_heads) or cfg.d_mlp % ORDER:
            raise ValueError(f"tied weights need d_head and d_mlp to be multiples of 8: {cfg}")
        self.cfg, self.block = cfg, _block
        self.precision: torch.dtype | None = None
        self.register_buffer("fourier", torch.tensor(symmetry.FOURIER), persistent=False)
        first_rows = cfg.d_vocab * torch.arange(len(images))[:, None, None]
        self.register_buffer("rows", first_rows + images[:, QUOTIENT[:, 0]].mT, persistent=False)
        self.embed = nn.Parameter(torch.randn(len(images) * cfg.d_vocab, m, generator=rng))
        self.unembed = nn.Parameter(torch.zeros_like(self.embed))

        pos = torch.arange(n_ctx)[:, None]
        slow = torch.cos(math.pi * (pos + 0.5) / n_ctx * torch.arange(_N_WAVES - 1))
        self.register_buffer("waves", torch.cat([(-1.0) ** pos, slow], dim=1), persistent=False)
        self.wave_mix = nn.Parameter(torch.randn(_N_WAVES, 2 * m, generator=rng) * 0.7)
        self.positions = nn.Parameter(torch.zeros(n_ctx, 2 * m))

        self.q, self.k, self.v = (TiedLinear(n, d, d, rng) for _ in range(3))
        self.out = TiedLinear(n, d, d, None)
        self.bias = torch.zeros(n, cfg.d_mlp // ORDER)
        if cfg.d_mlp:
            self.up = TiedLinear(n, d, cfg.d_mlp, rng)
            self.down = TiedLinear(n, cfg.d_mlp, d, None)
            self.bias = nn.Parameter(self.bias)

    def matrices(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if "." in name}

    def _per_token(self, table: Float[Tensor, "row m"]) -> Float[Tensor, "vocab d"]:
        """A token's vector, in the plain basis, lists the free vectors of its eight images."""
        return F.embedding(self.rows, table).sum(0).flatten(1)

    def _table(self, vectors: Float[Tensor, "vocab d"]) -> Float[Tensor, "row m"]:
        """The inverse of `_per_token`."""
        picks = F.one_hot(self.rows.cpu(), len(self.embed)).sum(0).flatten(0, 1).double()
        return torch.linalg.pinv(picks) @ vectors.cpu().double().reshape(len(picks), -1)

    def _per_position(self) -> Float[Tensor, "pos d"]:
        # Positions fill the first two components. The second changes sign under the symmetries
        # that swap the colours of the opening position, so it tells the model which way up it is.
        table = self.waves @ self.wave_mix + self.positions
        return F.pad(table, (0, self.cfg.d_model - table.shape[1]))

    def _unembedding(self) -> Float[Tensor, "vocab d"]:
        return self._per_token(self.unembed) * self.cfg.d_model**-0.5

    def forward(self, tokens: Int[Tensor, "game pos"]) -> Float[Tensor, "game pos vocab"]:
        x = embedded(tokens, change_basis(self._per_token(self.embed), self.fourier))
        x = self.blocks(x + self._per_position()[: tokens.shape[1]])
        return _normalise(x) @ change_basis(self._unembedding(), self.fourier).T

    def blocks(self, x: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
        with in_precision(x, self.precision):
            for bias, *weights in zip(self.bias, *self.matrices().values(), strict=True):
                x = self.block(x, weights, bias, self.fourier, self.cfg.n_heads)
        return x

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        """The weights of the equal HookedTransformer, in the plain basis."""
        h = self.cfg.n_heads
        weights = {name: torch.zeros(shape) for name, shape in self.cfg.shapes().items()}
        weights["embed.W_E"] = self._per_token(self.embed)
        weights["pos_embed.W_pos"] = symmetry.from_fourier(self._per_position())
        weights["unembed.W_U"] = self._unembedding().T
        for layer in range(self.cfg.n_layers):
            dense = [linear.dense(layer) for linear in (self.q, self.k, self.v)]
            qkv = rearrange(dense, "part d (c h) -> part h d c", h=h)
            block = {
                **{f"attn.W_{part}": w for part, w in zip("QKV", qkv, strict=True)},
                "attn.W_O": rearrange(self.out.dense(layer), "(c h) d -> h c d", h=h),
            }
            if self.cfg.d_mlp:
                block |= {
                    "mlp.W_in": self.up.dense(layer),
                    "mlp.b_in": self.bias[layer].repeat(ORDER),
                    "mlp.W_out": self.down.dense(layer),
                }
            weights |= {f"blocks.{layer}.{name}": weight for name, weight in block.items()}
        return {name: weight.cpu().contiguous() for name, weight in weights.items()}

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """The inverse of `export`."""
        d, m = self.cfg.d_model, self.embed.shape[1]
        self.embed.copy_(self._table(weights["embed.W_E"]))
        self.unembed.copy_(self._table(weights["unembed.W_U"].T) * d**0.5)
        self.positions.copy_(symmetry.to_fourier(weights["pos_embed.W_pos"])[:, : 2 * m])
        self.wave_mix.zero_()
        for layer in range(self.cfg.n_layers):
            attn, mlp = f"blocks.{layer}.attn", f"blocks.{layer}.mlp"
            for linear, part in zip((self.q, self.k, self.v), "QKV", strict=True):
                linear.set_dense(layer, rearrange(weights[f"{attn}.W_{part}"], "h d c -> d (c h)"))
            self.out.set_dense(layer, rearrange(weights[f"{attn}.W_O"], "h c d -> (c h) d"))
            if self.cfg.d_mlp:
                self.up.set_dense(layer, weights[f"{mlp}.W_in"])
                self.down.set_dense(layer, weights[f"{mlp}.W_out"])
                self.bias[layer] = weights[f"{mlp}.b_in"][: self.bias.shape[1]]
