"""What every world gives: episodes of tokens, and the hidden state behind them."""

from __future__ import annotations

import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from torch import Tensor

# One seed for each use of sampled games, so that nothing is scored on what it was fitted to.
FIT_SEED, TUNE_SEED, TEST_SEED = 1_000_001, 1_000_002, 1_000_003


@dataclass(frozen=True, eq=False)
class Target:
    """A label at each position of each game, and the mask of where it is known.

    `names` are the classes, or the outcomes of a distribution. `features` name the entries of the
    last axis where a position holds several labels, such as the squares of a board.
    """

    values: Shaped[np.ndarray, "game pos *feature"]
    mask: Bool[np.ndarray, "game pos"]
    kind: Literal["classes", "numbers", "distributions"]
    names: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", np.asarray(self.values))
        object.__setattr__(self, "mask", np.asarray(self.mask, dtype=bool))
        if self.kind not in ("classes", "numbers", "distributions"):
            raise ValueError(f"kind is {self.kind!r}; use classes, numbers or distributions")
        if self.mask.ndim != 2 or self.values.shape[:2] != self.mask.shape:
            raise ValueError(
                f"values have shape {self.values.shape} and the mask {self.mask.shape}; "
                "both must start with [game, pos]"
            )


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Games of one world, padded on the right. Labels are computed when asked for, not stored.

    `variant` is the index of the variant that made each game, where sampling knows it. `origins`
    says where each game was read, and `skipped` why others of the same file were left out.
    """

    world: World
    tokens: Int[np.ndarray, "game pos"]
    mask: Bool[np.ndarray, "game pos"]
    variant: Int[np.ndarray, " game"] | None = None
    origins: Shaped[np.ndarray, " game"] | None = None
    skipped: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, games: int | slice | ArrayLike) -> Self:
        """Select games. An integer keeps the game axis, so the result still feeds a model."""
        if isinstance(games, tuple):
            raise TypeError("Episodes select whole games; for positions, index games.tokens")
        return self._select(games if isinstance(games, slice) else np.atleast_1d(games))

    def _select(self, rows: Any) -> Self:
        return replace(
            self,
            tokens=self.tokens[rows],
            mask=self.mask[rows],
            variant=None if self.variant is None else self.variant[rows],
            origins=None if self.origins is None else self.origins[rows],
        )

    def __iter__(self) -> Iterator[Episodes]:
        return (self[game] for game in range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} games of {self.world.name}, up to {self.tokens.shape[1]} tokens>"

    def tensor(self) -> Int[Tensor, "game pos"]:
        """A copy of the tokens, to feed a model."""
        import torch

        return torch.from_numpy(self.tokens.copy())

    def target(self, name: str, **options: Any) -> Target:
        """The label `name` after the token at each position, with its mask."""
        return self.world.target(self, name, **options)

    def labels(self, name: str, **options: Any) -> Shaped[np.ndarray, "game pos *feature"]:
        """The values of `target(name)`. An unknown class reads -1."""
        return self.target(name, **options).values


class World(ABC):
    """A source of token sequences whose hidden state is known exactly."""

    vocab: tuple[str, ...]
    """Each token's name."""
    label_names: tuple[str, ...] = ()

    @cached_property
    def name(self) -> str:
        return type(self).__name__.lower()

    @cached_property
    def n_ctx(self) -> int:
        """The length of the longest sampled game; by default, the longest of a few hundred."""
        return self.sample(256, FIT_SEED).tokens.shape[1]

    @abstractmethod
    def sample(self, n: int, seed: int = 0) -> Episodes:
        """Draw `n` games. The same seed gives the same games."""

    @abstractmethod
    def target(self, games: Episodes, name: str, **options: Any) -> Target:
        """One of `label_names`, for every position of `games`."""

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        """The exact distribution of the token after each position. Optional."""
        raise NotImplementedError(f"{self.name} has no exact next-token distribution")

    def read(self, path: str | os.PathLike[str], *, skip_invalid: bool = False) -> Episodes:
        """Read recorded games. Optional."""
        raise NotImplementedError(f"{self.name} reads no files")

    def from_tokens(self, tokens: ArrayLike) -> Episodes:
        """Games from an array of tokens, in which every token counts."""
        array = token_array(tokens, len(self.vocab))
        return Episodes(self, array, np.ones(array.shape, dtype=bool))

    @property
    def _is_exact(self) -> bool:
        return type(self).next_token_probs is not World.next_token_probs

    def _predicts(self, games: Episodes) -> bool:
        """Whether `next_token_probs` is the truth about these games."""
        return self._is_exact

    def _loss_weights(self, games: Episodes) -> Float[np.ndarray, "game pos"]:
        """How much the token after each position counts in training. At 0 it is not scored."""
        return np.ones(games.mask.shape)

    def _token_parts(self) -> tuple[Float[np.ndarray, "vocab _"], ...]:
        """Each part of a token that others share, such as its rank, one-hot."""
        return ()

    def _disguised(self, games: Episodes, rng: np.random.Generator) -> Episodes:
        """The same games under a random symmetry, for when they are trained on again."""
        return games

    def _constants(self) -> dict[str, Any]:
        """Whatever a model's card should keep of the rules, beyond the world's name."""
        return {}

    def _training_notes(self, telling_share: float) -> list[str]:
        """For a model's card: how the methods here shaped its training."""
        return []

    def _symmetries(self) -> Int[np.ndarray, "map 8 vocab"] | None:
        """Each token's image under each of `square.MATRICES`, if the rules are blind to them.

        There is one table for each way in which the world's tokens name squares.
        """
        return None

    def _disputed(self, games: Episodes) -> Bool[np.ndarray, "game pos vocab"]:
        """The next tokens on which two similar rule sets disagree, even once one is ruled out."""
        raise ValueError(f"{self.name} has no rival rule sets; use another preset")

    def _sample_telling(self, n: int, seed: int, lean: float) -> Episodes:
        """Games that teach more than most. Of two rule sets, a share `lean` follow the first."""
        raise ValueError(f"{self.name} has no rival rule sets; use another preset")

    def __repr__(self) -> str:
        return f"<world {self.name}>"


def check_sample(n: int, seed: int, most: int, what: str) -> None:
    if not 0 <= operator.index(n) <= most:
        raise ValueError(f"cannot sample {n:,} {what}; ask for 0 to {most:,} at a time")
    if operator.index(seed) < 0:
        raise ValueError(f"the seed is {seed}; it must not be negative")


def padded(games: Sequence[Sequence[int] | np.ndarray]) -> Int[np.ndarray, "game pos"]:
    """Games of any lengths in one array, with 0 on the right."""
    tokens = np.zeros((len(games), max(map(len, games), default=0)), dtype=np.int64)
    for row, game in zip(tokens, games, strict=True):
        row[: len(game)] = game
    return tokens


def token_array(tokens: Any, d_vocab: int) -> Int[np.ndarray, "game pos"]:
    """Check and copy one game or many, given as lists, an array or a tensor."""
    try:
        array = np.atleast_2d(tokens.detach().cpu() if hasattr(tokens, "detach") else tokens)
    except ValueError as error:
        raise ValueError("the games differ in length; pad them on the right") from error
    if array.ndim != 2 or array.size == 0:
        raise ValueError(f"tokens have shape {array.shape}; expected a non-empty [game, pos]")
    if array.dtype.kind not in "iuf":
        raise ValueError(f"tokens must be whole numbers, not {array.dtype}")
    bad = ~((array >= 0) & (array < d_vocab) & (array == np.floor(array)))
    if bad.any():
        game, pos = np.argwhere(bad)[0]
        raise ValueError(
            f"game {game}, position {pos}: {array[game, pos]} is no token; "
            f"tokens are whole numbers from 0 to {d_vocab - 1}"
        )
    return array.astype(np.int64)
