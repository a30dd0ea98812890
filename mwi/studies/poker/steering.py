"""Is decoded strength used? Move it, and compare the predicted action with the policy's."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.special import rel_entr
from torch import Tensor

from mwi import inputs, stats
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.probe import Probe
from mwi.hooks.steering.directions import steer
from mwi.results import Panel, curves
from mwi.studies.poker import readout
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import MODEL, UNTRAINED, Decoded
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED
from mwi.worlds.poker import observer, vocab
from mwi.worlds.poker.betting import CALL
from mwi.worlds.poker.equity import N_LEVELS
from mwi.worlds.poker.world import Holdem

_SHIFTS = (-6, -3, 3, 6)
"""In levels of equity."""
_POLICY = "the policy"

Push = tuple[int, Float[Tensor, "*case d"]]
"""A layer, and the vector there that adds 1 to decoded equity: one for all cases, or one each."""


def panels(model: Hookable, equity: Decoded, n: int) -> list[Panel]:
    fit, tune, test = (
        _decisions(k * n, s) for k, s in ((10, FIT_SEED), (1, TUNE_SEED), (3, TEST_SEED))
    )
    on_tune, on_test = _policy(tune), _policy(test)
    rng, found, layers = torch.Generator().manual_seed(0), {}, {}
    for name, each in _directions(model, equity.readers["linear", MODEL].probe, fit).items():
        tried = (_steered(model, tune, push) for push in enumerate(each))
        layer = int(np.argmin([_kl_left(on_tune, probs).sum(0)[0] for probs in tried]))
        noise = torch.randn(len(test.truth), each.shape[1], generator=rng)
        noise *= each[layer].norm() / noise.norm(dim=1, keepdim=True)
        for arm, vector in ((name, each[layer]), (f"random, as long as the {name}", noise)):
            found[arm], layers[arm] = _steered(model, test, (layer, vector)), layer
    with as_untrained(model, 0) as blank:
        each = _directions(blank, equity.readers["linear", UNTRAINED].probe, fit)["pattern"]
        found[UNTRAINED], layers[UNTRAINED] = _steered(blank, test, (layer, each[layer])), layer

    left, gap = np.array([_kl_left(on_test, probs) for probs in found.values()]).transpose(2, 1, 0)
    table = stats.table(gap - left, gap, {"arm": [*found]})
    table.insert(1, "layer", list(layers.values()))
    return [
        curves(
            "steering",
            "Decoded equity is moved at one ME token after the flop. The weights are the shortest "
            "vector that moves it so far; the pattern is how activations vary with it.",
            _raising({_POLICY: on_test, **found}),
            x="added equity",
            by="arm",
            y="change in the chance of a bet or raise",
        ),
        Panel(
            "steering against the policy",
            "The share of the KL gap closed, from the unsteered prediction to what the policy does "
            "with that much more equity. Each direction's layer was chosen on other hands.",
            table,
        ),
    ]


def _decisions(n: int, seed: int) -> Cases:
    """A hand's first decision after the flop at which equity has room to move either way."""
    hands = Holdem().sample(2 * n, seed)
    cases = Cases.of(hands, "equity")
    room = abs(cases.target.values - 0.5) < 0.5 - max(_SHIFTS) / N_LEVELS
    cases = cases.only((vocab.streets(hands.tokens) > 0) & room)
    return cases.only(cases.mask.cumsum(1) == 1)


def _directions(model: Hookable, probe: Probe, fit: Cases) -> dict[str, Float[Tensor, "layer d"]]:
    acts = fit.activations(model)
    decoded = torch.from_numpy(readout.read(probe, acts)).T[..., None]
    pattern = ((acts - acts.mean(1, keepdim=True)) * decoded).mean(1)  # Haufe et al., 2014
    return {
        name: vector / (vector * probe.weight).sum(1, keepdim=True)
        for name, vector in (("weights", probe.weight), ("pattern", pattern))
    }


def _policy(cases: Cases) -> Float[np.ndarray, "case shift action"]:
    """Unshifted first."""
    tokens, at = cases.hands.tokens[cases.mask.any(1)], cases.mask[cases.mask.any(1)]
    rows = [observer.observe(tokens, shift=shift)[0][at] for shift in (0, *_SHIFTS)]
    return np.stack(rows, 1)[..., vocab.ACTION : vocab.SHOW]


def _steered(model: Hookable, cases: Cases, push: Push) -> Float[np.ndarray, "case shift action"]:
    layer, vectors = push[0], push[1].expand(len(cases.truth), -1)
    found = np.empty((len(vectors), 1 + len(_SHIFTS), len(vocab.ACTIONS)))
    for rows, tokens, at in cases.batches():
        for column, shift in enumerate((0, *_SHIFTS)):
            moved = steer(
                model, layer=layer, direction=vectors[rows], strength=shift / N_LEVELS, pos=at
            )
            with moved if shift else nullcontext():
                logits = model(tokens.to(inputs.device(model))).cpu()[at]
            found[rows, column] = logits[:, vocab.ACTION : vocab.SHOW].double().softmax(1).numpy()
    return found


def _kl_left(
    policy: Float[np.ndarray, "case shift action"], probs: Float[np.ndarray, "case shift action"]
) -> Float[np.ndarray, "case 2"]:
    """KL from the shifted policy with the steering, and without."""
    wanted = policy[:, 1:]
    return np.stack([rel_entr(wanted, q).sum((1, 2)) for q in (probs[:, 1:], probs[:, :1])], 1)


def _raising(found: Mapping[str, Float[np.ndarray, "case shift action"]]) -> pd.DataFrame:
    raising = np.stack([probs[..., CALL + 1 :].sum(2) for probs in found.values()], 1)
    axes: dict[str, list[Any]] = {
        "arm": [*found],
        "added equity": [shift / N_LEVELS for shift in (0, *_SHIFTS)],
    }
    table = stats.means(raising - raising[..., :1], axes)
    return table.sort_values("added equity", kind="stable")
