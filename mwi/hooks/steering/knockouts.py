"""Holding named units still, such as the genes of an agent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mwi.choices import require_one_of
from mwi.hooks.core import edits, sites
from mwi.hooks.core.sites import Hookable


@contextmanager
def knock_out(
    agent: Hookable, species: str | Sequence[str], *, site: str = "state", to: ArrayLike = 0.0
) -> Iterator[None]:
    """Inside a `with` block, hold some of an agent's species, such as genes, at a fixed value.

    Args:
        agent: An agent, as `load_agent` returns it.
        species: One name from `agent.reservoir.species`, or several.
        site: At `"state"`, the network computes its rates as if the species were at that value. At
            `"rates"`, the network is left alone and the decoder is given that value as their rate.
        to: The value: one number, or one for each of `species`.

    Examples:
        >>> agent = mwi.load_agent("weimann2004", "CartPole-v1")
        >>> with mwi.knock_out(agent, "y3"):
        ...     mwi.activations(agent, np.zeros(4), site="state")[..., 2].item()
        0.0

    Guide: [hooks on agents](agents.md#hooks).
    """
    point = sites.locate(agent, site, None)
    if not (units := sites.units(agent, point)):
        raise ValueError(f"{point.name} has no named units; mwi.steer and mwi.ablate need none")
    names = [species] if isinstance(species, str) else list(species)
    for name in names:
        require_one_of(name, units, "species")
    chosen = torch.tensor([units.index(name) for name in names], dtype=torch.long)
    values = edits.finite(to, "to")
    if values.shape not in ((), (len(names),)):
        raise ValueError(f"to has shape {[*values.shape]}, for {len(names)} species")

    def hold(acts: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
        held = acts.clone()
        held[..., chosen] = values.to(acts)
        return held

    with edits.changed(agent, {point: hold}, None):
        yield
