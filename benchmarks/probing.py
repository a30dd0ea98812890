"""All board probes of `classic`, beside run_with_cache and an Adam loop: probing.py [GAMES]."""

import sys
import time

import numpy as np
import torch
import torch.nn.functional as F

import mwi
from mwi.worlds.base import FIT_SEED, TEST_SEED

EPOCHS, ROWS, RATE = 4, 1024, 3e-3


@torch.no_grad()
def cached(model, games):
    """[layer, row, d], caching no more than it needs."""
    names = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers)]
    caches = (
        model.run_with_cache(part, names_filter=names)[1] for part in games.tensor().split(32)
    )
    return torch.cat([torch.stack([cache[name] for name in names]) for cache in caches], 1).flatten(
        1, 2
    )


def with_adam(model, games):
    boards, probes = torch.from_numpy(games.labels("board")).long().flatten(0, 1), []
    for acts in cached(model, games):
        probe = torch.nn.Linear(acts.shape[1], 3 * 64)
        optimizer = torch.optim.Adam(probe.parameters(), RATE)
        for _ in range(EPOCHS):
            for rows in torch.randperm(len(acts)).split(ROWS):
                optimizer.zero_grad()
                F.cross_entropy(probe(acts[rows]).unflatten(1, (3, 64)), boards[rows]).backward()
                optimizer.step()
        probes.append(probe)

    def accuracy(test):
        guesses = [
            p(a).unflatten(1, (3, 64)).argmax(1)
            for p, a in zip(probes, cached(model, test), strict=True)
        ]
        return (torch.stack(guesses).numpy() == test.labels("board").reshape(-1, 64)).mean((1, 2))

    return accuracy


def with_mwi(model, games, kind="linear"):
    probe = mwi.train_probe(model, games, "board", kind=kind)
    return lambda test: np.array(probe.score(model, test).accuracy)


def main(n_games=1000):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, world = mwi.load("classic"), mwi.world("classic")
    games, test = world.sample(n_games, FIT_SEED), world.sample(200, TEST_SEED)
    with_mwi(model, games[:10])  # compiles the world's rules, on a first run
    arms = {
        "mwi": with_mwi,
        "Adam": with_adam,
        "mwi, logistic": lambda *args: with_mwi(*args, "logistic"),
    }
    seconds = {}
    for name, fit in arms.items():
        began = time.process_time()
        accuracy = fit(model, games)
        seconds[name] = time.process_time() - began
        print(
            f"{name:<14}{seconds[name]:6.1f} CPU s  {seconds[name] / seconds['mwi']:4.1f} times "
            f"mwi  accuracy by layer {(100 * accuracy(test)).round(1)}",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
