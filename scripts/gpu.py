"""`make gpu`: run the GPU tests, time the trainer, and train `plain` models in short stages.

Each stage is a whole run that goes on from the one before, so each leaves a usable checkpoint in
OUT/WORLD/stageN. Run the same command again to resume, or with more --stages to train on.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

import mwi
from benchmarks import gpu_training
from mwi.cli.output import describe
from mwi.store import write_bytes

WORLDS = ("classic+nomidflip", "classic+iago", "classic+delflank", "classic")
WANTED_SPEED = 60_000  # games a second, on an H100
STAGE_SECONDS = 200  # with compiling and scoring, a stage stays under five minutes
RATE_KEPT = 0.6  # by each stage, of the learning rate of the one before


def train(world: str, out: Path, n_stages: int, steps: int, **options: object) -> Path:
    """Returns the last stage's folder. A stage that is finished is not repeated."""
    before = None
    for stage in range(n_stages):
        folder, rate = out / world / f"stage{stage}", round(RATE_KEPT**stage, 3)
        settings = {"steps": steps, "seed": stage, "rate": rate, "init": before, "half": True}
        card = mwi.train_model(world, folder, **settings, **options)
        print(f"{folder}: {describe(card)}", flush=True)
        before = folder
    return folder


def steps_in_a_stage(out: Path) -> int:
    """The speed is measured once and kept, as a run resumes only with the same steps."""
    if not (path := out / "speed.json").exists():
        speed = gpu_training.main()
        if speed < WANTED_SPEED:
            print(f"That is below the {WANTED_SPEED:,} that an H100 should reach.")
        write_bytes(path, json.dumps({"games_a_second": round(speed)}).encode())
    games = STAGE_SECONDS * json.loads(path.read_text())["games_a_second"]
    return max(games // mwi.Recipe.preset("plain").games_per_step, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--worlds", nargs="*", default=WORLDS, help="none, to test and time only")
    parser.add_argument("--stages", type=int, default=2, choices=range(1, 21), metavar="N")
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("make gpu needs a CUDA GPU, and torch sees none")
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "tests/train/gpt",
        "tests/conformance",
    ]
    if not args.no_tests and subprocess.run(tests).returncode:
        sys.exit("A GPU test failed, so nothing was trained; GPU_FLAGS=--no-tests trains anyway.")
    steps = steps_in_a_stage(args.out)
    for world in args.worlds:
        train(world, args.out, args.stages, steps, preset="plain", device="cuda")


if __name__ == "__main__":
    main()
