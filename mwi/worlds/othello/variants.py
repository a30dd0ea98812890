"""One set of rules on one size of board, and the tokens that stand for its moves."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt64

from mwi.worlds import square
from mwi.worlds.othello import engine
from mwi.worlds.othello.python_rules import PythonRules
from mwi.worlds.othello.rule_sets import BUILT_IN, RuleSet

CLASSES = ("empty", "mine", "yours")
EMPTY, MINE, YOURS = range(3)
SWAPPED = np.array([EMPTY, YOURS, MINE])
"""Indexed by a board, this gives the board as the other side sees it."""
PAD = 0


@lru_cache(maxsize=64)
def on_board(rule_set: RuleSet, size: int) -> Variant:
    """Worlds share a variant, and so what it has worked out."""
    return Variant(rule_set, size)


@dataclass(frozen=True)
class Variant:
    """A *move* here is a square's index, row by row, or the number of squares for a pass."""

    rule_set: RuleSet
    size: int

    @property
    def name(self) -> str:
        return self.rule_set.name

    @cached_property
    def squares(self) -> tuple[str, ...]:
        columns = "abcdefgh"[: self.size]
        return tuple(f"{column}{row + 1}" for row in range(self.size) for column in columns)

    @cached_property
    def move_index(self) -> dict[str, int]:
        return {name: move for move, name in enumerate((*self.squares, "pass"))}

    @cached_property
    def token_of_move(self) -> Int[np.ndarray, " move"]:
        return 1 + np.array(self.rule_set.places(self.size))

    @cached_property
    def vocab(self) -> tuple[str, ...]:
        names = list(self.move_index)
        return ("pad", *(names[move] for move in np.argsort(self.token_of_move)))

    @cached_property
    def start(self) -> Bool[np.ndarray, "2 square"]:
        """Black's discs and White's. The small board is the middle of the large one."""
        rim, grids = (8 - self.size) // 2, self.rule_set.start_grids()
        within = grids[:, rim : 8 - rim, rim : 8 - rim]
        if within.sum() < grids.sum():
            raise ValueError(f"{self.name} starts on the edge of the 8x8 board, so it has no 6x6")
        return within.reshape(2, -1)

    @cached_property
    def rules(self) -> engine.Rules | PythonRules:
        own = self.rule_set
        composed = engine.Rules(
            engine.Bits(sum(1 << engine.DIRECTIONS.index(name) for name in own.directions)),
            0 if callable(own.legal) else engine.LEGAL.index(own.legal),
            0 if callable(own.effect) else engine.EFFECTS.index(own.effect),
            engine.Bits(self._pack(np.ones(self.size**2, dtype=bool))),
            engine.Bits(self._pack(self.start[0])),
            engine.Bits(self._pack(self.start[1])),
            # Drawing again skews play from uniform, which is harmless only where it is so rare.
            redraws=any(own.plays_as(other) for other in BUILT_IN.values()),
        )
        return composed if own.is_composed else PythonRules(own, composed, self.size)

    @cached_property
    def stored(self) -> dict[str, Any]:
        """For a card. Functions cannot be stored, so a few of their games stand for them."""
        if self.rule_set.is_composed:
            return {"kind": "othello", **self.rule_set.as_json()}
        tokens = np.empty((3, self.size**2 - 4), dtype="<i8")
        self.sample(np.arange(3, dtype=np.uint64), np.arange(3), tokens)
        played = tokens.tobytes() + self.replay(tokens).boards().tobytes()
        return {"kind": "functions", "games": hashlib.sha256(played).hexdigest()[:16]}

    @cached_property
    def _bit_of_move(self) -> Int[np.ndarray, " move"]:
        rows, columns = np.divmod(np.arange(self.size**2), self.size)
        return np.append(8 * rows + columns, engine.PASS)

    @cached_property
    def _bit_of_token(self) -> Int[np.ndarray, " vocab"]:
        return np.append(engine.NO_MOVE, self._bit_of_move[np.argsort(self.token_of_move)])

    @cached_property
    def _token_of_bit(self) -> Int[np.ndarray, " bit"]:
        tokens = np.full(engine.PASS + 1, PAD)
        tokens[self._bit_of_move] = self.token_of_move
        return tokens

    def sample(
        self,
        seeds: UInt64[np.ndarray, " game"],
        games: Int[np.ndarray, " chosen"],
        tokens: Int[np.ndarray, "game pos"],
    ) -> None:
        engine.run(engine.sample, self.rules, seeds, games, self._token_of_bit, tokens)

    def sample_revealing(
        self, rival: Variant, seed: int, eagerness: float, n_plies: int
    ) -> Int[np.ndarray, " pos"]:
        moves = np.empty(n_plies, dtype=np.int64)
        state = engine.Bits(seed)
        engine.run(engine.sample_revealing, self.rules, rival.rules, state, eagerness, moves)
        return self._token_of_bit[moves]

    def replay(self, tokens: Int[np.ndarray, "game pos"]) -> Replay:
        states, lengths = engine.run(engine.replay, self.rules, self._bit_of_token[tokens])
        return Replay(self, tokens, states[0], states[1], states[2], lengths)

    def legal_regardless(
        self, tokens: Int[np.ndarray, "game pos"]
    ) -> UInt64[np.ndarray, "game pos"]:
        return engine.run(engine.legal_regardless, self.rules, self._bit_of_token[tokens])

    def encode(self, moves: list[int]) -> tuple[Int[np.ndarray, " pos"], Int[np.ndarray, " move"]]:
        """A record's tokens, with the passes that it leaves out, and the position of each move."""
        plies = engine.run(engine.ply_numbers, self.rules, self._bit_of_move[moves])
        tokens = np.full(plies.max(initial=-1) + 1, self.token_of_move[-1])
        tokens[plies] = self.token_of_move[moves]
        return tokens, plies

    def legal_after(self, boards: Int[np.ndarray, "n square"]) -> Bool[np.ndarray, "n vocab"]:
        """The tokens that "yours" may play on any boards, reachable or not."""
        me, you = self._pack(boards == YOURS), self._pack(boards == MINE)
        return self.legal_tokens(engine.run(engine.legal_squares_of_each, self.rules, me, you))

    def legal_tokens(self, bits: UInt64[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch vocab"]:
        legal = np.zeros((*bits.shape, len(self.vocab)), dtype=bool)
        legal[..., self.token_of_move[:-1]] = self.unpack(bits)
        legal[..., self.token_of_move[-1]] = bits == 0
        return legal

    def symmetries(self) -> Int[np.ndarray, "8 vocab"] | None:
        """Where the square's eight symmetries send each token, if the rules have all of them.

        The four that exchange the diagonals may also exchange the colours of the start, as a tied
        model can tell those from the others.
        """
        if not self.rule_set.is_composed or not self.rule_set.looks_every_way_alike():
            return None
        for moved, keeps in zip(square.images(self.size), square.KEEPS_DIAGONALS, strict=True):
            allowed = [self.start] if keeps > 0 else [self.start, self.start[::-1]]
            if not any(np.array_equal(self.start[:, moved], each) for each in allowed):
                return None
        images = np.tile(np.arange(len(self.vocab)), (8, 1))
        images[:, self.token_of_move[:-1]] = self.token_of_move[square.images(self.size)]
        return images

    def unpack(self, bits: UInt64[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch square"]:
        octets = np.ascontiguousarray(bits, dtype="<u8")[..., None].view(np.uint8)
        rows = octets[..., : self.size, None]
        grid = np.unpackbits(rows, axis=-1, count=self.size, bitorder="little")
        return grid.reshape(*bits.shape, self.size**2).view(bool)

    def _pack(self, discs: Bool[np.ndarray, "*batch square"]) -> UInt64[np.ndarray, "*batch"]:
        return (discs.astype(np.uint64) << self._bit_of_move[:-1].astype(np.uint64)).sum(-1)


@dataclass(frozen=True, eq=False)
class Replay:
    """Games under one variant's rules. The bitboards start before the first ply."""

    variant: Variant
    tokens: Int[np.ndarray, "game pos"]
    me: UInt64[np.ndarray, "game pos+1"]
    you: UInt64[np.ndarray, "game pos+1"]
    legal_squares: UInt64[np.ndarray, "game pos+1"]
    lengths: Int[np.ndarray, " game"]

    def possible(self) -> Bool[np.ndarray, "game pos"]:
        """Whether every token up to and including each position was legal."""
        return np.arange(self.me.shape[1] - 1) < self.lengths[:, None]

    def boards(self) -> Int[np.ndarray, "game pos square"]:
        moved, to_move = self.variant.unpack(self.you[:, 1:]), self.variant.unpack(self.me[:, 1:])
        return moved * np.int8(MINE) + to_move * np.int8(YOURS)

    def of_squares(self, label: str) -> Int[np.ndarray, "game pos square"]:
        if label == "flipped":  # or removed
            lost = self.you[:, :-1] & ~self.me[:, 1:] | self.me[:, :-1] & ~self.you[:, 1:]
            return self.variant.unpack(lost).view(np.int8)
        if label == "played":
            return (self.tokens[..., None] == self.variant.token_of_move[:-1]).view(np.int8)
        boards = self.boards()
        if label == "colour":  # Black is "mine" after the first ply, and after every other one
            boards[:, 1::2] = SWAPPED[boards[:, 1::2]]
        return boards

    def legal(self) -> Bool[np.ndarray, "game pos vocab"]:
        return self.variant.legal_tokens(self.legal_squares[:, 1:])

    def legal_bits(self) -> tuple[UInt8[np.ndarray, "game pos 9"], Int[np.ndarray, " vocab"]]:
        """`legal` as the bitboard's eight bytes and one for the pass, and each token's bit."""
        squares = np.ascontiguousarray(self.legal_squares[:, 1:, None], dtype="<u8")
        bits, never_set = self.variant._bit_of_token, engine.PASS + 1
        sets = np.concatenate([squares.view(np.uint8), squares == 0], axis=2)
        return sets, np.where(bits == engine.NO_MOVE, never_set, bits)

    def n_choices(self) -> Int[np.ndarray, "game pos+1"]:
        """How many moves were open before each ply; a forced pass is one."""
        return np.maximum(np.bitwise_count(self.legal_squares), 1).astype(np.int64)
