import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

import mwi
from mwi.store import fingerprint
from mwi.train.gpt.on_gpu import Acceleration
from mwi.train.gpt.recipe import PRESETS
from mwi.train.gpt.trainer import Trainer
from mwi.train.resume import SNAPSHOT_FILE
from mwi.worlds.base import TEST_SEED
from mwi.worlds.othello.world import Othello

CPU = torch.device("cpu")
QUICK = {"preset": "tiny", "device": "cpu", "test_games": 40}
SMALL = mwi.Recipe.preset("tiny", steps=2, n_layers=1, n_heads=2, d_model=32, d_mlp=32)


def trained(steps, name="classic-6x6", seed=0, device=CPU, **changes):
    trainer = Trainer(
        replace(PRESETS["tiny"], steps=steps, **changes), mwi.world(name), seed, device
    )
    return trainer, list(trainer.steps())


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    out = tmp_path / "killed"
    arguments = ["train", "classic-6x6", "--preset=tiny", "--steps=150", "--device=cpu"]
    with subprocess.Popen([sys.executable, "-m", "mwi", *arguments, f"--out={out}"]) as process:
        while not (out / SNAPSHOT_FILE).exists():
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


@pytest.mark.slow
def test_a_world_without_symmetry_trains_untied(tmp_path):
    card = mwi.train_model("classic+iago-6x6", tmp_path, steps=60, **QUICK)
    assert not card["tied"]
    assert mwi.evaluate(mwi.load(tmp_path), mwi.world(card["world"]).sample(40)).alpha > 0.05


@pytest.mark.slow
def test_a_finished_run_is_kept_and_can_be_built_on(tmp_path):
    first = mwi.train_model("classic-6x6", tmp_path / "a", steps=60, half=True, **QUICK)
    assert mwi.train_model("classic-6x6", tmp_path / "a", steps=60, **QUICK) == first
    with pytest.raises(ValueError, match="whose steps is 60, not 61"):
        mwi.train_model("classic-6x6", tmp_path / "a", steps=61, **QUICK)
    stored = json.loads((tmp_path / "a/card.json").read_text())
    assert stored.pop("digest")
    assert stored == first

    more = {"steps": 60, "init": tmp_path / "a", **QUICK}
    second = mwi.train_model("classic-6x6", tmp_path / "b", seed=1, **more)
    assert (second["init"], second["revision"]) == (first["fingerprint"], 2)
    assert second["earlier_commands"] == [first["command"]]
    assert second["metrics"]["alpha"] > first["metrics"]["alpha"] + 0.05


def test_someone_elses_weights_are_not_overwritten(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="already holds"):
        mwi.train_model("classic", tmp_path, steps=1, **QUICK)


@pytest.mark.parametrize(
    "train",
    [
        lambda out: mwi.train_model("classic-6x6", out, recipe=SMALL, test_games=2),
        lambda out: mwi.train_agent("identity-4", "CartPole-v1", out, steps=1),
    ],
    ids=["gpt", "agent"],
)
def test_finishing_removes_the_snapshot_and_its_drafts_but_no_copy(train, tmp_path):
    names = ("{}.bak", "step500-{}", ".{}.old", ".{}.my-draft.part", "{} (copy)")
    copies = [tmp_path / name.format(SNAPSHOT_FILE) for name in names]
    draft = tmp_path / f".{SNAPSHOT_FILE}.0a1b2c3d.part"
    for file in (*copies, draft):
        file.write_text("mine")
    train(tmp_path)
    assert sorted(tmp_path.glob("*resume*")) == sorted(copies)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch is too old")
def test_training_neither_reads_nor_changes_the_tf32_settings(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with pytest.raises(RuntimeError, match="legacy"):  # the control: the older call now fails
        torch.get_float32_matmul_precision()
    for how in (None, Acceleration(torch.bfloat16)):
        trainer = Trainer(SMALL, mwi.world("classic-6x6"), 0, CPU, acceleration=how)
        assert sum(map(len, trainer.steps())) == SMALL.steps
    assert matmul.fp32_precision == "tf32"


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_of_attention_alone_trains_and_loads(tied, tmp_path):
    recipe = replace(SMALL, steps=30, d_mlp=0, tied=tied)
    card = mwi.train_model("classic-6x6", tmp_path, recipe=recipe, test_games=10)
    model, games = mwi.load(tmp_path), mwi.world("classic-6x6").sample(10, TEST_SEED)
    assert card["tied"] == tied
    assert not any("mlp" in name for name, _ in model.named_parameters())
    alpha = mwi.evaluate(model, games).alpha
    assert alpha == pytest.approx(card["metrics"]["alpha"], abs=1e-4)
    assert alpha > mwi.evaluate(mwi.untrained(model), games).alpha + 0.02


def test_a_version_1_snapshot_resumes(stored, tmp_path, request, capsys):
    card = json.loads((stored / "card.json").read_text())
    recipe = mwi.Recipe(**card["recipe"])
    shutil.copy(request.config.rootpath / "tests/fixtures/v1" / SNAPSHOT_FILE, tmp_path)
    resumed = mwi.train_model("classic-6x6", tmp_path, recipe=recipe, device="cpu", test_games=4)
    assert f" {recipe.steps - 5}/{recipe.steps} " in capsys.readouterr().err.split("\r")[1]
    tokens = mwi.world("classic-6x6").sample(4).tensor()
    torch.testing.assert_close(
        mwi.load(tmp_path)(tokens), mwi.load(stored)(tokens), atol=0.02, rtol=0
    )
    assert resumed["recipe"].items() >= card["recipe"].items()  # with newer settings at default


def test_a_recipe_of_ones_own_is_recorded_as_the_call_that_repeats_it(tmp_path):
    recipe = mwi.Recipe.preset("plain", steps=2, games_per_step=4, n_layers=1, d_model=32)
    card = mwi.train_model("classic-6x6", tmp_path / "a", recipe=recipe, test_games=2)
    assert (card["tied"], card["config"]["act_fn"]) == (False, "gelu")
    names = {"mwi": mwi, "Recipe": mwi.Recipe, "out": tmp_path / "b"}
    again = eval(card["command"].replace("out, ", "out, test_games=2, "), names)
    assert again["fingerprint"] == card["fingerprint"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: mwi.Recipe(0, 8), "steps is 0"),
        (lambda out: mwi.Recipe(1, 8, momentum=2), "momentum is 2; it must be from 0 to 1"),
        (lambda out: mwi.Recipe(1, 8, optimizer="sgd"), "unknown optimizer 'sgd'"),
        (lambda out: mwi.Recipe.preset("huge"), "unknown preset 'huge'"),
        (lambda out: mwi.train_model("classic", out, recipe="tiny"), "a name goes in preset="),
        (
            lambda out: mwi.train_model("classic", out, preset="tiny", recipe=mwi.Recipe(1, 8)),
            "a preset or a recipe",
        ),
        (
            lambda out: mwi.train_model("classic", out, recipe=mwi.Recipe(1, 8, activation="gelu")),
            "tied weights need relu2",
        ),
    ],
)
def test_a_bad_recipe_is_named(call, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        call(tmp_path)
    assert not any(tmp_path.iterdir())


def test_rate_scales_both_learning_rates(tmp_path):
    card = mwi.train_model("classic-6x6", tmp_path, steps=1, rate=0.5, **QUICK)
    tiny, recipe = PRESETS["tiny"], card["recipe"]
    assert (2 * recipe["muon_rate"], 2 * recipe["adam_rate"]) == (tiny.muon_rate, tiny.adam_rate)
    assert "--rate 0.5" in card["command"]
    with pytest.raises(ValueError, match="rate is 0"):
        mwi.train_model("classic-6x6", tmp_path, rate=0)


def test_divergence_stops_the_run():
    with pytest.raises(FloatingPointError, match="diverged"):
        trained(30, muon_rate=1e30)
