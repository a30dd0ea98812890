"""Probes for each label, beside their controls. One set of hands fits, one chooses, one reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped
from torch import Tensor

from mwi import stats
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core.controls import as_untrained
from mwi.hooks.probes.probe import Probe
from mwi.studies.poker import readout, scores
from mwi.studies.poker.cases import Cases
from mwi.worlds.base import FIT_SEED, TEST_SEED, TUNE_SEED, Episodes
from mwi.worlds.poker import vocab
from mwi.worlds.poker.world import Holdem

MODEL, UNTRAINED, RAW, SHUFFLED = "model", "untrained model", "raw inputs", "shuffled labels"
HANDS = {FIT_SEED: 60, TUNE_SEED: 10, TEST_SEED: 40}
"""For each unit of a study's `n`."""
_POOLS, _CASES_PER_CLASS = 10, 10


def vectors(model: Hookable, arm: str, cases: Cases) -> Float[Tensor, "layer case d"]:
    if arm == UNTRAINED:
        with as_untrained(model, 0) as blank:
            return cases.activations(blank)
    return cases.raw_inputs() if arm == RAW else cases.activations(model)


def heads_up(n: int, seed: int) -> Episodes:
    hands = Holdem().sample(2 * n + 20, seed)
    return hands[hands.tokens[:, 0] == vocab.N2][:n]


def _category(n: int, seed: int) -> Cases:
    """To fit on, as many cases of each class as a large pool has, up to a limit."""
    world = Holdem()
    if seed != FIT_SEED:
        return Cases.of(world.sample(HANDS[seed] * n, seed), "category")
    room, tokens, masks = np.full(9, _CASES_PER_CLASS * n), [], []
    for pool in range(_POOLS):
        found = Cases.of(world.sample(HANDS[seed] * n, seed + 10 * pool), "category")
        chosen = np.zeros_like(found.mask)
        for category in range(len(room)):
            where = np.flatnonzero(found.mask & (found.target.values == category))
            chosen.flat[where[: room[category]]] = True
            room[category] -= len(where[: room[category]])
        padding = ((0, 0), (0, world.n_ctx - chosen.shape[1]))
        tokens.append(np.pad(found.hands.tokens[chosen.any(1)], padding))
        masks.append(np.pad(chosen[chosen.any(1)], padding))
    hands = Episodes(world, np.vstack(tokens), np.vstack(tokens) != vocab.PAD)
    return Cases.of(hands, "category").only(np.vstack(masks))


def _equity(n: int, seed: int) -> Cases:
    return Cases.of(Holdem().sample(HANDS[seed] * n // 2, seed), "equity")


def _belief(n: int, seed: int) -> Cases:
    return Cases.of(heads_up(HANDS[seed] * n // 2, seed), "belief_buckets")


def posterior_equity(n: int, seed: int) -> Cases:
    """Few hands, as every run-out of each is counted."""
    return Cases.of(heads_up(HANDS[seed] * n // 8, seed), "posterior_equity")


def _update(n: int, seed: int) -> Cases:
    found = posterior_equity(n, seed)
    change = found.target.values - found.hands.labels("equity")
    return replace(found, target=replace(found.target, values=change))


class Task(NamedTuple):
    cases: Callable[[int, int], Cases]
    score: Callable[[Cases, np.ndarray], pd.DataFrame]
    measure: str
    about: str


TASKS = {
    "category": Task(
        _category,
        scores.balanced_accuracy,
        "balanced accuracy",
        "The hero's hand category, read at ME from the flop on. Probes are fitted on balanced "
        f"classes, and scored on ordinary hands over those of {scores.FEWEST_CASES}+ cases.",
    ),
    "equity": Task(
        _equity, scores.correlation, "r", "The hero's equity against a uniform hand, read at ME."
    ),
    "belief": Task(
        _belief,
        scores.gap_closed,
        "KL gap closed",
        "The posterior over the rival's strength, in 8 buckets, read at the rival's token, "
        "heads-up. 0 is the prior that knows the cards seen and ignores the betting; 1 is Bayes.",
    ),
    "equity update": Task(
        _update,
        scores.correlation,
        "r",
        "Equity against the posterior less equity against a uniform hand, read at ME, heads-up.",
    ),
}


class Reader(NamedTuple):
    probe: Probe
    layer: int

    def read(self, vectors: Float[Tensor, "layer case d"]) -> Shaped[np.ndarray, "case *feature"]:
        return readout.read(self.probe, vectors)[:, self.layer]


@dataclass(frozen=True)
class Decoded:
    table: pd.DataFrame
    """By kind of probe, arm, layer and street. `chosen` marks the best layer on other hands."""
    readers: Mapping[tuple[str, str], Reader]
    cases: Cases
    guesses: Mapping[tuple[str, str], Shaped[np.ndarray, "case *feature"]]
    """On those cases, at the chosen layers."""


def decode(
    model: Hookable,
    task: Task,
    n: int,
    *,
    kinds: tuple[str, ...] = ("linear", "mlp"),
    arms: tuple[str, ...] = (MODEL, UNTRAINED, RAW, SHUFFLED),
) -> Decoded:
    fit, tune, test = splits = [task.cases(n, seed) for seed in HANDS]
    tables: dict[str, dict[str, pd.DataFrame]] = {kind: {} for kind in kinds}
    readers, guesses = {}, {}
    for arm, seen in _each_arm(model, arms, splits):
        for kind in kinds:
            probe = readout.fit(seen[0], fit.target, kind, shuffled=arm == SHUFFLED)
            tuned = task.score(tune, readout.read(probe, seen[1])).query("street == 'all'")
            layer = int(tuned["value"].fillna(-np.inf).to_numpy().argmax())
            guessed = readout.read(probe, seen[2])
            table = task.score(test, guessed)
            table.insert(1, "chosen", table["layer"] == layer)
            tables[kind][arm] = table
            readers[kind, arm], guesses[kind, arm] = Reader(probe, layer), guessed[:, layer]
    by_kind = {kind: stats.stack(by_arm, "arm") for kind, by_arm in tables.items()}
    return Decoded(stats.stack(by_kind, "probe"), readers, test, guesses)


def _each_arm(
    model: Hookable, arms: tuple[str, ...], splits: list[Cases]
) -> Iterator[tuple[str, list[Float[Tensor, "layer case d"]]]]:
    own = [cases.activations(model) for cases in splits]
    for arm in arms:
        yield arm, own if arm in (MODEL, SHUFFLED) else [*map(partial(vectors, model, arm), splits)]
