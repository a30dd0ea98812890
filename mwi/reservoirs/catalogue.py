"""A reservoir from whatever names one: a name, a file, a function, or what an agent stored."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from mwi.reservoirs import networks
from mwi.reservoirs.calibration import around, goes_negative
from mwi.reservoirs.dynamics import Equations, Function, Network, Reservoir
from mwi.reservoirs.equations.program import Program
from mwi.reservoirs.scales import Scales

Source: TypeAlias = str | os.PathLike[str] | Callable[..., Tensor]


def reservoir(
    source: Source,
    *,
    species: Sequence[str] | None = None,
    initial: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    deviation: ArrayLike | None = None,
    signed: bool = False,
    ignore_events: bool = False,
) -> Reservoir:
    """Make a reservoir: the fixed rate equations of a dynamical system, such as a gene network.

    An agent uses one as its middle layer. It is a torch module, and `grn(x, t=0.0)` gives dx/dt for
    any batch of states `[..., species]`, with gradients.

    Args:
        source: A built-in name (`mwi list` prints them), the path of an SBML file, or a torch
            function `f(x)` or `f(x, t)`.
        species: For a function, the name of each entry of the state.
        initial: For a function, a state to simulate from. Give this, `species` or both.
        mean: The level of each species around which an agent works. By default it is found by
            simulating the system.
        deviation: How far an agent moves each species from that level. It goes with `mean`.
        signed: Allow every species below 0. Otherwise that is allowed only for one that starts
            there, has its mean there, or is driven there by its rate.
        ignore_events: Leave out an SBML file's events, which are otherwise refused.

    Returns:
        The module, which also has `species`, `species_names`, `reactions`, `initial` and `scales`.

    Examples:
        >>> grn = mwi.reservoir("lorenz")
        >>> grn(torch.ones(5, 3)).shape
        torch.Size([5, 3])

    Guide: [reservoirs](reservoirs.md).
    """
    if not callable(source) and (species is not None or initial is not None):
        raise ValueError("species= and initial= go with a function; a model has its own")
    if (mean is None) != (deviation is None) or (signed and mean is None):
        raise ValueError("give mean= and deviation= together, and signed= only with them")
    if isinstance(source, Reservoir) and mean is None:
        return source
    if callable(source):
        found: Reservoir = _function(source, species, mean if initial is None else initial)
    else:
        found = (isinstance(source, str) and networks.built_in(source)) or _file(
            source, ignore_events
        )
    if not (finite := found(found.initial[None])[0].isfinite()).all():
        first = found.species[int(finite.byte().argmin())]
        raise ValueError(
            f"in {found.name}, the rate of {first} is NaN or infinite at the initial state; look "
            "for a division by zero, or start from another state"
        )
    if mean is not None:
        given = [np.asarray(values, dtype=float) for values in (mean, deviation)]
        if any(values.shape != found.initial.shape for values in given):
            raise ValueError(f"mean and deviation need a number for each of {found.species}")
        rates, (middle, spread) = found._simulator(), given
        below = signed | (found.initial.numpy() < 0) | goes_negative(rates, middle, spread)
        found._scales = around(rates, middle, spread, below)
    return found


def _file(source: str | os.PathLike[str], ignore_events: bool) -> Reservoir:
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(
            f"no reservoir {str(source)!r}: give an SBML file, or one of "
            f"{', '.join(networks.PAPER)}, identity-WIDTH, random-WIDTH or clamp-NAME"
        )
    from mwi.reservoirs.equations import sbml

    return sbml.read(path, ignore_events=ignore_events)


def _function(
    function: Callable[..., Tensor], species: Sequence[str] | None, initial: ArrayLike | None
) -> Function:
    species = getattr(function, "species", None) if species is None else species
    if species is None:
        if initial is None:
            raise ValueError("say how wide the function's state is, with species= or initial=")
        species = [f"x{index}" for index in range(np.size(initial))]
    if isinstance(species, str) or len(set(species)) != len(species):
        raise ValueError(f"species is {species!r}; it must be a list of distinct names")
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return Function(name, species, np.ones(len(species)) if initial is None else initial, function)


def restore(plain: dict[str, Any], function: Callable[..., Tensor] | None = None) -> Reservoir:
    """The inverse of `Reservoir.plain`. A Python function has to be given again."""
    name, species, initial = plain["name"], plain["species"], plain["initial"]
    if "hidden" in plain:
        return Network(name, len(species), plain["hidden"], trained=plain["trained"])
    scales = Scales(**plain["scales"])
    if "program" in plain:
        system = Equations(name, species, initial, Program.from_plain(plain["program"]), scales)
        if "gated" not in plain and name in networks.GENE_NETWORKS:  # it was stored without names
            built_in = networks.built_in(name)
            plain = built_in.plain() if built_in and built_in.program == system.program else plain
        networks.annotate(system, plain)
        return system
    if function is None:
        raise LookupError(f"its reservoir is the Python function {name}; pass it as function=")
    found = Function(name, species, initial, function, scales)
    if not np.allclose(found.plain()["sample"], plain["sample"], rtol=1e-3, atol=1e-3):
        raise LookupError(f"this function's rates are not those of {name}, which it was trained on")
    return found
