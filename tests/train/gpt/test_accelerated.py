"""The path that a GPU takes, run on a CPU and held to the plain path's results."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import mwi
from mwi.store import fingerprint
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.loss import unpacked
from mwi.train.gpt.muon import Muon, orthogonalise
from mwi.train.gpt.on_gpu import Acceleration
from mwi.train.gpt.trainer import Trainer
from mwi.train.resume import RunFolder
from scripts import gpu
from tests.dial import Dial

SMALL = {"steps": 8, "games_per_step": 6, "n_layers": 2, "d_model": 64, "d_mlp": 64}
MIXED, HOLDEM = mwi.world("classic+nomidflip-6x6"), mwi.world("holdem")
PLAIN = mwi.Recipe.preset("plain", **SMALL, muon_rate=0.05, adam_rate=0.02)
RUNS = {
    "plain": (MIXED, PLAIN),
    "tied": (MIXED, mwi.Recipe.preset("identity", **SMALL)),
    "two token maps": (mwi.world("classic+iago-6x6"), mwi.Recipe.preset("short", **SMALL)),
    "paper": (MIXED, mwi.Recipe.preset("paper", **SMALL)),
    "poker": (HOLDEM, mwi.Recipe.preset("tiny", world=HOLDEM, steps=8, games_per_step=6)),
    "own world": (Dial(), mwi.Recipe(**SMALL, targets="sampled")),
}


def run(world, recipe, how=None, device="cpu"):
    trainer = Trainer(recipe, world, 0, torch.device(device), acceleration=how)
    return [loss for losses in trainer.steps() for loss in losses], trainer


@pytest.mark.parametrize("name", RUNS)
def test_it_takes_the_same_steps_as_the_plain_path(name):
    expected, plain = run(*RUNS[name])
    losses, fast = run(*RUNS[name], Acceleration(tokens_per_pass=70, steps_between_reports=3))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert len(set(losses)) == 8
    tokens = RUNS[name][0].sample(3).tensor()
    torch.testing.assert_close(fast.model(tokens), plain.model(tokens), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["plain", "tied"])
def test_bfloat16_stays_close_and_the_model_is_left_in_full_precision(name):
    expected, _ = run(*RUNS[name])
    losses, trainer = run(*RUNS[name], Acceleration(torch.bfloat16))
    assert losses == pytest.approx(expected, rel=0.02)
    assert losses != pytest.approx(expected, rel=1e-6)
    assert trainer.model.precision is None
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["plain", "tied"])
def test_a_block_and_the_loss_each_trace_to_one_graph_that_all_layers_share(name, monkeypatch):
    """The graphs are run as traced: generating code for them takes a minute, and a compiler."""
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f: compile_(f, backend=backend, fullgraph=True))
    world, recipe = RUNS[name]
    recipe = mwi.Recipe(**vars(recipe) | {"curriculum_share": 0})
    losses, _ = run(world, recipe, Acceleration(compile=True))
    assert len(graphs) == 2
    assert losses == pytest.approx(run(world, recipe)[0], rel=1e-4)


def test_no_step_reads_a_number_back():
    """Tensors on the meta device have no values, so reading one is an error."""
    trainer = Trainer(PLAIN, MIXED, 0, torch.device("meta"))
    muon = trainer._optimizers[1]
    for loss in trainer.path.losses(range(2)):
        torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1)
        muon.step()
        assert loss.is_meta


def test_a_run_resumes_to_the_same_weights():
    how = Acceleration(games_per_draw=2, steps_between_reports=3)
    first, second = (Trainer(PLAIN, MIXED, 0, torch.device("cpu"), acceleration=how) for _ in "12")
    next(first.steps())
    second.load_state(first.state())
    assert sum(map(len, second.steps())) == 5
    assert fingerprint(second.state()) == fingerprint(run(MIXED, PLAIN, how)[1].state())


@pytest.mark.parametrize("name", ["classic", "classic+iago", "classic:3+nomidflip+delflank-6x6"])
def test_packed_targets_are_the_exact_distribution(name):
    world = mwi.world(name)
    games = world.sample(30)
    games = world.from_tokens(
        np.where(np.arange(world.n_ctx) < 7 + np.arange(30)[:, None] * 2, games.tokens, 0)
    )
    found = unpacked([torch.tensor(part) for part in world.packed_probs(games)], len(world.vocab))
    np.testing.assert_allclose(found, world.next_token_probs(games), atol=1e-6)


def test_the_processes_share_out_the_same_games_that_one_would_draw():
    batches = Batches(mwi.Recipe.preset("plain", games_per_step=12), MIXED, 0)
    whole = batches.share(5, 0, 1, games_per_draw=2).tokens
    shares = np.vstack([batches.share(5, rank, 3, games_per_draw=2).tokens for rank in range(3)])
    assert len(np.unique(whole, axis=0)) == len(shares) == 12
    np.testing.assert_array_equal(np.unique(shares, axis=0), np.unique(whole, axis=0))


@pytest.mark.parametrize("together", [False, True])
def test_muon_takes_a_layers_heads_as_one_matrix(together):
    rng = torch.Generator().manual_seed(0)
    shapes = {"0.W_Q": (4, 16, 4), "1.W_Q": (4, 16, 4), "0.W_O": (4, 4, 16)}
    weights = {name: torch.zeros(shape) for name, shape in shapes.items()}
    for weight in weights.values():
        weight.grad = torch.randn(weight.shape, generator=rng)
    Muon(weights, lr=1, momentum=0, weight_decay=0, by_head=False, together=together).step()
    for name, weight in weights.items():
        found, gradient = (torch.cat([*x], 1 if "Q" in name else 0) for x in (weight, weight.grad))
        torch.testing.assert_close(found, -orthogonalise(gradient[None])[0], atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_a_gpu_takes_the_same_steps(name):
    expected, _ = run(*RUNS[name])
    assert run(*RUNS[name], Acceleration(), "cuda")[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.gpu
def test_a_gpu_at_full_speed_stays_close_and_never_waits():
    expected, _ = run(MIXED, PLAIN)
    assert run(MIXED, PLAIN, device="cuda")[0] == pytest.approx(expected, rel=0.03)
    losses = Trainer(PLAIN, MIXED, 0, torch.device("cuda")).path.losses(range(4))
    next(losses)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(losses)) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_run_of_make_gpu_is_carried_elsewhere_and_resumed_there(tmp_path, monkeypatch):
    options = {"recipe": PLAIN, "device": "cpu", "test_games": 4}
    unbroken = gpu.train(MIXED.name, tmp_path / "unbroken", **options)
    save = RunFolder.save

    def stop(*arguments, **header):
        save(*arguments, **header)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(RunFolder, "save", stop)
        gpu.train(MIXED.name, tmp_path / "here", **options)
    (snapshot,) = (tmp_path / "here").glob("*/*.safetensors")
    (there := tmp_path / "there" / snapshot.parent.name).mkdir(parents=True)
    snapshot.rename(there / snapshot.name)
    monkeypatch.setattr(Batches, "whole", _but_not_step_0(Batches.whole))
    assert gpu.train(MIXED.name, there.parent, **options)["fingerprint"] == unbroken["fingerprint"]


def _but_not_step_0(whole):
    return lambda self, step: whole(self, step) if step else pytest.fail("it began again")


@pytest.mark.slow
def test_make_gpu_needs_none_of_the_data(tmp_path, request):
    for folder in ("mwi", "scripts", "benchmarks"):
        (tmp_path / folder).mkdir()
        for path in (request.config.rootpath / folder).iterdir():
            (tmp_path / folder / path.name).symlink_to(path)
    code = (
        "import pathlib, mwi; from scripts import gpu; from mwi.models import catalogue\n"
        "assert not catalogue.DATA.exists()\n"
        f"gpu.train('classic-6x6', pathlib.Path('runs'), recipe=mwi.{PLAIN!r}, test_games=2)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "runs/classic-6x6-plain/card.json").exists()
