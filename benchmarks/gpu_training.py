"""Games a second of the `plain` preset, beside the same loop with nothing accelerated.

python -m benchmarks.gpu_training [DEVICE] [GAMES_PER_STEP]
"""

import sys
import time
from dataclasses import replace

import torch

import mwi
from mwi.train.gpt.on_gpu import Acceleration
from mwi.train.gpt.trainer import Trainer

SECONDS = 8


def games_a_second(recipe, device, how):
    """The first report is not timed, as it compiles. Each report waits for the device."""
    trainer = Trainer(recipe, mwi.world("classic+nomidflip"), 0, device, acceleration=how)
    steps = trainer.steps()
    next(steps)
    began, first = time.monotonic(), trainer.steps_done
    for _ in steps:
        if (seconds := time.monotonic() - began) > SECONDS:
            break
    steps.close()
    return (trainer.steps_done - first) * recipe.games_per_step / seconds


def main(device="cuda", games_per_step=1024):
    device, recipe = (
        torch.device(device),
        mwi.Recipe.preset("plain", games_per_step=int(games_per_step)),
    )
    arms = {"float32, not compiled": Acceleration(), "mwi": Acceleration.best_on(device)}
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else device)
    for name, how in arms.items():
        speed = games_a_second(recipe, device, replace(how, steps_between_reports=20))
        print(f"{name:<24}{speed:>10,.0f} games a second", flush=True)
    return speed


if __name__ == "__main__":
    main(*sys.argv[1:])
