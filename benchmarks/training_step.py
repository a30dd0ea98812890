"""Where a step of the laptop preset goes, on one core: compiled, in plain torch, and untied."""

import statistics
import time
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import torch

import mwi
from mwi.train.gpt.batches import Batches
from mwi.train.gpt.cpu_kernels import blocks
from mwi.train.gpt.recipe import PRESETS
from mwi.train.gpt.trainer import Trainer


def timed(method, spent, part):
    def call(*args):
        began = time.thread_time()
        result = method(*args)
        spent[part] += time.thread_time() - began
        return result

    return call


def one_step(trainer, compiled):
    spent, steps = defaultdict(float), trainer.steps()
    gradients = timed(trainer.path.loss_and_gradients, spent, "forward and backward")
    with (
        mock.patch.object(Batches, "whole", timed(Batches.whole, spent, "games and targets")),
        mock.patch.object(trainer.path, "loss_and_gradients", gradients),
        mock.patch.object(blocks, "supports", return_value=compiled),
    ):
        began = time.process_time()
        next(steps)
        total = time.process_time() - began
    return {**spent, "optimiser and the rest": total - sum(spent.values()), "step": total}


def main():
    torch.set_num_threads(1)
    recipe, world = replace(PRESETS["laptop"], curriculum_share=0), mwi.world("classic")
    arms = {"tied, compiled": (True, True), "tied, torch": (True, False), "untied": (False, False)}
    trainers = {
        name: (Trainer(replace(recipe, tied=tied), world, 0, torch.device("cpu")), compiled)
        for name, (tied, compiled) in arms.items()
    }
    rounds = [{name: one_step(*arm) for name, arm in trainers.items()} for _ in range(10)][1:]
    print(f"{'CPU ms, median of 9':<24}" + "".join(f"{name:>16}" for name in arms))
    for part in rounds[0]["untied"]:
        medians = [statistics.median(r[name][part] for r in rounds) for name in arms]
        print(f"{part:<24}" + "".join(f"{1000 * seconds:>16.0f}" for seconds in medians))


if __name__ == "__main__":
    main()
