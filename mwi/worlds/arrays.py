"""Tokens as arrays, and the checks on what a world is asked for."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from mwi.choices import require_one_of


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


def as_array(values: Any) -> np.ndarray:
    """Also of a tensor on any device, with a gradient, or in bfloat16, which numpy lacks."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    return np.asarray(values)


def token_array(tokens: Any, d_vocab: int) -> Int[np.ndarray, "game pos"]:
    """Check and copy one game or many, given as lists, an array or a tensor."""
    try:
        array = np.atleast_2d(as_array(tokens))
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


def named_tokens(text: str, vocab: Sequence[str], *, characters: bool) -> list[int]:
    """The tokens that a text names, which stand between spaces unless they are `characters`."""
    number = {str(name): token for token, name in reversed([*enumerate(vocab)])}
    spaced = sorted((name for name in number if re.search(r"\s", name)), key=len, reverse=True)
    whole = [rf"(?<!\S){re.escape(name)}(?!\S)" for name in spaced]
    names = re.findall("|".join([*whole, r"\S+"]), text)
    if characters:
        names = [each for each in text if each in number or not each.isspace()]
    for name in names:
        require_one_of(name, number, "token")
    return [number[name] for name in names]
