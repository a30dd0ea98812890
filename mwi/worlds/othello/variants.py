"""One set of rules on one size of board, and the tokens that stand for its moves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt64

from mwi.worlds import square
from mwi.worlds.othello import engine

EFFECTS = {
    "classic": engine.FLIP_ALL,
    "nomidflip": engine.FLIP_ENDS,
    "delflank": engine.DELETE,
    "iago": engine.FLIP_ALL,
}
CLASSES = ("empty", "mine", "yours")
EMPTY, MINE, YOURS = range(3)
SWAPPED = np.array([EMPTY, YOURS, MINE])
"""Indexed by a board, this gives the board as the other side sees it."""
PAD = 0


@dataclass(frozen=True)
class Variant:
    """A *move* here is a square's index, row by row, or the number of squares for a pass."""

    name: str
    size: int

    @cached_property
    def squares(self) -> tuple[str, ...]:
        columns = "abcdefgh"[: self.size]
        return tuple(f"{column}{row + 1}" for row in range(self.size) for column in columns)

    @cached_property
    def move_index(self) -> dict[str, int]:
        return {name: move for move, name in enumerate((*self.squares, "pass"))}

    @cached_property
    def token_of_move(self) -> Int[np.ndarray, " move"]:
        moves = np.arange(self.size**2 + 1)
        return 1 + ((47 * moves + 13) % len(moves) if self.name == "iago" else moves)

    @cached_property
    def vocab(self) -> tuple[str, ...]:
        names = list(self.move_index)
        return ("pad", *(names[move] for move in np.argsort(self.token_of_move)))

    @cached_property
    def rules(self) -> engine.Rules:
        near = self.size // 2 - (2 if self.name == "delflank" else 1)
        far = self.size - 1 - near
        diagonal = engine.Bits(1 << 9 * near | 1 << 9 * far)
        across = engine.Bits(1 << 8 * near + far | 1 << 8 * far + near)
        black, white = (diagonal, across) if self.name == "delflank" else (across, diagonal)
        squares = engine.Bits(self._pack(np.ones(self.size**2, dtype=bool)))
        return engine.Rules(EFFECTS[self.name], squares, black, white)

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
        engine.sample(self.rules, seeds, games, self._token_of_bit, tokens)

    def sample_revealing(
        self, rival: Variant, seed: int, eagerness: float, n_plies: int
    ) -> Int[np.ndarray, " pos"]:
        moves = np.empty(n_plies, dtype=np.int64)
        engine.sample_revealing(self.rules, rival.rules, engine.Bits(seed), eagerness, moves)
        return self._token_of_bit[moves]

    def replay(self, tokens: Int[np.ndarray, "game pos"]) -> Replay:
        (me, you, legal), lengths = engine.replay(self.rules, self._bit_of_token[tokens])
        return Replay(self, me, you, legal, lengths)

    def legal_regardless(
        self, tokens: Int[np.ndarray, "game pos"]
    ) -> UInt64[np.ndarray, "game pos"]:
        return engine.legal_regardless(self.rules, self._bit_of_token[tokens])

    def encode(self, moves: list[int]) -> tuple[Int[np.ndarray, " pos"], Int[np.ndarray, " move"]]:
        """A record's tokens, with the passes that it leaves out, and the position of each move."""
        plies = engine.ply_numbers(self.rules, self._bit_of_move[moves])
        tokens = np.full(plies.max(initial=-1) + 1, self.token_of_move[-1])
        tokens[plies] = self.token_of_move[moves]
        return tokens, plies

    def legal_after(self, boards: Int[np.ndarray, "n square"]) -> Bool[np.ndarray, "n vocab"]:
        """The tokens that "yours" may play on any boards, reachable or not."""
        me, you = self._pack(boards == YOURS), self._pack(boards == MINE)
        return self.legal_tokens(engine.legal_squares_of_each(self.rules, me, you))

    def legal_tokens(self, bits: UInt64[np.ndarray, "*batch"]) -> Bool[np.ndarray, "*batch vocab"]:
        legal = np.zeros((*bits.shape, len(self.vocab)), dtype=bool)
        legal[..., self.token_of_move[:-1]] = self.unpack(bits)
        legal[..., self.token_of_move[-1]] = bits == 0
        return legal

    def symmetries(self) -> Int[np.ndarray, "8 vocab"]:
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
        if label == "flipped":  # or, in DelFlank, removed
            return self.variant.unpack(self.you[:, :-1] & ~self.me[:, 1:]).view(np.int8)
        if label == "played":
            return self.variant.unpack(self.you[:, 1:] & ~(self.me | self.you)[:, :-1]).view(
                np.int8
            )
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
