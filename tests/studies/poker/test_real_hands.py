"""Losses by kind of token, beliefs against revealed cards, and a hand told in plain words."""

from collections import Counter

import numpy as np
import pytest
import torch

import mwi
from mwi.studies.poker import replay, replay_page, revealed
from mwi.train.gpt import recorded
from mwi.worlds.poker import narration, vocab

WORLD = mwi.world("holdem")
HANDS = WORLD.sample(60, seed=0)


def rival_actions(game):
    """Each with its position, and its row of the frequency table."""
    words, flop, bets = [WORLD.vocab[t] for t in HANDS.tokens[game]], False, 0
    for pos, word in enumerate(words[:-1]):
        if word in ("FLOP", "TURN", "RIVER"):
            flop, bets = True, 0
        if words[pos + 1] in vocab.ACTIONS:
            if word != "ME":
                yield pos, (flop, min(bets, 2)), words[pos + 1]
            bets += words[pos + 1] not in ("FOLD", "CALL")


def test_the_loss_on_rivals_actions_and_its_table_equal_a_count_by_hand():
    model, cases = mwi.load("holdem"), [[*rival_actions(game)] for game in range(len(HANDS))]
    with torch.no_grad():
        log_q = model(HANDS.tensor()).log_softmax(-1)
    n_actions, own, table = len({action for each in cases for _, _, action in each}), [], []
    for game, each in enumerate(cases):
        others = [case[1:] for other in cases if other is not each for case in other]
        for pos, row, action in each:
            own.append(-log_q[game, pos, vocab.TOKEN[action]])
            counts = Counter(seen for key, seen in others if key == row)
            table.append(-np.log((counts[action] + 0.5) / (counts.total() + n_actions / 2)))
    found = mwi.evaluate(model, HANDS).by_kind.set_index(["kind", "arm"])["value"][
        "rivals' actions"
    ]
    assert found["model"] == pytest.approx(np.mean(own), abs=1e-5)
    assert found["frequency table"] == pytest.approx(np.mean(table))


def test_a_rivals_revealed_equity_is_its_own_equity_from_its_seat(tmp_path):
    WORLD.write(HANDS[:12], tmp_path / "h.phhs")
    first, second = (WORLD.read(tmp_path / "h.phhs", seat=seat) for seat in (1, 2))
    found, own = first.target("revealed_equity"), second.target("equity")
    for game in range(12):
        seen = found.values[game, found.mask[game] & (first.tokens[game] == vocab.P1 + 1)]
        np.testing.assert_allclose(seen, own.values[game, own.mask[game]][: len(seen)])
    assert found.mask.sum() > 20
    assert not WORLD.from_tokens(HANDS.tokens).target("revealed_equity").mask.any()


def test_bayes_beats_the_prior_on_the_cards_of_simulated_rivals():
    cases = revealed.cases_of(WORLD.sample(600, seed=1))
    table = revealed.log_losses(cases, revealed.exact_beliefs(cases), revealed.PRIOR)
    assert table["high"].iloc[-1] < -0.1


def test_a_hand_is_told_alike_from_its_tokens_and_from_its_file(tmp_path):
    WORLD.write(HANDS, tmp_path / "h.phhs")
    for sampled, read in zip(HANDS, WORLD.read(tmp_path / "h.phhs"), strict=True):
        ours, pokerkits = narration.moments(sampled), narration.moments(read)
        assert [(m.sentence, m.pot) for m in ours[2:]] == [
            (m.sentence, m.pot) for m in pokerkits[2:]
        ]
    told = narration.moments(
        WORLD.from_tokens("N2 S100 AT1 As Td P2 R100 ME CALL FLOP Jh 7h 2c ME CALL")
    )
    assert [told[i].word for i in (4, 6, 8, 14)] == ["10♦", "raises to 300", "calls 200", "checks"]
    assert (told[-1].pot, told[-1].board) == (600, ("J♥", "7♥", "2♣"))


@pytest.mark.slow
def test_the_pluribus_model_beats_the_table_on_held_out_hands_and_holdem_does_not(golden, tmp_path):
    import gzip
    import re

    header, *hands = re.split(
        r"(?m)^(?=\[\d+\])", gzip.decompress((golden / "pluribus.phhs.gz").read_bytes()).decode()
    )
    origins = np.array([f"pluribus.phhs.gz, hand {n + 1}" for n in range(len(hands))])
    numbered = mwi.Episodes(
        WORLD, np.arange(len(hands))[:, None], np.ones((len(hands), 1), bool), None, origins
    )
    held_out = recorded.split(numbered, WORLD)[1].tokens[:, 0]
    (tmp_path / "h.phhs").write_text(header + "".join(hands[n] for n in held_out[:400]))
    views = WORLD.read(tmp_path / "h.phhs", seat="all")
    real, simulated = (
        mwi.evaluate(mwi.load(name), views)
        .by_kind.set_index(["kind", "arm"])
        .loc["rivals' actions", "difference"]
        for name in ("holdem-pluribus", "holdem")
    )
    assert real["high"] < 0 < simulated["low"]


def test_after_a_fold_the_belief_at_the_heros_turn_is_about_a_rival_who_is_still_in():
    hand = WORLD.from_tokens("N3 S100 AT2 As Td P3 R100 P1 FOLD ME")
    last_named = hand.labels("belief_buckets", multiway=True)[0]
    belief = replay._belief(hand).values[0]
    np.testing.assert_allclose(belief[9], last_named[6])  # just after seat 3's raise
    assert np.abs(belief[9] - last_named[9]).sum() > 0.5


def test_the_replay_names_the_rival_that_its_belief_is_about():
    hands, checked = WORLD.sample(300, seed=2), 0
    beliefs, last_named = replay._belief(hands), hands.labels("belief_buckets", multiway=True)
    for game, tokens in enumerate(hands.tokens):
        turns = np.flatnonzero(vocab.is_actor(tokens[None]))
        for pos, rival in zip(turns, replay._rivals(tokens, turns), strict=True):
            acted = np.flatnonzero(tokens[:pos] == vocab.TOKEN[rival]) + 1
            assert vocab.TOKEN["FOLD"] not in tokens[acted]
            if len(acted) and not vocab.is_card(tokens[acted[-1] : pos]).any():
                np.testing.assert_allclose(beliefs.values[game, pos], last_named[game, acted[-1]])
                checked += tokens[pos - 1] == vocab.TOKEN["FOLD"] and tokens[pos] == vocab.ME
    assert checked > 5


def test_the_winner_is_the_seat_with_the_best_cards():
    words = "N3 S100 AT1 As Td FLOP Jh 7h 2c TURN 3d RIVER 9h SHOW LOSE P2 Jd Js P3 4h 5h END"
    assert "seat 3 (flush)" in replay_page._best_shown(words.split())
