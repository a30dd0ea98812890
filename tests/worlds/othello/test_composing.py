"""Variants of a user's own, against the plain Python engine."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import mwi
from mwi.cli import main
from mwi.models import checkpoint
from mwi.worlds import registry
from mwi.worlds.base import TEST_SEED
from tests import oracle

STRAIGHT = ["n", "e", "s", "w"]
SMALL = mwi.Recipe.preset("short", steps=4, n_layers=2, n_heads=2, d_model=32, d_mlp=32)


def compass(step):
    return {-1: "n", 0: "", 1: "s"}[step[0]] + {-1: "w", 0: "", 1: "e"}[step[1]]


def random_variant(seed, name="own"):
    """Defines it in mwi, and returns its rules for the oracle."""
    rng = random.Random(seed)
    while True:
        inner = [(r, c) for r in range(1, 5) for c in range(1, 5)]
        discs = rng.sample(inner, rng.randint(2, 9))
        starts = tuple(
            tuple(" ".join(oracle.name((r + by, c + by)) for r, c in discs[i::2]) for i in (0, 1))
            for by in (1, 0)
        )
        rules = oracle.Rules(
            tuple(rng.sample(oracle.DIRECTIONS, rng.randint(1, 8))),
            rng.choice(["run", "touch"]),
            rng.choice(["flip", "flip_ends", "remove"]),
            rng.choice([starts, oracle.Rules().starts]),
            *rng.choice([(1, 0), (2, 5), (11, 0)]),
        )
        if oracle.Game(rules).legal() != ["pass"]:
            break
    mwi.othello_variant(
        name,
        directions=map(compass, rules.directions),
        legal=rules.legal,
        effect=rules.effect,
        start=rules.starts[0],
        tokens=lambda move, n: (rules.times * move + rules.plus) % n,
    )
    return rules


@pytest.mark.parametrize("seed", range(40))
def test_random_rules_play_as_in_the_oracle(seed):
    rules = random_variant(seed)
    for size, name in ((8, "own"), (6, "own-6x6")):
        for sampled in mwi.world(name).sample(2, seed):
            game, labels = oracle.Game(rules, size), map(sampled.labels, ("board", "legal"))
            for token, board, legal in zip(sampled.tokens[0], *(x[0] for x in labels), strict=True):
                game.play(game.legal_tokens()[token])
                assert board.tolist() == game.board()
                assert set(np.flatnonzero(legal)) == set(game.legal_tokens())


@pytest.mark.parametrize("seed", range(10))
def test_a_mixture_of_random_rules_has_the_exact_posterior(seed):
    prior = {"classic": 1, random_variant(seed, "one"): 2, random_variant(seed + 100, "two"): 3}
    world = mwi.world("classic:1+one:2+two:3-6x6")
    for game in world.sample(3, seed):
        posterior, following = zip(*oracle.beliefs(game.tokens[0], prior, 6), strict=True)
        np.testing.assert_allclose(game.labels("posterior")[0], np.array(posterior, float), 1e-9)
        np.testing.assert_allclose(world.next_token_probs(game)[0], np.array(following, float))


def test_games_that_end_early_are_sampled_as_often_as_the_exact_distribution_says():
    mwi.othello_variant("up", directions="n e")
    games = mwi.world("classic+up-6x6").sample(3000)
    assert (games.tokens[games.variant == 1, -3:] == 37).all(1).mean() > 0.9
    probs = games.world.next_token_probs(games)[:, :-1]
    played = np.eye(38)[games.tokens[:, 1:]]
    noise = np.sqrt((probs * (1 - probs)).sum((0, 1)))
    assert (abs((played - probs).sum((0, 1))) <= 4 * noise).all()


def test_the_built_in_variants_are_what_their_definitions_say():
    parts = {
        "classic": {},
        "nomidflip": {"effect": "flip_ends"},
        "delflank": {"legal": "touch", "effect": "remove", "start": (["f6", "c3"], "f3 c6")},
        "iago": {"tokens": lambda move, n: (47 * move + 13) % n},
    }
    for name, options in parts.items():
        mwi.othello_variant("again", **options)
        ours, theirs = (mwi.world(f"{each}-6x6").sample(2000) for each in ("again", name))
        np.testing.assert_array_equal(ours.tokens, theirs.tokens)


def runs(board, row, column):
    for dr, dc in ((-1, 0), (1, 0), (0, -1), (0, 1)):
        run, r, c = [], row + dr, column + dc
        while 0 <= r < len(board) and 0 <= c < len(board) and board[r, c] == 2:
            run, r, c = [*run, (r, c)], r + dr, c + dc
        if 0 <= r < len(board) and 0 <= c < len(board) and board[r, c] == 1:
            yield from run


def legal(board):
    size = range(len(board))
    return [[not board[r, c] and any(runs(board, r, c)) for c in size] for r in size]


def effect(board, row, column):
    for square in [*runs(board, row, column), (row, column)]:
        board[square] = 1
    return board


@pytest.mark.parametrize("functions", [{"legal": legal, "effect": effect}, {"effect": effect}])
@pytest.mark.parametrize("suffix", ["", "-6x6"])
def test_functions_give_all_that_the_same_rules_composed_do(functions, suffix):
    found = []
    for options in ({}, functions):
        mwi.othello_variant("own", directions=STRAIGHT, **options)
        world = mwi.world(f"classic+own{suffix}")
        games, revealing = world.sample(6, 2**63 - 1), world.sample_revealing(3, 0, 0.5)
        moves = " ".join(world.vocab[t] for t in games.tokens[0, :20] if world.vocab[t] != "pass")
        found.append(
            [games.tokens, revealing.tokens, world.disputed_moves(revealing)]
            + [world.from_tokens(moves).tokens, world.pairs(2)[1].tokens]
            + [games.labels(label) for label in world.label_names]
        )
    for composed, plain in zip(*found, strict=True):
        np.testing.assert_array_equal(composed, plain)
    assert world.token_symmetries() is None


@pytest.mark.parametrize(
    ("options", "tied"),
    [
        ({"directions": STRAIGHT}, True),
        ({"directions": "ne nw se sw", "legal": "touch"}, True),
        ({"start": ("c3 f6 f3 c6", "d4 e5 e4 d5"), "legal": "touch"}, True),
        ({"directions": "n s"}, False),
        ({"directions": "n e s w ne sw"}, False),
        ({"start": ("d4 e4", "d5 e5")}, False),
        ({"start": ("e4 d5 c3", "d4 e5")}, False),
    ],
)
def test_only_rules_with_the_boards_symmetries_are_tied(options, tied):
    world = mwi.othello_variant("own", **options)
    assert (mwi.world("classic+own").token_symmetries() is not None) == tied
    if tied:  # the four symmetries that keep each diagonal, under which a tied model is invariant
        games = world.sample(20)
        for image in world.token_symmetries()[0, [0, 3, 4, 7]]:
            moved = world.next_token_probs(world.from_tokens(image[games.tokens]))
            np.testing.assert_allclose(moved[..., image], world.next_token_probs(games))


def trained(folder, **options):
    mwi.othello_variant("own", **options)
    mwi.train_model("classic+own-6x6", folder, recipe=SMALL, test_games=2)
    return folder


def test_a_card_holds_its_rules_whatever_the_name_has_come_to_mean(tmp_path):
    first = trained(tmp_path / "a", directions=STRAIGHT, tokens=lambda move, n: n - 1 - move)
    games = mwi.world("classic+own-6x6").sample(5).tokens
    second = trained(tmp_path / "b", effect="remove")
    with pytest.raises(ValueError, match="holds another run, whose definition"):
        mwi.train_model("classic+own-6x6", first, recipe=SMALL)
    np.testing.assert_array_equal(registry.of_card(mwi.load(first).card).sample(5).tokens, games)

    registry.registered.clear()
    np.testing.assert_array_equal(mwi.world(mwi.load(first).card["world"]).sample(5).tokens, games)
    mwi.load(second)
    with pytest.raises(ValueError, match="different rules under the name 'own'"):
        mwi.world("own")


def test_functions_have_to_be_given_again_and_unchanged(tmp_path):
    trained(tmp_path, legal=legal, effect=effect)
    registry.registered.clear()
    with pytest.raises(ValueError, match="names no world that is known here"):
        mwi.study("quality", tmp_path, n=12)
    mwi.othello_variant("own", legal=legal)
    with pytest.raises(ValueError, match="no longer those that this model was trained on"):
        mwi.study("quality", tmp_path, n=12)
    mwi.othello_variant("own", legal=legal, effect=effect)
    assert mwi.study("quality", tmp_path, n=12).settings["variants"] == "classic+own"


def test_a_version_2_card_opens_with_its_variant(request):
    folder = request.config.rootpath / "tests/fixtures/v2/model"
    model = mwi.load(folder)
    games = mwi.world(model.card["world"]).sample(2, TEST_SEED)
    assert mwi.evaluate(model, games).kl == pytest.approx(model.card["metrics"]["kl"], abs=1e-4)


@pytest.mark.parametrize(
    "definition",
    [[], {"own": 3}, {"classic": {"kind": "othello"}}, {"own": {"kind": "othello", "legal": "os"}}],
)
def test_a_damaged_definition_is_refused(definition, stored):
    card = checkpoint.read_card(stored) | {"world": "own-6x6", "definition": definition}
    (stored / "card.json").write_text(json.dumps(card))
    with pytest.raises(ValueError, match=r"damaged|built-in"):
        mwi.study("quality", stored, n=12)


@pytest.mark.slow
def test_a_variant_goes_through_pairs_edits_studies_the_report_and_the_explorer(tmp_path):
    mwi.othello_variant("own", directions=STRAIGHT)
    world = mwi.world("own+classic-6x6")
    recipe = replace(SMALL, telling_share=0.5, dispute_weight=2, lean=0.8)
    card = mwi.train_model(world, tmp_path, recipe=recipe, test_games=2)
    assert card["tied"]
    assert any("80% of those were own" in note for note in card["notes"])
    clean, corrupt = world.pairs(4, settling=True)
    assert clean.labels("posterior")[:, -1].tolist() == [[0, 1]] * 4
    assert world.only_in("own", clean, corrupt).any(1).all()

    registry.registered.clear()
    for name in ("geometry", "cross-probes", "prior", "routing"):
        assert "NoMidFlip" not in mwi.study(name, tmp_path, n=12).caption
    options = ["--sample=5", "--probe-games=20", f"--out={tmp_path}/page.html"]
    assert main(["report", str(tmp_path), *options]) == 0
    explorer = mwi.explore(tmp_path, move=3, steer=1)
    assert f"mwi.load({str(tmp_path)!r}" in explorer.code


@pytest.mark.slow
def test_a_checkpoint_of_a_variant_opens_in_a_fresh_process(tmp_path):
    trained(tmp_path, directions=STRAIGHT)
    command = [sys.executable, "-m", "mwi", "study", "quality", "--model", tmp_path, "--sample=12"]
    found = json.loads(subprocess.check_output([*command, "--json", f"--out={tmp_path}/a.html"]))
    here = mwi.study("quality", tmp_path, n=12).tables["overall"]["value"]
    np.testing.assert_allclose(
        [row["value"] for row in found["studies"][0]["panels"][0]["df"]], here
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "classic"}, "built-in"),
        ({"name": "a+b"}, "letters, digits"),
        ({"directions": ["north"]}, "unknown direction 'north'"),
        ({"directions": []}, "unknown direction"),
        ({"legal": "near"}, "use one of run, touch"),
        ({"effect": "swap"}, "use one of flip, flip_ends, remove"),
        ({"start": ("d4", "d4")}, "no square twice"),
        ({"start": "d4 e5"}, "Black's squares and then White's"),
        ({"start": ("i9", "d4")}, "Black's squares and then White's"),
        ({"directions": ["ne"]}, "neither side has a legal move"),
        ({"tokens": lambda move, n: 5 * move % n}, r"tokens\(move, 65\) must give each"),
        ({"tokens": [1, 2]}, "takes a function"),
        ({"legal": lambda board: [(2, 3)]}, r"true or false for each square, as \[8, 8\]"),
        ({"legal": lambda board: board >= 0}, "allows an occupied square"),
        ({"effect": lambda board, row, column: None}, "0, 1 or 2 for each square"),
        ({"effect": lambda board, row, column: board}, "must put the mover's disc"),
    ],
)
def test_bad_rules_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mwi.othello_variant(**{"name": "own"} | options).sample(1)


def test_a_start_on_the_edge_has_no_small_board():
    mwi.othello_variant("own", start=("a1", "b1"))
    with pytest.raises(ValueError, match="has no 6x6"):
        mwi.world("own-6x6")
