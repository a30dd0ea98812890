import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

import mwi
from mwi.store import fingerprint
from mwi.train.gpt import run
from mwi.train.gpt.batches import draw
from mwi.train.gpt.recipe import PRESETS
from mwi.train.gpt.trainer import Trainer
from mwi.worlds.othello.world import Othello

CPU = torch.device("cpu")
QUICK = {"preset": "tiny", "device": "cpu"}


@pytest.fixture(autouse=True)
def few_test_games(monkeypatch):
    monkeypatch.setattr("mwi.train.gpt.card._TEST_GAMES", 40)


def trained(steps, name="classic-6x6", seed=0, device=CPU, **changes):
    trainer = Trainer(
        replace(PRESETS["tiny"], steps=steps, **changes), mwi.world(name), seed, device
    )
    return trainer, list(trainer.steps())


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    out = tmp_path / "killed"
    arguments = ["train", "classic-6x6", "--preset=tiny", "--steps=150", "--device=cpu"]
    with subprocess.Popen([sys.executable, "-m", "mwi", *arguments, f"--out={out}"]) as process:
        while not (out / run.SNAPSHOT_FILE).exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    with pytest.raises(FileNotFoundError, match="same command resumes"):
        mwi.load(out)
    with pytest.raises(ValueError, match="whose seed is 0, not 1"):
        mwi.train_model("classic-6x6", out, steps=150, seed=1, **QUICK)

    card = mwi.train_model("classic-6x6", out, steps=150, **QUICK)
    unbroken, _ = trained(150)
    assert card["fingerprint"] == fingerprint(unbroken.model.export())
    assert sorted(path.name for path in out.iterdir()) == ["card.json", "model.safetensors"]
    assert card["metrics"]["alpha"] > 0.4

    tokens = mwi.world("classic-6x6").sample(8).tensor()
    torch.testing.assert_close(mwi.load(out)(tokens), unbroken.model(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes", [{}, {"tied": False, "optimizer": "adamw", "targets": "sampled"}]
)
def test_the_state_is_all_of_a_run_on_any_number_of_threads(changes):
    unbroken, _ = trained(6, games_per_step=24, **changes)
    first, second = (Trainer(unbroken.recipe, unbroken.world, 0, CPU) for _ in range(2))
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        for _ in first.steps():
            if first.steps_done == 3:
                break
        assert torch.get_num_threads() == 3
        second.load_state(first.state())
        assert len(list(second.steps())) == 3
    finally:
        torch.set_num_threads(before)
    assert fingerprint(second.state()) == fingerprint(unbroken.state())


def test_training_reads_no_label_and_leaves_the_global_generator_alone(monkeypatch):
    monkeypatch.setattr(Othello, "target", None)
    before = torch.get_rng_state()
    first, other = (trained(3, seed=seed)[0].state() for seed in (0, 1))
    assert torch.equal(torch.get_rng_state(), before)
    assert fingerprint(first) != fingerprint(other)


def test_a_world_without_symmetry_trains_untied(tmp_path):
    card = mwi.train_model("classic+iago-6x6", tmp_path, steps=60, **QUICK)
    assert not card["tied"]
    assert mwi.evaluate(mwi.load(tmp_path), mwi.world(card["world"]).sample(40)).alpha > 0.05


def test_a_finished_run_is_kept_and_can_be_built_on(tmp_path):
    first = mwi.train_model("classic-6x6", tmp_path / "a", steps=60, half=True, **QUICK)
    assert mwi.train_model("classic-6x6", tmp_path / "a", steps=60, **QUICK) == first
    with pytest.raises(ValueError, match="whose steps is 60, not 61"):
        mwi.train_model("classic-6x6", tmp_path / "a", steps=61, **QUICK)
    assert json.loads((tmp_path / "a/card.json").read_text()) == first

    more = {"steps": 60, "init": tmp_path / "a", **QUICK}
    with pytest.raises(ValueError, match="repeat the games"):
        mwi.train_model("classic-6x6", tmp_path / "b", **more)
    with pytest.raises(ValueError, match="cannot go on from"):
        mwi.train_model("classic", tmp_path / "b", seed=1, **more)
    second = mwi.train_model("classic-6x6", tmp_path / "b", seed=1, **more)
    assert (second["init"], second["revision"]) == (first["fingerprint"], 2)
    assert second["metrics"]["alpha"] > first["metrics"]["alpha"] + 0.05


def test_someone_elses_weights_are_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="already holds"):
        mwi.train_model("classic", tmp_path, steps=1, **QUICK)


def test_a_version_1_snapshot_resumes(stored, tmp_path, request, monkeypatch):
    fixtures = request.config.rootpath / "tests/fixtures/v1"
    card = json.loads((stored / "card.json").read_text())
    monkeypatch.setitem(PRESETS, "fixture", replace(PRESETS["tiny"], **card["recipe"]))
    shutil.copy(fixtures / run.SNAPSHOT_FILE, tmp_path)
    steps_taken = []
    monkeypatch.setattr("mwi.train.gpt.trainer.draw", spy(draw, steps_taken))
    resumed = mwi.train_model("classic-6x6", tmp_path, preset="fixture", device="cpu")
    assert len(steps_taken) == 5
    tokens = mwi.world("classic-6x6").sample(4).tensor()
    torch.testing.assert_close(
        mwi.load(tmp_path)(tokens), mwi.load(stored)(tokens), atol=0.02, rtol=0
    )
    assert resumed["recipe"].items() >= card["recipe"].items()  # with newer settings at default


def spy(method, calls):
    return lambda *args: calls.append(args) or method(*args)


def test_rate_scales_both_learning_rates(tmp_path, monkeypatch):
    monkeypatch.setattr("mwi.train.gpt.card._TEST_GAMES", 4)
    card = mwi.train_model("classic-6x6", tmp_path, steps=1, rate=0.5, **QUICK)
    tiny, recipe = PRESETS["tiny"], card["recipe"]
    assert (2 * recipe["muon_rate"], 2 * recipe["adam_rate"]) == (tiny.muon_rate, tiny.adam_rate)
    assert "--rate 0.5" in card["command"]
    with pytest.raises(ValueError, match="rate is 0"):
        mwi.train_model("classic-6x6", tmp_path, rate=0)


def test_divergence_stops_the_run():
    with pytest.raises(FloatingPointError, match="diverged"):
        trained(30, adam_rate=float("inf"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_gpu_trains_as_the_cpu_does():
    on_gpu, on_cpu = trained(10, device=torch.device("cuda"))[1], trained(10)[1]
    assert on_gpu == pytest.approx(on_cpu, rel=1e-2)
