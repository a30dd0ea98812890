import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mwi
from tests import oracle

priors = st.dictionaries(st.sampled_from(oracle.VARIANTS), st.integers(1, 99), min_size=1)


def prefix(world, moves):
    return world.from_tokens(oracle.tokens(moves.split()))


@given(priors, st.sampled_from([6, 8]), st.integers(0, 1000))
def test_posterior_and_next_token_equal_exact_fractions(prior, size, seed):
    world = mwi.mixture({name + "-6x6" * (size == 6): w for name, w in prior.items()})
    game = world.sample(1, seed)
    posterior, following = zip(*oracle.beliefs(game.tokens[0], prior, size), strict=True)
    np.testing.assert_allclose(game.labels("posterior")[0], np.array(posterior, float), rtol=1e-9)
    np.testing.assert_allclose(world.next_token_probs(game)[0], np.array(following, float), 1e-9)


def test_values_measured_with_the_metaothello_engine():
    world = mwi.world("classic+delflank")
    game = prefix(world, "f5 f4")
    np.testing.assert_allclose(game.labels("posterior")[0, :, 0], [0.8, 64 / 67])
    probs = dict(zip(world.vocab, world.next_token_probs(game)[0, 0], strict=True))
    assert [probs["f4"], probs["d6"], probs["f6"]] == pytest.approx(
        [0.27917, 0.27917, 0.26667], 1e-4
    )

    game = prefix(mwi.world("classic+nomidflip"), "d3 c3 b3 d2 d1 b2")
    np.testing.assert_allclose(game.labels("posterior")[0, -2:, 0], [1 / 2, 2 / 3])


def test_a_game_too_long_for_its_likelihood_to_be_a_float():
    rng, game, tokens = random.Random(0), oracle.Game("delflank"), []
    for _ in range(3000):  # prefer captures, which keep the board from filling
        legal = game.legal()
        captures = [m for m in legal if m != "pass" and any(game.runs(oracle.square(m)))]
        move = rng.choice(captures if captures and len(game.discs) > 30 else legal)
        tokens.append(game.token(move))
        game.play(move)
    world = mwi.world("classic+delflank")
    games = world.from_tokens(tokens)
    assert np.prod(1 / games.labels("legal")[0].sum(1)) == 0
    np.testing.assert_allclose(world.next_token_probs(games).sum(-1), 1)


def test_what_tokens_cannot_tell_is_masked():
    world = mwi.world("classic+nomidflip")
    open_game = prefix(world, "d3 c3 b3 d2 d1")
    assert open_game.target("board").mask.tolist() == [[True] * 4 + [False]]
    assert not open_game.target("variant").mask.any()
    classic, other = (open_game.labels("board", variant=v)[0, -1] for v in world.variants)
    assert [world.squares[i] for i in np.flatnonzero(classic != other)] == ["d3"]

    settled = prefix(world, "d3 c3 b3 d2 d1 a3")
    assert settled.labels("variant").tolist() == [[1] * 6]
    assert settled.target("board").mask.all()
    assert settled.target("board", variant="classic").mask.tolist() == [[True] * 5 + [False]]


def test_a_sampled_game_has_the_board_of_the_variant_that_made_it():
    weights = {"classic": 0.6, "nomidflip": 0.3, "iago": 0, "delflank": 0.1}
    games = mwi.mixture(weights).sample(4000, seed=0)
    made_by = games.labels("variant")[:, 0]
    np.testing.assert_allclose(np.bincount(made_by) / 4000, list(weights.values()), atol=0.025)
    for game, index in zip(games[:60], made_by, strict=False):
        alone = mwi.world(list(weights)[index]).from_tokens(game.tokens)
        np.testing.assert_array_equal(game.labels("board"), alone.labels("board"))


@given(st.dictionaries(st.sampled_from(oracle.VARIANTS), st.floats(1e-9, 1e9), min_size=1))
def test_a_mixture_can_be_made_again_from_its_name(weights):
    world = mwi.mixture({f"{name}-6x6": weight for name, weight in weights.items()})
    again = mwi.world(world.name)
    assert (again.variants, again.size) == (world.variants, 6)
    np.testing.assert_allclose(again.prior, world.prior)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clasic", "did you mean 'classic'"),
        ("classic-10x10", "unknown world"),
        ("classic+iago-v2", r"for a model; its world is 'classic\+iago'"),
        ("classic+classic", "twice"),
        ("classic-6x6+iago", "cannot mix"),
        ("classic:x+iago", "not a number"),
        ("classic:-1+iago", "not negative"),
        ("classic:nan+iago", "finite"),
        ("classic:0", "positive weight"),
    ],
)
def test_bad_names_are_explained(name, message):
    with pytest.raises(ValueError, match=message):
        mwi.world(name)
