from dataclasses import replace

import numpy as np
import pytest

import mwi
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.recipe import PRESETS
from tests import oracle

WORLD = mwi.world("classic+nomidflip-6x6")
RECIPE = replace(PRESETS["identity"], curriculum_share=0)


def test_revealing_games_keep_exact_targets_and_disputed_moves_weigh_more():
    tokens, targets, weight, _ = Batches(RECIPE, WORLD, seed=0).whole(step=5)
    assert weight.min() == pytest.approx(1 / tokens.size)
    for game, sequence in enumerate(tokens):
        exact = [p for _, p in oracle.beliefs(sequence, {"classic": 1, "nomidflip": 1}, 6)]
        np.testing.assert_allclose(targets[game], np.array(exact, dtype=float), atol=1e-6)
        boards = [oracle.Game(variant, 6) for variant in WORLD.variants]
        for pos, token in enumerate(sequence):
            for board in boards:
                board.play(WORLD.vocab[token])
            disputed = (set(boards[0].legal()) ^ set(boards[1].legal())) - {"pass"}
            heavy = np.flatnonzero(weight[game, pos] > weight.min())
            assert {WORLD.vocab[token] for token in heavy} == disputed


def test_revealing_games_settle_sooner_and_are_classic_as_often_as_asked():
    revealing, ordinary = WORLD.sample_revealing(400, 0, first_share=0.8), WORLD.sample(400)
    classic = [games.labels("posterior")[:, 19, 0] for games in (revealing, ordinary)]
    settled = [np.isin(share, (0, 1)) for share in classic]
    assert settled[0].mean() > 2 * settled[1].mean()
    assert classic[0][settled[0]].mean() == pytest.approx(0.8, abs=0.08)
    assert [RECIPE._classic_share(step) for step in (0, RECIPE.steps - 1)] == [RECIPE.lean, 0.5]


def test_the_preset_needs_both_rule_sets():
    with pytest.raises(ValueError, match="variants with the same tokens, not classic-6x6"):
        Batches(RECIPE, mwi.world("classic-6x6"), 0).whole(0)
