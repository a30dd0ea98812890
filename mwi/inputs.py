"""Episodes, arrays and tensors, checked against a model and fed to it in batches."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Int
from numpy.typing import ArrayLike
from torch import Tensor
from tqdm.auto import tqdm

from mwi.worlds.base import Episodes, token_array
from mwi.worlds.registry import world

Games: TypeAlias = Episodes | Tensor | ArrayLike

_BATCH_TOKENS = 2000


def as_episodes(model: Any, games: Games) -> Episodes:
    """Games that can be labelled. Bare tokens are read in the world of the model's card."""
    if isinstance(games, Episodes):
        return games
    if not hasattr(model, "card"):
        raise ValueError("bare tokens have no labels; pass world.from_tokens(tokens)")
    return world(model.card["world"]).from_tokens(games)


def tokens_and_mask(
    model: Any, games: Games
) -> tuple[Int[np.ndarray, "game pos"], Bool[np.ndarray, "game pos"]]:
    """As much of each game as fits the model's context."""
    cfg = model.cfg
    if not isinstance(games, Episodes):
        tokens = token_array(games, cfg.d_vocab)[:, : cfg.n_ctx]
        return tokens, np.ones(tokens.shape, dtype=bool)
    if len(games) == 0:
        raise ValueError("there are no games")
    if len(games.world.vocab) != cfg.d_vocab:
        raise ValueError(
            f"the games are from {games.world.name}, with {len(games.world.vocab)} tokens, "
            f"but the model has {cfg.d_vocab}"
        )
    return games.tokens[:, : cfg.n_ctx], games.mask[:, : cfg.n_ctx]


def cut(games: Episodes, n_pos: int) -> Episodes:
    return replace(games, tokens=games.tokens[:, :n_pos], mask=games.mask[:, :n_pos])


def batches(
    model: Any, tokens: Int[np.ndarray, "game pos"], task: str
) -> Iterator[tuple[slice, Int[Tensor, "batch pos"]]]:
    """Rows, and their tokens on the model's device. Long work shows a progress bar."""
    size = max(1, _BATCH_TOKENS // tokens.shape[1])
    device = next(model.parameters()).device
    with tqdm(
        total=len(tokens), desc=task, unit="game", delay=2, mininterval=1, leave=False
    ) as bar:
        for start in range(0, len(tokens), size):
            rows = slice(start, start + size)
            yield rows, torch.tensor(tokens[rows], device=device)
            bar.update(len(tokens[rows]))
