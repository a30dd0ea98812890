"""The path that a GPU takes, run on a CPU and held to the plain path's results."""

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


def test_the_stages_of_make_gpu_each_leave_a_model_and_are_not_repeated(tmp_path):
    options = {"recipe": PLAIN, "device": "cpu", "test_games": 4}
    first = gpu.train(MIXED.name, tmp_path, 1, 3, **options)
    written = (first / "card.json").stat().st_mtime_ns
    second = mwi.load(gpu.train(MIXED.name, tmp_path, 2, 3, **options)).card
    assert (first / "card.json").stat().st_mtime_ns == written
    assert second["init"] == mwi.load(first).card["fingerprint"]
    assert second["recipe"]["muon_rate"] == pytest.approx(gpu.RATE_KEPT * PLAIN.muon_rate)
