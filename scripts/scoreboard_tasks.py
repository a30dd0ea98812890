"""Draw the scoreboard's tasks: python scripts/scoreboard_tasks.py TRACK...

Each split has a seed of its own. Released tasks never change, so a new draw needs a new folder.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch

import mwi
from mwi.scoring.tracks import planted, stored
from mwi.worlds.base import FIT_SEED, TEST_SEED
from mwi.worlds.othello.ambiguous_prefixes import ambiguous_prefixes
from mwi.worlds.poker import observer, vocab
from mwi.worlds.poker.equity import N_LEVELS

Split = dict[str, np.ndarray]
SEEDS = {stored.FITTING: FIT_SEED, stored.SCORING: TEST_SEED}
MIXED, CLASSIC = mwi.world("classic+nomidflip-6x6"), mwi.world("classic-6x6")
VARIANTS = ("classic", "nomidflip")
PAIRS, GROUPS = 64, 16
SWAPS = {FIT_SEED: (2400, 600), TEST_SEED: (1000, 400)}
"""How many pairs have an answer that changes, and how many agree on the variable."""


def routing(seed: int) -> Split:
    pairs = MIXED.pairs(PAIRS, seed, settling=True)
    wrong, right = (MIXED.only_in(name, *pairs) for name in VARIANTS)
    return {"clean": pairs[0].tokens, "corrupt": pairs[1].tokens, "right": right, "wrong": wrong}


def legality(seed: int) -> Split:
    pairs, move = CLASSIC.pairs(40 * PAIRS, seed, length=12), np.array(CLASSIC.vocab) == "b3"
    legal = [games.labels("legal")[:, -1, move][:, 0] for games in pairs]
    empty = pairs[1].labels("board")[:, -1, CLASSIC.squares.index("b3")] == 0
    rows = np.flatnonzero((legal[0] > legal[1]) & empty)[:PAIRS]
    clean, corrupt = (games.tokens[rows] for games in pairs)
    return {"clean": clean, "corrupt": corrupt, "right": move[None], "wrong": ~move[None]}


def lookup(seed: int) -> Split:
    rng = np.random.default_rng(seed)
    (clean, right), (corrupt, wrong) = (planted.inputs(2 * PAIRS, rng) for _ in range(2))
    rows, one_hot = np.flatnonzero(right != wrong)[:PAIRS], np.eye(13, dtype=bool)
    split = {"clean": clean, "corrupt": corrupt, "right": one_hot[right], "wrong": one_hot[wrong]}
    return {name: values[rows] for name, values in split.items()}


def exact_effects(name: str, split: Split) -> np.ndarray:
    model = stored.model_named(name)
    metric = mwi.logit_difference(model, split["right"], split["wrong"])
    edges = mwi.patch_edges(model, split["clean"], split["corrupt"], metric, method="exact")
    return edges.by_game.unflatten(0, (GROUPS, -1)).mean(1).float().numpy()


def picked(split: Split, changed: np.ndarray, same: np.ndarray, seed: int) -> Split:
    kinds = [np.flatnonzero(kind)[:n] for kind, n in zip((changed, same), SWAPS[seed], strict=True)]
    assert tuple(map(len, kinds)) == SWAPS[seed], [*map(len, kinds)]
    rows = np.random.default_rng(seed).permutation(np.concatenate(kinds))
    target = split["target"] / split["target"].sum(1, keepdims=True)
    split |= {"changed": changed, "target": target.astype(np.float16)}
    return {name: values[rows] for name, values in split.items()}


def square(name: str, seed: int) -> Split:
    """Base and source are unrelated games, cut after the same move, from the 8th to the 24th."""
    n, column = 40_000, CLASSIC.squares.index(name)
    games, ends = CLASSIC.sample(2 * n, seed), np.random.default_rng(seed).integers(7, 24, n)
    boards = games.labels("board").reshape(2, n, CLASSIC.n_ctx, -1)[:, np.arange(n), ends]
    base, source = games.tokens[:, :24].reshape(2, n, -1) * (np.arange(24) <= ends[:, None])
    swapped, (own, value) = boards[0].copy(), boards[..., column]
    swapped[:, column] = value
    before, after = (CLASSIC._legal_on(CLASSIC._drawn()[0], each) for each in (boards[0], swapped))
    split = {"base": base, "source": source, "target": after, "value": value.astype(np.int64)}
    return picked(split, (before != after).any(1), own == value, seed)


def variant(seed: int) -> Split:
    """Each source was settled two moves ago. A base is still open, or settled the same way."""
    n_open, n_same = SWAPS[seed]
    n, rng = n_open + n_same, np.random.default_rng(seed)
    value = rng.integers(2, size=n)
    own = np.concatenate([value, value[n_open:]])  # of each source, and of each settled base
    games, each = ambiguous_prefixes(MIXED, len(own), range(13, 14), seed), np.arange(len(own))
    games = games.after(games.only[each, own], rng)
    for _ in range(2):
        games = games.after(games.legal[each, own], rng)
    settled = games.games.tokens
    still_open = ambiguous_prefixes(MIXED, n_open, range(16, 17), seed + 10)
    bases = still_open.at_end(MIXED, np.vstack([still_open.games.tokens, settled[n:]]))
    rows = np.arange(n)
    sides = bases.only[rows, value].astype(np.int8) - bases.only[rows, 1 - value]
    split = {"base": bases.games.tokens, "source": settled[:n], "value": value, "sides": sides}
    return picked(split | {"target": bases.legal[rows, value]}, rows < n_open, rows >= n_open, seed)


def equity(seed: int) -> Split:
    """Each hand is cut at the hero's first decision after the flop, within 32 tokens."""
    hands = mwi.world("holdem").sample(100_000, seed)
    tokens = hands.tokens[:, :32]
    decides = (tokens == vocab.ME) & (vocab.streets(tokens) > 0)
    hands, ends = hands[decides.any(1)], decides.argmax(1)[decides.any(1)]
    n = len(hands) // 2
    tokens = hands.tokens[: 2 * n, :32] * (np.arange(32) <= ends[: 2 * n, None])
    equities = hands[: 2 * n].labels("equity")[np.arange(2 * n), ends[: 2 * n]]
    own, theirs = np.minimum(equities * N_LEVELS, N_LEVELS - 1).astype(int).reshape(2, n)
    before, after = np.zeros((2, n, vocab.N_TOKENS))
    for shift in np.unique(theirs - own):
        rows = np.flatnonzero(theirs - own == shift)
        for found, by in ((before, 0), (after, shift)):
            found[rows] = observer.observe(tokens[rows], shift=by)[0][range(len(rows)), ends[rows]]
    value = equities[n:].astype(np.float32)
    split = {"base": tokens[:n], "source": tokens[n:], "target": after, "value": value}
    return picked(split, before.argmax(1) != after.argmax(1), own == theirs, seed)


def board(seed: int) -> Split:
    return {"games": mwi.world("classic").sample(8000 if seed == FIT_SEED else 2000, seed).tokens}


def one_line(seed: int) -> Split:
    """Moves that just one line makes legal after 25 moves, each with a game where another does."""
    world, rng = mwi.world("classic"), np.random.default_rng(seed)
    games = world.sample(2000, seed)
    boards, tokens = games.labels("board")[:, 24], [world.vocab.index(x) for x in world.squares]
    legal, wide = (
        games.labels("legal")[:, 24] == 1,
        np.pad(boards.reshape(-1, 8, 8), [(0, 0), (7, 7), (7, 7)]),
    )
    lines = []
    for down, right in filter(any, product((-1, 0, 1), repeat=2)):
        ray = np.stack(
            [np.roll(wide, (-n * down, -n * right), (1, 2))[:, 7:15, 7:15] for n in range(1, 8)]
        )
        run = (ray == 1).cumprod(0)  # of the side that has just moved
        lines.append((run[:-1] & (ray[1:] == 2)).any(0).reshape(-1, 64) & (boards == 0))
    assert np.array_equal(np.any(lines, 0), legal[:, tokens])
    line = np.where(np.sum(lines, 0) == 1, np.argmax(lines, 0), -1)
    illegal = np.zeros_like(legal)
    illegal[:, tokens] = (boards == 0) & ~legal[:, tokens]
    rows = []
    for game in np.flatnonzero((line >= 0).any(1))[: 1500 if seed == FIT_SEED else 48]:
        for square in rng.permutation(np.flatnonzero(line[game] >= 0)):
            if len(
                others := np.flatnonzero(
                    (line[:, square] >= 0) & (line[:, square] != line[game, square])
                )
            ):
                rows.append((game, rng.choice(others), tokens[square]))
                break
    own, other, token = np.transpose(rows)
    split = {"games": games.tokens[own, :25], "others": games.tokens[other, :25], "token": token}
    return split | {"against": illegal[own] & illegal[other]}


def at(model: str, layer: int, site: str = "resid_post", **more: int) -> dict:
    return {"model": model, "layer": layer, "site": site, **more}


TASKS: dict[str, dict[str, tuple[Callable[[int], Split], dict, str]]] = {
    "circuits": {
        "routing": (routing, {"model": MIXED.name}, "which of two rule sets the model follows"),
        "legality": (legality, {"model": CLASSIC.name}, "whether b3 is a legal move"),
        "planted": (lookup, {"model": "planted"}, "a lookup whose 13 edges were built by design"),
    },
    "variables": {
        **{
            name: (partial(square, name), at(CLASSIC.name, 4, k=2), f"what stands on {name}")
            for name in ("c1", "c2", "c3")
        },
        "variant": (variant, at(MIXED.name, 6, "resid_mid", k=1), "which rules the game has"),
        "equity": (equity, at("holdem", 3, k=1), "the strength of the hero's poker hand"),
    },
    "dictionaries": {"board": (board, at("classic", 5), "the 8x8 board, as mine and yours")},
    "explanations": {
        "one line": (one_line, {"model": "classic"}, "a move that just one line makes legal")
    },
}

if __name__ == "__main__":
    for track in sys.argv[1:]:
        tensors, header = {}, {}
        for name, (draw, settings, about) in TASKS[track].items():
            header[name] = settings | {"about": about}
            for kind, seed in SEEDS.items():
                split = draw(seed)
                if (track, kind) == ("circuits", stored.SCORING):
                    split["exact"] = exact_effects(settings["model"], split)
                for key, values in split.items():
                    is_tokens = key in ("clean", "corrupt", "base", "source", "games", "others")
                    values = values.astype(np.uint8) if is_tokens else values
                    tensors[f"{name}/{kind}/{key}"] = torch.from_numpy(values)
        stored.FORMAT.write_tensors(
            stored.FOLDER / f"{track}.safetensors", tensors, {"tasks": header}
        )
