"""Episodes, arrays and tensors, checked against a model and fed to it in batches."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from tqdm.auto import tqdm

from mwi.choices import require_one_of
from mwi.undo import undoing
from mwi.worlds import registry
from mwi.worlds.base import Episodes, World, as_array, padded, token_array

Games: TypeAlias = Any
"""Episodes, tokens, or anything else that `mwi.prompts` takes."""

_BATCH_TOKENS, _GPU_BATCH_TOKENS = 2000, 32_000
_BATCH_LOGITS, _GPU_BATCH_LOGITS = 2**25, 2**28
_NOT_THE_USERS = ("mwi", "contextlib", "functools", "torch", "transformer_lens", "transformers")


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
        games = [tokens_by_name(known, game) for game in games]
    if not is_ragged(games):
        return known.from_tokens(games)
    rows = [token_array(game, len(known.vocab))[0] for game in games]
    read = known.from_tokens(padded(rows))
    return replace(read, mask=read.mask & padded([np.ones(len(row)) for row in rows]).astype(bool))


def _without_padding(tokens: Any, mask: Any) -> Any:
    if mask is None:
        return tokens
    return [as_array(game)[as_array(real) != 0] for game, real in zip(tokens, mask, strict=True)]


def tokens_by_name(world: World, text: str) -> list[int]:
    for name in text.split():
        if name not in world.vocab and hasattr(world, "squares"):  # such as "F5D6C3"
            return world.from_tokens(text).tokens[0].tolist()
        require_one_of(name, world.vocab, "token")
    return [world.vocab.index(name) for name in text.split()]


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


def tokens_and_mask(
    model: Any, games: Games
) -> tuple[Int[np.ndarray, "game pos"], Bool[np.ndarray, "game pos"]]:
    """As much of each game as fits the model's context."""
    tokens, mask = checked(model, games)
    n_ctx = size(model, "n_ctx")
    return tokens[:, :n_ctx], mask[:, :n_ctx]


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
    for rows in row_batches(
        len(tokens), games_per_batch(model, n_positions(model, tokens), batch_size), task
    ):
        yield rows, torch.tensor(tokens[rows], device=device(model))


def games_per_batch(model: Any, n_pos: int, given: int | None = None) -> int:
    """A batch is bounded by its tokens and, with a large vocabulary, by its logits."""
    if given is not None:
        if not (isinstance(given, int) and given > 0):
            raise ValueError(f"batch_size is {given!r}; it must be a whole number, 1 or more")
        return given
    on_cpu = device(model).type == "cpu"
    tokens, logits = (
        (_BATCH_TOKENS, _BATCH_LOGITS) if on_cpu else (_GPU_BATCH_TOKENS, _GPU_BATCH_LOGITS)
    )
    return max(1, min(tokens, logits // (vocab_size(model) or 1)) // n_pos)


def row_batches(n_games: int, step: int, task: str) -> Iterator[slice]:
    with progress(task, n_games, "game") as bar:
        for start in range(0, n_games, step):
            yield slice(start, stop := min(start + step, n_games))
            bar.update(stop - start)


def progress(task: str, total: int, unit: str) -> tqdm:
    return tqdm(total=total, desc=task, unit=unit, delay=2, mininterval=1, leave=False)


def modules(model: Any) -> list[nn.Module]:
    """A Bridge does not list all of the model that it wraps."""
    inner = getattr(model, "original_model", None)
    return [
        *{id(m): m for root in (model, inner) if root is not None for m in root.modules()}.values()
    ]


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    """Evaluation mode inside the block. Each module then gets its own mode back."""
    training = [module for module in modules(model) if module.training]

    def set_mode(mode: bool) -> None:
        for module in training:
            module.training = mode

    with undoing(partial(set_mode, True)):
        set_mode(False)
        yield


def warn(message: str) -> None:
    """The warning points at the user's own line, so that it is shown once for each of theirs."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def usable_device(name: str | torch.device, purpose: str) -> torch.device:
    """The device of this name, once a tensor has been made on it."""
    try:
        found = torch.device(name)
        torch.zeros(1, device=found).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"cannot {purpose} on device {name!r}: {reason}") from error
    return found
