"""The games of a world, and an agent's observations, checked against a model."""

from __future__ import annotations

import sys
import warnings
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Bool, Float

from mwi.inputs.model_info import size, vocab_size
from mwi.worlds.base import Episodes, as_array, token_array

Games: TypeAlias = Any
"""Episodes, tokens, or anything else that `mwi.prompts` takes."""

_NOT_THE_USERS = ("mwi", "contextlib", "functools", "torch", "transformer_lens", "transformers")


def checked(model: Any, games: Games) -> tuple[np.ndarray, Bool[np.ndarray, "game pos"]]:
    """The tokens and the mask of `Episodes`, or of anything that is given to an agent."""
    if width := size(model, "d_observation"):
        return _observations(games, width)
    if len(games) == 0:
        raise ValueError("there are no games")
    # A model from elsewhere may have tokens to spare. One of ours is of another world if it has.
    n_tokens, d_vocab = len(games.world.vocab), vocab_size(model) or sys.maxsize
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
