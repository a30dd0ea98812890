"""Holding named units still, such as the genes of an agent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mwi.choices import only_match
from mwi.hooks.access import sites
from mwi.hooks.access.sites import Hookable
from mwi.hooks.core import edits


@contextmanager
def knock_out(
    agent: Hookable, species: str | Sequence[str], *, site: str = "state", to: ArrayLike = 0.0
) -> Iterator[None]:
    """Inside a `with` block, hold some of an agent's genes at a fixed value, or stop reactions.

    Args:
        agent: An agent, as `load_agent` returns it.
        species: A species or a reaction of `agent.reservoir`, or several. Each is given by its id,
            such as `"y4"`, by its name, such as `"Bmal1 mRNA"`, or by words that only one name has.
        site: At `"state"`, the network computes its rates as if the species were at that value. At
            `"rates"`, the network is left alone and the decoder is given that value as their rate.
        to: The value: one number, or one for each of `species`. A reaction's is always 0.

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
    system = getattr(agent, "reservoir", None)
    reactions, shown = getattr(system, "reactions", {}), sites.unit_names(agent)
    known = {unit: shown.get(unit, unit) for unit in units}
    given = [species] if isinstance(species, str) else list(species)
    names = [only_match(name, known, reactions) for name in given]
    values, is_unit = edits.finite(to, "to"), torch.tensor([name in known for name in names]).bool()
    if values.shape not in ((), (len(names),)):
        raise ValueError(f"to has shape {[*values.shape]}, for {len(names)} species")
    if (values := values.expand(len(names)))[~is_unit].any():
        raise ValueError("a reaction can only be stopped; leave out to=")
    chosen, values = [units.index(name) for name in names if name in known], values[is_unit]
    stopped = [name for name in names if name not in known]

    def hold(acts: Float[Tensor, "game pos d"]) -> Float[Tensor, "game pos d"]:
        held = acts.clone()
        held[..., chosen] = values.to(acts)
        return held

    with (
        edits.changed(agent, {point: hold}, None),
        system.without(stopped) if system and stopped else nullcontext(),
    ):
        yield
