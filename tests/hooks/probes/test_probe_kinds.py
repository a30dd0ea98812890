"""Each kind of probe on each kind of label, where the activations are a table that we set."""

import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, r2_score
from torch import nn

import mwi
from mwi import stats
from mwi.hooks.probes import descent
from tests.dial import padded

RNG = np.random.default_rng(0)
POINTS = RNG.standard_normal((4000, 6))
TOKENS = np.arange(4000).reshape(400, 10)
EVERY = np.ones(TOKENS.shape, dtype=bool)
FIT, TEST = TOKENS[:300], TOKENS[300:]
CHANCES = torch.tensor(2 * POINTS[:, :3]).softmax(1).numpy()
LABELS = {
    "classes": (CHANCES.cumsum(1) < RNG.random((4000, 1))).sum(1),
    "numbers": np.stack([POINTS[:, 0] * 50 + 1000, POINTS[:, 1] * POINTS[:, 2] * 50], 1),
    "distributions": CHANCES,
}


@pytest.fixture(scope="module")
def table():
    """Far from zero, on scales a thousand apart."""
    weight = torch.tensor(POINTS * [0.3, 1, 300, 1, 1, 1] + 40).float()
    return mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(weight)), sites=["0"])


def target(kind, tokens, values=None):
    return mwi.Target((LABELS[kind] if values is None else values)[tokens], tokens >= 0, kind)


@pytest.mark.parametrize("window", [700, 4000])
def test_a_logistic_probe_matches_sklearn_even_on_sorted_games(table, monkeypatch, window):
    monkeypatch.setattr(descent, "_MOST_ROWS", window)
    labels = LABELS["classes"]
    by_class = np.argsort(labels[:3000]).reshape(300, 10)
    options = {"kind": "logistic", "batch_size": 20}
    probe = mwi.train_probe(table, by_class, target("classes", by_class), **options)
    oracle = LogisticRegression().fit(POINTS[:3000], labels[:3000]).predict_proba(POINTS[3000:])
    ours = probe.probabilities(table, TEST).reshape(-1, 3)
    assert log_loss(labels[3000:], ours) == pytest.approx(log_loss(labels[3000:], oracle), abs=0.01)


def test_only_an_mlp_reads_a_product(table):
    values = (POINTS[:, 0] * POINTS[:, 1] > 0).astype(int)
    accuracy = {}
    for kind in ("linear", "logistic", "mlp"):
        probe = mwi.train_probe(table, FIT, target("classes", FIT, values), kind=kind)
        accuracy[kind] = probe.score(table, TEST, target("classes", TEST, values)).accuracy[0]
    assert accuracy["mlp"] > 0.95 > 0.6 > max(accuracy["linear"], accuracy["logistic"])


@pytest.mark.parametrize(("kind", "least", "most"), [("linear", 0.4, 0.6), ("mlp", 0.98, 1)])
def test_r2_equals_sklearns(table, kind, least, most):
    probe = mwi.train_probe(table, FIT, target("numbers", FIT), kind=kind)
    guesses, truth = probe.predict(table, TEST).reshape(-1, 2), LABELS["numbers"][3000:]
    score = probe.score(table, TEST, target("numbers", TEST))
    assert score.r2[0] == pytest.approx(r2_score(truth, guesses, multioutput="variance_weighted"))
    row = score.df.iloc[0]
    assert least < row["low"] < row["value"] < row["high"] < most


def test_distributions(table):
    kl = {}
    for kind in ("linear", "logistic", "mlp"):
        probe = mwi.train_probe(table, FIT, target("distributions", FIT), kind=kind)
        guesses, truth = probe.predict(table, TEST).reshape(-1, 3), CHANCES[3000:]
        np.testing.assert_allclose(guesses.sum(1), 1, atol=1e-5)
        score = probe.score(table, TEST, target("distributions", TEST)).df.set_index("metric")
        kl[kind] = score["value"]["kl"]
        assert kl[kind] == pytest.approx((truth * np.log(truth / guesses)).sum(1).mean(), abs=1e-5)
    assert max(kl["logistic"], kl["mlp"]) < 0.01 < kl["linear"] < score["value"]["kl_of_mean"]


@pytest.mark.parametrize(
    ("label", "kind"), [("classes", "logistic"), ("numbers", "mlp"), ("distributions", "linear")]
)
def test_every_kind_saves_whole_and_leaves_the_global_generator(table, tmp_path, label, kind):
    state = torch.get_rng_state()
    probe = mwi.train_probe(table, FIT[:40], target(label, FIT[:40]), kind=kind, hidden=8)
    assert torch.equal(torch.get_rng_state(), state)
    probe.save(tmp_path / "probe")
    again = mwi.load_probe(tmp_path / "probe")
    for key, value in vars(probe).items():
        np.testing.assert_array_equal(getattr(again, key), value)
    np.testing.assert_array_equal(again.predict(table, TEST), probe.predict(table, TEST))


@pytest.mark.parametrize("kind", ["linear", "logistic"])
def test_padding_changes_nothing(table, kind):
    lengths, found = RNG.integers(1, 11, 400), []
    for filler in (0, 7):
        mask = np.arange(10) < lengths[:, None]
        games = padded(np.where(mask, TOKENS, filler), lengths, 4000)
        label = mwi.Target(
            np.where(mask, LABELS["classes"][TOKENS], 99 * filler), EVERY, "classes", tuple("abc")
        )
        probe = mwi.train_probe(table, games, label, kind=kind)
        found.append((probe.weight, probe.score(table, games, label).accuracy))
    assert probe.counts.sum() == lengths.sum()
    torch.testing.assert_close(*found)


def test_interventions_set_a_number_or_a_logistic_probes_class(table):
    probe = mwi.train_probe(table, FIT, target("numbers", FIT))
    with mwi.intervene(table, probe, feature=0, to=900):
        np.testing.assert_allclose(probe.predict(table, TEST)[0, :, -1, 0], 900, atol=0.05)
    probe = mwi.train_probe(table, FIT, target("classes", FIT), kind="logistic")
    with mwi.intervene(table, probe, to=2):
        assert probe.probabilities(table, TEST)[0, :, -1, 2].min() > 0.8
    with pytest.raises(ValueError, match="no directions"):
        mwi.train_probe(table, FIT, target("classes", FIT), kind="mlp", hidden=4).direction(0, to=1)


def test_no_game_is_on_both_sides_of_the_split():
    """Each game is one token repeated, with a label of its own: easy to learn by heart."""
    model = mwi.wrap(nn.Sequential(nn.Embedding.from_pretrained(torch.eye(200))), sites=["0"])
    tokens = np.arange(200).repeat(8).reshape(200, 8)
    label = mwi.Target(tokens % 2, tokens >= 0, "classes")
    assert mwi.train_probe(model, tokens, label).score(model, tokens, label).accuracy == [1]
    assert mwi.evaluate_probe(model, tokens, label).df["value"].max() < 0.65


def test_a_trained_model_stands_clear_of_its_controls(model, games):
    result = mwi.evaluate_probe(model, games.world.sample(40, seed=2), "board")
    rows = result.df.query("layer == 5").set_index("arm")
    assert rows["low"]["probe"] > 0.95 > 0.8 > rows["high"].drop("probe").max()
    assert result.probe.label == "board"
    assert len(result.plot().data) == 8


def test_tallies_stay_the_same_size_and_keep_their_intervals():
    values, tally, sizes = RNG.random((10_000, 3)), stats.Tally(), []
    tracemalloc.start()
    for part in np.split(values, 10):
        tally.add(total=part, n=np.ones((len(part), 1)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[-1] < 1.2 * sizes[0]
    whole = stats.ratio(values, np.ones((10_000, 1)))
    np.testing.assert_allclose(stats.ratio(tally["total"], tally["n"]), whole, atol=1.5e-3)


def test_a_probe_on_plain_rows_equals_sklearn():
    numbers = POINTS[:, :2] @ [1.0, -2.0]
    probe = mwi.fit_probe(POINTS[:500], numbers[:500], l2=2.0)
    oracle = Ridge(alpha=2.0).fit(POINTS[:500], numbers[:500])
    np.testing.assert_allclose(probe(POINTS[500:]), oracle.predict(POINTS[500:]), atol=1e-4)
    signs = mwi.fit_probe(POINTS[:500], numbers[:500] > 0)
    assert (signs.decode(POINTS[500:]).numpy() == (numbers[500:] > 0)).mean() > 0.95
    with pytest.raises(ValueError, match=r"need \[layer, 499, d\]"):
        mwi.fit_probe(POINTS[:500], numbers[:499])
    with pytest.raises(ValueError, match="cannot read activations of shape"):
        probe(POINTS[:, :3])
