"""Is what the probes read used? Move it, and compare the predicted action with the exact one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from mwi.hooks.steering.interventions import run_arms, towards
from mwi.results import Panel, curves
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import MODEL, UNTRAINED, Decoded, heads_up
from mwi.worlds.base import TEST_SEED, TUNE_SEED
from mwi.worlds.poker import observer, vocab
from mwi.worlds.poker.betting import CALL
from mwi.worlds.poker.equity import N_LEVELS
from mwi.worlds.poker.world import Holdem

_SHIFTS = (-6, -3, 3, 6)
"""In levels of equity."""
_POLICY = "the policy"
_SPLITS = ((1, TUNE_SEED), (3, TEST_SEED))
_LEAST_SHIFT_OF_BELIEF = 0.05

Push = tuple[int, Float[Tensor, "*case d"]]
"""A layer, and the vector there that adds 1 to decoded equity: one for all cases, or one each."""


def panels(model: Hookable, decoded: Mapping[str, Decoded], n: int) -> list[Panel]:
    equity, (tune, test) = decoded["equity"], (_decisions(k * n, seed) for k, seed in _SPLITS)
    on_tune, on_test = _policy(tune), _policy(test)
    rng, found, layers = torch.Generator().manual_seed(0), {}, {}
    for name, each in _directions(equity.readers["linear", MODEL].probe).items():
        tried = (_steered(model, tune, push) for push in enumerate(each))
        layer = int(np.argmin([_kl_left(on_tune, probs).sum(0)[0] for probs in tried]))
        noise = torch.randn(len(test.truth), each.shape[1], generator=rng)
        noise *= each[layer].norm() / noise.norm(dim=1, keepdim=True)
        for arm, vector in ((name, each[layer]), (f"random, as long as the {name}", noise)):
            found[arm], layers[arm] = _steered(model, test, (layer, vector)), layer
    with as_untrained(model, 0) as blank:
        each = _directions(equity.readers["linear", UNTRAINED].probe)["pattern"]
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
        Panel(
            "interventions",
            "The share of the KL gap closed by mwi.intervene. Equity is raised by 0.19 and "
            "compared with the policy. The belief is set back to the prior, and compared with an "
            "observer who ignores the betting. The single layer was chosen on other hands.",
            stats.stack(
                {
                    label: _intervened(
                        model, decoded[label].readers["linear", MODEL].probe, each, n
                    )
                    for label, each in {"equity": _more_equity, "belief": _prior_belief}.items()
                },
                "label",
            ),
        ),
    ]


def _decisions(n: int, seed: int) -> Cases:
    """A hand's first decision after the flop at which equity has room to move either way."""
    hands = Holdem().sample(2 * n, seed)
    cases = Cases.of(hands, "equity")
    room = abs(cases.target.values - 0.5) < 0.5 - max(_SHIFTS) / N_LEVELS
    cases = cases.only((vocab.streets(hands.tokens) > 0) & room)
    return cases.only(cases.mask.cumsum(1) == 1)


def _directions(probe: Probe) -> dict[str, Float[Tensor, "layer d"]]:
    assert probe.pattern is not None
    return {
        name: vector / (vector * probe.weight).sum(1, keepdim=True)
        for name, vector in (("weights", probe.weight), ("pattern", probe.pattern))
    }


class _Counterfactual(NamedTuple):
    cases: Cases
    to: Float[np.ndarray, "case *outcome"]
    actions: Float[np.ndarray, "case action"]
    """The exact chances of the next action, had the label been `to`."""


def _more_equity(n: int, seed: int) -> _Counterfactual:
    cases = _decisions(n, seed)
    return _Counterfactual(cases, cases.truth + _SHIFTS[-1] / N_LEVELS, _policy(cases)[:, -1])


def _prior_belief(n: int, seed: int) -> _Counterfactual:
    """At a rival's first turn by which the betting has moved the belief."""
    cases = Cases.of(heads_up(4 * n, seed), "belief_buckets")
    probs, prior = observer.observe(cases.hands.tokens, observer.N_BUCKETS, naive=True)
    cases = cases.only(abs(cases.target.values - prior).sum(2) > _LEAST_SHIFT_OF_BELIEF)
    cases = cases.only(cases.mask.cumsum(1) == 1)
    return _Counterfactual(cases, prior[cases.mask], probs[cases.mask, vocab.ACTION : vocab.SHOW])


def _intervened(
    model: Hookable, probe: Probe, draw: Callable[[int, int], _Counterfactual], n: int
) -> pd.DataFrame:
    def divergences(task: _Counterfactual, layers: list[int] | None) -> pd.DataFrame:
        tables, rng = [], np.random.default_rng(0)
        for rows, tokens, at in task.cases.batches():
            probes = {"intervene": probe, "weights alone": replace(probe, pattern=0 * probe.weight)}
            shifts = {arm: towards(each, None, task.to[rows], 1) for arm, each in probes.items()}
            output = partial(model, tokens.to(inputs.device(model)))
            arms = run_arms(model, output, probe.site, shifts, at, layers, rng)
            actions = {arm: x.cpu()[at][:, vocab.ACTION : vocab.SHOW] for arm, x in arms.items()}
            tables.append(
                pd.DataFrame(
                    {
                        arm: rel_entr(task.actions[rows], x.double().softmax(1).numpy()).sum(1)
                        for arm, x in actions.items()
                    }
                )
            )
        return pd.concat(tables)

    (tune, test), tables = (draw(k * n, seed) for k, seed in _SPLITS), {}
    left = [divergences(tune, [layer])["intervene"].sum() for layer in range(len(probe.weight))]
    for name, layers in {"all": None, str(best := int(np.argmin(left))): [best]}.items():
        found = divergences(test, layers)
        gap = found.pop("no edit").to_numpy()[:, None]
        tables[name] = stats.table(gap - found.to_numpy(), gap, {"arm": [*found]})
    return stats.stack(tables, "layers")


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
