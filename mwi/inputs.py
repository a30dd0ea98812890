"""Episodes, arrays and tensors, checked against a model and fed to it in batches."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor, nn
from tqdm.auto import tqdm

from mwi.worlds import registry
from mwi.worlds.base import Episodes, World, token_array

Games: TypeAlias = Episodes | Tensor | ArrayLike

_BATCH_TOKENS = 2000


def size(model: Any, name: str) -> int | None:
    """One of the sizes in a TransformerLens config, if the model says."""
    value = getattr(getattr(model, "cfg", None), name, None)
    return value if isinstance(value, int) and value > 0 else None


def vocab_size(model: Any) -> int | None:
    """Without a config, no token can be past the end of the model's largest embedding."""
    tables = (m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding))
    return size(model, "d_vocab") or max(tables, default=None)


def device(model: Any) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def world_of(model: Any) -> World | None:
    """The world that the model's card names, if it is built in or registered."""
    card = getattr(model, "card", None)
    return registry.find(card.get("world")) if isinstance(card, dict) else None


def as_episodes(model: Any, games: Games) -> Episodes:
    """Games that can be labelled. Bare tokens are read in the world of the model's card."""
    if isinstance(games, Episodes):
        return games
    if (known := world_of(model)) is None:
        if size(model, "d_observation"):
            raise ValueError("bare observations have no labels; pass agent.play(), or a Target")
        raise ValueError("bare tokens have no labels; pass world.from_tokens(tokens)")
    return known.from_tokens(games)


def tokens_and_mask(
    model: Any, games: Games
) -> tuple[Int[np.ndarray, "game pos"], Bool[np.ndarray, "game pos"]]:
    """As much of each game as fits the model's context."""
    tokens, mask = _checked(model, games)
    n_ctx = size(model, "n_ctx")
    return tokens[:, :n_ctx], mask[:, :n_ctx]


def prompts(
    model: Any, games: Games
) -> tuple[Int[Tensor, "game pos"], Bool[np.ndarray, "game pos"]]:
    """Whole games as one batch on the model's device, for a metric that reads their logits."""
    tokens, mask = _checked(model, games)
    if tokens.shape[1] > (n_ctx := size(model, "n_ctx") or sys.maxsize):
        raise ValueError(f"the games have {tokens.shape[1]} tokens, and the context holds {n_ctx}")
    if not mask[:, 0].all():
        raise ValueError(f"game {mask[:, 0].argmin()} starts with padding; pad on the right")
    return torch.tensor(tokens, device=device(model)), mask


def _checked(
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
    array = np.atleast_2d(given.detach().cpu() if isinstance(given, Tensor) else given)
    tokens = isinstance(games, Episodes) and array.ndim == 2
    if tokens or array.ndim > 3 or array.shape[-1] != width or not array.size:
        raise ValueError(
            f"the agent takes observations [game, {width}] or [game, pos, {width}], "
            f"and these have shape {[*array.shape]}"
        )
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise ValueError("observations must be finite numbers")
    every = np.ones((len(array), array.shape[1] if array.ndim == 3 else 1), dtype=bool)
    return array.astype(np.float32, copy=False), games.mask if isinstance(
        games, Episodes
    ) else every


def n_positions(model: Any, tokens: np.ndarray | Tensor) -> int:
    return 1 if tokens.ndim == 2 and size(model, "d_observation") else tokens.shape[1]


def cut(games: Episodes, n_pos: int) -> Episodes:
    return replace(games, tokens=games.tokens[:, :n_pos], mask=games.mask[:, :n_pos])


def split(
    n_games: int, share: float, seed: int
) -> tuple[Int[np.ndarray, " fitted"], Int[np.ndarray, " held_out"]]:
    """The rows to fit on and the rows to hold out. No game is on both sides."""
    if not 0 < share < 1:
        raise ValueError(f"holdout is {share}; it must be a share, above 0 and below 1")
    if n_games < 2:
        raise ValueError("it takes two or more games to hold some out")
    order = np.random.default_rng(seed).permutation(n_games)
    n_held = min(max(round(share * n_games), 1), n_games - 1)
    return order[n_held:], order[:n_held]


def batches(
    model: Any, tokens: Int[np.ndarray, "game pos"], task: str, batch_size: int | None = None
) -> Iterator[tuple[slice, Int[Tensor, "batch pos"]]]:
    """Rows, and their tokens on the model's device. Long work shows a progress bar."""
    for rows in row_batches(len(tokens), n_positions(model, tokens), task, batch_size):
        yield rows, torch.tensor(tokens[rows], device=device(model))


def row_batches(n_games: int, n_pos: int, task: str, batch_size: int | None) -> Iterator[slice]:
    if batch_size is not None and not (isinstance(batch_size, int) and batch_size > 0):
        raise ValueError(f"batch_size is {batch_size!r}; it must be a whole number, 1 or more")
    step = batch_size or max(1, _BATCH_TOKENS // n_pos)
    with progress(task, n_games, "game") as bar:
        for start in range(0, n_games, step):
            yield slice(start, stop := min(start + step, n_games))
            bar.update(stop - start)


def progress(task: str, total: int, unit: str) -> tqdm:
    return tqdm(total=total, desc=task, unit=unit, delay=2, mininterval=1, leave=False)


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Evaluation mode inside the block. Each module then gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def usable_device(name: str | torch.device, purpose: str) -> torch.device:
    """The device of this name, once a tensor has been made on it."""
    try:
        found = torch.device(name)
        torch.zeros(1, device=found).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"cannot {purpose} on device {name!r}: {reason}") from error
    return found
