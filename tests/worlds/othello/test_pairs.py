"""Pairs of games, the labels of a move, and numbers drawn as boards."""

import numpy as np
import pytest

import mwi
from tests import oracle


def moves(games, index):
    return [games.world.vocab[token] for token in games.tokens[index, games.mask[index]]]


def legal(line, **rules):
    game = oracle.Game(**rules)
    for move in line:
        if move not in game.legal():
            return False
        game.play(move)
    return True


@pytest.mark.parametrize(("pos", "place"), [(-1, 11), (8, 8)])
def test_pairs_are_legal_and_differ_in_one_move(pos, place):
    world = mwi.world("classic-6x6")
    clean, corrupt = world.pairs(12, seed=1, length=12, pos=pos)
    assert (clean.tokens != corrupt.tokens).nonzero()[1].tolist() == [place] * 12
    assert all(legal(moves(games, i), size=6) for games in (clean, corrupt) for i in range(12))
    assert np.array_equal(world.pairs(12, seed=1, length=12, pos=pos)[1].tokens, corrupt.tokens)
    assert not np.array_equal(world.pairs(12, seed=2, length=12, pos=pos)[0].tokens, clean.tokens)


def test_a_settling_move_tells_the_variant():
    world = mwi.world("classic+nomidflip-6x6")
    clean, corrupt = world.pairs(8, settling=True)
    assert (clean.tokens != corrupt.tokens).nonzero()[1].tolist() == [13] * 8
    for games, own, other in [(clean, "nomidflip", "classic"), (corrupt, "classic", "nomidflip")]:
        for index in range(8):
            line = moves(games, index)
            assert legal(line, variant=own, size=6)
            assert legal(line[:13], variant=other, size=6)
            assert not legal(line[:14], variant=other, size=6)
        only = world.only_in(own, clean, corrupt)
        assert only.any(1).all()
        assert (world.next_token_probs(games)[:, -1][only] > 0).all()


@pytest.mark.parametrize("name", ["holdem", "classic-61", "classic+iago"])
def test_other_worlds_have_pairs(name):
    world = mwi.world(name)
    clean, corrupt = world.pairs(4, length=9)
    assert (clean.tokens != corrupt.tokens).sum(1).tolist() == [1] * 4
    assert (world.next_token_probs(clean)[range(4), -2, corrupt.tokens[:, -1]] > 0).all()


@pytest.mark.parametrize("variant", ["classic", "nomidflip", "delflank"])
def test_the_labels_of_a_move_are_the_oracles(variant):
    games = mwi.world(f"{variant}-6x6").sample(4)
    labels = {name: games.labels(name) for name in ("colour", "flipped", "played")}
    squares = np.array(games.world.squares)
    for index in range(4):
        game = oracle.Game(variant=variant, size=6)
        for pos, move in enumerate(moves(games, index)):
            before = {oracle.name(at): disc for at, disc in game.discs.items()}
            game.play(move)
            after = {oracle.name(at): disc for at, disc in game.discs.items()}
            colour, flipped, played = (values[index, pos] for values in labels.values())
            assert [" BW"[c] for c in colour] == [after.get(square, " ") for square in squares]
            assert {*squares[flipped == 1]} == {s for s in before if after.get(s) != before[s]}
            assert {*squares[played == 1]} == {move} - {"pass"}


def test_values_are_drawn_on_their_own_squares():
    world = mwi.world("classic-6x6")
    by_token = np.array([name == "e2" for name in world.vocab])
    by_square = np.array([name == "e2" for name in world.squares])
    for values in (by_token, by_square, by_square.reshape(6, 6)):
        (board,) = world.plot(values).data
        (row,), (column,) = np.nonzero(board.z)
        assert (board.x[column], board.y[row]) == ("e", 2)
    assert len(world.plot(np.ones((3, 36)), titles="abc").data) == 3
    with pytest.raises(ValueError, match="give 36 for the squares or 38"):
        world.plot(np.ones(64))
