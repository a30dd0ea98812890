"""Hidden Markov worlds and mixtures of any worlds, against sums over every path of states."""

from itertools import product

import numpy as np
import pytest
from scipy.stats import chisquare

import mwi
from mwi.worlds import registry

NEVER_TWO_ONES = [[[0.5, 0], [1, 0]], [[0, 0.5], [0, 0]]]


def random_tensor(seed, n_tokens=3):
    rng = np.random.default_rng(seed)
    shape = (n_tokens, *[rng.integers(1, 4)] * 2)
    T = rng.random(shape) * (rng.random(shape) < 0.7)
    T[0] += 0.05
    return T / T.sum((0, 2), keepdims=True)


def joint(T, start, tokens):
    """The chance of the tokens and each last state."""
    found = np.zeros(len(start))
    for path in product(range(len(start)), repeat=len(tokens) + 1):
        steps = [T[k][i][j] for k, i, j in zip(tokens, path, path[1:], strict=False)]
        found[path[-1]] += start[path[0]] * np.prod(steps)
    return found


def chance(world, tokens):
    return joint(world.T, world.start, tokens).sum()


@pytest.mark.parametrize("seed", range(12))
def test_beliefs_and_next_tokens_are_sums_over_paths(seed):
    world = mwi.hidden_markov(T := random_tensor(seed), n_ctx=4)
    np.testing.assert_allclose(world.start, np.linalg.matrix_power(T.sum(0), 2000)[0], atol=1e-9)
    game = world.sample(1, seed)
    for pos in range(4):
        so_far = [*game.tokens[0, : pos + 1]]
        states = joint(T, world.start, so_far)
        np.testing.assert_allclose(game.labels("belief")[0, pos], states / states.sum())
        following = [chance(world, [*so_far, token]) / states.sum() for token in range(3)]
        np.testing.assert_allclose(world.next_token_probs(game)[0, pos], following)


@pytest.mark.parametrize("seed", range(4))
def test_tokens_and_states_are_sampled_at_their_chances(seed):
    world = mwi.hidden_markov(random_tensor(seed), n_ctx=2)
    games = world.sample(20_000, seed)
    expected = np.array([joint(world.T, world.start, t) for t in product(range(3), repeat=2)])
    seen = np.zeros(expected.shape)
    np.add.at(seen, (games.tokens @ [3, 1], games.labels("state")[:, 1]), 1)
    assert not seen[expected == 0].any()
    assert chisquare(seen[expected > 0], 20_000 * expected[expected > 0]).pvalue > 1e-3
    np.testing.assert_array_equal(world.sample(5, seed).labels("state"), games[:5].labels("state"))


def test_the_published_values_of_mess3_and_rrxor():
    mess3, rrxor = mwi.world("mess3"), mwi.world("rrxor")
    np.testing.assert_allclose(mess3.T[0, 0], [0.765, 0.00375, 0.00375])
    belief = mess3.from_tokens("001").labels("belief")[0, -1]
    np.testing.assert_allclose(belief, [0.53964, 0.42304, 0.03733], atol=1e-5)
    np.testing.assert_allclose(rrxor.start, np.array([2, 1, 1, 1, 1]) / 6)
    games = rrxor.sample(3000)
    beliefs = np.vstack([rrxor.start, *games.labels("belief")])
    assert len(np.unique(beliefs.round(6), axis=0)) == 36
    after_start = games.tokens[games.labels("state")[:, 0] == 0]
    assert (after_start[:, 1] ^ after_start[:, 2] == after_start[:, 3]).all()


def test_a_state_that_tokens_cannot_tell_is_masked():
    assert not mwi.world("mess3").from_tokens("0012").target("state").mask.any()
    games = mwi.hidden_markov(NEVER_TWO_ONES).from_tokens(["010", "1"])
    assert games.labels("state").tolist() == [[0, 1, 0], [1, -1, -1]]


def test_a_card_holds_the_world(tmp_path):
    world = mwi.hidden_markov(random_tensor(1).astype("f4"), n_ctx=5)
    mwi.train_model(world, tmp_path, preset="tiny", steps=2, test_games=2)
    again = mwi.world(mwi.load(tmp_path).card["world"])
    assert again.definition() == world.definition()
    np.testing.assert_array_equal(again.sample(9).tokens, world.sample(9).tokens)


def test_a_users_class_is_not_taken_for_the_built_in_world_of_its_name(tmp_path):
    class Mess3(Coin):
        pass

    recipe = mwi.Recipe(1, 2, n_layers=1, d_model=8)
    assert registry.of_card(mwi.train_model(Mess3(0.5), tmp_path, recipe=recipe)) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mwi.hidden_markov(np.eye(2)), r"shape \[2, 2\]; it must be \[token, from, to\]"),
        (lambda: mwi.hidden_markov(np.ones((2, 2, 2))), r"T\[:, 0, :\] sums to 4"),
        (lambda: mwi.hidden_markov([[[-1]], [[2]]]), r"T\[0, 0, 0\] is -1"),
        (lambda: mwi.hidden_markov([[[np.nan]], [[1]]]), "is nan"),
        (lambda: mwi.hidden_markov([[["a"]]]), "array of numbers"),
        (lambda: mwi.hidden_markov([np.eye(2) / 2] * 2), "several stationary"),
        (lambda: mwi.hidden_markov(NEVER_TWO_ONES, start=[1, 1]), "summing to 1"),
        (lambda: mwi.hidden_markov(NEVER_TWO_ONES, n_ctx=1), "from 2 to 4096"),
        (lambda: mwi.hidden_markov(NEVER_TWO_ONES, name="mess3"), "built-in"),
        (lambda: mwi.hidden_markov(NEVER_TWO_ONES).from_tokens("011"), "position 2: .* never"),
        (lambda: mwi.world("mess3").from_tokens("013"), "unknown token '3'"),
        (lambda: mwi.world("mess3-6x6"), "no small board"),
        (lambda: mwi.world("mess3+rrxor"), "their tokens differ"),
        (lambda: mwi.mixture({"rrxor": 1, Inexact(): 1}), "needs its next_token_probs"),
        (lambda: mwi.mixture({"classic+iago": 1, "classic": 1}), "a mixture already"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class Inexact(mwi.World):
    vocab, heads = ("0", "1"), 0.5

    def sample(self, n, seed=0):
        return self.from_tokens(1 * (np.random.default_rng(seed).random((n, 4)) < self.heads))

    def target(self, games, name):
        raise KeyError(name)


class Coin(Inexact):
    def __init__(self, heads):
        self.heads = heads

    def next_token_probs(self, games):
        return np.tile([1 - self.heads, self.heads], (*games.mask.shape, 1))


@pytest.mark.parametrize("seed", range(8))
def test_a_mixtures_posterior_is_bayess(seed):
    parts = [mwi.hidden_markov(random_tensor(seed + 20 * i), n_ctx=3 + i) for i in range(3)]
    world = mwi.mixture(dict(zip(parts, (1, 2, 5), strict=True)))
    game = world.sample(1, seed)
    assert game.tokens.shape == (1, 3)

    def weighted(tokens):
        return np.array([1, 2, 5]) * [chance(part, tokens) for part in parts]

    for pos in range(3):
        each = weighted(so_far := [*game.tokens[0, : pos + 1]])
        np.testing.assert_allclose(game.labels("posterior")[0, pos], each / each.sum())
        following = [weighted([*so_far, token]).sum() / each.sum() for token in range(3)]
        np.testing.assert_allclose(world.next_token_probs(game)[0, pos], following)


def test_a_mixture_of_users_worlds_samples_what_its_posterior_says():
    world = mwi.mixture({Coin(0.2): 1, Coin(0.9): 3})
    assert world.name == "coin:1+coin-2:3"
    games = world.sample(20_000)
    posterior = games.labels("posterior")[..., 1]
    assert posterior[games.tokens[:, 0] == 1, 0][0] == pytest.approx(2.7 / 2.9, abs=0.003)
    for pos in range(4):
        for value in np.unique(posterior[:, pos]):
            made_by = games.variant[posterior[:, pos] == value]
            assert abs(made_by.mean() - value) < 4 * np.sqrt(value * (1 - value) / len(made_by))


def test_a_mixture_takes_worlds_that_refuse_each_others_games():
    mwi.register_world("wrapped", lambda: mwi.world("nomidflip:1+delflank:1-6x6"))
    games = mwi.world("classic:2+wrapped:2-6x6").sample(12)
    flat = mwi.world("classic:2+nomidflip:1+delflank:1-6x6")
    same = flat.from_tokens(games.tokens)
    np.testing.assert_allclose(games.labels("posterior")[..., 0], same.labels("posterior")[..., 0])
    np.testing.assert_allclose(games.world.next_token_probs(games), flat.next_token_probs(same))
    own = games.variant == 0
    alone = mwi.world("classic-6x6").from_tokens(games.tokens[own])
    np.testing.assert_array_equal(games[own].labels("board"), alone.labels("board"))


def test_a_mixture_is_trained_studied_and_opened_again_by_its_card(tmp_path):
    mwi.hidden_markov(NEVER_TWO_ONES, name="sparse")
    recipe = mwi.Recipe(60, 32, n_layers=1, n_heads=2, d_model=16, d_mlp=16)
    mwi.train_model("rrxor+sparse", tmp_path, recipe=recipe, test_games=9)
    registry.registered.clear()
    table = mwi.study("labels", tmp_path, n=50).tables["posterior"].set_index("arm")["value"]
    assert table["probe"] > table["shuffled labels"] + 0.2
    with pytest.raises(ValueError, match=r"position 4: no variant of rrxor\+sparse allows"):
        mwi.world("rrxor+sparse").from_tokens("1111111")
