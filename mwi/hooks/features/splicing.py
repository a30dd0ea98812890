"""How sparse a dictionary is, and how much of the activation and of the model's skill it keeps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access.hooking import honours_edits, hooked
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture, edits
from mwi.hooks.features.encoders import Encoder
from mwi.inputs.batches import Batch, batches, known_to_be_causal, with_progress
from mwi.inputs.prompts import Prompts


def measures(
    model: Hookable, text: Prompts, point: Point, encode: Encoder, decode: Encoder | None
) -> pd.DataFrame:
    """L0 alone without a decoder; and no loss unless the model predicts the next token."""
    served, tally, centre = batches(model, text), stats.Tally(), None
    predicts = decode is not None and _predicts_tokens(model, served[0], point)
    for batch in with_progress(served, "splicing"):
        (seen,) = capture.record(model, batch, [point], whole=False)
        acts = seen.flatten(2).cpu().float()[batch.mask]
        units, by_game = encode(acts), partial(_by_game, batch)
        sums = {"n": batch.lengths, "active": by_game((units != 0).sum(1))}
        if decode is not None:
            if (rebuilt := decode(units)).shape != acts.shape:
                raise ValueError(f"the dictionary rebuilt {[*acts.shape]} as {[*rebuilt.shape]}")
            centre = acts.mean(0) if centre is None else centre  # so that no digits cancel
            sums["error"] = by_game((acts - rebuilt).square().sum(1))
            sums["spread"] = by_game((acts - centre).square().sum(1))
            sums["offset"] = by_game(acts - centre)
        if predicts:
            spliced = seen.clone()
            spliced[batch.mask] = rebuilt.to(seen).view(-1, *seen.shape[2:])
            sources = (seen, spliced, torch.zeros_like(seen))
            sums["losses"] = torch.stack([_loss(model, batch, point, x) for x in sources], 1)
            sums["predicted"] = batch.lengths - 1
        tally.add(**sums)

    found = {"l0": stats.ratio(tally["active"], tally["n"])}
    if decode is not None:
        sums_of = (tally[name] for name in ("error", "spread", "offset", "n"))
        found["explained_variance"] = stats.bootstrap(_explained, *sums_of)
    if predicts:
        (clean, kept, blank), n = tally["losses"].T, tally["predicted"]
        found["clean_loss"], found["spliced_loss"] = stats.ratio(clean, n), stats.ratio(kept, n)
        found["loss_recovered"] = stats.ratio(blank - kept, blank - clean)
    return stats.tidy(np.stack([*found.values()], 1), {"metric": [*found]})


def _explained(
    error: np.ndarray, spread: np.ndarray, offset: np.ndarray, n: np.ndarray
) -> np.ndarray:
    return 1 - error / (spread - np.square(offset).sum(1) / n)


def _by_game(batch: Batch, values: Tensor) -> Tensor:
    sums = torch.zeros(len(batch.rows), *values.shape[1:], dtype=torch.float64)
    return sums.index_add_(0, batch.mask.nonzero()[:, 0], values.double())


def _predicts_tokens(model: Any, batch: Batch, point: Point) -> bool:
    """An encoder has logits of the same shape, and its next-token loss would mean nothing."""
    can_generate: Callable[[], bool] = getattr(
        getattr(model, "module", None) or getattr(model, "original_model", None),
        "can_generate",
        bool,
    )
    if batch.tokens.is_floating_point() or not (known_to_be_causal(model) or can_generate()):
        return False
    first = Batch.of(batch.text, batch.rows[:1])
    fits = first.run(model).shape == (1, first.width, inputs.vocab_size(model))
    return fits and honours_edits(model, point, partial(first.run, model))


def _loss(model: Hookable, batch: Batch, point: Point, source: Tensor) -> Float[Tensor, " batch"]:
    with hooked(model, {point: partial(edits.spliced, source)}):
        logits = edits.precise(batch.run(model))[:, :-1]
    losses = F.cross_entropy(logits.mT, batch.tokens[:, 1:].to(logits.device), reduction="none")
    return losses.cpu().where(batch.mask[:, 1:], 0).sum(1)
