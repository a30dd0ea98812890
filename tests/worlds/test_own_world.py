"""A world written outside the package goes through the trainer and the hooks."""

import json
from itertools import product
from pathlib import Path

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


class Letters(mwi.World):
    """Words of a and b, of any length, with a label of each kind."""

    vocab, label_names = ("<PAD>", "a", "b", " "), ("last", "count", "counts", "shares", "seen")
    padding, n_ctx = 0, 6

    def sample(self, n, seed=0):
        rng = np.random.default_rng(seed)
        real = np.arange(6) < rng.integers(3, 7, (n, 1))
        return self.from_tokens(rng.integers(1, 4, (n, 6)) * real)

    def read(self, path):
        return self.from_tokens(Path(path).read_text().splitlines())

    def target(self, games, name):
        counts, names = np.eye(4)[games.tokens].cumsum(1)[..., 1:], ("<b>", "b", "space")
        made = {
            "last": (games.tokens - 1, "classes", names),
            "count": (counts[..., 0], "numbers"),
            "counts": (counts, "numbers", (), names),
            "shares": ((counts + 1) / (counts + 1).sum(2, keepdims=True), "distributions", names),
            "seen": (1 * (counts > 0), "classes", ("no", "yes"), names),
        }[name]
        return mwi.Target(made[0], games.mask, *made[1:])


@pytest.mark.parametrize(
    ("world", "text", "tokens"),
    [
        (Letters(), "ab a", [1, 2, 3, 1]),
        (Dial(), " left  look\n4", [0, 2, 7]),
        (mwi.world("mess3"), "20 1", [2, 0, 1]),
        (mwi.world("classic"), "F5D6", [38, 44]),
        (mwi.world("classic"), "a1 pass", [1, 65]),
    ],
)
def test_a_text_is_read_in_its_worlds_way(world, text, tokens):
    assert world.parse(text) == tokens


def test_a_tokens_name_may_hold_a_space():
    world = Dial()
    world.vocab = ("a", "a on", "on")
    assert world.parse("a on on a") == [1, 2, 0]
    with pytest.raises(ValueError, match="unknown token 'only'"):
        world.parse("a only")


def test_only_a_worlds_own_padding_is_masked():
    assert [mwi.world(name).padding for name in ("classic", "holdem", "mess3")] == [0, 0, None]
    assert Dial().from_tokens([[0, 1, 0]]).mask.all()
    assert Letters().from_tokens([[0, 1, 0, 2, 0]]).mask.tolist() == [[0, 1, 1, 1, 0]]
    assert Letters().from_tokens(["ab", "b"]).mask.tolist() == [[1, 1], [1, 0]]


def test_its_labels_stand_beside_what_probes_read_in_the_report_and_the_explorer(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("mwi.explorer.tokens._FIT_TOKENS", 300)
    mwi.register_world("letters", Letters)
    world, file, page = Letters(), tmp_path / "words.txt", tmp_path / "page.html"
    file.write_text("\n".join(map("".join, product("ab ", repeat=3))))
    train = ["train", "letters", "--preset=tiny", "--steps=2", f"--games={file}"]
    assert main([*train, f"--out={tmp_path}"]) == 0
    report = ["report", str(tmp_path), "--sample=12", f"--games={file}", f"--out={page}"]
    assert main([*report, "--show=2"]) == 0
    html = page.read_text("utf-8")
    assert "27 games from words.txt" in html
    assert [f'id="reading-{i}"' in html for i in range(1, 7)] == [True] * 5 + [False]
    assert '"\\u003cb\\u003e"' not in html
    with pytest.raises(SystemExit, match="2"):
        main([*report, "--skip-invalid"])
    assert "--skip-invalid does not go with files of letters" in capsys.readouterr().err

    explorer = mwi.explore(tmp_path, "ab a", layer=0)
    for label in world.label_names:
        panels = explorer.set(label=label)._view.panels()
        truth, read = next(p for p in panels if p.get("title") == label)["data"]
        true = world.from_tokens("ab a").labels(label)[0]
        np.testing.assert_allclose(truth["y"], true if true.ndim == 1 else true[-1], atol=1e-5)
        exec(explorer.code, names := {})
        np.testing.assert_allclose(
            np.ravel(names["read"]), read["y"][-np.size(true[-1]) :], atol=1e-3
        )
        if label == "last":  # it is the token itself, which a probe of layer 0 cannot miss
            assert read["y"] == truth["y"]
        assert explorer.plot().data


def test_a_drawing_puts_each_value_in_its_place():
    world = Letters()
    games = world.from_tokens(["ab", "b a"])
    wrong = games.labels("seen").copy()
    wrong[0, 1, 2] = 1
    true, read, crosses = world.plot_reading(games, "seen", wrong).data
    assert (true.z.tolist(), read.z[2].tolist()) == ([[1, 1], [0, 1], [0, 0]], [0, 1])
    assert ([*crosses.x], [*crosses.y]) == ([1], [2])

    corner = np.broadcast_to([0, 1, 0], (2, 3, 3))
    _, names, points, _, _, at_a_corner = world.plot_reading(games, "shares", corner).data
    assert len(points.x) == 5
    assert names.text[1] == "b"
    assert at_a_corner.x == pytest.approx(names.x[1] / 1.16)
    with pytest.raises(ValueError, match="give one layer"):
        world.plot_reading(games, "shares", corner[None])


PLUGIN = """
import mwi
from tests.dial import Dial

class Labelled(Dial):
    label_names = ("notch",)

mwi.register_world("knob", Labelled)
"""


def test_a_registered_world_works_by_name_in_every_command(tmp_path, capsys):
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


def test_a_reader_that_takes_only_a_path_serves_the_commands(tmp_path, monkeypatch, capsys):
    class Logged(Dial):
        def read(self, path):
            return self.from_tokens(path.read_text().splitlines())

    monkeypatch.setattr(registry, "registered", {})
    mwi.register_world("logged", Logged)
    lines = (" ".join(Dial.vocab[token] for token in game) for game in GAMES.tokens)
    (tmp_path / "games.txt").write_text("\n".join(lines))
    train = ["train", "logged", "--preset=tiny", "--steps=2", f"--games={tmp_path}/games.txt"]
    assert main([*train, f"--out={tmp_path}/model"]) == 0
    assert "given games" in mwi.load(tmp_path / "model").card["notes"][0]
    with pytest.raises(SystemExit, match="2"):
        main([*train, "--skip-invalid", f"--out={tmp_path}/other"])
    assert "--skip-invalid does not go with files of logged" in capsys.readouterr().err
