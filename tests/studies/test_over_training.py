import re

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mwi
from mwi.cli import main
from mwi.models import checkpoint
from mwi.models.catalogue import DATA
from mwi.train.gpt import run
from mwi.train.gpt.on_gpu import Acceleration
from mwi.train.gpt.trainer import Trainer
from mwi.train.resume import RunFolder

SMALL = mwi.Recipe.preset("tiny", steps=30, n_layers=2, n_heads=2, d_model=32, d_mlp=32)
GAMES = mwi.world("classic-6x6").sample(10)


def train(out, **options):
    return mwi.train_model("classic-6x6", out, recipe=SMALL, test_games=4, **options)


def fingerprints(folder):
    return {s: checkpoint.read_card(f)["fingerprint"] for s, f in checkpoint.kept(folder).items()}


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("kept"), keep=4)
    return folder


@given(st.integers(1, 10**6), st.integers(2, 1000))
def test_the_steps_run_from_0_to_the_last_and_are_closer_early_on(steps, keep):
    found = run.kept_steps(keep := min(keep, steps + 1), steps)
    assert (found[0], found[-1], len({*found})) == (0, steps, keep)
    assert found == sorted(found)
    assert found[1] - found[0] <= found[-1] - found[-2]


@pytest.mark.parametrize("accelerated", [False, True])
def test_keeping_survives_a_resume_and_changes_no_weight(accelerated, tmp_path, monkeypatch):
    if accelerated:  # that path reports only every 50 steps, unless it is asked to pause
        made = lambda *given, **named: Trainer(*given, **named, acceleration=Acceleration())  # noqa: E731
        monkeypatch.setattr(run, "Trainer", made)
    plain, unbroken = train(tmp_path / "plain"), train(tmp_path / "unbroken", keep=5)
    assert plain["fingerprint"] == unbroken["fingerprint"]
    save = RunFolder.save

    def stop(folder, state, **header):
        save(folder, state, **header)
        if state["steps_done"] >= 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save", stop)
        patch.setattr(RunFolder, "due", True)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "broken", keep=5)
    assert mwi.over_training(tmp_path / "broken", lambda m: 0).df["step"].tolist() == [0, 3, 8]
    with pytest.raises(ValueError, match="whose keep is 5, not 6"):
        train(tmp_path / "broken", keep=6)
    assert train(tmp_path / "broken", keep=5)["fingerprint"] == plain["fingerprint"]
    assert fingerprints(tmp_path / "broken") == fingerprints(tmp_path / "unbroken")
    assert len({*fingerprints(tmp_path / "broken").values()}) == 4


def test_a_number_is_measured_at_each_step(kept):
    found = mwi.over_training(kept, lambda model: mwi.evaluate(model, GAMES).kl)
    assert found.df["step"].tolist() == [0, 4, 14, 30]
    assert found.df["value"].is_monotonic_decreasing
    assert found.df["value"].iloc[-1] == mwi.evaluate(mwi.load(kept), GAMES).kl
    assert [*found.plot().data[-1].y] == found.df["value"].tolist()
    games = mwi.over_training(kept, lambda model: model.card["training"]["games"]).df["value"]
    assert games[0] == 0 < games[1] < games[2] < games[3]


def test_a_result_gives_a_curve_for_each_of_its_rows(kept, tmp_path):
    found = mwi.over_training(kept, lambda model: mwi.evaluate(model, GAMES))
    last = mwi.evaluate(mwi.load(kept), GAMES).df
    pd.testing.assert_frame_equal(
        found.df.query("step == 30").iloc[:, 1:].reset_index(drop=True), last
    )
    curves = [c for c in found.plot(metric="kl", move=[2, 9]).data if c.name]
    assert [curve.name for curve in curves] == ["move 2", "move 9"]
    assert curves[1].y[-1] == last.query("metric == 'kl' and move == 9")["value"].item()
    assert "the 8 of" in found.plot().layout.yaxis.title.text
    assert "the 8 of" in repr(found)
    found.save(tmp_path / "found.json")
    assert len(mwi.load_study(tmp_path / "found.json").tables["all"]) == len(found.df)


def test_a_dict_gives_a_curve_for_each_key(kept):
    found = mwi.over_training(
        kept, lambda model: {"step": model.card["step"], "W": model.W_E.norm()}
    )
    assert found.df.query("metric == 'step'")["value"].tolist() == [0, 4, 14, 30]
    assert [curve.name for curve in found.plot().data if curve.name] == ["step", "W"]


def test_the_command_keeps_and_says_so_on_the_card(tmp_path):
    options = ["--preset=tiny", "--steps=2", "--keep=3", "--test-games=2", f"--out={tmp_path}"]
    assert main(["train", "mess3", *options]) == 0
    assert [*checkpoint.kept(tmp_path)] == [0, 1]
    assert "--keep 3" in checkpoint.read_card(tmp_path)["command"]
    for name in ("card.json", "model.safetensors"):
        (tmp_path / name).unlink()
    with pytest.raises(ValueError, match="holds another run"):
        train(tmp_path, keep=3)


def test_bad_input_is_named(kept, tmp_path):
    with pytest.raises(ValueError, match="keeps 2 to 31"):
        train(tmp_path, keep=32)
    with pytest.raises(ValueError, match="train it with keep="):
        mwi.over_training(tmp_path, len)
    with pytest.raises(TypeError, match=r"(?s)must return a number.*checkpoint of step 0"):
        mwi.over_training(kept, lambda model: "good")
    with pytest.raises(ValueError, match="no row has layer=3"):
        mwi.over_training(kept, lambda model: 1).plot(layer=3)


def test_the_page_on_the_order_of_learning_gives_the_shipped_figures(request):
    page = (request.config.rootpath / "docs/learning-order.md").read_text("utf-8")
    tables = mwi.load_study(DATA / "training" / "learning-order.json").tables
    rows = re.findall(r"(?m)^\| ([\d,]+) \| (.*) \| \S+ \|$", page)
    assert len(rows) == 12
    for step, cells in rows:
        wanted = f"arm == 'model' and step == {step.replace(',', '')}"
        found = [tables[name].query(wanted).iloc[0] for name in [*tables][:4]]
        assert cells == " | ".join(f"{x.value:z.2f} ({x.low:z.2f} to {x.high:z.2f})" for x in found)
