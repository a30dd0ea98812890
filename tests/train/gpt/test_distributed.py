import json
import subprocess
import sys

import pytest
import torch

import mwi
from mwi.models import checkpoint
from mwi.train.gpt import distributed
from mwi.train.gpt.on_gpu import Acceleration
from mwi.train.gpt.trainer import Trainer


@pytest.mark.slow
def test_two_processes_under_torchrun_give_the_weights_of_one(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    train = ["train", "classic", "--preset", "tiny", "--steps", "6", "--device", "cpu", "--json"]
    train += ["--test-games", "4"]
    command = [*launch, "--nproc-per-node=2", "-m", "mwi", *train, "--out", tmp_path / "two"]
    card = json.loads(subprocess.check_output(command, timeout=400))  # printed once
    mwi.train_model("classic", tmp_path / "one", preset="tiny", steps=6, device="cpu", test_games=4)
    one, two = (checkpoint.read(tmp_path / name) for name in ("one", "two"))
    assert card["fingerprint"] == two.card["fingerprint"]
    assert one.weights["blocks.3.attn.W_O"].abs().max() > 0.005  # it starts at zero
    torch.testing.assert_close(two.weights, one.weights, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_processes_on_the_accelerated_path_draw_half_each_and_give_the_weights_of_one(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    launch += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([*launch, __file__, tmp_path], check=True, timeout=400)
    one, drawn = accelerated_run()
    for rank in range(2):
        two, half, total = torch.load(tmp_path / str(rank))
        torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
        assert 2 * half == drawn == total


def accelerated_run():
    """Hands differ in length, so the processes' shares differ in weight."""
    world, drawn = mwi.world("holdem"), []
    recipe = mwi.Recipe.preset("tiny", world=world, steps=4, games_per_step=16, telling_share=0)
    sample = world.sample
    world.sample = lambda n, seed: drawn.append(n) or sample(n, seed)
    how = Acceleration(games_per_draw=4, tokens_per_pass=100)
    trainer = Trainer(recipe, world, 0, torch.device("cpu"), acceleration=how)
    list(trainer.steps())
    return trainer.model.export(), sum(drawn)


if __name__ == "__main__":
    with distributed.joined(torch.device("cpu")):
        weights, n_games = accelerated_run()
        total = distributed.total(n_games, torch.device("cpu"))  # as a card's CPU seconds are
        torch.save((weights, n_games, total), f"{sys.argv[1]}/{distributed.rank()}")
