import random

import numpy as np
import pytest
import torch
from scipy.special import rel_entr

import mwi
from mwi import stats
from mwi.evaluation import alpha_and_kl
from tests import oracle


def test_alpha_on_the_metaothello_test_values():
    p = torch.tensor([0.25] * 4 + [0.0] * 62, dtype=torch.float64)
    q = torch.tensor([0.225] * 4 + [0.1 / 62] * 62, dtype=torch.float64)
    assert alpha_and_kl(p, q.log())[0].item() == pytest.approx(0.962416, abs=1e-6)
    assert alpha_and_kl(q, p.log())[0].item() == pytest.approx(0.290086, abs=1e-6)


@pytest.mark.parametrize("prior", [{"classic": 1}, {"classic": 1, "nomidflip": 3}])
def test_scores_equal_a_loop_over_the_oracle(model, prior):
    games = mwi.mixture({f"{name}-6x6": weight for name, weight in prior.items()}).sample(6)
    rows = []
    for game, probs in zip(games, model(games.tensor()).detach().double().softmax(-1), strict=True):
        truth = oracle.Game(list(prior)[game.variant[0]], 6)
        beliefs = oracle.beliefs(game.tokens[0], prior, 6)
        for token, (_, p), q in zip(game.tokens[0, :-1], beliefs, probs.numpy(), strict=False):
            truth.play(truth.legal_tokens()[token])
            p, legal = np.array(p, float), list(truth.legal_tokens())
            kl = rel_entr(p, q).sum()
            rows.append(
                [1 - kl / rel_entr(p, 1 / 38).sum(), q.argmax() in legal, q[legal].sum(), kl]
            )
    found = mwi.evaluate(model, games)
    assert [found.alpha, found.top1_legal, found.legal_mass, found.kl] == pytest.approx(
        np.mean(rows, axis=0), abs=1e-5
    )
    assert found.positions == 6 * 31
    assert found.df.query("metric == 'alpha'")["value"].mean() == pytest.approx(found.alpha)


def test_a_mixtures_model_is_scored_against_the_mixture_on_one_variants_games(stored, games):
    model = mwi.load(stored)
    pure = mwi.evaluate(model, games)
    model.card["world"] = "classic+delflank-6x6"
    mixed = mwi.evaluate(model, games)
    as_mixture = mwi.evaluate(model, mwi.world(model.card["world"]).from_tokens(games.tokens))
    assert mixed.alpha == as_mixture.alpha != pure.alpha
    assert mixed.top1_legal == pure.top1_legal


def test_padding_and_what_outgrows_the_context_do_not_count(model):
    moves = oracle.random_game(random.Random(0), size=6)
    game = oracle.Game(size=6)
    for move in moves:
        game.play(move)
    for _ in range(4):
        moves.append(game.legal()[0])
        game.play(moves[-1])
    tokens = oracle.tokens(moves, size=6)
    both = mwi.evaluate(model, [tokens, tokens[:4] + [0] * 32])
    long, short = mwi.evaluate(model, tokens), mwi.evaluate(model, torch.tensor(tokens[:4]))
    assert (both.positions, both.positions_past_context) == (32 + 3, 3)
    assert both.alpha == pytest.approx((32 * long.alpha + 3 * short.alpha) / 35, abs=1e-5)
    assert np.isnan(long.intervals["alpha"]).all()


def test_intervals_are_as_wide_as_games_make_them():
    per_game = np.random.default_rng(0).normal(size=400)
    value, low, high = stats.ratio(50 * per_game, np.full(400, 50))  # 50 equal positions a game
    assert value == pytest.approx(per_game.mean())
    assert high - low == pytest.approx(2 * 1.96 * per_game.std() / 20, rel=0.1)


def test_games_that_do_not_suit_the_model_are_refused(model, games):
    with pytest.raises(ValueError, match="66 tokens, but the model has 38"):
        mwi.evaluate(model, mwi.world("classic").sample(2))
    with pytest.raises(ValueError, match="no games"):
        mwi.evaluate(model, games[:0])
    with pytest.raises(ValueError, match="just one move"):
        mwi.evaluate(model, games.tokens[:, :1])
