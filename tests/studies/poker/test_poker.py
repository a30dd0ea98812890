import json

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

import mwi
from mwi.cli import main
from mwi.studies.poker import decoding, readout, scores, steering
from mwi.studies.poker.cases import Cases
from mwi.worlds.poker import vocab

WORLD = mwi.world("holdem")
HAND = """variant = 'NT'
antes = [0, 0]
blinds_or_straddles = [1, 2]
min_bet = 2
starting_stacks = [200, 200]
actions = ['d dh p1 AsAh', 'd dh p2 ????', 'p2 cbr 6 # <script>alert(1)</script>', 'p1 cc',
  'd db Ad7c2h', 'p1 cc', 'p2 cbr 12', 'p1 cbr 48', 'p2 f']
"""


@pytest.fixture(scope="module")
def holdem():
    return mwi.load("holdem")


@pytest.fixture(scope="module")
def hands():
    return WORLD.sample(300, seed=5)


def overall(table):
    return table.query("street == 'all'")["value"].to_numpy()


def test_gathered_activations_are_those_of_a_whole_run(holdem, hands):
    cases = Cases.of(hands[:40], "equity")
    cache = holdem.run_with_cache(hands[:40].tensor())[1]
    expected = torch.stack([cache["resid_post", i][cases.mask] for i in range(holdem.cfg.n_layers)])
    torch.testing.assert_close(cases.activations(holdem), expected, atol=1e-3, rtol=1e-3)


def test_a_probe_on_gathered_vectors_is_the_librarys(holdem, hands):
    cases = Cases.of(hands, "equity")
    vectors = cases.activations(holdem)
    ours = readout.read(readout.fit(vectors, cases.target, "linear"), vectors)
    theirs = mwi.train_probe(holdem, hands, "equity", l2=0.1).predict(holdem, hands)
    np.testing.assert_allclose(ours.T, theirs[:, cases.mask], atol=2e-3)


def test_raw_inputs_count_only_what_came_before():
    hand = WORLD.from_tokens("N2 S100 AT1 As Ks P2 R100 ME CALL FLOP Ah 7h 2c ME R50 P2 FOLD END")
    before, after = Cases.of(hand, "equity").raw_inputs()[0]
    assert (before[52:104].sum(), after[52:104].sum(), after[104 + 12]) == (0, 3, 2)
    assert (before[121:177].sum(), after[121:177].sum()) == (1, 2)


def test_the_scores_are_those_of_sklearn_and_numpy(hands, monkeypatch):
    rng, cases = np.random.default_rng(0), Cases.of(hands, "category")
    guesses = np.where(rng.random(len(cases.truth)) < 0.6, cases.truth, 1)
    common = np.bincount(cases.truth)[cases.truth] >= 20
    monkeypatch.setattr(scores, "FEWEST_CASES", 20)
    expected = balanced_accuracy_score(cases.truth[common], guesses[common])
    assert overall(scores.balanced_accuracy(cases, guesses[:, None])) == pytest.approx(expected)
    matrix = confusion_matrix(cases.truth, guesses, labels=range(9), normalize="true")
    found = scores.confusion(cases, guesses)["value"]
    np.testing.assert_allclose(found, matrix[matrix.any(1)].ravel())

    cases = Cases.of(hands, "equity")
    noisy = cases.truth + rng.normal(size=len(cases.truth)) / 5
    expected = np.corrcoef(noisy, cases.truth)[0, 1]
    assert overall(scores.correlation(cases, noisy[:, None])) == pytest.approx(expected)


def test_the_gap_runs_from_the_prior_to_the_posterior(hands):
    cases = Cases.of(hands, "belief_buckets")
    prior = hands.labels("belief_buckets", betting=False)[cases.mask]
    found = scores.gap_closed(cases, np.stack([prior, cases.truth], 1))
    np.testing.assert_allclose(overall(found), [0, 1], atol=1e-6)


def test_category_probes_are_fitted_on_balanced_classes():
    counts = np.bincount(decoding.TASKS["category"].cases(12, decoding.FIT_SEED).truth)
    assert counts[:6].tolist() == [120] * 6


def test_the_shifted_policy_is_that_of_a_hand_so_much_stronger():
    cases = steering._decisions(40, 0)
    rows = steering._policy(cases)
    exact = WORLD.next_token_probs(cases.hands)[cases.mask][:, vocab.ACTION : vocab.SHOW]
    np.testing.assert_array_equal(rows[:, 0], exact)
    assert (np.diff(rows[:, [1, 2, 0, 3, 4], 0]) <= 0).all()  # the stronger, the fewer folds


@pytest.mark.slow
def test_the_shipped_model_and_probes_on_fresh_hands(holdem, hands):
    assert mwi.evaluate(holdem, hands).alpha > 0.98
    assert mwi.load_probe("holdem", "equity").score(holdem, hands).r2[-2] > 0.81
    assert max(mwi.load_probe("holdem", "category").score(holdem, hands).accuracy) > 0.6
    cases = Cases.of(hands, "belief_buckets")
    guesses = mwi.load_probe("holdem", "belief_buckets").predict(holdem, hands)[:, cases.mask]
    assert overall(scores.gap_closed(cases, guesses.swapaxes(0, 1))).max() > 0.5


@pytest.mark.slow
def test_the_study_finds_what_its_controls_do_not(tmp_path, capsys):
    assert main(["study", "poker", "--sample", "12", "--json", "--out", f"{tmp_path}/p.html"]) == 0
    (study,) = json.loads(capsys.readouterr().out)["studies"]
    tables = {panel["key"]: panel["df"] for panel in study["panels"]}
    for label in ("category", "equity"):
        rows = [r for r in tables["summary"] if (r["label"], r["probe"]) == (label, "linear")]
        assert [row["arm"] for row in rows if row["high"] >= rows[0]["low"]] == ["model"]
    closed = {row["arm"]: row["value"] for row in tables["steering against the policy"]}
    assert closed["pattern"] > 0.3 > closed["random, as long as the pattern"]
    assert (tmp_path / "p.html").read_text("utf-8").count("Plotly.newPlot(") > 12


def test_the_study_refuses_what_it_cannot_do():
    for options, message in [({"model": "classic"}, "91 tokens"), ({"n": 2000}, "at most 1,000")]:
        with pytest.raises(ValueError, match=message):
            mwi.study("poker", **options)


@pytest.fixture
def report(tmp_path, capsys):

    def run(*arguments):
        options = ["--probe-games", "300", "--json", "--out", f"{tmp_path}/r.html"]
        assert main(["report", "holdem", *arguments, *options]) == 0
        return json.loads(capsys.readouterr().out), (tmp_path / "r.html").read_text("utf-8")

    return run


@pytest.mark.slow
def test_a_real_hand_is_replayed_and_its_commentary_stays_text(tmp_path, report):
    (tmp_path / "hand.phh").write_text(HAND)
    found, page = report("--games", f"{tmp_path}/hand.phh")
    actions = found["actions"]
    assert [row["token"] for row in actions] == ["R100", "CALL", "CALL", "R100", "R100", "FOLD"]
    assert actions[1]["true_equity"] == pytest.approx(0.852037, abs=1e-6)
    assert actions[2]["decoded_equity"] > 0.75
    assert actions[4]["true_strength"] > actions[3]["true_strength"]
    assert sum(actions[3]["decoded_belief"]) == pytest.approx(1)
    assert "&lt;script&gt;alert(1)" in page
    assert "<script>alert(1)" not in page


@pytest.mark.slow
def test_a_seat_with_unknown_cards_has_nothing_decoded(tmp_path, report):
    (tmp_path / "hand.phh").write_text(HAND)
    found, page = report("--games", f"{tmp_path}/hand.phh", "--seat", "2")
    assert {(row["true_equity"], row["decoded_equity"]) for row in found["actions"]} == {
        (None,) * 2
    }
    assert "cards are not in the file" in page


@pytest.mark.slow
def test_a_report_of_the_real_hands(golden, report):
    found, _ = report("--games", str(golden / "phh"), "--skip-invalid")
    assert (found["games"], found["skipped"]) == (16, 2)
    assert {row["hands"] for row in found["scores"]} == {"simulated", "given"}
