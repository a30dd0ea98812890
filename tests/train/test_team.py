import json
import subprocess
import sys

import torch

import mwi
from mwi.models import checkpoint


def test_two_processes_under_torchrun_give_the_weights_of_one(tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    train = ["train", "classic", "--preset", "tiny", "--steps", "6", "--device", "cpu", "--json"]
    command = [*launch, "--nproc-per-node=2", "-m", "mwi", *train, "--out", tmp_path / "two"]
    card = json.loads(subprocess.check_output(command, timeout=400))  # printed once
    mwi.train_model("classic", tmp_path / "one", preset="tiny", steps=6, device="cpu")
    one, two = (checkpoint.read(tmp_path / name) for name in ("one", "two"))
    assert card["fingerprint"] == two.card["fingerprint"]
    assert one.weights["blocks.3.attn.W_O"].abs().max() > 0.005  # it starts at zero
    torch.testing.assert_close(two.weights, one.weights, atol=1e-4, rtol=0)
