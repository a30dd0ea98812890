"""Hidden Markov models as worlds, with the exact belief about their hidden state."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from mwi.choices import require_one_of
from mwi.worlds import registry
from mwi.worlds.arrays import as_array, check_sample
from mwi.worlds.base import Episodes, Target, World

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_MOST_ENTRIES, _LONGEST, _MOST_TOKENS = 250_000, 4096, 200_000_000
_TOLERANCE = 1e-5

# The depth and width of Shai et al.'s model of Mess3.
_LAPTOP = {
    "steps": 6000,
    "games_per_step": 64,
    "n_layers": 4,
    "n_heads": 4,
    "d_model": 64,
    "d_mlp": 256,
    "activation": "gelu",
    "muon_rate": 0.004,
    "adam_rate": 0.004,
    "curriculum_share": 0,
    "shard_tokens": 1024,
}
_PRESETS = {
    "tiny": _LAPTOP | {"steps": 600, "n_layers": 2},
    "short": _LAPTOP | {"steps": 2000},
    "laptop": _LAPTOP,
}


def hidden_markov(
    T: ArrayLike, n_ctx: int = 10, *, start: ArrayLike | None = None, name: str | None = None
) -> HiddenMarkov:
    """Make a world from a hidden Markov model, in which a hidden state moves as it emits tokens.

    Its label `"belief"` is the exact probability of each state, given the tokens so far. Its label
    `"state"` is the state itself, which is known in sampled games and wherever the belief is
    certain. A model's card stores the world, so its checkpoint opens anywhere.

    Args:
        T: `T[k, i, j]` is the chance, in state `i`, of emitting token `k` and moving to state `j`.
            So `T[:, i, :]` sums to 1. It may have up to 250,000 entries.
        n_ctx: The number of tokens in a game, from 2 to 4,096.
        start: The chance of each state before the first token. The default is the stationary
            distribution, which has to be unique.
        name: A name to register the world under, as `register_world` does.

    Returns:
        A `World`, whose token `k` is named `str(k)`. Its `T` and `start` are arrays.

    Examples:
        >>> never_two_ones = [[[0.5, 0], [1, 0]], [[0, 0.5], [0, 0]]]
        >>> world = mwi.hidden_markov(never_two_ones)
        >>> world.next_token_probs(world.from_tokens("01")).tolist()
        [[[0.5, 0.5], [1.0, 0.0]]]

    Guide: [hidden Markov worlds](markov.md).
    """
    made = HiddenMarkov(T, n_ctx, start, name)
    if name is not None:
        registry.register_world(name, lambda: made)
    return made


def restored(name: str, *, T: ArrayLike, n_ctx: int, start: ArrayLike) -> HiddenMarkov:
    """The world that a card defines."""
    return HiddenMarkov(T, n_ctx, start, name)


def built_in(name: str) -> HiddenMarkov:
    """The two processes of Shai et al. (arXiv 2405.15943)."""
    if name == "mess3":  # the state stays or moves, and the new one mostly emits its own number
        moves, emits = np.where(np.eye(3), 0.9, 0.05), np.where(np.eye(3), 0.85, 0.075)
        return HiddenMarkov(moves * emits[:, None], 10, None, name)
    # Two fair bits and their XOR. The states are: start, saw 0, saw 1, will emit 1, will emit 0.
    T = np.zeros((2, 5, 5))
    T[0, [0, 1, 2], [1, 4, 3]] = T[1, [0, 1, 2], [2, 3, 4]] = 0.5
    T[1, 3, 0] = T[0, 4, 0] = 1
    return HiddenMarkov(T, 10, None, name)


@dataclass(frozen=True, eq=False, repr=False)
class _Sampled(Episodes):
    """Episodes that keep the state after each token, which the tokens do not tell."""

    _states: Int[np.ndarray, "game pos"] | None = None

    def _select(self, rows: Any) -> _Sampled:
        assert self._states is not None
        return replace(super()._select(rows), _states=self._states[rows])


class HiddenMarkov(World):
    label_names = ("belief", "state")

    def __init__(self, T: ArrayLike, n_ctx: int, start: ArrayLike | None, name: str | None) -> None:
        if not isinstance(n_ctx, int) or not 2 <= n_ctx <= _LONGEST:
            raise ValueError(f"n_ctx is {n_ctx!r}; it must be a whole number from 2 to {_LONGEST}")
        self.T, self.n_ctx = _transitions(T), n_ctx
        self.start = _stationary(self.T.sum(0)) if start is None else _start(start, self.T)
        self.vocab = tuple(map(str, range(len(self.T))))
        self.states = tuple(f"state {state}" for state in range(len(self.start)))
        numbers = np.concatenate([self.T.ravel(), self.start, [n_ctx, len(self.T)]]).round(9)
        self.name = name or f"hmm-{hashlib.sha256(numbers.astype('<f8').tobytes()).hexdigest()[:8]}"

    def sample(self, n: int, seed: int = 0) -> Episodes:
        """Draw `n` games. The first games of a seed are the same whatever `n` is."""
        check_sample(n, seed, _MOST_TOKENS // self.n_ctx, "games")
        draws, n_states = np.random.default_rng(seed).random((n, self.n_ctx + 1)), len(self.start)
        # One sorted table serves every state: state i's chances lie between i and i + 1.
        edges = self.T.transpose(1, 0, 2).reshape(n_states, -1).cumsum(1)
        edges = (edges / edges[:, -1:] + np.arange(n_states)[:, None]).ravel()
        state = np.searchsorted(self.start.cumsum()[:-1], draws[:, 0], side="right")
        tokens, states = np.empty((2, n, self.n_ctx), dtype=np.int64)
        for pos in range(self.n_ctx):
            cell = np.searchsorted(edges, state + draws[:, pos + 1], side="right")
            tokens[:, pos], state = np.divmod(cell % (len(self.T) * n_states), n_states)
            states[:, pos] = state
        return _Sampled(self, tokens, np.ones(tokens.shape, dtype=bool), _states=states)

    def from_tokens(self, tokens: ArrayLike) -> Episodes:
        """Games from tokens, or from text such as `"0012"`. An impossible token is an error."""
        games = super().from_tokens(tokens)
        if (lost := games.mask & ~self._beliefs(games).any(2)).any():
            game, pos = np.argwhere(lost)[0]
            raise ValueError(
                f"game {game}, position {pos}: {self.name} never emits "
                f"{games.tokens[game, pos]} there"
            )
        return games

    def first_token_probs(self) -> Float[np.ndarray, " vocab"]:
        return self.predicted_from(self.start)

    def next_token_probs(self, games: Episodes) -> Float[np.ndarray, "game pos vocab"]:
        """The exact distribution of the token after each position; zero at padding."""
        return self.predicted_from(self._beliefs(games))

    def predicted_from(self, beliefs: ArrayLike) -> Float[np.ndarray, "*batch vocab"]:
        """Return the distribution of the next token under any `beliefs`, as `[..., state]`."""
        return as_array(beliefs) @ self.T.sum(2).T

    def target(self, games: Episodes, name: str, **options: Any) -> Target:
        require_one_of(name, self.label_names, "label")
        if options:
            raise ValueError(f"the label {name!r} has no option {next(iter(options))!r}")
        beliefs = self._beliefs(games)
        if name == "belief":
            return Target(beliefs, beliefs.sum(2) > 0, "distributions", self.states)
        states, known = beliefs.argmax(2), (beliefs > 0).sum(2) == 1
        if isinstance(games, _Sampled) and games.world.name == self.name:
            assert games._states is not None
            states, known = games._states[:, : games.mask.shape[1]], games.mask
        return Target(np.where(known, states, -1), known, "classes", self.states)

    def plot(self, values: ArrayLike, *, titles: Sequence[str] | None = None) -> Figure:
        """Draw beliefs as points in their simplex, and return the plotly figure.

        Args:
            values: Beliefs, as `[..., state]`. With `titles`, a list of several such arrays of one
                shape, which are drawn side by side in the colours of the first.
            titles: A name for each of those, such as `["true", "probed"]`.
        """
        from mwi.viz import simplices

        sets: Any = [values] if titles is None else values
        arrays = [as_array(each) for each in sets]
        named = dict(zip(["belief"] if titles is None else titles, arrays, strict=False))
        shapes = {array.shape for array in arrays}
        if len(named) != len(arrays) or len(shapes) != 1 or shapes.pop()[-1:] != self.start.shape:
            raise ValueError(
                f"give beliefs as [..., {len(self.start)}]; or a list of such arrays of one shape, "
                "with a different title for each"
            )
        return simplices.of_arrays(named, self.states)

    def training_presets(self) -> Mapping[str, Mapping[str, Any]]:
        return _PRESETS

    def definition(self) -> dict[str, Any] | None:
        if registry.is_built_in(self):
            return None
        parts = {"T": self.T.tolist(), "n_ctx": self.n_ctx, "start": self.start.tolist()}
        return {self.name: {"kind": "hidden_markov", **parts}}

    def _beliefs(self, games: Episodes) -> Float[np.ndarray, "game pos state"]:
        """Bayes's rule, token by token. It is zero at padding, and from an impossible token on."""
        if len(games.world.vocab) != len(self.vocab):
            raise ValueError(f"these games are from {games.world.name}, not {self.name}")
        belief = np.tile(self.start, (len(games), 1))
        found = np.zeros((*games.mask.shape, len(self.start)))
        for pos, (tokens, real) in enumerate(zip(games.tokens.T, games.mask.T, strict=True)):
            for token in np.unique(tokens[real]):
                rows = real & (tokens == token)
                belief[rows] = belief[rows] @ self.T[token]
            total = belief.sum(1, keepdims=True)
            np.divide(belief, total, out=belief, where=total > 0)
            found[real, pos] = belief[real]
        return found


def _numbers(given: ArrayLike, what: str) -> np.ndarray:
    try:
        array = as_array(given).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} must be an array of numbers: {error}") from error
    if (bad := ~(np.isfinite(array) & (array >= 0))).any():
        place = np.argwhere(np.atleast_1d(bad))[0].tolist()
        raise ValueError(f"{what}{place} is {array[bad][0]}; a chance is from 0 to 1")
    return array


def _summing_to_one(array: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """Rounding is mended. What is right already stays so to the last bit, as a card compares it."""
    return array if (abs(sums - 1) < 1e-12).all() else array / sums


def _transitions(given: ArrayLike) -> Float[np.ndarray, "token state state"]:
    T = _numbers(given, "T")
    if T.ndim != 3 or T.shape[1] != T.shape[2] or len(T) < 2 or not 0 < T.size <= _MOST_ENTRIES:
        raise ValueError(
            f"T has shape {[*T.shape]}; it must be [token, from, to], with two or more tokens and "
            f"at most {_MOST_ENTRIES:,} entries"
        )
    sums = T.sum((0, 2))
    if (wrong := np.flatnonzero(abs(sums - 1) > _TOLERANCE)).size:
        raise ValueError(
            f"T[:, {wrong[0]}, :] sums to {sums[wrong[0]]:.6g}; the chances of all the tokens and "
            "next states from one state must sum to 1"
        )
    return _summing_to_one(T, sums[:, None])


def _start(given: ArrayLike, T: np.ndarray) -> Float[np.ndarray, " state"]:
    start = _numbers(given, "start")
    if start.shape != T.shape[2:] or abs(start.sum() - 1) > _TOLERANCE:
        raise ValueError(f"start must give each of the {T.shape[2]} states a chance, summing to 1")
    return _summing_to_one(start, start.sum())


def _stationary(moves: Float[np.ndarray, "state state"]) -> Float[np.ndarray, " state"]:
    _, sizes, vectors = np.linalg.svd(moves.T - np.eye(len(moves)))
    if (sizes < 1e-10).sum() > 1:
        raise ValueError(
            "T has several stationary distributions, as some states never reach others; give start="
        )
    # Rounded, so that a state that is left for good has no chance, and every machine agrees.
    chances = abs(vectors[-1] / vectors[-1].sum()).round(13)
    return chances / chances.sum()
