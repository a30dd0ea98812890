"""How the decoded belief moves when the rival calls or bets, beside Bayes."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from mwi import stats
from mwi.hooks.access.sites import Hookable
from mwi.results import Panel, bars
from mwi.studies.poker.cases import Cases
from mwi.studies.poker.decoding import MODEL, RAW, UNTRAINED, Decoded, vectors
from mwi.worlds.base import TEST_SEED
from mwi.worlds.poker import vocab
from mwi.worlds.poker.cards import NAMES
from mwi.worlds.poker.observer import N_BUCKETS
from mwi.worlds.poker.world import Holdem

_ACTIONS = {
    "calls": "CALL ME CALL",
    "bets half the pot": "R50 ME CALL",
    "bets the pot": "R100 ME CALL",
}
_ARMS = (MODEL, UNTRAINED, RAW)


def strength(belief: Float[np.ndarray, "*batch bucket"]) -> Float[np.ndarray, "*batch"]:
    """The rival's expected equity, with each bucket at its middle."""
    return belief @ ((np.arange(N_BUCKETS) + 0.5) / N_BUCKETS)


def _script(deal: list[str], street: int, action: str) -> str:
    """Checked down to `street`, where the rival does `action`; then up to its next turn."""
    boards = [["FLOP", *deal[2:5]], ["TURN", deal[5]], ["RIVER", deal[6]]]
    words = ["N2 S100 AT1", *deal[:2], "P2"]
    for now in range(street + 1):
        reply = _ACTIONS[action if now == street else "calls"]
        # After the flop the hero has checked already, so the rival's check ends the street.
        words += ["CALL" if now and reply.startswith("CALL") else reply, *boards[now], "ME CALL P2"]
    return " ".join(words)


def panels(model: Hookable, belief: Decoded, n: int) -> list[Panel]:
    rng, world = np.random.default_rng(TEST_SEED), Holdem()
    deals = [(rng.choice(NAMES, 7, replace=False).tolist(), index % 3) for index in range(3 * n)]
    moved: dict[str, list[np.ndarray]] = {}
    for action in _ACTIONS:
        hands = world.from_tokens([_script(deal, street, action) for deal, street in deals])
        turns = vocab.is_rival(hands.tokens)
        cases = Cases.of(hands, "belief_buckets").only(turns[:, ::-1].cumsum(1)[:, ::-1] <= 2)
        found = {"Bayes": cases.truth} | {
            arm: belief.readers["linear", arm].read(vectors(model, arm, cases)) for arm in _ARMS
        }
        for arm, buckets in found.items():
            before, after = strength(buckets).reshape(-1, 2).T
            moved.setdefault(arm, []).append(after - before)

    changes = np.array(list(moved.values())).transpose(2, 0, 1)  # [deal, arm, action]
    effects = (changes[:, :, 1:] - changes[:, :, :1]).transpose(0, 2, 1)
    pairs = cases.only(turns[:, ::-1].cumsum(1)[:, ::-1] == 1)
    axes = {"rival": [*_ACTIONS][1:], "arm": _ARMS}
    return [
        bars(
            "belief after an action",
            "The change in the rival's expected strength from one turn to its next, a street "
            "later, by what it did. The hands are random cards, checked down to the action.",
            stats.means(changes, {"arm": [*moved], "rival": [*_ACTIONS]}),
            x="rival",
            by="arm",
            y="change in expected strength",
        ),
        Panel(
            "same cards, other betting",
            "Pairs of those hands that differ only in a bet for a call: the correlation, over "
            "pairs, of the decoded difference with Bayes's.",
            pairs.correlation(effects[..., 1:], effects[..., :1], np.array(True), axes),
        ),
    ]
