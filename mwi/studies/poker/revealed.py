"""Beliefs scored against the cards that the rivals really held, which needs no known policy."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mwi import stats
from mwi.hooks.access.sites import Hookable
from mwi.inputs import splits
from mwi.studies.poker import readout
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import MODEL, RAW, UNTRAINED, vectors
from mwi.worlds.base import Episodes, Target
from mwi.worlds.poker import vocab
from mwi.worlds.poker.world import BUCKETS

PRIOR = "prior"
Beliefs = Float[np.ndarray, "case bucket"]


def cases_of(hands: Episodes) -> Cases:
    """Each turn of a rival who has acted before, with the bucket of its real equity."""
    equity, tokens = hands.target("revealed_equity"), hands.tokens
    turns = (tokens[..., None] == vocab.P1 + np.arange(vocab.MAX_SEATS)).cumsum(1, dtype=np.int16)
    own = np.take_along_axis(turns, (tokens - vocab.P1).clip(0, vocab.MAX_SEATS - 1)[..., None], 2)
    bucket = np.minimum(np.nan_to_num(equity.values) * len(BUCKETS), len(BUCKETS) - 1).astype(int)
    believed = hands.target("belief_buckets", multiway=True).mask
    return Cases(
        hands, Target(bucket, equity.mask & believed & (own[..., 0] > 1), "classes", BUCKETS)
    )


def exact_beliefs(cases: Cases) -> dict[str, Beliefs]:
    return {
        name: cases.hands.labels("belief_buckets", multiway=True, betting=betting)[cases.mask]
        for name, betting in [(PRIOR, False), ("Bayes, by the simulator's policy", True)]
    }


def log_losses(cases: Cases, beliefs: Mapping[str, Beliefs], beside: str) -> pd.DataFrame:
    """Each belief's surprise at the real bucket, in nats, and how far it lies above `beside`'s."""
    chances = np.stack([each[np.arange(len(each)), cases.truth] for each in beliefs.values()], 1)
    losses = -np.log(np.maximum(chances, 1e-6))
    more = losses - losses[:, [[*beliefs].index(beside)]]
    hands = cases.hands
    source = splits.copies(hands)[cases.mask.nonzero()[0]]
    sums = np.stack([np.bincount(source, column) for column in np.hstack([losses, more]).T], 1)
    axes = {"measure": ["log loss", f"above the {beside}"], "arm": [*beliefs]}
    return stats.table(sums, np.bincount(source)[:, None], axes).assign(cases=len(losses))


def probed(model: Hookable, fitting: Episodes, tuning: Episodes, testing: Episodes) -> pd.DataFrame:
    """Logistic probes for the real bucket, from the model and from each control."""
    splits = fit, tune, test = [cases_of(hands) for hands in (fitting, tuning, testing)]
    shares = np.bincount(fit.truth, minlength=len(BUCKETS)) / len(fit.truth)
    beliefs = exact_beliefs(test) | {"frequencies": np.tile(shares, (len(test.truth), 1))}
    for arm in (RAW, UNTRAINED, MODEL):
        seen = [_raw(cases) if arm == RAW else vectors(model, arm, cases) for cases in splits]
        probe = readout.fit(seen[0], fit.target, "linear")
        tuned, tested = (probe(each).softmax(-1).numpy() for each in seen[1:])
        beliefs[arm] = tested[
            np.log(tuned[:, np.arange(len(tune.truth)), tune.truth]).sum(1).argmax()
        ]
    return log_losses(test, beliefs, MODEL)


def _raw(cases: Cases) -> Float[Tensor, "1 case d"]:
    """The usual raw inputs; the prior; and this rival's seat, and its own actions by street."""
    hand, pos = cases.mask.nonzero()
    tokens = cases.hands.tokens[hand] * (np.arange(cases.mask.shape[1]) <= pos[:, None])
    rival = tokens[np.arange(len(pos)), pos]
    case, at = np.nonzero((tokens[:, :-1] == rival[:, None]) & (tokens[:, 1:] >= vocab.ACTION))
    own = np.zeros((len(pos), len(vocab.STREETS), len(vocab.ACTIONS)))
    np.add.at(own, (case, vocab.streets(tokens)[case, at], tokens[case, at + 1] - vocab.ACTION), 1)
    seat, prior = np.eye(vocab.MAX_SEATS)[rival - vocab.P1], exact_beliefs(cases)[PRIOR]
    more = np.hstack([own.reshape(len(pos), -1), seat, np.log(prior + 1e-3)], dtype=np.float32)
    return torch.cat([cases.raw_inputs(), torch.from_numpy(more)[None]], 2)
