"""What `pos=` means. Every tool asks here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from mwi.inputs.prompts import Prompts
from mwi.worlds.base import as_array

Positions: TypeAlias = int | slice | Sequence[int] | np.ndarray | Tensor | None
Parsed: TypeAlias = slice | Tensor
"""A slice, a boolean mask `[#game, column]`, or places `[#game, k]`."""


def in_text(pos: Positions, text: Prompts) -> Bool[Tensor, "game pos"]:
    """The chosen tokens, in the user's own layout. Padding is never among them."""
    n_games, width = text.mask.shape
    parsed = parse(pos, n_games, width)
    if not text._n_cut or (is_mask(parsed) and parsed.shape[1] == width):
        return chosen(parsed, text.mask)
    found = chosen(parsed, text._uncut)
    lost = found[:, width:].any(1)
    # "From here on" may end at the context. A position that is asked for may not be dropped.
    if is_mask(parsed) or (isinstance(parsed, slice) and not counts_from_the_end(parsed)):
        lost &= ~found[:, :width].any(1)
    if lost.any():
        game = int(lost.byte().argmax())
        raise ValueError(
            f"pos reaches position {int(found[game].nonzero().max())} of game {game}, and the "
            f"context holds {width} tokens; choose an earlier one, or cut the games"
        )
    return found[:, :width]


def parse(pos: Positions, n_games: int, width: int) -> Parsed:
    if pos is None or isinstance(pos, slice):
        return pos or slice(None)
    given = _as_array(pos)
    if given.ndim > 2 or given.dtype.kind not in "biuf" or not given.size:
        raise ValueError(f"pos is {pos!r}; give a position, a slice, a list or a mask [game, pos]")
    if _reads_as_mask(given, width):
        parsed = torch.from_numpy(np.atleast_2d(given) != 0)
    elif (given != np.floor(given)).any():
        raise ValueError(f"pos holds {given.ravel()[:4]}; give whole numbers, or a mask")
    else:
        parsed = torch.tensor(np.atleast_2d(given)).long()
    require_one_each(len(parsed), n_games, "positions")
    return parsed


def refuse_one_for_each(pos: Positions, n_games: int) -> None:
    """For a tool whose other arguments are flat lists with one entry for each game."""
    given = np.zeros(0) if pos is None or isinstance(pos, slice) else _as_array(pos)
    if given.shape == (n_games,) and n_games > 1 and given.dtype != bool:
        raise ValueError(
            f"pos lists {n_games} positions for {n_games} games. A flat list means all of them in "
            "every game: write [pos] for that, or [[p] for p in pos] for one in each game"
        )


def _as_array(pos: Positions) -> np.ndarray:
    try:
        return as_array(pos)
    except ValueError:
        raise ValueError("pos is a ragged list; give a mask [game, pos]") from None


def _reads_as_mask(given: np.ndarray, width: int) -> bool:
    """Three or more positions would not all be 0 or 1."""
    if given.dtype == bool:
        return True
    if not given.ndim or not np.isin(given, (0, 1)).all():
        return False
    if given.ndim == 1:
        return len(given) > 2
    return given.shape[1] > 2 or (given.shape[1] == width and bool(width == 2 or given.any()))


def is_mask(parsed: Parsed) -> TypeGuard[Tensor]:
    return isinstance(parsed, Tensor) and parsed.dtype == torch.bool


def counts_from_the_end(parsed: Parsed) -> bool:
    if isinstance(parsed, slice):
        return any(end is not None and end < 0 for end in (parsed.start, parsed.stop))
    return bool((parsed < 0).any())


def chosen(
    parsed: Parsed, real: Bool[Tensor, "game pos"], *, growing: bool = False
) -> Bool[Tensor, "game pos"]:
    """Places count a game's `real` tokens. A `growing` sequence may not have reached one."""
    lengths, places = real.sum(1), real.cumsum(1) - 1
    if isinstance(parsed, slice):
        found = torch.zeros_like(real)
        for length in lengths.unique().tolist():
            wanted, rows = torch.tensor(range(length)[parsed], dtype=torch.long), lengths == length
            found[rows] = torch.isin(places[rows], wanted)
        missing: Any = not (found & real).any()
    elif is_mask(parsed):
        spare = real.shape[1] - parsed.shape[1]
        if spare < 0 or (spare and not growing):
            raise ValueError(
                f"the mask pos has shape {[*parsed.shape]}, for {real.shape[1]} positions"
            )
        found = torch.nn.functional.pad(parsed, (0, spare))
        return found & real
    else:
        wanted = torch.where(parsed < 0, parsed + lengths[:, None], parsed)
        found = (places[:, :, None] == wanted[:, None]).any(2)
        outside = (wanted < 0) | (wanted >= lengths[:, None])
        missing = (outside.all(0) if len(parsed) == 1 else outside).any()
    if missing and not growing:
        shown = parsed if isinstance(parsed, slice) else parsed.squeeze().tolist()
        reach = f"0 to {int(lengths.max()) - 1}"
        if lengths.min() < lengths.max():
            reach += f", and in its shortest game 0 to {int(lengths.min()) - 1}"
        raise ValueError(f"pos is {shown}, and the input has positions {reach}")
    return found & real


def require_one_each(given: int, n_games: int, what: str) -> None:
    if given not in (1, n_games):
        raise ValueError(f"{given} {what} for {n_games} games; give one, or one for each game")
