"""Hands a second, with every posterior and next-token distribution, beside pokerkit."""

import random
import time

from pokerkit import Automation, NoLimitTexasHoldem

import mwi
from mwi.worlds.poker.io.writing import fields

WORLD = mwi.world("holdem")


def ours(n, seed):
    hands = WORLD.sample(n, seed)
    for start in range(0, n, 100):
        hands[start : start + 100].labels("belief_buckets", multiway=True)
    return hands


def pokerkit(hands):
    """It is told each action, so it has no policy and no posterior to compute."""
    for hand in hands:
        stacks = hand["starting_stacks"]
        state = NoLimitTexasHoldem.create_state(
            tuple(Automation), True, 0, (50, 100), 100, stacks, len(stacks)
        )
        for _, verb, *rest in map(str.split, hand["actions"]):
            if verb == "cbr":
                state.complete_bet_or_raise_to(int(rest[0]))
            elif verb in ("cc", "f"):
                state.check_or_call() if verb == "cc" else state.fold()
        assert not state.status


def rate(work, n):
    start = time.process_time()
    work()
    return n / (time.process_time() - start)


if __name__ == "__main__":
    random.seed(0)
    start = time.process_time()
    played = fields(ours(500, 0)._sources)
    print(f"first use: {time.process_time() - start:.1f} s")
    for seed in range(3):
        alone = rate(lambda seed=seed: WORLD.sample(20_000, seed), 20_000)
        fast = rate(lambda seed=seed: ours(20_000, seed), 20_000)
        peer = rate(lambda: pokerkit(played), len(played))
        print(
            f"mwi {alone:,.0f}, with posteriors {fast:,.0f}; pokerkit {peer:,.0f} hands "
            f"a CPU second: {fast / peer:.0f} times"
        )
