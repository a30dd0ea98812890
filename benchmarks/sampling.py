"""Games a second: the bitboard engine beside the tests' plain Python engine, a core each."""

import random
import statistics
import time

import mwi
from tests import oracle


def per_cpu_second(n, draw, *args):
    began = time.process_time()
    draw(n, *args)
    return n / (time.process_time() - began)


def plain(n, rng, variant, size):
    return [oracle.random_game(rng, variant, size) for _ in range(n)]


def main():
    print(f"{'world':<15}{'mwi':>10}{'Python':>8}{'ratio':>8}   (medians of 5 interleaved rounds)")
    for size in (8, 6):
        for variant in oracle.VARIANTS:
            world, rng = mwi.world(variant + "-6x6" * (size == 6)), random.Random(0)
            world.sample(1)  # compiles
            rounds = [
                (
                    per_cpu_second(50_000, world.sample),
                    per_cpu_second(20, plain, rng, variant, size),
                )
                for _ in range(5)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(f"{world.name:<15}{ours:>10,.0f}{theirs:>8,.0f}{ours / theirs:>8,.0f}")
    composed()


def composed():
    """Variants of a user's own, beside `classic` in the same rounds."""
    variants = {
        "straight": {"directions": "n e s w"},
        "touch, flip": {"legal": "touch"},
        "ends, 3 ways": {"directions": "n e sw", "effect": "flip_ends"},
        "run, remove": {"effect": "remove"},
    }
    print(f"\n{'composed':<15}{'mwi':>10}{'classic':>10}{'ratio':>8}")
    for name, rules in variants.items():
        worlds = mwi.othello_variant("own", **rules), mwi.world("classic")
        rounds = [[per_cpu_second(50_000, world.sample) for world in worlds] for _ in range(5)]
        own, classic = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:<15}{own:>10,.0f}{classic:>10,.0f}{own / classic:>8.2f}")


if __name__ == "__main__":
    main()
