"""The logit lens: what the model would predict if it stopped after each layer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.hooking import hooked
from mwi.hooks.access.sites import Hookable
from mwi.hooks.access.wrapping import require_logits
from mwi.hooks.core import capture, edits
from mwi.inputs import positions, prompts, tokenizing
from mwi.inputs.batches import batches, with_progress
from mwi.inputs.positions import Positions
from mwi.results import Panel, Result

_MAX_LOGITS = 2**28


@dataclass(frozen=True, eq=False, repr=False)
class LogitLens(Result):
    """What each layer's stream gives when it is read as logits. `logit_lens` returns it.

    Attributes:
        logits: A tensor `[layer, n, vocab]` for the n chosen tokens, game by game. By default there
            is one for each game.
        top: A table with the likeliest token after each layer, and a column for each of the first
            eight chosen tokens.
        df: For each layer: how often its top token is the model's own (`agrees`), the
            `probability` that it gives that token, and its `kl` from the model's prediction.

    Examples:
        >>> lens = mwi.logit_lens(mwi.load("classic-6x6"), ["c2 b2", "c2"])
        >>> lens.logits.shape, lens.top.shape
        (torch.Size([8, 2, 38]), (8, 2))

    Guide: [the logit lens](components.md#the-logit-lens).
    """

    logits: Float[Tensor, "layer n vocab"]
    top: pd.DataFrame
    df: pd.DataFrame

    @property
    def caption(self) -> str:
        return (
            "Each layer's stream, read by the model's last norm and unembedding: how often its top "
            "token is the model's own (agrees), the probability on that token, and the KL "
            "divergence from the model's prediction, in nats."
        )

    def _figure(self) -> Panel:
        shown = self.df[self.df["metric"] != "kl"]
        return results.curves("figure", self.caption, shown, x="layer", by="metric", y="mean")

    def _summary(self) -> pd.DataFrame:
        return self.df.pivot(index="layer", columns="metric", values="value")


@tool
def logit_lens(model: Hookable, games: inputs.Games, *, pos: Positions = -1) -> LogitLens:
    """Read the residual stream after each layer as if it were the last, to watch a prediction form.

    Each layer's stream is put in the place of the last one, so the model's own final norm and
    unembedding read it.

    Args:
        model: Any model that has the site `resid_post`.
        games: Games or prompts, in any form that `prompts` takes.
        pos: The [positions](hooks.md#positions) to read. The default is each game's last.

    Returns:
        A `LogitLens`.

    Examples:
        >>> model = mwi.load("classic-6x6")
        >>> lens = mwi.logit_lens(model, "c2 b2")
        >>> figure = mwi.world("classic-6x6").plot(lens.logits[:, 0].softmax(-1))

    Guide: [the logit lens](components.md#the-logit-lens).
    """
    require_logits(model)
    text, points = prompts.fitted(model, games), sites.resolve(model, "resid_post")
    if not (chosen := positions.in_text(pos, text)).any():
        raise ValueError("pos chooses no token")
    if (size := len(points) * int(chosen.sum()) * (inputs.n_logits(model) or 1)) > _MAX_LOGITS:
        raise ValueError(
            f"that is {size:,} logits, and the limit is {_MAX_LOGITS:,}; choose fewer positions"
        )
    found = []
    for batch in with_progress(batches(model, text), "reading"):
        at, layers = batch.packed(chosen[batch.rows]), []
        for stream in capture.record(model, batch, points, whole=False):
            with hooked(model, {points[-1]: partial(edits.spliced, stream)}):
                if (output := batch.run(model)).shape[:2] != at.shape:
                    raise ValueError(f"the model returns {[*output.shape]}, not logits by position")
            layers.append(edits.precise(output[at]).cpu())
        found.append(torch.stack(layers))
    logits = torch.cat(found, 1)
    if logits.isnan().any():
        raise ValueError("the model's logits are NaN")

    log_p, game = logits.log_softmax(2), chosen.nonzero()[:, 0]
    place = (text.mask.cumsum(1) - 1)[chosen]
    own = log_p[-1].argmax(1)
    measures = {
        "agrees": log_p.argmax(2) == own,
        "probability": log_p[:, torch.arange(len(own)), own].exp(),
        "kl": torch.where(log_p[-1] > -torch.inf, log_p[-1].exp() * (log_p[-1] - log_p), 0).sum(2),
    }
    totals = torch.zeros(len(text), len(measures), len(points), dtype=torch.float64)
    totals.index_add_(
        0, game, torch.stack([x.double() for x in measures.values()]).permute(2, 0, 1)
    )
    axes = {"metric": [*measures], "layer": range(len(points))}
    top = {
        f"game {game[i]}, pos {place[i]}": tokenizing.names(model, logits[:, i].argmax(1).tolist())
        for i in range(min(len(game), 8))
    }
    table = stats.table(totals.numpy(), chosen.sum(1).numpy()[:, None, None], axes)
    return LogitLens(logits, pd.DataFrame(top).rename_axis("layer"), table)
