"""Probes for the exact posterior over two variants, and their token-only baseline."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.sparse.linalg import lsqr

from mwi.hooks.access.sites import Hookable
from mwi.hooks.probes.probe import Probe
from mwi.hooks.probes.training import train_probe
from mwi.worlds.base import Episodes, Target

_TOKEN_DAMPING = 30.0


def belief(games: Episodes) -> Target:
    """The posterior of the second variant."""
    return Target(games.labels("posterior")[..., 1], games.mask, "numbers")


def late_belief(games: Episodes) -> Target:
    """The same in the second half of each game, by when about half of them are settled."""
    late = np.arange(games.mask.shape[1]) >= games.world.n_ctx // 2
    return Target(belief(games).values, games.mask & late, "numbers")


def belief_probe(model: Hookable, games: Episodes, site: str = "resid_post") -> Probe:
    return train_probe(model, games, late_belief, site=site, l2=len(games))


def from_tokens_alone(
    fitted: Episodes, target: Target, games: Episodes
) -> Float[np.ndarray, "game pos"]:
    """Ridge regression on which token stood at which position, so far."""
    known: Bool[np.ndarray, " row"] = target.mask.ravel()
    y = target.values.ravel()[known].astype(float)
    weights = lsqr(_so_far(fitted)[known], y - y.mean(), damp=_TOKEN_DAMPING)[0]
    return (_so_far(games) @ weights).reshape(games.mask.shape) + y.mean()


def _so_far(games: Episodes) -> sparse.csr_array:
    n_games, n_pos = games.tokens.shape
    n_tokens = len(games.world.vocab)
    now, then = np.tril_indices(n_pos)
    rows = n_pos * np.arange(n_games)[:, None] + now
    columns = n_tokens * then + games.tokens[:, then]
    shape = n_games * n_pos, games.world.n_ctx * n_tokens
    return sparse.csr_array((np.ones(rows.size), (rows.ravel(), columns.ravel())), shape)
