import json
from functools import cache

import numpy as np
import pytest
import torch

import mwi
from mwi.cli import main
from mwi.scoring import TRACKS
from mwi.scoring.scoreboard import rules_of
from mwi.scoring.tracks import planted, stored

shuffle = np.random.default_rng(0).permutation


def scores(board, metric):
    return board.df.query("metric == @metric").set_index("method")["value"]


@cache
def shipped(track, metric):
    rows = mwi.scoreboard(track).df.query("metric == @metric")
    return rows.set_index(["method", "task"])["value"]


def test_the_planted_model_looks_up_through_its_circuit_and_its_decoys_are_active():
    task = mwi.scoreboard_tasks("circuits")["planted"]
    tokens, answers = planted.inputs(200, np.random.default_rng(0))
    assert (task.model(torch.tensor(tokens))[:, -1].argmax(1).numpy() == answers).all()
    test = task.clean, task.corrupt, task.metric
    assert mwi.faithfulness(task.model, planted.EDGES, *test).value == pytest.approx(1, abs=0.02)
    for edge in planted.EDGES[::4]:
        assert mwi.faithfulness(task.model, {*planted.EDGES} - {edge}, *test).value < 0.9
    z = mwi.activations(task.model, task.clean, site="z")[1, :, -1].std(0).norm(dim=1)
    assert z[[1, 3]].min() > z[[0, 2]].max() / 2


def test_circuits_the_answer_is_at_the_ceiling_and_shuffled_it_is_at_the_floor():
    exact = stored.read("circuits")["planted"].split("scoring")["exact"].mean(0).numpy()
    methods = {"answer": lambda task: exact, "shuffled": lambda task: shuffle(exact)}
    methods["listed"] = lambda task: dict.fromkeys(planted.EDGES, 1)
    board = mwi.scoreboard("circuits", methods, tasks="planted")
    for metric in rules_of("circuits").MEANINGS:
        found = scores(board, metric)
        assert found["answer"] == pytest.approx(found["exact, on the scoring pairs"], abs=1e-3)
    assert scores(board, "auroc")[["listed", "exact"]].min() >= 0.95
    assert abs(scores(board, "auroc")["shuffled"] - 0.5) < 0.25
    assert abs(scores(board, "agreement")["shuffled"]) < 0.2
    assert board.df["role"].unique().tolist() == ["floor", "built in", "yours", "ceiling"]


@pytest.mark.slow
def test_variables_the_answer_is_at_the_ceiling_and_shuffled_it_is_at_the_floor():
    rules, task = rules_of("variables"), stored.read("variables")["equity"]
    basis = rules.BUILT_IN["DAS"].method(rules.task(task, task.model(), "scoring")).basis
    methods = {"answer": lambda task: 3 * basis.T, "shuffled": lambda task: shuffle(basis.numpy())}
    found = scores(mwi.scoreboard("variables", methods, tasks=["equity"]), "accuracy")
    assert found["answer"] == pytest.approx(found["DAS, on the scoring pairs"], abs=0.02)
    assert found["shuffled"] == pytest.approx(found["random"], abs=0.05)
    assert found["answer"] > found["shuffled"] + 0.3


@pytest.mark.slow
def test_dictionaries_the_answer_is_at_the_ceiling_and_shuffled_it_is_at_the_floor():
    probe = mwi.load_probe("classic", "board")
    order, kept = shuffle(256), {}

    def answer(acts):
        return (10 * probe(acts, layer=5)).softmax(-1).flatten(1)

    def shuffled(task):
        kept["games"] = task.games
        return lambda x: answer(x[:, order])

    methods = {"answer": lambda task: answer, "shuffled": shuffled}
    board = mwi.scoreboard("dictionaries", methods | {"sae": lambda task: mwi.load_sae("classic")})
    for metric in rules_of("dictionaries").MEANINGS:
        found = scores(board, metric)
        assert found["sae"] == pytest.approx(found["SAE"], rel=1e-4, abs=1e-3), metric
    found = scores(board, "reconstruction")
    assert found["answer"] == pytest.approx(found["probe"], abs=0.03)
    assert found[["shuffled", "random", "always on", "SAE, untrained model"]].max() < 0.1
    assert found["SAE"] > found["neurons"] + 0.1
    scored = stored.read("dictionaries")["board"].split("scoring")["games"].tokens.tolist()
    assert not {*map(tuple, scored)} & {*map(tuple, kept["games"].tokens.tolist())}


def test_das_beats_its_controls_in_the_shipped_rows():
    found = shipped("variables", "accuracy")
    assert found["DAS"][["c1", "c2", "c3"]].min() >= 0.7
    assert found["DAS"]["variant"] >= 0.75
    above_chance = found["DAS, permuted targets"] - found["random"]
    assert above_chance.drop("equity").abs().max() < 0.05
    assert found["DAS"]["equity"] > found["DAS, permuted targets"]["equity"] + 0.1


@pytest.mark.parametrize("track", TRACKS)
def test_the_tasks_of_version_1_never_change_and_every_built_in_row_is_shipped(track):
    checksums = {
        "circuits": "56cfb9013eebb83b",
        "variables": "b6cad851997581a6",
        "dictionaries": "cbe92d67db354be9",
        "explanations": "6825554011974480",
    }
    header = stored.FORMAT.read_header(stored.FOLDER / f"{track}.safetensors")
    assert header["checksum"] == checksums[track]
    rows = mwi.scoreboard(track).df
    wanted = {(task, method) for task in header["tasks"] for method in rules_of(track).BUILT_IN}
    assert {*zip(rows["task"], rows["method"], strict=True)} == wanted
    assert rows[["value", "low", "high", "seconds", "megabytes"]].notna().all().all()


def crashes(task):
    task.model.W_E.data.zero_()
    torch.set_grad_enabled(False)
    return 1 / 0


@pytest.mark.slow
def test_a_method_that_fails_gets_a_row_that_says_so_and_harms_no_other():
    methods = {
        "ZeroDivisionError: division by zero (test_scoreboard.py, line": crashes,
        "returned shape [3], and not a score for each of 262 edges": lambda task: [1, 2, 3],
        "returned a NoneType": lambda task: None,
        "'m9->logits', which is no edge": lambda task: {"m9->logits": 1},
        "NaN": lambda task: np.full(262, np.nan),
        "the same score": lambda task: np.zeros(262),
        "SystemExit": lambda task: exit(1),
    }
    again = {"again": rules_of("circuits").BUILT_IN["EAP"].method}
    board = mwi.scoreboard("circuits", methods | again, tasks=["planted"])
    failed = board.df[board.df["problem"] != ""]
    assert failed["method"].tolist() == [*methods]
    assert all(row.method in row.problem and np.isnan(row.value) for row in failed.itertuples())
    assert scores(board, "cpr")["again"] == pytest.approx(scores(board, "cpr")["EAP"], abs=1e-3)
    assert torch.is_grad_enabled()
    assert "division by zero" in repr(board)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"track": "probes"}, "circuits, variables"),
        ({"track": "circuits", "tasks": ["ioi"]}, "routing"),
        ({"track": "circuits", "methods": {"EAP": len}}, "name of its own"),
        ({"track": "circuits", "methods": len}, "dict of functions"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mwi.scoreboard(**arguments)


def test_the_command_runs_a_method_from_a_module_or_a_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "def f(task):\n print('hi')\n return {'m2->logits': 1}\ndef g(task): raise OSError('<b>')"
    )
    (tmp_path / "entry_of_mine.py").write_text(source)
    command = ["score", "circuits", "--task", "planted", "--json", "--method"]
    assert main([*command, "entry_of_mine:f", "entry_of_mine.py:g"]) == 0
    rows = [row for row in json.loads(capsys.readouterr().out)["rows"] if row["role"] == "yours"]
    assert [row["value"] is None for row in rows] == [False] * 4 + [True]
    page = (tmp_path / "scoreboard.html").read_text("utf-8")
    assert all(f'id="{track}"' in page for track in TRACKS)
    assert "OSError: &lt;b&gt;" in page
    with pytest.raises(SystemExit, match="2"):
        main([*command, "entry_of_mine:h"])
