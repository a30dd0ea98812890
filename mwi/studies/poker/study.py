"""The whole poker study."""

from __future__ import annotations

import os
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import rel_entr

from mwi import inputs, stats
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.controls import as_untrained
from mwi.models.loading import load
from mwi.results import Panel, bars, curves
from mwi.studies.context import StudyContext
from mwi.studies.poker import geometry, scores, steering, updating
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import (
    MODEL,
    RAW,
    SHUFFLED,
    TASKS,
    UNTRAINED,
    Decoded,
    decode,
    heads_up,
)
from mwi.worlds.base import TEST_SEED, Target
from mwi.worlds.poker import observer, vocab
from mwi.worlds.poker.world import Holdem, next_kinds

MOST = 1000
_ROWS = {
    "hero": "the hero's action",
    "rival": "the rival's action",
    "outcome": "the outcome",
    "shown": "the cards shown",
}


class PokerContext(StudyContext):
    @classmethod
    def load(cls, given: Any, n: int, world: str | None = None, device: str | None = None) -> Self:
        """Any model of holdem's tokens will do, with a card or without."""
        if world not in (None, "holdem"):
            raise ValueError(f"the poker study is of holdem, not of {world}")
        source = given if isinstance(given, str | os.PathLike) else None
        model = given if source is None else load(source, device=device or "cpu")
        if (found := inputs.vocab_size(model)) != vocab.N_TOKENS:
            raise ValueError(
                f"poker needs a model of holdem's {vocab.N_TOKENS} tokens, not of {found}"
            )
        return cls(source, model, Holdem(), n)


def panels(context: StudyContext) -> list[Panel]:
    model, n = context.model, context.n
    if n > MOST:
        raise ValueError(f"the poker study takes an n of at most {MOST:,}, not {n:,}")
    decoded = {label: decode(model, task, n) for label, task in TASKS.items()}
    best = {
        label: found.table.query("chosen and street == 'all'").drop(columns=["chosen", "street"])
        for label, found in decoded.items()
    }
    summary = stats.stack(best, "label")
    summary.insert(1, "measure", [TASKS[label].measure for label in summary["label"]])
    about = "Every probe at the layer that was best on other hands."
    return [
        Panel("summary", about, summary),
        _prediction(model, n),
        *_by_layer_and_street("category", decoded["category"]),
        *_confusions(decoded["category"]),
        *(p for label in [*TASKS][1:] for p in _by_layer_and_street(label, decoded[label])),
        *updating.panels(model, decoded["belief"], n),
        *geometry.panels(model, decoded["equity"], n),
        *steering.panels(model, decoded, n),
    ]


def _by_layer_and_street(label: str, found: Decoded) -> list[Panel]:
    # Shuffled labels would set the scale of the belief's charts. The summary has them.
    table, task = found.table[found.table["arm"] != SHUFFLED], TASKS[label]
    table = table.assign(arm=table["arm"] + ", " + table["probe"]).drop(columns="probe")
    layers = table.query("street == 'all'").drop(columns=["chosen", "street"])
    raw = layers["arm"].str.startswith(RAW)  # which have no layers, and are drawn across them all
    layers = pd.concat([layers[~raw], *(layers[raw].assign(layer=i) for i in {*layers["layer"]})])
    streets = table.query("chosen and street != 'all'").drop(columns="chosen")
    about = "The same by street, at the chosen layers."
    return [
        curves(f"{label} by layer", task.about, layers, x="layer", by="arm", y=task.measure),
        bars(f"{label} by street", about, streets, x="street", by="arm", y=task.measure),
    ]


def _confusions(found: Decoded) -> list[Panel]:
    return [
        Panel(
            f"confusion, {arm}, {kind}",
            "The share of each true category that is given each guess.",
            scores.confusion(found.cases, found.guesses[kind, arm]),
            "signed_heatmap",
            {"x": "guessed", "y": "true", "centre": 0, "title": "share"},
        )
        for kind, arm in (("linear", MODEL), ("mlp", MODEL), ("linear", UNTRAINED), ("linear", RAW))
    ]


def _prediction(model: Hookable, n: int) -> Panel:
    hands = heads_up(5 * n, TEST_SEED)
    before = next_kinds(hands.tokens)
    kinds = np.stack([before[row] for row in _ROWS], axis=2)
    cases = Cases(hands, Target(hands.world.next_token_probs(hands), kinds.max(2), "distributions"))

    def predicted(by: Hookable) -> np.ndarray:
        probs = np.empty(cases.truth.shape)
        for rows, tokens, at in cases.batches():
            probs[rows] = torch.softmax(by(tokens.to(inputs.device(by))).cpu()[at].double(), 1)
        return probs

    arms = {MODEL: predicted(model)}
    arms["naive observer"] = observer.observe(hands.tokens, naive=True)[0][cases.mask]
    with as_untrained(model, 0) as blank:
        arms[UNTRAINED] = predicted(blank)
    kl = np.stack([rel_entr(cases.truth, probs).sum(1) for probs in arms.values()], axis=1)
    counted = kinds[cases.mask][:, :, None]
    axes = {"next token": [*_ROWS.values()], "arm": [*arms]}
    return Panel(
        "prediction",
        "KL from the exact distribution, in nats, heads-up. The naive observer knows the policy, "
        "but forgets the rival's past actions, and predicts the hero's without the hero's cards.",
        stats.table(cases.by_hand(counted * kl[:, None]), cases.by_hand(counted), axes),
    )
