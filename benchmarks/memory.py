"""Peak memory of fitting and scoring board probes, at some games and at ten times as many."""

import multiprocessing
import resource
import sys

import torch

import mwi
from benchmarks.probing import cached


def peak(method, n_games):
    """In a fresh process; in MB on Linux."""
    torch.set_num_threads(1)
    model, games = mwi.load("classic"), mwi.world("classic").sample(n_games)
    if method == "run_with_cache":
        cached(model, games)
    else:
        mwi.train_probe(model, games, "board", kind=method).score(model, games)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(n_games=200):
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for method in ("linear", "logistic", "run_with_cache"):
            few, many = (pool.apply(peak, (method, n)) for n in (n_games, 10 * n_games))
            print(
                f"{method:<15}{few:6.0f} MB at {n_games} games, {many:6.0f} at {10 * n_games}: "
                f"{many / few:.2f} times",
                flush=True,
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
