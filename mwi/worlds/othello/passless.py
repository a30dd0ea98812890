"""Classic in the 61 tokens of Li et al.'s Othello-GPT, which has none for a pass or the centre."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike

from mwi.worlds.base import Episodes, Target, World, token_array
from mwi.worlds.othello import engine
from mwi.worlds.othello.board import BoardWorld
from mwi.worlds.othello.io import reading
from mwi.worlds.othello.rule_sets import BUILT_IN
from mwi.worlds.othello.variants import PAD, SWAPPED, Variant
from mwi.worlds.othello.world import Othello

_CLASSIC = Othello({BUILT_IN["classic"]: 1}, 8)
_PASS = _CLASSIC.vocab.index("pass")
_CLASSIC_TOKEN = np.flatnonzero(~np.isin(_CLASSIC.vocab, ["d4", "e4", "d5", "e5", "pass"]))


def built_in(name: str) -> Passless:
    return Passless()


class Passless(BoardWorld):
    """When a side is stuck the other moves again, so parity does not tell whose move it is."""

    name = "classic-61"
    vocab = tuple(_CLASSIC.vocab[token] for token in _CLASSIC_TOKEN)
    n_ctx = 60
    label_names = ("board", "legal", "colour", "flipped", "played")
    size, squares, variants = _CLASSIC.size, _CLASSIC.squares, _CLASSIC.variants

    def from_classic(self, games: Episodes) -> Episodes:
        """The same games in these tokens, with their passes left out."""
        if games.world.name != _CLASSIC.name:
            raise ValueError(f"these are games of {games.world.name}, not of classic")
        placed = games.mask & (games.tokens != _PASS)
        mask = np.arange(min(self.n_ctx, placed.shape[1])) < placed.sum(1, keepdims=True)
        tokens = np.full(mask.shape, PAD)
        tokens[mask] = np.searchsorted(_CLASSIC_TOKEN, games.tokens[placed])
        return replace(games, world=self, tokens=tokens, mask=mask)

    def sample(self, n: int, seed: int = 0) -> Episodes:
        """Classic's games, so one with passes stops that many discs short of its end."""
        return self.from_classic(_CLASSIC.sample(n, seed))

    def read(
        self,
        path: str | os.PathLike[str],
        *,
        skip_invalid: bool = False,
        column: str | int | None = None,
    ) -> Episodes:
        """As Classic reads them; an array of tokens in a file is taken to hold Classic's."""
        return self.from_classic(_CLASSIC.read(path, skip_invalid=skip_invalid, column=column))

    def from_tokens(self, tokens: ArrayLike) -> Episodes:
        """Games from tokens padded with 0, or from transcripts. An illegal move is an error."""
        if (classic := reading.transcribed(tokens, self._drawn())) is not tokens:
            return self.from_classic(_CLASSIC.from_tokens(classic))
        array = token_array(tokens, len(self.vocab))
        games = Episodes(self, array, array != PAD)
        if (gaps := (games.mask[:, 1:] & ~games.mask[:, :-1]).any(1)).any():
            raise ValueError(f"game {gaps.argmax()} has padding before its end")
        self._with_passes(games)
        return games

    def target(self, games: Episodes, name: str, **options: Any) -> Target:
        if name not in self.label_names or options not in ({}, {"variant": "classic"}):
            raise ValueError(f"the labels are {', '.join(self.label_names)}, with no options")
        if name == "legal":
            legal = np.where(games.mask[..., None], self.next_token_probs(games) > 0, np.int8(-1))
            return Target(legal, games.mask, "classes", ("illegal", "legal"), self.vocab)
        classic, plies = self._with_passes(games)
        board = classic.target(name)
        values = np.take_along_axis(board.values, plies[..., None], 1)
        values[~games.mask] = -1
        return replace(board, values=values, mask=games.mask)

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        """Uniform over the moves of whichever side can move; zero once neither can."""
        classic, plies = self._with_passes(games)
        (rules,) = _CLASSIC._variants
        replay = rules.replay(classic.tokens)
        me, you, legal = (
            np.take_along_axis(bits, plies + 1, 1)
            for bits in (replay.me, replay.you, replay.legal_squares)
        )
        again = engine.legal_squares_of_each(rules.rules, you.ravel(), me.ravel()).reshape(me.shape)
        allowed = rules.legal_tokens(np.where(legal, legal, again))[..., _CLASSIC_TOKEN]
        return allowed * games.mask[..., None] / np.maximum(allowed.sum(-1, keepdims=True), 1)

    def first_token_probs(self) -> Float[np.ndarray, " vocab"]:
        return _CLASSIC.first_token_probs()[_CLASSIC_TOKEN]

    def variant_worlds(self) -> Mapping[str, World]:
        return {"classic": self}

    def _drawn(self) -> list[Variant]:
        return _CLASSIC._drawn()

    def _variant_of(self, game: Episodes) -> Variant:
        return self._drawn()[0]

    def _move_tokens(self, rules: Variant) -> Int[np.ndarray, " move"]:
        return np.array([self.vocab.index(m) if m in self.vocab else PAD for m in rules.move_index])

    def _legal_on(
        self, rules: Variant, boards: Int[np.ndarray, "n square"]
    ) -> Bool[np.ndarray, "n vocab"]:
        legal, again = rules.legal_after(boards), rules.legal_after(SWAPPED[boards])
        return np.where(legal[:, _PASS, None], again, legal)[:, _CLASSIC_TOKEN]

    def _black_moved(self, games: Episodes) -> Bool[np.ndarray, "game pos"]:
        return games.mask & (self._with_passes(games)[1] % 2 == 0)

    def _with_passes(self, games: Episodes) -> tuple[Episodes, Int[np.ndarray, "game pos"]]:
        """The games in Classic's tokens, and the position there of each move."""
        (rules,) = _CLASSIC._variants
        tokens = np.full((len(games), 2 * games.tokens.shape[1]), PAD)
        plies = np.zeros(games.tokens.shape, dtype=np.int64)
        for game, (row, known) in enumerate(zip(games.tokens, games.mask, strict=True)):
            encoded, plies[game, known] = rules.encode((_CLASSIC_TOKEN[row[known]] - 1).tolist())
            tokens[game, : len(encoded)] = encoded
        return _CLASSIC.from_tokens(tokens[:, : plies.max() + 1]), plies
