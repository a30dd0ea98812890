from itertools import combinations

import numpy as np
import pytest
from phevaluator import evaluate_cards
from pokerkit import HandHistory
from scipy.special import rel_entr, softmax

import mwi
from mwi.worlds.poker import equity, simulate, vocab
from mwi.worlds.poker.cards import BIT, HOLDING, HOLDINGS, NAMES
from mwi.worlds.poker.io import writing
from mwi.worlds.poker.vocab import ACTION, CARD, ME, SHOW, TOKEN

WORLD = mwi.world("holdem")


@pytest.fixture(scope="module")
def hands():
    return WORLD.sample(4000, seed=1)


@pytest.fixture(scope="module")
def heads_up(hands):
    return hands[hands.tokens[:, 0] == vocab.N2]


def policy(state, n_raises):
    """The manual's formula, on pokerkit's account of the table."""
    call, pot, top = state.checking_or_calling_amount, state.total_pot_amount, max(state.bets)
    most = state.bets[state.actor_index] + state.stacks[state.actor_index]
    totals = [top + percent * (pot + call) // 100 for percent in (25, 50, 100, 200)]
    legal = [call > 0, True, *(t < most and state.can_complete_bet_or_raise_to(t) for t in totals)]
    legal = np.array([*legal, most > top])
    x = (np.arange(32)[:, None] + 0.5) / 32
    x = x if state.street_index else 2 * x - 0.5
    d = x - (0.35 + 0.04 * (sum(state.statuses) - 2) + 0.06 * min(n_raises, 5))
    raises = np.array([4, 6, 8, 10, 12]) * (d - 0.3) - [1.5, 1, 1.5, 3, 5]
    logits = np.hstack([-12 * d + 6 * (call / (pot + call) - 0.35), 0 * d, raises])
    return 0.97 * softmax(np.where(legal, logits, -np.inf), 1) + 0.03 * legal / legal.sum()


def decisions(hand):
    """Each of the view's actor positions, with the policy's table and every holding's level."""
    fields = writing.fields(hand._sources)[0]
    history = HandHistory(**{k: v for k, v in fields.items() if k != "_hero"})
    tokens, found = hand.tokens[0], []
    for state, _ in history.state_actions:
        if state.actor_index is not None:
            board = [NAMES.index(repr(card)) for (card,) in state.board_cards]
            n_raises = sum(type(op).__name__.startswith("Completion") for op in state.operations)
            found.append((policy(state, n_raises), equity.levels(equity.table(), BIT[board].sum())))
    actors = np.flatnonzero(vocab.is_actor(tokens))
    return zip(actors, found, strict=False)


def test_the_worked_update():
    hand = WORLD.from_tokens("N2 S100 AT1 As Ks P2 R100")
    assert WORLD.next_token_probs(hand)[0, 5, TOKEN["R100"]] == pytest.approx(0.077517, abs=1e-6)
    belief = hand.target("belief")
    assert belief.values[0, 6, belief.names.index("AhAd")] == pytest.approx(0.004034, abs=1e-6)
    assert belief.values[0, 6, belief.names.index("7h2c")] == pytest.approx(0.0000723, abs=1e-7)
    masses = [0, 0, 0.009495, 0.138238, 0.541557, 0.213919, 0.096790, 0]
    np.testing.assert_allclose(hand.labels("belief_buckets")[0, 6], masses, atol=1e-6)
    prior = hand.labels("belief_buckets", betting=False)[0, 6]
    np.testing.assert_allclose(1225 * prior, [0, 0, 140, 532, 451, 78, 24, 0], atol=1e-3)


def test_beliefs_and_actions_agree_with_brute_force(heads_up):
    for hand in heads_up[:60]:
        tokens, weights = hand.tokens[0], np.ones(1326)
        beliefs, probs = hand.labels("belief")[0], WORLD.next_token_probs(hand)[0, :, ACTION:SHOW]
        for pos, (table, levels) in decisions(hand):
            weights[np.isin(HOLDINGS, tokens[:pos] - CARD).any(1)] = 0
            np.testing.assert_allclose(beliefs[pos], weights / weights.sum(), rtol=1e-5)
            if tokens[pos] == ME:
                expected = table[levels[HOLDING[*tokens[3:5] - CARD]]]
            else:
                expected = weights @ table[levels] / weights.sum()
                weights *= table[levels, tokens[pos + 1] - ACTION]
            np.testing.assert_allclose(probs[pos], expected, rtol=1e-5)


def test_the_hero_follows_the_policy_at_larger_tables(hands):
    for hand in hands[hands.tokens[:, 0] > vocab.N2][:40]:
        tokens, probs = hand.tokens[0], WORLD.next_token_probs(hand)[0, :, ACTION:SHOW]
        for pos, (table, levels) in decisions(hand):
            row = table[levels[HOLDING[*tokens[3:5] - CARD]]]
            assert ((probs[pos] > 0) == (row > 0)).all()
            assert tokens[pos] != ME or np.allclose(probs[pos], row)


def test_the_posterior_is_calibrated_on_the_cards_really_held(heads_up):
    gains, expected = [], []
    for hand in heads_up:
        record, belief = hand._sources[0], hand.target("belief", everywhere=True)
        last = belief.values[0, belief.mask[0]][-1]
        prior = (last > 0) / (last > 0).sum()
        held = HOLDING[*record["holes"][1 - record["hero"]]]
        gains.append(np.log(last[held] / prior[held]))
        expected.append(rel_entr(last, prior).sum())
    assert np.mean(expected) == pytest.approx(0.51, abs=0.04)
    error = np.std(np.subtract(gains, expected)) / len(gains) ** 0.5
    assert abs(np.mean(gains) - np.mean(expected)) < 4 * error < 0.1


def test_tokens_come_as_often_as_they_are_predicted(hands):
    probs, followed = WORLD.next_token_probs(hands)[:, :-1], hands.mask[:, 1:]
    np.testing.assert_allclose(probs[followed].sum(1), 1, atol=1e-5)
    assert not probs[~followed].any()
    assert (np.take_along_axis(probs, hands.tokens[:, 1:, None], 2)[followed] > 0).all()
    counts = np.bincount(hands.tokens[:, 1:][followed], minlength=91)
    p = probs[followed].astype(float)
    assert (abs(counts - p.sum(0)) <= 4.5 * np.sqrt((p * (1 - p)).sum(0))).all()


def test_the_showdown_is_predicted_from_the_posterior(heads_up):
    for hand in heads_up[(heads_up.tokens == SHOW).any(1)][:10]:
        tokens, probs = hand.tokens[0], WORLD.next_token_probs(hand)[0]
        show = tokens.tolist().index(SHOW)
        belief = hand.labels("belief")[0, show - 1]
        dealt = (tokens[:show][vocab.is_card(tokens[:show])] - CARD).tolist()
        theirs = [
            evaluate_cards(*dealt[2:], *pair) if chance else 0
            for pair, chance in zip(HOLDINGS.tolist(), belief, strict=True)
        ]
        result = 1 + np.sign(evaluate_cards(*dealt) - np.array(theirs))
        win, tie, lose = np.bincount(result, belief, 3)
        np.testing.assert_allclose(probs[show, SHOW + 1 : SHOW + 4], [win, tie, lose], atol=1e-6)
        assert hand.labels("posterior_equity")[0, show - 1] == pytest.approx(
            win + tie / 2, abs=1e-6
        )
        given = belief * (result == tokens[show + 1] - vocab.WIN)
        first, second = tokens[show + 3 : show + 5]
        both = probs[show + 2, first] * probs[show + 3, second]
        assert 2 * both == pytest.approx(
            given[HOLDING[first - CARD, second - CARD]] / given.sum(), 1e-4
        )


def test_posterior_equity_on_the_turn_agrees_with_phevaluator():
    hand = WORLD.from_tokens(
        "N2 S50 AT1 Ah 9h P2 R50 ME CALL FLOP Jh 7h 2c ME CALL P2 R100 ME CALL TURN 9s ME"
    )
    dealt = (hand.tokens[vocab.is_card(hand.tokens)] - CARD).tolist()
    belief, deck = hand.labels("belief")[0, -1], [c for c in range(52) if c not in dealt]
    expected = sum(
        belief[HOLDING[pair]]
        * (1 + np.sign(evaluate_cards(*dealt[2:], river, *pair) - evaluate_cards(*dealt, river)))
        for pair in combinations(deck, 2)
        for river in deck
        if river not in pair
    )
    assert hand.labels("posterior_equity")[0, -1] == pytest.approx(expected / 88, abs=1e-4)
    assert hand.labels("posterior_equity")[0, -1] < hand.labels("equity")[0, -1] - 0.05


def test_changing_unseen_cards_changes_nothing_before_the_showdown(hands):
    rng, differ = np.random.default_rng(0), 0
    for hand in hands[:300]:
        record, tokens = hand._sources.copy()[0], hand.tokens[hand.mask]
        before = ~vocab.from_show_on(tokens)
        seen = tokens[before & vocab.is_card(tokens)] - CARD
        unseen = iter(rng.permutation(np.setdiff1d(range(52), seen)))
        for cards in (*record["holes"][: record["seats"]], record["board"]):
            cards[:] = [card if card in seen else next(unseen) for card in cards]
        other = np.array(simulate.view(record))
        assert other[: before.sum()].tolist() == tokens[before].tolist()
        differ += other.tolist() != tokens.tolist()
    assert differ > 50


@pytest.mark.parametrize("name", [n for n in WORLD.label_names if n != "revealed_equity"])
def test_a_label_uses_no_later_token_and_no_suit_by_name(hands, name):
    some = hands[:30]
    whole = some.target(name, everywhere=True)
    for n_pos in (1, 4, 5, 12, 19):
        part = WORLD.from_tokens(some.tokens[:, :n_pos]).target(name, everywhere=True)
        np.testing.assert_array_equal(part.values, whole.values[:, :n_pos])
    assert not (whole.mask & vocab.from_show_on(some.tokens)).any()
    if name != "belief":
        moved = WORLD.augment_games(some, np.random.default_rng(0))
        assert (moved.tokens != some.tokens).any()
        error = 0.02 if name == "posterior_equity" else 1e-6  # sampled, before the flop
        np.testing.assert_allclose(moved.labels(name), whole.values, atol=error)
