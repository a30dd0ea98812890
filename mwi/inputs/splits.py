"""Holding games out, so that nothing is scored on what it was fitted to.

A *group* is a set of games that must stay on one side of a split, and that count as one in an
interval: copies of a game, the views of one recorded game, and any that the user names.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mwi.worlds.base import as_array

Groups: TypeAlias = Int[np.ndarray, " game"]
"""The number of each game's group. They are numbered from 0, with none left out."""


def numbered(keys: Iterable[Any]) -> Groups:
    """Equal keys get one number, in the order in which they first come."""
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int64)


def copies(games: Any) -> Groups:
    """Of `Episodes` or `Prompts`. Recorded games are copies only if all their views are."""
    same = numbered(_contents(games))
    if (origins := getattr(games, "origins", None)) is None:
        return same
    source = np.unique(origins, return_inverse=True)[1]
    return numbered(pd.Series(same).groupby(source).agg(frozenset))[source]


def copies_among(games: Any, others: Any) -> tuple[Groups, Groups]:
    """Numbers for two sets of games, which are equal where the games are."""
    both = numbered([*_contents(games), *_contents(others)])
    return both[: len(games)], both[len(games) :]


def _contents(games: Any) -> Iterator[bytes]:
    for game, real in zip(as_array(games.tokens), as_array(games.mask), strict=True):
        yield (game if real.all() else game[real]).tobytes()


def joined(found: Groups, named: Any) -> Groups:
    """The groups that were `found`, merged wherever the user's `groups=` gives games one name."""
    if named is None:
        return found
    if (names := as_array(named)).shape != found.shape or pd.isna(names).any():
        raise ValueError(
            f"groups has shape {[*names.shape]} or a missing value; give a name or a number for "
            f"each of the {len(found)} games"
        )
    n = len(found)
    links = coo_array((np.ones(n), (found, n + numbered(names.tolist()))), shape=(2 * n, 2 * n))
    return numbered(connected_components(links, directed=False)[1][found])


def split(
    groups: Groups, share: float, seed: int
) -> tuple[Int[np.ndarray, " fitted"], Int[np.ndarray, " held_out"]]:
    """The rows to fit on and the rows to hold out, in random order. A lone group is all fitted."""
    if not 0 < share < 1:
        raise ValueError(f"holdout is {share}; it must be a share, above 0 and below 1")
    n_groups = int(groups.max()) + 1
    rank = np.random.default_rng(seed).permutation(n_groups).argsort()[groups]
    # One game of each group comes before a second of any, so that neighbours are no copies.
    order = np.lexsort([rank, pd.Series(groups).groupby(groups).cumcount()])
    held = rank[order] < min(max(round(share * n_groups), 1), n_groups - 1)
    return order[~held], order[held]


def require_held_out(rows: Int[np.ndarray, " held_out"]) -> None:
    if not len(rows):
        raise ValueError(
            "it takes two or more games to hold some out; copies of a game, and the games of one "
            "group, count as one"
        )
