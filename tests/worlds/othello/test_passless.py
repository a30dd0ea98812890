import numpy as np
import pytest

import mwi
from tests import oracle


def li_token(move):
    row, column = oracle.square(move)
    index = 8 * row + column
    return index + 1 if index < 27 else index - 1 if index < 35 else index - 3


def test_tokens_boards_and_next_moves_follow_the_oracle_through_passes():
    world, classic = mwi.world("classic-61"), mwi.world("classic").sample(12, seed=3)
    assert (classic.tokens == 65).any()
    games = world.from_classic(classic)
    boards, probs = games.labels("board"), world.next_token_probs(games)
    for index, tokens in enumerate(classic.tokens):
        game, pos = oracle.Game(), 0
        for move in (classic.world.vocab[token] for token in tokens):
            game.play(move)
            if move == "pass":
                continue
            assert games.tokens[index, pos] == li_token(move)
            assert boards[index, pos].tolist() == game.board()
            mover = game.mover
            game.mover = oracle.OTHER[mover] if game.legal() == ["pass"] else mover
            legal = [li_token(move) for move in game.legal() if move != "pass"]
            assert np.flatnonzero(probs[index, pos]).tolist() == legal
            game.mover, pos = mover, pos + 1
        assert games.mask[index].sum() == pos
    np.testing.assert_array_equal(games.labels("legal") == 1, probs > 0)
    np.testing.assert_array_equal(world.from_tokens(games.tokens).mask, games.mask)


def test_real_games_fit(golden):
    games = mwi.world("classic-61").read(golden / "othello_real_games.txt")
    assert (len(games), games.mask.sum()) == (30, 1792)


def test_an_illegal_move_is_named():
    with pytest.raises(ValueError, match="game 0, ply 2"):
        mwi.world("classic-61").from_tokens([20, 1])
