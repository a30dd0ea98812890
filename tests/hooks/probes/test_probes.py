import shutil

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import mwi


@pytest.mark.parametrize(("batch_size", "site"), [(1, "resid_post"), (7, "mlp_out")])
def test_streamed_fit_equals_sklearn_on_the_unmasked_rows(stored, games, batch_size, site):
    model, board = mwi.load(stored), games.target("board")
    mask = np.random.default_rng(0).random(board.mask.shape) < 0.7
    values = np.where(mask[..., None], board.values, 99)  # one leaked position would be no class
    target = mwi.Target(values, mask, "classes", board.names)
    probe = mwi.train_probe(model, games.tensor(), target, site=site, l2=3.0, batch_size=batch_size)

    _, cache = model.run_with_cache(games.tensor())
    one_hot = np.eye(3)[board.values[mask]].reshape(-1, 108)
    for layer in range(2):
        fit = Ridge(alpha=3.0).fit(cache[site, layer][mask].double(), one_hot)
        np.testing.assert_allclose(probe.weight[layer].flatten(1).T, fit.coef_, atol=1e-4)
        np.testing.assert_allclose(probe.bias[layer].flatten(), fit.intercept_, atol=1e-4)


def test_fitting_works_after_the_thread_count_is_set_as_training_sets_it(model, games):
    torch.set_num_threads(torch.get_num_threads())
    assert max(mwi.train_probe(model, games, "board").score(model, games).accuracy) > 0.98


def test_all_layers_take_one_forward_pass(stored, games):
    model, seen = mwi.load(stored), []
    model.add_hook("hook_embed", lambda acts, hook: seen.append(len(acts)))
    mwi.train_probe(model, games, "board")
    assert sum(seen) == len(games)
    assert [name for name, point in model.hook_dict.items() if point.fwd_hooks] == ["hook_embed"]


def test_scores_equal_counting_the_predictions(model, probe, games):
    tokens = games.tokens.copy()
    tokens[::2, 11:] = 0
    ragged = games.world.from_tokens(tokens)
    guesses, truth = probe.predict(model, ragged), ragged.labels("board")
    assert guesses.shape == (8, 24, 32, 36)
    assert (guesses[:, ~ragged.mask] == -1).all()

    right, known = (guesses == truth)[:, ragged.mask], truth[ragged.mask]
    score = probe.score(model, ragged)
    table = score.df.pivot(index="layer", columns="metric", values="value")
    np.testing.assert_allclose(score.accuracy, right.mean((1, 2)))
    np.testing.assert_allclose(table["all_correct"], right.all(2).mean(1))
    np.testing.assert_allclose(table["majority"], (known == probe.counts.argmax(1).numpy()).mean())
    np.testing.assert_allclose(score.among(["mine", "yours"])["value"], right[:, known > 0].mean(1))
    late = score.by_move().query("move == 20")["value"]
    np.testing.assert_allclose(late, (guesses == truth)[:, 1::2, 19].mean((1, 2)))


def test_a_label_with_one_class_a_position(model, games):
    parity = np.broadcast_to(np.arange(32) % 2, games.mask.shape)
    target = mwi.Target(parity, games.mask, "classes", ("black", "white"))
    probe = mwi.train_probe(model, games, target)
    assert probe.predict(model, games.tokens[0]).shape == (8, 1, 32)
    assert probe.score(model, games.world.sample(24, seed=1), target).accuracy[0] > 0.99


def test_a_saved_probe_comes_back_whole(stored, tmp_path):
    model, games = mwi.load(stored), mwi.world("classic+nomidflip-6x6").sample(20)
    probe = mwi.train_probe(model, games, "board", variant="nomidflip", site="resid_mid")
    probe.save(stored / "board.nomidflip.probe.safetensors")
    again = mwi.load_probe(stored, "board", variant="nomidflip")
    for key, value in vars(probe).items():
        np.testing.assert_array_equal(getattr(again, key), value)
    probe.save(tmp_path / "mine.safetensors", half=True)
    half = mwi.load_probe(tmp_path / "mine.safetensors")
    assert half.score(model, games).accuracy == pytest.approx(
        probe.score(model, games).accuracy, abs=1e-3
    )


def test_a_probe_knows_its_model(model, probe, games, stored):
    with pytest.raises(ValueError, match="8 layers of width 256, and the model has 2 of width 64"):
        probe.predict(mwi.load(stored), games)
    other = mwi.load("classic-6x6")
    other.blocks[1].mlp.W_out.data *= 0.9
    with pytest.raises(ValueError, match=r"other weights.*probe.crossed\(\)"):
        probe.predict(other, games[0])
    assert probe.crossed().score(other, games).accuracy[5] > 0.9
    probe.save(stored / "copy")
    shutil.copy(stored / "copy", stored / "board.probe.safetensors")
    with pytest.raises(ValueError, match="fitted on other weights"):
        mwi.load_probe(stored, "board")


def test_bad_input_is_named(stored, games):
    model, board = mwi.load(stored), games.target("board")
    masked = mwi.Target(board.values, ~board.mask, "classes", board.names)
    for label, options, message in [
        ("board", {"site": "resid_pots"}, "nearest are resid_post"),
        ("board", {"kind": "forest"}, "unknown kind"),
        ("board", {"l2": 0}, "positive"),
        (mwi.Target(board.values, board.mask, "numbers"), {"kind": "logistic"}, "needs classes"),
        (mwi.Target(board.values * np.nan, board.mask, "numbers"), {}, "game 0, position 0: NaN"),
        (mwi.Target(board.values, board.mask, "distributions"), {}, "is no distribution"),
        (board, {"variant": "classic"}, "goes with a label's name"),
        (games[:3].target("board"), {}, r"covers \(3, 32\)"),
        (mwi.Target(board.values + 1, board.mask, "classes", board.names), {}, "3 is no class"),
        (masked, {}, "nothing to fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            mwi.train_probe(model, games, label, **options)
    model.W_E.data.fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        mwi.train_probe(model, games, "board")


def test_a_list_of_features_gets_a_direction_each(probe):
    each = [probe.direction(5, feature=square, to="mine") for square in ("c3", "a1", "f6")]
    assert torch.equal(probe.direction(5, feature=["c3", "a1", "f6"], to="mine"), torch.stack(each))
    assert probe.direction(5, feature="a1", to=["mine", "yours"]).shape == (2, 256)


def test_games_of_a_world_may_come_as_names_or_as_ragged_lists(model, probe, games):
    ragged = [games.tokens[0, :9].tolist(), games.tokens[1, :5].tolist()]
    names = [" ".join(games.world.vocab[token] for token in game) for game in ragged]
    padded = games.world.from_tokens([ragged[0], ragged[1] + [0] * 4])
    for given in (ragged, names, mwi.prompts(model, names)):
        assert probe.score(model, given).accuracy == probe.score(model, padded).accuracy
        assert mwi.evaluate(model, given).alpha == mwi.evaluate(model, padded).alpha
