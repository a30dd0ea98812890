"""Compile the numba kernels into their cache, in two processes that share none of them."""

import contextlib
import io
import tempfile
from concurrent.futures import ProcessPoolExecutor

import mwi


def othello_and_training():
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        recipe = mwi.Recipe.preset("identity", steps=1, n_layers=1)
        mwi.train_model(
            "classic+nomidflip-6x6", f"{folder}/a", recipe=recipe, test_games=2, device="cpu"
        )
        mwi.train_agent("weimann2004", "CartPole-v1", f"{folder}/b", steps=1)


def poker():
    world = mwi.world("holdem")
    hands = world.sample_revealing(4, 0, 0.5)
    world.next_token_probs(hands)
    for label in world.label_names:
        world.sample(4).labels(label)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as pool:
        for job in [pool.submit(othello_and_training), pool.submit(poker)]:
            job.result()
