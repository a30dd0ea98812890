"""`make gpu`: run the trainer's GPU tests, time it, and train one `plain` model for each world.

It reads nothing in data/. A run's whole state is OUT/WORLD-plain/resume.safetensors, so the same
command resumes it, on this machine or on any other to which that folder has been copied.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import mwi
from benchmarks import gpu_training
from mwi.cli.output import describe
from mwi.models.catalogue import ZOO

SUFFIX = "-plain"
TESTS = "tests/train/gpt/test_accelerated.py"


def train(world: str, out: Path, **options: Any) -> dict[str, Any]:
    """Return the model's card. A run that is finished is not repeated."""
    card = mwi.train_model(world, folder := out / f"{world}{SUFFIX}", half=True, **options)
    print(f"{folder}: {describe(card)}", flush=True)
    return card


def main() -> None:
    worlds = [name.removesuffix(SUFFIX) for name in ZOO]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--worlds", nargs="*", default=worlds, help="none, to test and time only")
    parser.add_argument("--steps", type=int, metavar="N", help="in place of the preset's")
    parser.add_argument("--keep", type=int, metavar="N", help="store checkpoints at N steps")
    parser.add_argument("--no-tests", action="store_true", help="neither test nor time first")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("make gpu needs a CUDA GPU, and torch sees none")
    if not args.no_tests:
        if subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", TESTS]).returncode:
            sys.exit("A GPU test failed, so nothing was trained; --no-tests trains anyway.")
        gpu_training.main()
    for world in args.worlds:
        train(world, args.out, preset="plain", device="cuda", steps=args.steps, keep=args.keep)


if __name__ == "__main__":
    main()
