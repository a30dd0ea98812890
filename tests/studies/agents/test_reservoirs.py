import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import mwi
from mwi.cli import main
from mwi.reservoirs import networks
from mwi.studies.agents import agreement, properties, records, returns, runs


@pytest.fixture(scope="module")
def shipped():
    return records.read(runs.SHIPPED)


@pytest.mark.slow
def test_the_shipped_grid_is_whole_and_its_report_trains_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["study", "reservoirs", "--json"]) == 0
    (study,) = json.loads(capsys.readouterr().out)["studies"]
    tables = {panel["key"]: panel["df"] for panel in study["panels"]}
    assert (len(tables["returns"]), study["settings"]["seeds"]) == (43 * 4, 3)
    assert {"agreement", "biology", "controls", "knock-outs", "sign test"} <= tables.keys()
    assert all(row["q"] >= row["p"] - 1e-12 for row in tables["contingency"])
    assert [path.name for path in tmp_path.iterdir()] == ["reservoirs.html"]


def test_a_grid_trains_and_is_not_repeated(tmp_path):
    grid = {"tasks": ["CartPole-v1"], "seeds": 1, "steps": 1, "keep": tmp_path}
    first = mwi.study("reservoirs", reservoirs=["tyson1999", "identity-2"], **grid)
    files = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    again = mwi.study("reservoirs", reservoirs=["tyson1999", "identity-2"], **grid)
    assert len(files) == 4
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*")}
    assert first.tables["returns"].equals(again.tables["returns"])
    assert first.tables["controls"]["verdict"].tolist() == ["no clear difference"]  # of one seed
    first.save(tmp_path / "study.json")
    assert mwi.load_study(tmp_path / "study.json").tables.keys() == first.tables.keys()


def test_the_papers_grid_is_one_option(monkeypatch):
    asked = {}
    monkeypatch.setattr(runs, "make", lambda task: open(__file__))  # noqa: SIM115
    monkeypatch.setattr(runs, "run_jobs", lambda work, _: asked.update(work) or [None] * len(work))
    runs.grid(paper=True)
    assert len(asked) == 17 * 16 * 4
    assert sum(run.steps for run in asked.values()) == 17 * 4 * 61_400_000


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    draws = returns.iqm([np.array([0.0, 1, 2, 100]), np.array([-100.0, 3, 4, 5])])
    found = returns.summary(draws)
    assert found["low"] < found["value"] == 2.5 < found["high"]


def test_the_final_reward_weighs_episodes_in_the_last_two_tenths(shipped):
    curve = [[step, 1 + step % 2, step] for step in range(1, 21)]
    record = replace(shipped[0], arrays={"curve": np.array(curve, dtype=float)})
    assert returns.table([record])["final"].item() == pytest.approx((52 / 3 + 58 / 3) / 2)


def test_similarity_ignores_what_does_not_change_a_choice():
    logits = np.random.default_rng(0).normal(size=(128, 3))
    outputs = np.array([logits, 5 * logits + np.arange(128)[:, None], -logits])
    for visited in (False, True):
        assert agreement.cosines(outputs, discrete=True, visited=visited)[0] == pytest.approx(
            [1, 1, -1]
        )


@pytest.mark.parametrize(("sign", "alternative"), [(1, "greater"), (-1, "less")])
def test_the_permutation_test_is_scipys(sign, alternative):
    values, has = np.random.default_rng(0).normal(size=10), np.arange(10) < 4
    expected = stats.permutation_test(
        (values[has], values[~has]), lambda a, b: a.mean() - b.mean(), alternative=alternative
    )
    assert properties.permutation_test(has, values, sign) == pytest.approx(expected.pvalue)


def test_a_planted_effect_is_found_and_noise_is_not(shipped):
    table, rng = returns.table(shipped), np.random.default_rng(0)
    tags = table["reservoir"].map(lambda name: networks.SYSTEMS.get(name, {}).get("tags", ""))
    for size in (0, 5):
        table["final"] = rng.normal(size=len(table)) + size * tags.str.contains("circadian")
        found = next(properties.panels(table)).df
        # Every circadian network has negative feedback too, so that may be found beside it.
        strongest = found.query("q < 0.05").nsmallest(1, "p")
        assert strongest["property"].tolist() == ["circadian"] * bool(size)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": 0}, "1 to 100,000 runs"),
        ({"tasks": "CartPole-v1"}, "lists of names"),
        ({"tasks": ["Nothing-v0"]}, "no task"),
        ({"address": "auto"}, "needs --keep"),
        ({"layer": 1}, "study of agents"),
    ],
)
def test_a_bad_grid_is_refused_before_any_training(options, message):
    with pytest.raises(ValueError, match=message):
        mwi.study("reservoirs", **options)
