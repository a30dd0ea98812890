"""A world written outside the package goes through the trainer and the hooks."""

import json

import numpy as np
import pytest

import mwi
from mwi.cli import main
from mwi.worlds import registry
from tests.dial import Dial

GAMES = Dial().sample(100, seed=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dial")
    mwi.train_model(Dial(), folder, preset="tiny", steps=150)
    return mwi.load(folder)


def test_it_trains_on_its_sampled_tokens(trained):
    card, scores = trained.card, mwi.evaluate(trained, GAMES)
    assert (card["world"], card["recipe"]["targets"]) == ("dial", "sampled")
    assert card["command"].startswith("mwi.train_model(")
    coin_flips = 5 * np.log(2) / 11
    assert coin_flips - 0.01 < scores.loss < coin_flips + 3 * np.log(5) / 11 - 0.05
    assert np.isnan(scores.alpha)
    with pytest.raises(ValueError, match="from_tokens"):
        mwi.evaluate(trained, GAMES.tokens)


def test_its_labels_and_a_function_of_ones_own_are_probed(trained):
    table = mwi.evaluate_probe(trained, GAMES, "notch").df.groupby("arm")["value"].max()
    assert table["probe"] > table["shuffled labels"] + 0.3

    def turned_right(games):
        return mwi.Target(games.tokens == 1, games.mask, "classes", ("no", "yes"))

    probe = mwi.train_probe(trained, GAMES, turned_right)
    assert probe.score(trained, Dial().sample(20, seed=2), turned_right).accuracy[0] == 1


def test_patching_finds_the_turns_that_decide_a_reading(trained):
    def reading(logits):
        return logits[:, -1].softmax(-1)[:, 3 + 2]

    result = mwi.patch(trained, [1, 1, 2], [1, 0, 2], reading, over="resid_pre")
    assert result.source > 0.8 > 0.2 > result.before
    assert result.df.query("layer == 0")["share"].tolist() == pytest.approx([0, 1, 0], abs=1e-3)


PLUGIN = """
import mwi
from tests.dial import Dial

class Labelled(Dial):
    label_names = ("notch",)

mwi.register_world("knob", Labelled)
"""


@pytest.fixture
def forgetting():
    yield
    registry.registered.clear()


def test_a_registered_world_works_by_name_in_every_command(forgetting, tmp_path, capsys):
    def run(*arguments):
        registry.registered.clear()
        assert main([*map(str, arguments), "--plugin", f"{tmp_path}/knob.py", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "knob.py").write_text(PLUGIN)
    assert "knob" in run("list")["worlds"]
    card = run("train", "knob", "--preset=tiny", "--steps=5", "--out", tmp_path / "model")
    page = ["--sample=12", "--out", tmp_path / "page.html"]
    studies = run("report", card["out"], *page)["studies"]
    assert [panel["key"] for panel in studies[1]["panels"]] == ["notch"]
    assert run("study", "quality", "--model", card["out"], *page)["studies"] == studies[:1]
    assert mwi.evaluate(mwi.load(card["out"]), GAMES.tokens).games == 100
    job = {"world": "knob", "presets": ["tiny"], "steps": 2, "studies": ["labels"], "n": 12}
    assert mwi.run_grid([job], tmp_path / "grid")[0].settings["world"] == "knob"


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [
        ("classic", Dial, "built-in"),
        ("iago-6x6", Dial, "built-in"),
        ("../up", Dial, "letters, digits"),
        ("knob", Dial(), "a class or a function"),
        ("knob", dict, "returned a dict, not a World"),
    ],
)
def test_a_bad_registration_is_refused(name, factory, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mwi.register_world(name, factory)
    assert not registry.registered
