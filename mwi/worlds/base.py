"""What every world gives: episodes of tokens, and the hidden state behind them."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Float32, Int, Shaped, UInt8
from numpy.typing import ArrayLike

from mwi.worlds import pairs as pairing
from mwi.worlds.arrays import as_array as as_array
from mwi.worlds.arrays import check_sample as check_sample
from mwi.worlds.arrays import named_tokens
from mwi.worlds.arrays import padded as padded
from mwi.worlds.arrays import token_array as token_array

if TYPE_CHECKING:
    from plotly.graph_objects import Figure
    from torch import Tensor

# One seed for each use of sampled games, so that nothing is scored on what it was fitted to.
FIT_SEED, TUNE_SEED, TEST_SEED = 1_000_001, 1_000_002, 1_000_003


@dataclass(frozen=True, eq=False)
class Target:
    """A label at each position of each game, with the mask of where it is known.

    It is what a probe is fitted to. `Episodes.target` makes one for any of a world's labels, and
    you can make your own.

    Attributes:
        values: The label, `[game, pos]`, or `[game, pos, feature]` where a position holds several,
            such as the squares of a board. A distribution has its outcomes on the last axis.
        mask: True, in `[game, pos]`, where the label is known. Other values are never read.
        kind: `"classes"` for whole numbers that stand for categories, `"numbers"`, or
            `"distributions"`.
        names: The names of the classes, or of a distribution's outcomes.
        features: The names of the features.

    Examples:
        >>> games = mwi.world("classic").sample(3)
        >>> discs = (games.labels("board") == 1).sum(-1)
        >>> mwi.Target(discs, games.mask, "numbers").values[0, :2].tolist()
        [4, 3]

    Guide: [labels](probes.md#labels).
    """

    values: Shaped[np.ndarray, "game pos *feature"]
    mask: Bool[np.ndarray, "game pos"]
    kind: Literal["classes", "numbers", "distributions"]
    names: tuple[str, ...] = ()
    features: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", as_array(self.values))
        object.__setattr__(self, "mask", as_array(self.mask).astype(bool, copy=False))
        if self.kind not in ("classes", "numbers", "distributions"):
            raise ValueError(f"kind is {self.kind!r}; use classes, numbers or distributions")
        if self.mask.ndim != 2 or self.values.shape[:2] != self.mask.shape:
            raise ValueError(
                f"values have shape {self.values.shape} and the mask {self.mask.shape}; "
                "both must start with [game, pos]"
            )


@dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Games of one world, as tokens. Their labels are computed when asked for, and not stored.

    `World.sample`, `World.read` and `World.from_tokens` make them. Indexing selects whole games and
    keeps the game axis, so that the result can still be given to a model.

    Attributes:
        world: The `World` whose games they are.
        tokens: An array `[game, pos]`. Shorter games are padded on the right.
        mask: An array of that shape, which is false at padding.
        variant: For sampled games of a mixture, the index of the variant that made each.
        origins: For games that were read, the file and the line of each.
        skipped: Why other games of the same file were left out.

    Examples:
        >>> games = mwi.world("classic").sample(10, seed=0)
        >>> games[:2]
        <2 games of classic, up to 60 tokens>
        >>> games.tensor().shape, games.labels("legal").shape
        (torch.Size([10, 60]), (10, 60, 66))

    Guide: [games and labels](worlds.md#games-and-labels).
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
        """Return a copy of the tokens as a torch tensor, to feed a model."""
        import torch

        return torch.from_numpy(self.tokens.copy())

    def last(self) -> Bool[np.ndarray, "game pos"]:
        """Return the mask that is true at each game's last token, for any tool's `pos`."""
        return self.mask & (self.mask.cumsum(1) == self.mask.sum(1, keepdims=True))

    def target(self, name: str, **options: Any) -> Target:
        """Compute a label for the state after each token, and return it as a `Target`.

        Args:
            name: One of the world's `label_names`, such as `"board"`.
            **options: What that label takes, such as `variant="classic"` in a mixture.
        """
        return self.world.target(self, name, **options)

    def labels(self, name: str, **options: Any) -> Shaped[np.ndarray, "game pos *feature"]:
        """Compute a label, and return its values without the mask. An unknown class reads -1.

        Args:
            name: One of the world's `label_names`.
            **options: As for `target`.
        """
        return self.target(name, **options).values


class PackedProbs(NamedTuple):
    """Next-token distributions, each a sum of parts that are uniform over some set of tokens."""

    sets: UInt8[np.ndarray, "part game pos byte"]
    """Each part's set, eight bits to a byte, the lowest first."""
    chances: Float32[np.ndarray, "part game pos"]
    """The probability that the part gives to each token of its set."""
    bit_of_token: Int[np.ndarray, "part vocab"]


class World(ABC):
    """A source of token sequences whose hidden state is known exactly.

    `world` returns the built-in ones. For a world of your own, subclass this and define `vocab`,
    `sample` and `target`. Every other method is optional, and has a default that suits most worlds.

    Attributes:
        vocab: The name of each token.
        label_names: The labels that `target` computes.
        pages: Which view of the explorer and which report show this world. The general ones set
            each of its labels beside what a probe reads.

    Examples:
        >>> class Coin(mwi.World):
        ...     vocab, label_names = ("tails", "heads"), ("heads so far",)
        ...
        ...     def sample(self, n, seed=0):
        ...         return self.from_tokens(np.random.default_rng(seed).integers(2, size=(n, 8)))
        ...
        ...     def target(self, games, name):
        ...         return mwi.Target(games.tokens.cumsum(1), games.mask, "numbers")
        >>> Coin().sample(5).labels("heads so far").shape
        (5, 8)

    Guide: [your own world](worlds.md#your-own-world).
    """

    vocab: tuple[str, ...]
    label_names: tuple[str, ...] = ()
    pages: str = "general"

    @cached_property
    def name(self) -> str:
        """The name that a model's card records. By default it is the class's, in lower case."""
        return type(self).__name__.lower()

    @cached_property
    def n_ctx(self) -> int:
        """The length of the longest sampled game; by default, the longest of a few hundred."""
        return self.sample(256, FIT_SEED).tokens.shape[1]

    @cached_property
    def padding(self) -> int | None:
        """The token that fills out a short game. By default it is 0 if that is named "pad"."""
        return 0 if str(self.vocab[0]).lower() == "pad" else None

    @abstractmethod
    def sample(self, n: int, seed: int = 0) -> Episodes:
        """Draw some games, and return them as `Episodes`.

        Args:
            n: How many.
            seed: A whole number below 2^63. The same seed must give the same games.
        """

    @abstractmethod
    def target(self, games: Episodes, name: str, **options: Any) -> Target:
        """Compute a label for the state after each token, and return it as a `Target`.

        Args:
            games: `Episodes` of this world.
            name: One of `label_names`.
            **options: Any that the label takes.
        """

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        """Return the exact distribution of the token after each position of `games`."""
        raise NotImplementedError(f"{self.name} has no exact next-token distribution")

    def first_token_probs(self) -> Float[np.ndarray, " vocab"] | None:
        """The exact distribution of a game's first token, for the posterior of a `mixture`.

        By default there is none, and a mixture takes its frequencies in 20,000 games.
        """
        return None

    def read(self, path: str | os.PathLike[str], *, skip_invalid: bool = False) -> Episodes:
        """Read recorded games from a file, and return them as `Episodes`.

        Args:
            path: The file.
            skip_invalid: Leave out a game that breaks the rules, in place of raising an error.
        """
        raise NotImplementedError(f"{self.name} reads no files")

    def parse(self, text: str) -> list[int]:
        """Return the tokens of a `text` that names them, with spaces between.

        If every token's name is one character, the text is simply a string of them.
        """
        names = [name for token, name in enumerate(self.vocab) if token != self.padding]
        characters = all(len(str(name)) == 1 for name in names)
        return named_tokens(text, self.vocab, characters=characters)

    def from_tokens(self, tokens: ArrayLike) -> Episodes:
        """Make `Episodes` from an array of `tokens`, or from texts that `parse` reads.

        Any `padding` before or after a game is masked.
        """
        texts: Any = [tokens] if isinstance(tokens, str) else tokens
        if isinstance(texts, list | tuple) and texts and all(isinstance(x, str) for x in texts):
            games = [self.parse(text) for text in texts]
            array = token_array(padded(games), len(self.vocab))
            real = np.arange(array.shape[1]) < np.array([[len(game)] for game in games])
        else:
            array = token_array(tokens, len(self.vocab))
            real = np.ones(array.shape, dtype=bool)
        real &= array != self.padding
        return Episodes(self, array, (real.cumsum(1) > 0) & (real[:, ::-1].cumsum(1)[:, ::-1] > 0))

    def pairs(
        self, n: int, seed: int = 0, *, length: int | None = None, pos: int = -1
    ) -> tuple[Episodes, Episodes]:
        """Draw pairs of legal games that differ in one token, as clean and corrupt inputs.

        The first of a pair is the start of an ordinary game. It needs `next_token_probs`.

        Args:
            n: How many pairs.
            seed: The same seed gives the same pairs.
            length: The number of tokens in each game. The default is half of `n_ctx`.
            pos: The position at which they differ, from 1 on. The default is the last.
        """
        length = max(self.n_ctx // 2, 2) if length is None else length

        def starts(n: int, seed: int) -> np.ndarray:
            games = self.sample(n, seed)
            return games.tokens[games.mask[:, :length].sum(1) == length, :length]

        def allowed(tokens: np.ndarray) -> np.ndarray:
            games = Episodes(self, tokens, np.ones(tokens.shape, dtype=bool))
            return self.next_token_probs(games)[:, -1] > 0

        pos = pairing.checked_place(self.n_ctx, n, seed, length, pos)
        clean, corrupt = pairing.any_move(self.name, starts, allowed, n, seed, length, pos)
        return self.from_tokens(clean), self.from_tokens(corrupt)

    def plot_reading(self, games: Episodes, label: str, read: ArrayLike) -> Figure:
        """Draw a label's true values beside those that a probe read, and return the figure.

        A distribution over three to eight outcomes is drawn in its simplex, with a point for each
        position of every game. Any other label is drawn along the first game. Override this to
        have the report draw your world in its own way.

        Args:
            games: `Episodes` of this world.
            label: One of `label_names`.
            read: One layer of what `Probe.predict` gives for these games.
        """
        from mwi.viz import readings

        true, guess = self.target(games, label), as_array(read)
        if guess.shape != true.values.shape:
            raise ValueError(
                f"what was read has shape {[*guess.shape]}, and the label {[*true.values.shape]}; "
                "give one layer of probe.predict(model, games)"
            )
        tokens = [self.vocab[token] for token in games.tokens[0, games.mask[0]]]
        known = true.mask & games.mask
        return readings.beside(replace(true, mask=known), guess, tokens, games.mask[0])

    # The rest is optional. It tells training, scoring and the pages what is particular to a world.

    def sample_to_show(self, n: int, seed: int) -> Episodes:
        """The `n` games from `seed` that the explorer opens with. By default, ordinary ones."""
        return self.sample(n, seed)

    def variant_worlds(self) -> Mapping[str, World]:
        """Each rule set that games are drawn from, by name, as a world of its own.

        Studies score a mixture on each. By default there is just this world.
        """
        return {self.name: self}

    @property
    def has_exact_probs(self) -> bool:
        """Whether the world defines `next_token_probs`. If not, training uses sampled tokens."""
        return type(self).next_token_probs is not World.next_token_probs

    def probs_hold_for(self, games: Episodes) -> bool:
        """Whether `next_token_probs` is the truth about `games`.

        In poker it is not for recorded hands, as real players follow policies of their own.
        """
        return self.has_exact_probs

    def includes_world(self, other: World) -> bool:
        """Whether this world is a mixture that draws from all the rule sets of `other`.

        A mixture's model is scored against the mixture's distribution on the games of any part.
        """
        return False

    def loss_weights(self, games: Episodes) -> Float[np.ndarray, "game pos"]:
        """How much the token after each position of `games` counts in training.

        A token of weight 0 is neither trained on nor scored. By default every weight is 1.
        """
        return np.ones(games.mask.shape)

    def token_kinds(self, games: Episodes) -> Mapping[str, Int[np.ndarray, "game pos"]]:
        """The kinds of next token in `games`, for `evaluate` to score apart. By default, none.

        Each kind's array is -1 where another kind comes next. Elsewhere it numbers the row of a
        frequency table, which is the baseline for that kind.
        """
        return {}

    def packed_probs(self, games: Episodes) -> PackedProbs | None:
        """The next-token distributions of `games` in a form that is quick to send to a GPU.

        By default there is none, and the whole of `next_token_probs` is sent.
        """
        return None

    def token_parts(self) -> tuple[Float[np.ndarray, "vocab _"], ...]:
        """The parts that tokens share, such as a card's rank and suit, each as a one-hot table.

        A token's embedding is then the sum of its own vector and those of its parts.
        """
        return ()

    def token_symmetries(self) -> Int[np.ndarray, "map 8 vocab"] | None:
        """Where each of the eight symmetries of a square sends each token, if the rules keep them.

        The symmetries are in the order of `mwi.worlds.square.MATRICES`, and there is one table for
        each way in which tokens name squares. Recipes with `tied` build them into the weights.
        """
        return None

    def augment_games(self, games: Episodes, rng: np.random.Generator) -> Episodes:
        """`games` under a symmetry drawn from `rng`, for when recorded games are trained on again.

        Poker shuffles the suits. By default the games stay as they are.
        """
        return games

    def disputed_moves(self, games: Episodes) -> Bool[np.ndarray, "game pos vocab"]:
        """The next tokens of `games` that one rule set allows and another does not.

        A recipe's `dispute_weight` makes these count more in the loss.
        """
        raise ValueError(f"{self.name} has no rival rule sets; use another preset")

    def sample_revealing(self, n: int, seed: int, first_share: float) -> Episodes:
        """Draw `n` games from `seed` that show more of the hidden state than ordinary ones do.

        A recipe's `telling_share` asks for them. Where there are two rule sets, `first_share` of
        the games follow the first.
        """
        raise ValueError(f"{self.name} has no rival rule sets; use another preset")

    def read_for_training(
        self, path: str | os.PathLike[str], *, skip_invalid: bool = False
    ) -> Episodes:
        """What `mwi train --games` trains on.

        By default it is what `read` gives for `path` and `skip_invalid`.
        """
        return self.read(path, skip_invalid=True) if skip_invalid else self.read(path)

    def training_presets(self) -> Mapping[str, Mapping[str, Any]]:
        """The world's own presets by name, each as the arguments of a `Recipe`.

        If there are any, they replace the general ones.
        """
        return {}

    def definition(self) -> dict[str, Any] | None:
        """The rules behind each part of the world's name as JSON, if a card can store them.

        Composed variants of Othello and hidden Markov worlds have this, and mwi makes them again
        from it. A run does not resume under another definition.
        """
        return None

    def card_fields(self) -> dict[str, Any]:
        """What a model's card should record of the rules beyond the world's name, as JSON."""
        return {}

    def card_notes(self, settings: Mapping[str, Any]) -> list[str]:
        """Sentences for a model's card on how the methods above shaped its training.

        `settings` holds the fields of the run's recipe and of its model's config.
        """
        return []

    def _on_the_small_board(self) -> World | None:
        """The world that the suffix -6x6 names, if there is one."""
        return None

    def _mixed(self, weights: Mapping[World, float]) -> World | None:
        """The mixture of these worlds, of which this is the first, if it has a kind of its own."""
        return None

    def __repr__(self) -> str:
        return f"<world {self.name}>"
