"""One neuron, or one latent of a dictionary: what it reads, what it writes, and when it fires."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mwi import inputs, results, stats
from mwi.cleanup import tool
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable, Point
from mwi.hooks.core import capture
from mwi.hooks.core.units import live_tokens, to_logits, unit_weights, units_at
from mwi.hooks.probes.labels import Label, Labelled
from mwi.hooks.probes.probe import Probe
from mwi.inputs import prompts, tokenizing
from mwi.inputs.prompts import Prompts
from mwi.results import Panel, Tables

_CONTEXT, _THRESHOLDS, _BINS, _MOST_TOKENS = 8, 20, 30, 100
_MAX_LABELS = 2**28


@dataclass(frozen=True, eq=False, repr=False)
class Neuron(Tables):
    """Several tables about one neuron or one latent, each with its figure. `neuron` returns it.

    Attributes:
        title: Which unit it is.
        activations: Its value at every token, as a tensor `[game, pos]` with NaN at padding.
        w_in: The direction in the stream that it reads, after the norm's gain; or None if unknown.
        w_out: The direction that it writes; or None if unknown.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(4)
        >>> list(mwi.neuron(model, games, layer=5, index=139).tables)
        ['top', 'unembedding']

    Guide: [neurons](components.md#neurons).
    """

    title: str
    activations: Float[Tensor, "game pos"]
    w_in: Float[Tensor, " d"] | None
    w_out: Float[Tensor, " d"] | None
    _panels: Sequence[Panel]


@tool
def neuron(
    model: Hookable,
    games: inputs.Games,
    *,
    layer: int | None = None,
    index: int,
    probe: Probe | None = None,
    label: Label | None = None,
    dictionary: Any = None,
    site: str | None = None,
    top: int = 10,
) -> Neuron:
    """Look at one MLP neuron, or at one latent of a sparse autoencoder.

    The table `top` has the tokens at which it fires most, and `unembedding` the logits that it
    raises. The other tables need a `probe` or a `label`.

    Args:
        model: Any model that mwi's tools take. The tables of weights need a
            [known family](models.md#what-works-where), and are otherwise left out.
        games: Games or prompts, in any form that `prompts` takes.
        layer: The unit's layer, counted from 0, unless a dictionary names its own site.
        index: Its number in that layer's MLP, or in `dictionary`.
        probe: A linear probe of the stream. The table `weights` compares the unit's input and
            output with this layer's directions, and `span` says how much of each lies among them.
        label: A label of classes: its name, a `Target` or a function. The tables `by label`,
            `detector`, `spectrum` and `top labels` split the activations by it.
        dictionary: A sparse autoencoder, or anything else that `score_dictionary` takes. Its
            weights are read from its encoder and from `W_dec`, if it has them.
        site: What the unit belongs to: by default `"mlp_post"`, or with a dictionary
            `"resid_post"`.
        top: How many of the largest activations to list.

    Returns:
        A `Neuron`.

    Examples:
        >>> model, games = mwi.load("classic-6x6"), mwi.world("classic-6x6").sample(8)
        >>> probe = mwi.load_probe("classic-6x6", "board")
        >>> unit = mwi.neuron(model, games, layer=5, index=139, probe=probe, label="board")
        >>> boards = unit.plot("weights")

    Guide: [neurons](components.md#neurons).
    """
    point = units_at(model, layer, site, dictionary)
    if not isinstance(top, int) or top < 1:
        raise ValueError(f"top is {top!r}; it must be a whole number, 1 or more")
    data = None if label is None else Labelled.of(model, games, label)
    text = data.text if data and data.text is not None else prompts.fitted(model, games)
    values = torch.cat([*_activations(model, text, point, index)])
    values[~text.mask] = torch.nan
    w_in, w_out = unit_weights(model, point, index)
    panels = [_top(model, text, values, top)]
    if w_out is not None and (raised := to_logits(model, w_out)) is not None:
        panels.append(_unembedding(model, raised, live_tokens(model)))
    if probe is not None:
        if w_in is None or w_out is None:
            raise ValueError("this unit's weights in the stream are not known, so no probe applies")
        probe._check(model)
        panels += _against_probe(probe, point.layer or 0, {"input": w_in, "output": w_out})
    if data is not None:
        panels += _by_label(data, values)
    title = (
        f"Unit {index} at {point.name}" if dictionary is None else f"Latent {index} of {point.name}"
    )
    return Neuron(title, values, w_in, w_out, panels)


def _activations(model: Hookable, text: Prompts, point: Point, index: int) -> Iterator[Tensor]:
    for rows, (acts,) in capture.stream(model, text, [point], "reading"):
        capture.require_finite(units := acts.flatten(2), point.name, rows.start)
        yield units[..., sites.index(index, units.shape[2], "unit")].cpu().clone()


def _top(model: Hookable, text: Prompts, values: Tensor, n: int) -> Panel:
    rows = []
    for flat in values.flatten().nan_to_num(-torch.inf).topk(min(n, int(text.mask.sum()))).indices:
        game, column = divmod(int(flat), values.shape[1])
        pos = int(text.mask[game, :column].sum())
        row: dict[str, Any] = {"game": game, "pos": pos, "value": float(values[game, column])}
        if not text.tokens.is_floating_point():
            tokens = text.tokens[game][text.mask[game]][: pos + 1][-_CONTEXT:].tolist()
            row["ends with"] = " ".join(name.strip() for name in tokenizing.names(model, tokens))
        rows.append(row)
    return Panel("top", "The tokens at which it fires most.", pd.DataFrame(rows))


def _unembedding(model: Hookable, raised: Tensor, tokens: Tensor) -> Panel:
    centred = raised - raised[tokens].mean()
    about = "What it adds directly to each logit, less the mean, before the last norm's scale."
    if len(tokens) > _MOST_TOKENS:
        order = tokens[centred[tokens].argsort(descending=True)]
        tokens, about = (
            torch.cat([order[:10], order[-10:]]),
            f"{about} These are the ten at each end.",
        )
    table = pd.DataFrame(
        {"feature": tokenizing.names(model, tokens.tolist()), "value": centred[tokens]}
    )
    return results.by_feature(
        "unembedding", about, table.assign(side="logits"), by="side", title="weight"
    )


def _against_probe(probe: Probe, layer: int, sides: dict[str, Tensor]) -> list[Panel]:
    rows = probe._rows()[layer if len(probe.weight) > 1 else 0].float()
    features = probe.features or [*map(str, range(len(rows)))]
    classes = probe.names if len(probe.names) == rows.shape[1] else [""] * rows.shape[1]
    cosines = [
        (f"{side}: {name}".rstrip(": "), feature, float(F.cosine_similarity(row, w, 0)))
        for side, w in sides.items()
        for name, by_feature in zip(classes, rows.transpose(0, 1), strict=True)
        for feature, row in zip(features, by_feature, strict=True)
    ]
    flat = rows.flatten(0, 1).double()
    projector = torch.linalg.pinv(flat, rtol=1e-4) @ flat
    shares = {
        side: float((projector @ F.normalize(w, dim=0).double()).square().sum())
        for side, w in sides.items()
    }
    shares["random direction"] = float(projector.diagonal().mean())
    table = pd.DataFrame(cosines, columns=["side", "feature", "value"])
    about = "The cosine of its input and output weights with each of the probe's directions."
    return [
        results.by_feature("weights", about, table, by="side", title="cosine"),
        Panel(
            "span",
            "The share of each weight's squared length that lies among the probe's directions.",
            pd.DataFrame({"side": [*shares], "value": [*shares.values()]}),
        ),
    ]


def _by_label(data: Labelled, values: Tensor) -> list[Panel]:
    schema = data.schema
    if schema.kind != "classes":
        raise ValueError(f"activations are split by classes, and this label holds {schema.kind}")
    if values.numel() * np.prod(schema.shape) > _MAX_LABELS:
        raise ValueError("that is too many labels to split by; use fewer games")
    batches = [*data.beside([(slice(None), values[None, ..., None].nan_to_num())], "the unit")]
    known, x = batches[0].mask.numpy(), values.nan_to_num().numpy()
    if not known.any():
        raise ValueError("the label is masked at every position")
    classes = batches[0].values.reshape(*known.shape, -1).numpy()
    holds = (classes[..., None] == np.arange(len(schema.names))) & known[..., None, None]
    axes = {"feature": schema.features or [*map(str, range(holds.shape[2]))], "class": schema.names}
    means = stats.table(np.einsum("gp,gpfc->gfc", x, holds), holds.sum(1), axes)
    highest = known & (x >= np.quantile(x[known], 0.99))
    at_the_top = stats.table(
        holds.sum(1, where=highest[..., None, None]), highest.sum(1)[:, None, None], axes
    )
    panels = [
        results.by_feature(
            "by label",
            "Its mean activation where each class holds.",
            means,
            by="class",
            title="mean",
        ),
        results.by_feature(
            "top labels",
            "How often each class holds at its top 1% of tokens.",
            at_the_top,
            by="class",
            title="share",
        ),
    ]
    even = data.groups % 2 == 0
    return panels + _detector(x, known, holds.reshape(*known.shape, -1), even, means)


def _detector(
    x: np.ndarray, known: np.ndarray, holds: np.ndarray, even: np.ndarray, variables: pd.DataFrame
) -> list[Panel]:
    """The variable and the threshold are chosen on the `even` games, and scored on the others."""
    if even.all() or not known[even].any():
        return []
    levels = np.quantile(x[even][known[even]], 1 - np.geomspace(0.9, 0.002, _THRESHOLDS))
    fires = (x[..., None] > levels) & known[..., None]
    hits = fires.transpose(0, 2, 1).astype(np.float32) @ holds.astype(np.float32)
    counts = np.broadcast_arrays(
        hits, fires.sum(1)[..., None], holds.sum(1)[:, None], known.sum(1)[:, None, None]
    )
    with np.errstate(all="ignore"):
        fitted = stats.f1_and_balanced_accuracy(*(each[even].sum(0) for each in counts))
    # F1 alone would pick a class that nearly always holds, so it must beat always saying yes.
    always = 2 * counts[2][even].sum(0) / (counts[2][even].sum(0) + counts[3][even].sum(0))
    level, best = np.unravel_index(np.nan_to_num(fitted[0] - always, nan=-1).argmax(), always.shape)
    name = "{feature} is {class}".format_map(variables.iloc[best].to_dict())
    scores = stats.bootstrap(
        lambda *sums: stats.f1_and_balanced_accuracy(*sums).T,
        *(each[~even, level, best] for each in counts),
    )
    table = stats.tidy(scores, {"metric": ["f1", "balanced_accuracy"]})
    edges, spectrum = np.histogram_bin_edges(x[known], _BINS), []
    for arm, where in {name: holds[..., best], "the rest": known & ~holds[..., best]}.items():
        bins = np.stack(
            [np.histogram(game[at], edges)[0] for game, at in zip(x, where, strict=True)]
        )
        axes = {"arm": [arm], "activation": (edges[1:] + edges[:-1]) / 2}
        spectrum.append(stats.table(bins, where.sum(1)[:, None], axes))
    return [
        Panel(
            "detector",
            f"The unit above {levels[level]:.3g} as a detector of the class that it marks best, "
            f"{name}. Both are chosen on half of the games, and scored on the others.",
            table.assign(variable=name, threshold=levels[level]),
        ),
        results.curves(
            "spectrum",
            "How its activations are spread where that class holds, and elsewhere.",
            pd.concat(spectrum, ignore_index=True),
            x="activation",
            by="arm",
            y="share of tokens",
        ),
    ]
