"""The games of a world, and an agent's observations, checked against a model."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mwi.inputs.model_info import size, vocab_size, world_of
from mwi.worlds.base import Episodes, as_array, padded, token_array

Games: TypeAlias = Any
"""Episodes, tokens, or anything else that `mwi.prompts` takes."""

_NOT_THE_USERS = ("mwi", "contextlib", "functools", "torch", "transformer_lens", "transformers")


def as_episodes(model: Any, games: Any) -> Episodes:
    """Games that can be labelled. Bare tokens are read in the world of the model's card."""
    if isinstance(games, Episodes):
        return games
    if (known := world_of(model)) is None:
        if size(model, "d_observation"):
            raise ValueError("bare observations have no labels; pass agent.play(), or a Target")
        raise ValueError("bare tokens have no labels; pass world.from_tokens(tokens), or a Target")
    if isinstance(games, str):
        games = [games]
    elif isinstance(games, Mapping):  # laid out as a tokenizer's output
        games = _without_padding(games["input_ids"], games.get("attention_mask"))
    elif isinstance(getattr(games, "mask", None), Tensor):  # what `prompts` returns
        games = _without_padding(games.tokens, games.mask)
    if isinstance(games, list | tuple) and games and all(isinstance(game, str) for game in games):
        games = [known.parse(game) for game in games]
    if not is_ragged(games):
        return known.from_tokens(games)
    rows = [token_array(game, len(known.vocab))[0] for game in games]
    read = known.from_tokens(padded(rows))
    return replace(read, mask=read.mask & padded([np.ones(len(row)) for row in rows]).astype(bool))


def _without_padding(tokens: Any, mask: Any) -> Any:
    if mask is None:
        return tokens
    return [as_array(game)[as_array(real) != 0] for game, real in zip(tokens, mask, strict=True)]


def is_ragged(games: Any) -> bool:
    """Whether these are games in a list that no one array can hold as `[game, pos]`."""
    shapes = {as_array(game).shape for game in games} if isinstance(games, list | tuple) else {()}
    each_one_game = all(len(shape) == 1 or shape[:-1] == (1,) for shape in shapes)
    return each_one_game and (len(shapes) > 1 or any(len(shape) == 2 for shape in shapes))


def right_padded(games: Episodes) -> Episodes:
    """The same games, with any padding moved to their ends."""
    if not (games.mask[:, 1:] & ~games.mask[:, :-1]).any():
        return games
    order = np.argsort(~games.mask, axis=1, kind="stable")
    tokens, mask = (np.take_along_axis(part, order, 1) for part in (games.tokens, games.mask))
    return replace(games, tokens=tokens * mask, mask=mask)


def checked(
    model: Any, games: Games
) -> tuple[Int[np.ndarray, "game pos"], Bool[np.ndarray, "game pos"]]:
    if width := size(model, "d_observation"):
        return _observations(games, width)
    d_vocab = vocab_size(model) or sys.maxsize
    if not isinstance(games, Episodes):
        tokens = token_array(games, d_vocab)
        return tokens, np.ones(tokens.shape, dtype=bool)
    if len(games) == 0:
        raise ValueError("there are no games")
    # A model from elsewhere may have tokens to spare. One of ours is of another world if it has.
    n_tokens = len(games.world.vocab)
    if n_tokens > d_vocab or (n_tokens < d_vocab and hasattr(model, "card")):
        raise ValueError(
            f"the games are from {games.world.name}, with {n_tokens} tokens, "
            f"but the model has {d_vocab}"
        )
    tokens = games.tokens
    if tokens.dtype != np.int64 or tokens.min() < 0 or tokens.max() >= n_tokens:
        tokens = token_array(np.where(games.mask, tokens, 0), n_tokens)
    return tokens, games.mask


def _observations(
    games: Games, width: int
) -> tuple[Float[np.ndarray, "game *pos n"], Bool[np.ndarray, "game pos"]]:
    """An agent's input. Without an axis of positions, each observation is a game of one."""
    given: Any = games.tokens if isinstance(games, Episodes) else games
    array = np.atleast_2d(as_array(given))
    tokens = isinstance(games, Episodes) and array.ndim == 2
    if tokens or array.ndim > 3 or array.shape[-1] != width or not array.size:
        raise ValueError(
            f"the agent takes observations [game, {width}] or [game, pos, {width}], "
            f"and these have shape {[*array.shape]}"
        )
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError("observations must be finite numbers")
    every = np.ones((len(array), array.shape[1] if array.ndim == 3 else 1), dtype=bool)
    mask = games.mask if isinstance(games, Episodes) else every
    return array.astype(np.float32, copy=False), mask


def cut(games: Episodes, n_pos: int) -> Episodes:
    return replace(games, tokens=games.tokens[:, :n_pos], mask=games.mask[:, :n_pos])


def warn(message: str) -> None:
    """The warning points at the user's own line, so that it is shown once for each of theirs."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
