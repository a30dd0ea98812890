"""Othello as a world: one variant, or a mixture of several."""

from __future__ import annotations

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numba
import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from mwi.choices import require_one_of
from mwi.worlds import mixtures
from mwi.worlds.arrays import check_sample, token_array
from mwi.worlds.base import Episodes, PackedProbs, Target, World
from mwi.worlds.othello import rule_sets
from mwi.worlds.othello.ambiguous_prefixes import settling_pairs
from mwi.worlds.othello.board import OF_SQUARES, BoardWorld
from mwi.worlds.othello.io import reading
from mwi.worlds.othello.rule_sets import BUILT_IN, RuleSet
from mwi.worlds.othello.variants import PAD, Replay, Variant, on_board
from mwi.worlds.registry import SMALL

MAX_GAMES = 10_000_000
_GAMES_PER_TASK = 4096


def built_in(name: str) -> Othello:
    return Othello({BUILT_IN[name]: 1}, 8)


def restored(name: str, **stored: Any) -> Othello:
    """The variant that a card defines."""
    return Othello({rule_sets.from_json(name, **stored): 1}, 8)


class Othello(BoardWorld):
    """Games of uniformly random legal moves, each under one of `variants`, drawn from `prior`."""

    label_names = ("board", "legal", "variant", "posterior", "colour", "flipped", "played")

    def __init__(self, weights: Mapping[RuleSet, float], size: int) -> None:
        self.size, self._weights = size, dict(weights)
        self._variants = tuple(on_board(rule_set, size) for rule_set in weights)
        self.variants = tuple(variant.name for variant in self._variants)
        self.prior = np.array(list(weights.values())) / sum(weights.values())
        self.squares = self._variants[0].squares
        self.vocab = ("pad", *self.squares, "pass")
        if len({variant.vocab for variant in self._variants}) == 1:
            self.vocab = self._variants[0].vocab
        self.n_ctx = size**2 - max(4, *(int(variant.start.sum()) for variant in self._variants))
        self.name = mixtures.name_of(self.variants, weights.values()) + (SMALL if size == 6 else "")

    def sample(self, n: int, seed: int = 0) -> Episodes:
        """Draw `n` full-length games. The first games of a seed are the same whatever `n` is."""
        check_sample(n, seed, MAX_GAMES, "games")
        picks, seeds = np.random.PCG64(seed).random_raw((n, 2)).T.copy()
        variant = np.searchsorted(self.prior.cumsum()[:-1], (picks >> 11) / 2**53, side="right")
        tokens = np.empty((n, self.n_ctx), dtype=np.int64)

        def fill(start: int) -> None:
            chunk = variant[start : start + _GAMES_PER_TASK]
            for index, rules in enumerate(self._variants):
                rules.sample(seeds, start + np.flatnonzero(chunk == index), tokens)

        if n <= _GAMES_PER_TASK:
            fill(0)
        else:
            # Plain threads, as numba's own pool shares OpenMP settings with torch.
            with ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS) as pool:
                list(pool.map(fill, range(0, n, _GAMES_PER_TASK)))
        return Episodes(self, tokens, np.ones(tokens.shape, dtype=bool), variant)

    def from_tokens(self, tokens: ArrayLike) -> Episodes:
        """Games from tokens padded with 0, or from transcripts such as `"f5 d6 c3"`.

        An illegal move is an error.
        """
        array = token_array(reading.transcribed(tokens, self._drawn()), len(self.vocab))
        for game, ply, why in reading.faults(self._drawn(), array):
            raise ValueError(f"game {game}, ply {ply + 1}: {why}")
        return Episodes(self, array, array != PAD)

    def read(
        self,
        path: str | os.PathLike[str],
        *,
        skip_invalid: bool = False,
        column: str | int | None = None,
    ) -> Episodes:
        """Read a file or a folder of transcripts, PGN, GGF, WTHOR, CSV or arrays of tokens.

        Passes that were left out are put back. A game that is illegal or unreadable is an error.
        With `skip_invalid` it is left out, and its error is listed in `games.skipped`. `column`
        names the column or the key that holds the games, or numbers the column from 1.
        """
        tokens, origins, skipped = reading.read(
            Path(path).expanduser(), self._drawn(), skip_invalid, column
        )
        return Episodes(self, tokens, tokens != PAD, None, origins, skipped)

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        """The exact distribution of the token after each position; zero at padding."""
        replays = self._replay(games)
        shares = np.moveaxis(self._posterior(replays), -1, 0)
        probs = np.zeros((*games.tokens.shape, len(self.vocab)))
        for replay, share in zip(replays, shares, strict=True):
            probs += replay.legal() * (share / replay.n_choices()[:, 1:])[..., None]
        return probs

    def first_token_probs(self) -> Float[np.ndarray, " vocab"]:
        nothing = np.full((1, 1), PAD)
        legal = np.array(
            [v.legal_tokens(v.replay(nothing).legal_squares[0])[0] for v in self._variants]
        )
        return self.prior @ (legal / legal.sum(1, keepdims=True))

    def target(
        self, games: Episodes, name: str, *, variant: str | None = None, **options: Any
    ) -> Target:
        """A position's labels follow the variant that made the game, or the `variant` named."""
        require_one_of(name, self.label_names, "label")
        if options or (variant is not None and name not in (*OF_SQUARES, "legal")):
            raise ValueError(f"the label {name!r} has no option {next(iter(options), 'variant')!r}")
        replays = self._replay(games)
        if name == "posterior":
            return Target(self._posterior(replays), games.mask, "distributions", self.variants)

        candidates = self._candidates(games, replays, variant)
        if name == "variant":
            indices = [np.full(games.mask.shape, i, dtype=np.int8) for i in range(len(replays))]
            return Target(*mixtures.agreed(indices, candidates), "classes", self.variants)
        if name in OF_SQUARES:
            boards = [replay.of_squares(name) for replay in replays]
            return Target(
                *mixtures.agreed(boards, candidates), "classes", OF_SQUARES[name], self.squares
            )
        legal = [replay.legal().view(np.int8) for replay in replays]
        return Target(
            *mixtures.agreed(legal, candidates), "classes", ("illegal", "legal"), self.vocab
        )

    def pairs(
        self,
        n: int,
        seed: int = 0,
        *,
        length: int | None = None,
        pos: int | None = None,
        settling: bool = False,
    ) -> tuple[Episodes, Episodes]:
        """Draw pairs of legal games that differ in one move, as clean and corrupt inputs.

        Args:
            n: How many pairs.
            seed: The same seed gives the same pairs.
            length: The number of moves in each game. The default is half of a whole game.
            pos: The position at which they differ, from 1 on. The default is the last or, if
                `settling`, the third from the end.
            settling: In a mixture of two variants, let that move be the first that only one of
                them allows. The clean game is then of the second variant, and the corrupt one of
                the first; of Classic and NoMidFlip, Classic always counts as the first. At the
                end, each variant has a move that is its own in both games.
        """
        if not settling:
            return super().pairs(n, seed, length=length, pos=-1 if pos is None else pos)
        rivals, length = self._rivals(), self.n_ctx // 2 if length is None else length
        two = Othello({rival.rule_set: 1 for rival in rivals}, self.size)
        found = settling_pairs(two, n, seed, length, -3 if pos is None else pos)
        clean, corrupt = (
            replace(self.from_tokens(tokens), variant=np.full(n, self._variants.index(made_by)))
            for tokens, made_by in zip(found, rivals[::-1], strict=True)
        )
        return clean, corrupt

    def only_in(self, variant: str, *games: Episodes) -> Bool[np.ndarray, "game vocab"]:
        """Return the next moves that one variant allows and the other does not, as a mask.

        It is for a mixture of two variants. If a game has ruled a variant out, that one's board is
        played on regardless.

        Args:
            variant: The name of one of the two.
            *games: Some `Episodes`. Given several, such as both halves of `pairs`, the mask has the
                moves that are so in all of them.
        """
        own = self._variant(variant)
        if own not in (rivals := self._rivals()) or not games:
            raise ValueError(f"name {rivals[0].name} or {rivals[1].name}, and give some games")
        other = rivals[1 - rivals.index(own)]
        found = [
            own.legal_tokens(own.legal_regardless(each.tokens)[each.last()])
            & ~other.legal_tokens(other.legal_regardless(each.tokens)[each.last()])
            for each in games
        ]
        return np.all(found, axis=0)

    def _variant(self, name: str) -> Variant:
        if name.removesuffix(SMALL) not in self.variants:
            raise ValueError(
                f"{self.name} has no variant {name!r}, only {', '.join(self.variants)}"
            )
        return self._variants[self.variants.index(name.removesuffix(SMALL))]

    def _variant_of(self, game: Episodes) -> Variant:
        return self._variants[self._candidates(game, self._replay(game), None)[:, 0, 0].argmax()]

    def _move_tokens(self, rules: Variant) -> Int[np.ndarray, " move"]:
        return rules.token_of_move

    def _legal_on(
        self, rules: Variant, boards: Int[np.ndarray, "n square"]
    ) -> Bool[np.ndarray, "n vocab"]:
        return rules.legal_after(boards)

    def _black_moved(self, games: Episodes) -> Bool[np.ndarray, "game pos"]:
        return games.mask & (np.arange(games.mask.shape[1]) % 2 == 0)

    def _drawn(self) -> list[Variant]:
        return [v for v, chance in zip(self._variants, self.prior, strict=True) if chance > 0]

    def _replay(self, games: Episodes) -> list[Replay]:
        if len(games.world.vocab) != len(self.vocab):
            raise ValueError(f"games of {games.world.name} do not fit the board of {self.name}")
        tokens = np.where(games.mask, games.tokens, PAD)
        replays = [variant.replay(tokens) for variant in self._variants]
        lengths = np.array([replay.lengths for replay in replays])
        if (lengths[self.prior > 0].max(0) < games.mask.sum(1)).any():
            self.from_tokens(tokens)  # raises, naming the game and the ply
        return replays

    def _posterior(self, replays: list[Replay]) -> Float[np.ndarray, "game pos variant"]:
        possible = np.stack([r.possible() for r in replays], axis=-1) & (self.prior > 0)
        surprise = np.stack([np.log(r.n_choices()[:, :-1]).cumsum(1) for r in replays], axis=-1)
        # Relative to the likeliest variant: a long game's own likelihood would underflow.
        least = surprise.min(-1, keepdims=True, where=possible, initial=np.inf)
        joint = self.prior * np.exp(least - surprise, out=np.zeros_like(surprise), where=possible)
        total = joint.sum(-1, keepdims=True)
        return np.divide(joint, total, out=joint, where=total > 0)

    def _candidates(
        self, games: Episodes, replays: list[Replay], variant: str | None
    ) -> Bool[np.ndarray, "variant game pos"]:
        """The variants whose labels must agree for a position to have one."""
        if variant is not None:
            chosen = np.array([[v == self._variant(variant)] for v in self._variants])
        elif games.variant is not None and games.world.name == self.name:
            chosen = np.arange(len(replays))[:, None] == games.variant
        else:
            to_the_end = np.array([r.lengths for r in replays]) == games.mask.sum(1)
            chosen = to_the_end & (self.prior[:, None] > 0)
        return chosen[..., None] & np.array([r.possible() for r in replays])

    def includes_world(self, other: World) -> bool:
        return isinstance(other, Othello) and other._weights.keys() <= self._weights.keys()

    def variant_worlds(self) -> Mapping[str, World]:
        return {rules.name: Othello({rules: 1}, self.size) for rules in self._weights}

    def definition(self) -> dict[str, Any] | None:
        return {v.name: v.stored for v in self._variants if v.name not in BUILT_IN} or None

    def _on_the_small_board(self) -> World:
        return self if self.size == 6 else Othello(self._weights, 6)

    def _mixed(self, weights: Mapping[World, float]) -> World | None:
        single = {w: x for w, x in weights.items() if isinstance(w, Othello) and len(w.prior) == 1}
        if len(single) < len(weights):
            return None
        if len({each.size for each in single}) > 1:
            names = ", ".join(each.name for each in single)
            raise ValueError(f"cannot mix 8x8 and 6x6 boards: {names}")
        if len({each.variants for each in single}) < len(single):
            raise ValueError("a mixture cannot have a variant of Othello twice")
        return Othello({each._variants[0].rule_set: x for each, x in single.items()}, self.size)

    def packed_probs(self, games: Episodes) -> PackedProbs:
        replays = self._replay(games)
        shares = np.moveaxis(self._posterior(replays), -1, 0)
        chances = shares / np.stack([replay.n_choices()[:, 1:] for replay in replays])
        sets, bits = zip(*(replay.legal_bits() for replay in replays), strict=True)
        return PackedProbs(np.stack(sets), chances.astype(np.float32), np.stack(bits))

    def token_symmetries(self) -> Int[np.ndarray, "map 8 vocab"] | None:
        maps = [found for v in self._variants if (found := v.symmetries()) is not None]
        return np.unique(maps, axis=0) if len(maps) == len(self._variants) else None

    def disputed_moves(self, games: Episodes) -> Bool[np.ndarray, "game pos vocab"]:
        one, other = self._rivals()
        either = one.replay(games.tokens).possible() | other.replay(games.tokens).possible()
        squares = one.legal_regardless(games.tokens) ^ other.legal_regardless(games.tokens)
        disputed = one.legal_tokens(squares * either)
        disputed[..., one.token_of_move[-1]] = False
        return disputed

    def card_notes(self, settings: Mapping[str, Any]) -> list[str]:
        notes = []
        if settings["optimizer"] == "muon":
            notes.append(
                "MetaOthello's models have width 512, GELU, LayerNorm and AdamW. This has width "
                "{d_model}, {act_fn}, {normalization_type} and Muon.".format_map(settings)
            )
        if share := settings["telling_share"]:
            notes.append(
                f"In {share:.0%} of games, moves were chosen to give the rules away. "
                "The targets still assume uniform play."
            )
        if share and (lean := settings["lean"]) != 0.5:
            first = self._rivals()[0].rule_set.title
            notes.append(f"For the first half of the run, {lean:.0%} of those were {first}.")
        return notes

    def sample_revealing(self, n: int, seed: int, first_share: float) -> Episodes:
        rng, rivals = np.random.default_rng(seed), self._rivals()
        tokens = np.empty((n, self.n_ctx), dtype=np.int64)
        for game in tokens:
            rules, rival = rivals if rng.random() < first_share else rivals[::-1]
            game[:] = rules.sample_revealing(
                rival, int(rng.integers(2**63)), rng.random(), len(game)
            )
        return Episodes(self, tokens, np.ones(tokens.shape, dtype=bool))

    def _rivals(self) -> list[Variant]:
        """The two variants whose moves are set against each other.

        Among more than two they are Classic and NoMidFlip, as the other built-in ones give
        themselves away within a few plies.
        """
        drawn = {variant.name: variant for variant in self._drawn()}
        names = {"classic", "nomidflip"}
        rivals = [drawn[name] for name in (sorted(names) if names <= drawn.keys() else drawn)]
        if len(rivals) != 2 or rivals[0].vocab != rivals[1].vocab:
            raise ValueError(
                f"this needs a mixture of two variants with the same tokens, not {self.name}"
            )
        return rivals
