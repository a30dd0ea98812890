"""The stream at some tokens, split into what the embedding, the heads and the MLPs wrote."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs
from mwi.hooks.access import sites
from mwi.hooks.access.anatomy import anatomy_of, head_matrices
from mwi.hooks.access.kinds import described
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.hooks.engine.block import Block, precise
from mwi.inputs.batches import Batch


class Writers:
    """Of the first `n_layers` layers, which sum to the stream at the point `stream`."""

    def __init__(self, model: Hookable, stream: Point, n_layers: int) -> None:
        self._model, self._ends = model, [sites.resolve(model, "resid_pre")[0], stream]
        kinds = ["z", "attn_out", *([] if inputs.size(model, "attn_only") else ["mlp_out"])]
        self._layers = [*zip(*(sites.resolve(model, x)[:n_layers] for x in kinds), strict=True)]
        self._written = [written_by_heads(model, z) for z, *_ in self._layers]
        self.names = ["input"]
        for layer, (z, _, *mlp) in enumerate(self._layers):
            self.names += [f"a{layer}.h{head}" for head in range(sites.n_heads(model, z) or 0)]
            self.names += [f"m{layer}"] * len(mlp)
        self.names.append("constant")

    def read(
        self, batch: Batch, at: Bool[Tensor, "batch place"]
    ) -> tuple[Float[Tensor, "n d"], Iterator[Float[Tensor, "n writer d"]]]:
        """The stream at some tokens, and its parts in the order of `names`, a few at a time."""
        points = [*self._ends, *(point for layer in self._layers for point in layer)]
        seen = dict(
            zip(points, capture.record(self._model, batch, points, whole=False), strict=True)
        )
        if self._layers and not batch.span.start:
            # What attention writes beyond its heads' outputs must be the same at every position.
            z, attn = (precise(seen[point][0]) for point in self._layers[0][:2])
            rest = attn - self._written[0](z).sum(1)
            self._require_small(rest - rest.mean(0), attn)
        acts = {point: precise(x[at]) for point, x in seen.items()}
        first, stream = (acts[point] for point in self._ends)
        capture.require_finite(stream, "residual stream", batch.span.start)
        whole = first + sum(acts[point] for layer in self._layers for point in layer[1:])
        self._require_small(whole - stream, stream)

        def parts() -> Iterator[Tensor]:
            yield first[:, None]
            biases = stream - whole  # which is only rounding
            for (z, attn, *mlp), written in zip(self._layers, self._written, strict=True):
                yield (heads := written(acts[z]))
                yield from (acts[point][:, None] for point in mlp)
                biases += acts[attn] - heads.sum(1)
            yield biases[:, None]

        return stream, parts()

    def _require_small(self, error: Tensor, whole: Tensor) -> None:
        precision = torch.finfo(next(self._model.named_parameters())[1].dtype).eps
        if error.norm() > max(1e-3, 16 * precision) * whole.norm():
            raise ValueError(
                f"in {described(self._model)} the stream is not the sum of what heads and MLPs "
                "write: a norm acts on it, or an edit is adding to it"
            )


def written_by_heads(model: Hookable, z: Point) -> Callable[[Tensor], Float[Tensor, "n head d"]]:
    """From the heads' outputs at `z`, to what each adds to the stream."""
    if (anatomy := anatomy_of(model)) and (parts := anatomy.layer(z.layer or 0)).after_attention:
        return Block(parts).written
    if (matrices := head_matrices(model, z)) is None:
        raise ValueError(f"{described(model)} does not show its heads' output weights")
    return lambda acts: torch.einsum("nhc,hcd->nhd", acts, matrices.to(acts))
