import contextlib
import io
import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

import mwi
from mwi.cli import main
from tests import oracle

FEW = "--probe-games=100"


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([str(argument) for argument in arguments]) == 0
    return out.getvalue()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """On three good games, the last too long, and a bad one that is written as markup."""
    folder, rng = tmp_path_factory.mktemp("report"), random.Random(0)
    games = [oracle.random_game(rng, size=6) for _ in range(3)]
    assert "pass" not in games[2]
    games[2] += ["pass", "pass"]
    path = folder / "a&b's.txt"
    path.write_text("\n".join([*map(" ".join, games), "c2 <script>x"]))
    options = ["--games", path, "--skip-invalid", "--json", "--out", folder / "new/report.html"]
    return json.loads(run("report", "classic-6x6", FEW, *options)), path


def test_json_holds_the_figures_of_the_python_calls(report, model, probe):
    found, path = report
    games = mwi.world("classic-6x6").read(path, skip_invalid=True)
    scores = mwi.evaluate(model, games)
    assert (found["games"], found["skipped"]) == (3, 1)
    assert (found["games_past_context"], found["positions_past_context"]) == (1, 1)
    assert (found["alpha"], found["top1_legal"]) == pytest.approx((scores.alpha, scores.top1_legal))
    assert found["probe_accuracy"] == pytest.approx(probe.score(model, games).accuracy)
    assert max(found["probe_untrained_accuracy"]) < 0.8


@pytest.mark.slow
def test_the_page_works_offline_in_a_browser(report):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium or google-chrome on PATH")
    from playwright.sync_api import sync_playwright

    found, path = report
    game, boards = oracle.Game(size=6), []
    for move in path.read_text().splitlines()[0].split():
        game.play(move)
        boards.append({oracle.name(at) for at, disc in game.discs.items() if disc == "B"})
    black_on_true_board = """() => {
        const discs = document.getElementById("game").data[0];
        return discs.text.filter((_, i) => discs.x[i] < 7 && discs.y[i] < 8);
    }"""

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(f"file://{found['out']}")
        page.wait_for_function("document.querySelectorAll('.js-plotly-plot').length == 6")
        text = page.locator("body").text_content()
        for words in ("a&b's.txt", "cannot read '<script>x'", "1 of the games outgrow"):
            assert words in text

        rail = page.locator("#game .slider-rail-touch-rect")
        for share, pos in [(0.995, 31), (0.005, 0)]:
            rail.click(position={"x": share * rail.bounding_box()["width"], "y": 8})
            page.wait_for_function(f"({black_on_true_board})().length == {len(boards[pos])}")
            assert set(page.evaluate(black_on_true_board)) == boards[pos]
        assert (errors, len(requests)) == ([], 1)


@pytest.mark.slow
def test_the_real_tournament_games(golden, tmp_path):
    games, out = golden / "othello_real_games.txt", tmp_path / "report.html"
    text = run("report", "classic", FEW, "--games", games, "--out", out)
    assert "on 30 games" in text
    assert "18 games outgrow the context" in text
    assert float(re.search(r"top move legal +([\d.]+)%", text)[1]) > 98


def test_a_new_model_of_a_mixture_is_reported_on_one_short_game(tmp_path):
    train = [
        "train",
        "iago:3+delflank-6x6",
        "--preset=tiny",
        "--steps=2",
        "--test-games=5",
        "--json",
    ]
    card = json.loads(run(*train, "--out", tmp_path / "model"))
    assert card["world"] == "iago:3+delflank:1-6x6"
    (tmp_path / "game.txt").write_text("c2 b2")
    options = ["--games", tmp_path / "game.txt", "--out", tmp_path / "r.html", "--json"]
    found = json.loads(run("report", card["out"], FEW, *options))
    assert (found["games"], len(found["probe_accuracy"]), found["error_removed"]) == (1, 4, None)
    assert found["intervals"]["alpha"] == [None, None]
    assert "too short to edit" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("report clasic", "no model 'clasic'"),
        ("report classic --games none.txt", "none.txt: No such file"),
        ("report classic --games .", "bad.txt, line 2"),
        ("report classic --games bad.txt", "bad.txt, line 2, ply 2: a1 is illegal"),
        ("report classic --games bad.txt --out bad.txt", "not HTML"),
        ("report classic --out bad.txt/report.html", "not a writable folder"),
        ("report classic --out .", "is a folder"),
        ("report classic --sample 0", "1 or more"),
        ("report classic --sample 99999999999", "at most 50,000"),
        ("report classic --sample 2 --show 3", "there are 2 games"),
        ("train chess", "unknown world 'chess'"),
        ("train classic --preset huge", "unknown preset 'huge'"),
        ("train classic --seed -1", "the seed is -1"),
        ("train classic --device abacus", "cannot train on device 'abacus'"),
        ("train classic --out bad.txt", "not a writable folder"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(tmp_path, monkeypatch, capsys, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.txt").write_text("f5d6\nf5a1\n")
    with pytest.raises(SystemExit) as caught:
        main(command.split())
    out, err = capsys.readouterr()
    assert (caught.value.code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert os.listdir() == ["bad.txt"]


@pytest.mark.parametrize(
    "command", ["--help", "report --help", "train --help", "list --help", "list"]
)
def test_help_answers_without_torch(command):
    python = [sys.executable, "-X", "importtime", "-m", "mwi"]
    done = subprocess.run([*python, *command.split()], capture_output=True, text=True, check=True)
    assert ("example: mwi" if "help" in command else "classic-6x6") in done.stdout
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert re.search(r"\| +mwi.cli$", done.stderr, re.MULTILINE)


def test_a_reader_that_stops_early_is_no_error(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        monkeypatch.setattr(sys, "stdout", closed)
        assert main(["list"]) == 0
