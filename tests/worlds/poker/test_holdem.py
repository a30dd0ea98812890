import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mwi
from mwi.worlds.poker import simulate, vocab
from mwi.worlds.poker.world import next_kinds

WORLD = mwi.world("holdem")
HAND = (
    "N2 S100 AT1 As Ks P2 R100 ME CALL FLOP Jh 7h 2c ME CALL P2 R50 ME CALL TURN Kd ME CALL "
    "P2 CALL RIVER Js ME CALL P2 CALL SHOW LOSE P2 Jd Qc END"
)


def test_a_seed_fixes_the_first_hands_whatever_their_number():
    few, many = WORLD.sample(20, seed=3), WORLD.sample(2000, seed=3)
    assert few.tokens[few.mask].tolist() == many.tokens[:20][many.mask[:20]].tolist()
    assert (len(WORLD.vocab), few.tokens.dtype, len(WORLD.sample(0))) == (91, np.int64, 0)
    shares = np.bincount(many.tokens[:, 0] - vocab.N2) / 2000
    np.testing.assert_allclose(shares, [0.5, *[0.125] * 4], atol=0.04)
    assert (WORLD.from_tokens(many.tensor()).mask == many.mask).all()


def test_labels_are_read_at_the_actors_tokens():
    hand, words = WORLD.from_tokens(HAND), np.array(HAND.split())
    category = hand.target("category")
    named = [category.names[value] for value in category.values[category.mask]]
    assert named == ["high card", "high card", "pair", "two pair"]
    assert hand.target("equity").mask[0].tolist() == (words == "ME").tolist()
    assert np.flatnonzero(hand.target("belief").mask).tolist() == [5, 15, 23, 29]
    everywhere = hand.target("equity", everywhere=True).mask[0]
    assert np.flatnonzero(~everywhere[:31]).tolist() == [0, 1, 2, 3, 9, 10, 11, 19, 25]


def test_a_larger_table_has_a_belief_only_if_an_approximate_one_is_asked_for():
    hand = WORLD.from_tokens("N3 S100 AT1 As Ks P3 R100 ME CALL P2 CALL FLOP Jh 7h 2c ME CALL P2")
    assert not hand.target("belief_buckets").mask.any()
    assert not hand.target("posterior_equity").mask.any()
    assert hand.target("belief_buckets", multiway=True).mask.sum() == 3


def test_betting_outside_the_rules_masks_the_belief_but_not_the_cards():
    hand = WORLD.from_tokens("N2 S100 AT1 As Ks P2 R25 ME CALL FLOP Jh 7h 2c ME CALL P2")
    assert np.flatnonzero(hand.target("belief").mask).tolist() == [5]
    assert hand.target("equity").mask.sum() == 2


def test_only_what_is_not_dealt_carries_loss():
    hand, words = WORLD.from_tokens(HAND), np.array([*HAND.split()[1:], "nothing"])
    free = words[WORLD.loss_weights(hand)[0] == 0]
    assert " ".join(free) == "S100 AT1 As Ks Jh 7h 2c Kd Js nothing"
    kinds = next_kinds(hand.tokens)
    assert (words[kinds["shown"][0]].tolist(), words[kinds["outcome"][0]]) == (["Jd", "Qc"], "LOSE")


def test_lively_hands_are_legal_and_go_further():
    plain, lively = (simulate.hands(500, 0, lively=flag)[1] for flag in (False, True))
    hands = WORLD.from_tokens(lively)
    assert (WORLD.next_token_probs(hands)[:, :-1].any(2) == hands.mask[:, 1:]).all()
    assert (lively == vocab.FLOP + 2).sum() > 1.5 * (plain == vocab.FLOP + 2).sum()


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("N2 S100 AT3", "position 2: expected AT1 AT2, not AT3"),
        ("N2 S100 AT1 As As", "position 4: As is dealt twice"),
        ("N2 S100 AT1 As Ks P2 CALL ME CALL FLOP 2c ME", "position 11: expected a card, not ME"),
        ("N2 S100 AT1 As Ks P1", "expected ME P2 FLOP END, not P1"),
        ("N2 S100 AT1 As Ks P2 FOLD END ME", "ME comes after END"),
        ("N2 S100 AT1 as", "position 3: 'as' is no token"),
        ([[0, 0]], "not PAD"),
        ([[2, 91]], "91 is no token"),
    ],
)
def test_impossible_tokens_are_named(tokens, message):
    with pytest.raises(ValueError, match=message):
        WORLD.from_tokens(tokens)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WORLD.sample(10**7), "0 to 1,000,000"),
        (lambda: WORLD.sample(1, seed=-1), "not be negative"),
        (lambda: WORLD.sample(1).labels("board"), "use one of category"),
        (lambda: WORLD.sample(1).labels("equity", betting=False), "no option 'betting'"),
        (lambda: WORLD.sample(20_000).labels("belief"), "hands at a time"),
        (lambda: WORLD.next_token_probs(mwi.world("classic").sample(1)), "from classic"),
        (lambda: mwi.world("holdem+classic"), "their tokens differ"),
        (lambda: mwi.world("hold'em"), "did you mean 'holdem'"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 500), st.lists(st.tuples(st.integers(0, 40), st.integers(0, 90)), max_size=3))
def test_any_tokens_give_distributions_or_nothing(seed, changes):
    tokens = WORLD.sample(1, seed).tokens
    for pos, token in changes:
        tokens[0, pos % tokens.shape[1]] = token
    hand = mwi.Episodes(WORLD, tokens, np.ones(tokens.shape, dtype=bool))  # so, unchecked
    totals = WORLD.next_token_probs(hand).sum(2)
    assert np.isin(totals.round(4), [0, 1]).all()
    for name in ("equity", "belief_buckets"):
        target = hand.target(name, everywhere=True)
        assert ((target.values[target.mask] >= 0) & (target.values[target.mask] <= 1)).all()
