"""CPU time to the same alpha: mwi's recipe beside a plain GPT with AdamW, on one core.

The plain GPT gets a fixed number of steps and the best of a few rates, picked on one set of games.
mwi's recipe then gets longer and longer whole runs, until one matches it on another set.
"""

import argparse
import time
from dataclasses import replace

import torch

import mwi
from mwi.train.gpt.recipe import PRESETS
from mwi.train.gpt.trainer import Trainer
from mwi.worlds.base import TEST_SEED, TUNE_SEED

OURS = replace(PRESETS["laptop"], d_model=128, d_mlp=256)
PLAIN = replace(
    PRESETS["paper"], d_model=128, d_mlp=512, games_per_step=16, warmup_steps=100, decay_share=0.75
)


def train(name, recipe, world):
    trainer = Trainer(recipe, world, 0, torch.device("cpu"))
    trainer.model(world.sample(1).tensor()).sum().backward()  # compiles
    began = time.process_time()
    list(trainer.steps())
    seconds = time.process_time() - began
    tune, test = (mwi.evaluate(trainer.model, world.sample(300, s)) for s in (TUNE_SEED, TEST_SEED))
    low, high = test.intervals["alpha"]
    alpha = f"alpha {test.alpha:.3f} ({low:.3f} to {high:.3f})"
    print(f"{name:<24}{recipe.steps:>6} steps{seconds:>7.1f} s   {alpha}", flush=True)
    return tune.alpha, test.alpha, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world", default="classic-6x6")
    parser.add_argument("--steps", type=int, default=1000, help="of the plain GPT")
    args = parser.parse_args()
    torch.set_num_threads(1)
    world = mwi.world(args.world)

    _, goal, plain_seconds = max(
        train(f"plain, rate {rate:g}", replace(PLAIN, steps=args.steps, adam_rate=rate), world)
        for rate in (3e-4, 1e-3, 3e-3)
    )
    steps = 30
    while steps <= args.steps:
        _, alpha, seconds = train("mwi", replace(OURS, steps=steps), world)
        if alpha >= goal:
            print(f"mwi reaches alpha {goal:.3f} {plain_seconds / seconds:.0f} times as fast")
            return
        steps = steps * 3 // 2
    print(f"mwi did not reach alpha {goal:.3f}")


if __name__ == "__main__":
    main()
