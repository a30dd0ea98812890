"""One hand, action by action: what is true beside what linear probes read from the model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int

from mwi import inputs, stats
from mwi.evaluation import evaluate
from mwi.hooks.access.sites import Hookable
from mwi.studies.poker import readout, revealed
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import HANDS, MODEL, TASKS, UNTRAINED, Decoded, decode, vectors
from mwi.studies.poker.updating import strength
from mwi.worlds.base import FIT_SEED, Episodes, Target
from mwi.worlds.poker import vocab
from mwi.worlds.poker.io import writing
from mwi.worlds.poker.observer import N_BUCKETS, observe
from mwi.worlds.poker.world import BUCKETS, Hands, Holdem

PROBE_HANDS = 2400
_LABELS = ("equity", "belief")


@dataclass(frozen=True, eq=False)
class Replay:
    name: str
    card: dict[str, Any]
    hands: Hands
    source: str
    shown: int
    actions: pd.DataFrame
    """A row for each action of the shown hand, with what held just before it."""
    beliefs: dict[str, Float[np.ndarray, "action bucket"]]
    scores: pd.DataFrame
    """Of the probes, on simulated hands and on the given ones."""
    losses: pd.DataFrame | None
    """The model's, by kind of token."""
    revealed: pd.DataFrame | None
    """The beliefs' log losses against the cards that the rivals held, where those are known."""

    @property
    def past_context(self) -> int:
        return int(self.hands.mask[:, self.card["config"]["n_ctx"] :].any(1).sum())

    def summary(self) -> dict[str, Any]:
        def plain(table: pd.DataFrame) -> Any:
            return json.loads(table.to_json(orient="records"))

        beliefs = {f"{kind}_belief": rows.tolist() for kind, rows in self.beliefs.items()}
        return {
            "model": self.name,
            "world": self.hands.world.name,
            "games": len(self.hands),
            "games_past_context": self.past_context,
            "skipped": len(self.hands.skipped),
            "skipped_reasons": self.hands.skipped,
            "shown": self.shown + 1,
            "actions": plain(self.actions.assign(**beliefs)),
            "scores": plain(self.scores),
            "losses": [] if self.losses is None else plain(self.losses),
            "revealed": [] if self.revealed is None else plain(self.revealed),
        }


@torch.no_grad()
def measure(
    name: str,
    model: Any,
    hands: Hands,
    source: str,
    shown: int | None,
    *,
    probe_hands: int = PROBE_HANDS,
) -> Replay:
    """By default it shows the longest hand in which the hero's cards are known."""
    fitting = inputs.cut(hands, model.cfg.n_ctx)
    if shown is None:
        known = _at_actions("equity", fitting).mask.sum(1)
        shown = int((known if known.any() else hands.mask.sum(1)).argmax())
    decoded = {label: _probes(model, label, probe_hands) for label in _LABELS}
    actions, beliefs = _actions(model, hands[shown], decoded)
    scores = {label: _scores(model, label, found, fitting) for label, found in decoded.items()}
    readable = hands[hands.tokens[:, vocab.HOLE] != vocab.MUCK]
    acted = len(readable) and vocab.is_actor(readable.tokens[:, :-1]).any()
    losses = evaluate(model, readable).by_kind if acted else None
    tables = stats.stack(scores, "label"), losses, _revealed(model, decoded["belief"], fitting)
    return Replay(name, model.card, hands, source, shown, actions, beliefs, *tables)


def _revealed(model: Hookable, found: Decoded, hands: Episodes) -> pd.DataFrame | None:
    if not (cases := revealed.cases_of(hands)).mask.any():
        return None
    read = {arm: each.read(vectors(model, arm, cases)) for (_, arm), each in found.readers.items()}
    return revealed.log_losses(cases, revealed.exact_beliefs(cases) | read, revealed.PRIOR)


def _at_actions(label: str, hands: Episodes) -> Cases:
    target = _belief(hands) if label == "belief" else hands.target(label, everywhere=True)
    return Cases(hands, target).only(vocab.is_actor(hands.tokens))


def _belief(hands: Episodes) -> Target:
    """About the rival whose turn it is. At the hero's, about the last one that is still in."""
    found = observe(hands.tokens * hands.mask, N_BUCKETS, still_in=True)[1]
    return Target(found, ~np.isnan(found[..., 0]), "distributions", BUCKETS)


def _sampled(label: str, n: int, seed: int) -> Cases:
    return _at_actions(label, Holdem().sample(HANDS[seed] * n, seed))


def _probes(model: Hookable, label: str, n_hands: int) -> Decoded:
    """Unlike the study's, these are fitted at every seat's turn, at tables of every size."""
    task = TASKS[label]._replace(cases=partial(_sampled, label))
    size = max(n_hands // HANDS[FIT_SEED], 1)
    return decode(model, task, size, kinds=("linear",), arms=(MODEL, UNTRAINED))


def _scores(model: Hookable, label: str, found: Decoded, hands: Episodes) -> pd.DataFrame:
    tables = {"simulated": found.table.query("chosen")}
    if hands.origins is not None and (given := _at_actions(label, hands)).mask.sum() > 2:
        arms = {}
        for (_, arm), (probe, layer) in found.readers.items():
            table = TASKS[label].score(given, readout.read(probe, vectors(model, arm, given)))
            arms[arm] = table[table["layer"] == layer]
        tables["given"] = stats.stack(arms, "arm")
    table = stats.stack(tables, "hands").query("street == 'all'")
    columns = ["hands", "arm", "layer", "measure", "value", "low", "high"]
    return table.assign(measure=TASKS[label].measure)[columns]


def _actions(
    model: Any, hand: Hands, decoded: dict[str, Decoded]
) -> tuple[pd.DataFrame, dict[str, Float[np.ndarray, "action bucket"]]]:
    tokens = hand.tokens[0]
    turns = vocab.is_actor(hand.tokens) & (np.arange(len(tokens)) < model.cfg.n_ctx)
    at, words = np.flatnonzero(turns), np.take(vocab.VOCAB, tokens)
    equities = hand.labels("equity")
    equity = equities[0, at]
    # A model has never seen MUCK for a card, so nothing is decoded where cards are unknown.
    readable = Cases(hand, Target(turns, turns & ~np.isnan(equities), "numbers"))
    guesses = {"equity": np.full(len(at), np.nan), "belief": np.full((len(at), N_BUCKETS), np.nan)}
    if readable.mask.any():
        acts = readable.activations(model)
        for label, guess in guesses.items():
            guess[~np.isnan(equity)] = decoded[label].readers["linear", MODEL].read(acts)

    beliefs = {"true": _belief(hand).values[0, at], "decoded": guesses["belief"]}
    dealt = (vocab.is_card(tokens) | (tokens == vocab.MUCK)).nonzero()[0][2:]
    table = pd.DataFrame(
        {
            "street": np.take(vocab.STREETS, vocab.streets(tokens)[at]),
            "board": [" ".join(words[dealt[dealt < pos]]) for pos in at],
            "actor": words[at],
            "action": _as_written(hand)[: len(at)],
            "token": words[at + 1],
            "true_equity": equity,
            "decoded_equity": guesses["equity"].clip(0, 1),
            "rival": pd.Series([*_rivals(tokens, at)], dtype="string"),
            "true_strength": strength(beliefs["true"]),
            "decoded_strength": strength(beliefs["decoded"]),
        }
    )
    return table, beliefs


def _rivals(tokens: Int[np.ndarray, " pos"], turns: Int[np.ndarray, " action"]) -> Iterator[str]:
    """Whom `_belief` is about, at each turn."""
    hero = tokens[2] - vocab.AT1
    still_in = [seat for seat in range(tokens[0] - vocab.N2 + 2) if seat != hero]
    rival = still_in[0]
    for pos in turns:
        rival = rival if tokens[pos] == vocab.ME else tokens[pos] - vocab.P1
        yield f"P{rival + 1}"
        if tokens[pos] != vocab.ME and tokens[pos + 1] == vocab.TOKEN["FOLD"]:
            folded, rival = rival, still_in[still_in.index(rival) - 1]
            still_in.remove(folded)


def _as_written(hand: Hands) -> list[str]:
    assert hand._sources is not None  # it was sampled or read
    (fields,) = writing.fields(hand._sources)
    entries = [(entry, entry.partition("#")[0].split()) for entry in fields["actions"]]
    return [entry for entry, words in entries if words[1:2] in (["f"], ["cc"], ["cbr"])]
