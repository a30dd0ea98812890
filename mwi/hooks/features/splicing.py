"""How sparse a dictionary is, and how much of the activation and of the model's skill it keeps."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access.hooking import honours_edits, hooked
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture, edits
from mwi.hooks.core.dictionaries import Dictionary
from mwi.inputs import splits
from mwi.inputs.batches import Batch, batches, known_to_be_causal, with_progress
from mwi.inputs.prompts import Prompts


def measures(model: Hookable, text: Prompts, dictionary: Dictionary) -> pd.DataFrame:
    """L0 alone without a decoder; and no loss unless the model predicts the next token."""
    served, tally, centre, groups = batches(model, text), stats.Tally(), None, splits.copies(text)
    decodes, point = dictionary.decodes and not isinstance(dictionary.given, str), dictionary.writes
    predicts = decodes and predicts_tokens(model, served[0], point)
    for batch in with_progress(served, "splicing"):
        read, written = capture.record(model, batch, [dictionary.reads, point], whole=False)
        acts = dictionary.seen(written)
        counted = capture.ordinary(batch.mask, dictionary.seen(read), acts)
        by_game = partial(_by_game, counted)
        sums = {"n": counted.sum(1), "active": by_game((dictionary.units(read) != 0).sum(2))}
        if decodes:
            rebuilt = dictionary.put(written, guess := dictionary.rebuilt(read))
            centre = acts[counted].mean(0) if centre is None else centre  # so that no digits cancel
            sums["error"] = by_game((acts - guess).square().sum(2))
            sums["spread"] = by_game((acts - centre).square().sum(2))
            sums["offset"] = by_game(acts - centre)
        if predicts:
            blank = dictionary.put(written, torch.zeros_like(acts))
            sources = (written, rebuilt, blank)
            sums["losses"] = torch.stack(
                [_loss(model, batch, point, x, counted) for x in sources], 1
            )
            sums["predicted"] = batch.lengths - 1
        tally.add(groups[batch.span], **sums)

    found = {"l0": stats.ratio(tally["active"], tally["n"])}
    if decodes:
        sums_of = (tally[name] for name in ("error", "spread", "offset", "n"))
        found["explained_variance"] = stats.bootstrap(_explained, *sums_of)
    if predicts:
        (clean, kept, zeroed), n = tally["losses"].T, tally["predicted"]
        found["clean_loss"], found["spliced_loss"] = stats.ratio(clean, n), stats.ratio(kept, n)
        if stats.differ(zeroed, clean):
            found["loss_recovered"] = stats.ratio(zeroed - kept, zeroed - clean)
    return stats.tidy(np.stack([*found.values()], 1), {"metric": [*found]})


def _explained(
    error: np.ndarray, spread: np.ndarray, offset: np.ndarray, n: np.ndarray
) -> np.ndarray:
    return 1 - error / (spread - np.square(offset).sum(1) / n)


def _by_game(counted: Bool[Tensor, "game pos"], values: Tensor) -> Tensor:
    where = counted.view(*counted.shape, *[1] * (values.ndim - 2))
    return values.cpu().double().where(where, 0).sum(1)


def predicts_tokens(model: Any, batch: Batch, point: Point) -> bool:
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


def _loss(
    model: Hookable, batch: Batch, point: Point, source: Tensor, where: Tensor
) -> Float[Tensor, " batch"]:
    with hooked(model, {point: partial(edits.spliced, source, where=where)}):
        logits = edits.precise(batch.run(model))[:, :-1]
    losses = F.cross_entropy(logits.mT, batch.tokens[:, 1:].to(logits.device), reduction="none")
    return losses.cpu().where(batch.mask[:, 1:], 0).sum(1)
