import gzip
import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

import mwi
from tests import oracle

PERFT = {
    "classic": [4, 12, 56, 244, 1396, 8200, 55092, 390216],
    "iago": [4, 12, 56, 244, 1396, 8200, 55092, 390216],
    "nomidflip": [4, 12, 56, 244, 1396, 8264, 55864, 399844],
    "delflank": [16, 256, 4804, 89316, 1839204, 37399744],
}


def world_of(variant, size):
    return mwi.world(variant + "-6x6" * (size == 6))


@pytest.mark.parametrize("variant", oracle.VARIANTS)
@pytest.mark.slow
def test_perft(variant):
    world, counts = mwi.world(variant), [0] * len(PERFT[variant])

    def count(sequences):
        depth = sequences.shape[1]
        legal = world.from_tokens(sequences).labels("legal")[:, -1]
        counts[depth] += np.count_nonzero(legal)
        if depth + 1 < len(counts):
            parents, tokens = np.nonzero(legal)
            longer = np.column_stack([sequences[parents], tokens])
            for start in range(0, len(longer), 20_000):
                count(longer[start : start + 20_000])

    openings = np.unique(world.sample(1000).tokens[:, :1], axis=0)
    counts[0] = len(openings)
    count(openings)
    assert counts == PERFT[variant]


def test_every_ply_of_the_golden_games(golden):
    with gzip.open(golden / "othello_games.jsonl.gz") as file:
        records = [json.loads(line) for line in file]
    assert len(records) == 400
    for record in records:
        world = mwi.world(record["variant"])
        game = world.from_tokens(record["tokens"])
        assert [world.vocab[token] for token in record["tokens"]] == record["moves"]
        for pos, board in enumerate(game.labels("board")[0]):
            assert "".join((".WB" if pos % 2 else ".BW")[c] for c in board) == record["boards"][pos]
        for probs, legal in zip(world.next_token_probs(game)[0], record["legal"][1:], strict=False):
            found = {world.vocab[token]: probs[token] for token in np.flatnonzero(probs)}
            assert found == pytest.approx(dict.fromkeys(legal, 1 / len(legal)))


@given(st.sampled_from(oracle.VARIANTS), st.sampled_from([6, 8]), st.integers(0, 2**70))
def test_sampled_games_replay_in_the_oracle(variant, size, seed):
    sampled, game = world_of(variant, size).sample(1, seed), oracle.Game(variant, size)
    assert sampled.tokens.shape == (1, size**2 - 4)
    labels = sampled.tokens[0], sampled.labels("board")[0], sampled.labels("legal")[0]
    for token, board, legal in zip(*labels, strict=True):
        game.play(game.legal_tokens()[token])
        assert board.tolist() == game.board()
        assert set(np.flatnonzero(legal)) == set(game.legal_tokens())


@pytest.mark.parametrize("variant", oracle.VARIANTS)
def test_each_move_is_uniform_over_the_legal_ones(variant):
    world = mwi.world(variant)
    games = world.sample(3000, seed=1)
    legal = games.labels("legal")[:, :-1]
    ranks = np.take_along_axis(legal.cumsum(-1), games.tokens[:, 1:, None], -1)[..., 0]
    for n_legal in (7, 10, 12):
        observed = np.bincount(ranks[legal.sum(-1) == n_legal], minlength=n_legal + 1)[1:]
        assert chisquare(observed).pvalue > 1e-3


def test_games_that_end_early_are_redrawn_and_a_third_hold_a_pass():
    passes = mwi.world("classic").sample(50_000, seed=0).tokens == 65
    assert not (passes[:, :-2] & passes[:, 1:-1]).any()
    assert passes.any(1).mean() == pytest.approx(0.35, abs=0.02)


@pytest.mark.slow
def test_a_seed_gives_the_same_games_on_any_number_of_threads(tmp_path):
    world = mwi.world("classic+delflank")
    code = (
        "import mwi, numpy; numpy.save('t', mwi.world('classic+delflank').sample(20000, 7).tokens)"
    )
    for threads in ("1", "5"):
        env = {**os.environ, "NUMBA_NUM_THREADS": threads}
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, check=True)
        np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), world.sample(20_000, 7).tokens)
    np.testing.assert_array_equal(world.sample(9, 7).tokens, world.sample(5000, 7).tokens[:9])
    assert (world.sample(9, 7).tokens != world.sample(9, 8).tokens).any(1).all()


def test_episodes_select_games_and_keep_their_labels():
    games = mwi.world("classic+nomidflip").sample(6)
    assert games.tokens.dtype == np.int64
    for index, rows in [(slice(2, 4), [2, 3]), (-1, [5]), ([4, 0], [4, 0])]:
        np.testing.assert_array_equal(games[index].labels("board"), games.labels("board")[rows])
    assert [len(game) for game in games] == [1] * 6
    games.tensor().zero_()
    assert games.tokens.all()


def test_padding_is_masked_everywhere():
    world = mwi.world("classic")
    tokens = oracle.tokens(oracle.random_game(random.Random(0)))
    games = world.from_tokens([tokens[:5], [*tokens[:2], 0, 0, 0]])
    assert games.mask.sum(1).tolist() == [5, 2]
    for name in world.label_names:
        np.testing.assert_array_equal(games.target(name).mask, games.mask)
    assert (games.labels("board")[1, 2:] == -1).all()
    np.testing.assert_allclose(world.next_token_probs(games).sum(-1), games.mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: w.from_tokens([[38, 44], [38, 1]]), r"game 1, ply 2: token 1 \(a1\) is illegal"),
        (lambda w: w.from_tokens([38, 65]), r"ply 2: token 65 \(pass\) is illegal"),
        (lambda w: w.from_tokens([38, 0, 44]), "ply 2: padding before the last move"),
        (lambda w: w.from_tokens([38, 66]), "position 1: 66 is no token"),
        (lambda w: w.from_tokens([38, -1]), "-1 is no token"),
        (lambda w: w.from_tokens([38.5]), "38.5 is no token"),
        (lambda w: w.from_tokens([[38, 44], [38]]), "differ in length"),
        (lambda w: w.from_tokens([None]), "whole numbers"),
        (lambda w: w.from_tokens([]), "non-empty"),
        (lambda w: w.sample(10**9), "0 to 10,000,000"),
        (lambda w: w.sample(1, seed=-1), "negative"),
        (lambda w: w.sample(1).labels("bord"), "unknown label 'bord'"),
        (lambda w: w.sample(1).labels("board", variant="iago"), "no variant 'iago'"),
        (lambda w: w.next_token_probs(mwi.world("iago").sample(1)), "game 0, ply 1"),
        (lambda w: w.next_token_probs(mwi.world("classic-6x6").sample(1)), "do not fit"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(mwi.world("classic"))
