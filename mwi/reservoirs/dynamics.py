"""What can stand inside a policy: equations, a Python function, or a small network as a control."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor, nn

from mwi.cleanup import undoing
from mwi.reservoirs.calibration import calibrate
from mwi.reservoirs.equations.compiled import Compiled
from mwi.reservoirs.equations.program import Program
from mwi.reservoirs.scales import Scales

State = Float[Tensor, "*batch species"]

MAX_SPECIES = 1000


class Reservoir(nn.Module):
    """A rate function: `reservoir(x, t=0.0)` is dx/dt, for a batch of states `x[..., species]`."""

    def __init__(
        self, name: str, species: Sequence[str], initial: ArrayLike, scales: Scales | None
    ) -> None:
        super().__init__()
        if not 0 < len(species) <= MAX_SPECIES:
            raise ValueError(f"{len(species):,} species; a reservoir has 1 to {MAX_SPECIES:,}")
        self.name, self.species, self._scales = name, list(species), scales
        self.species_names, self.reactions = list(species), dict[str, str]()
        self.initial = torch.tensor(np.asarray(initial, dtype=float))
        if self.initial.shape != (len(species),) or not self.initial.isfinite().all():
            raise ValueError(f"the initial state must be {len(species)} finite numbers")
        if scales and len(scales.mean) != len(species):
            raise ValueError(f"there are scales for {len(scales.mean)} of {len(species)} species")

    def forward(self, x: State, t: float | Float[Tensor, "*#batch"] = 0.0) -> State:
        x = x if isinstance(x, Tensor) else torch.tensor(np.asarray(x, dtype=float))
        if x.shape[-1:] != (len(self.species),):
            raise ValueError(
                f"{self.name} has {len(self.species)} species, and the state has shape {[*x.shape]}"
            )
        return self._rates(x if x.is_floating_point() else x.float(), t)

    @property
    def scales(self) -> Scales | None:
        """The range of each species. Unless given, it is found by simulation, on first use."""
        if self._scales is None:
            self._scales = calibrate(self._simulator(), self.initial.numpy())
        return self._scales

    def plain(self) -> dict[str, Any]:
        """What an agent stores of it."""
        return {
            "name": self.name,
            "species": self.species,
            "initial": self.initial.tolist(),
            "scales": self.scales and self.scales.plain(),
        }

    def extra_repr(self) -> str:
        return f"{self.name}: {', '.join(self.species[:12])}{', ...' * (len(self.species) > 12)}"

    def _rates(self, x: State, t: float | Tensor) -> State:
        raise NotImplementedError

    def _simulator(self) -> Callable[[np.ndarray, float], np.ndarray]:
        """The rates of `[species, batch]` states, in float64."""
        return lambda x, t: self(torch.tensor(x.T), t).detach().numpy().T


class Equations(Reservoir):
    def __init__(
        self,
        name: str,
        species: Sequence[str],
        initial: ArrayLike,
        program: Program,
        scales: Scales | None = None,
    ) -> None:
        super().__init__(name, species, initial, scales)
        if len(program.outputs) != len(species):
            raise ValueError(f"there are {len(program.outputs)} rates for {len(species)} species")
        self.program, self._compiled = program, Compiled(program)
        self._gated: Program | None = None
        self._stopped: frozenset[str] = frozenset()

    def annotate(self, names: Sequence[str], reactions: Mapping[str, str], gated: Program) -> None:
        """`gated` has the same rates, of a state with a 1 appended for each reaction that runs."""
        if (len(names), len(gated.outputs) - len(reactions)) != (len(self.species),) * 2:
            raise ValueError("the names or the reactions do not fit the species")
        self.species_names, self.reactions, self._gated = [*names], {**reactions}, gated

    def annotations(self) -> dict[str, Any]:
        if self._gated is None:
            return {}
        gated = self._gated.plain()
        return {"species_names": self.species_names, "reactions": self.reactions, "gated": gated}

    @contextmanager
    def without(self, reactions: Iterable[str]) -> Iterator[None]:
        """Inside the block, these reactions' fluxes are zero."""
        with undoing(partial(setattr, self, "_stopped", self._stopped)):
            self._stopped |= {*reactions}
            yield

    def plain(self) -> dict[str, Any]:
        return {**super().plain(), "program": self.program.plain(), **self.annotations()}

    def _rates(self, x: State, t: float | Tensor) -> State:
        if self._stopped and self._gated:
            gates = x.new_tensor([name not in self._stopped for name in self.reactions])
            state = torch.cat([x, gates.expand(*x.shape[:-1], -1)], -1)
            return _interpreted(self._gated, state, t)[..., : x.shape[-1]]
        if torch.is_inference_mode_enabled() and x.is_cpu and isinstance(t, float):
            # An agent at play: torch would spend its time between these tiny operations.
            batch = x.reshape(-1, x.shape[-1]).T.to(torch.promote_types(x.dtype, torch.float32))
            rates = self._compiled.forward(batch.contiguous().numpy(), t)
            return torch.from_numpy(rates).T.reshape(x.shape).to(x.dtype)
        return _interpreted(self.program, x, t)

    def _simulator(self) -> Callable[[np.ndarray, float], np.ndarray]:
        return self._compiled.forward


def _interpreted(program: Program, x: State, t: float | Tensor) -> State:
    values: list[Tensor] = []
    for kind, *operands in program.steps:
        if kind == "state":
            value = x[..., operands[0]]
        elif kind in ("constant", "time"):
            value = torch.as_tensor(operands[0] if operands else t, dtype=x.dtype).to(x)
        elif kind == "where":
            test, chosen, otherwise = (values[index] for index in operands)
            value = torch.where(test != 0, chosen, otherwise)
        else:
            given = (_guarded(values[index]) for index in operands)
            value = getattr(torch, kind)(*given).to(x.dtype)
        values.append(value)
    # The zeros give a constant rate its batch shape, and a gradient of 0 in place of none.
    zeros = torch.where(x.new_zeros((), dtype=torch.bool), x[..., 0], 0)
    return torch.stack([values[index] + zeros for index in program.outputs], -1)


class _FiniteGradient(torch.autograd.Function):
    """Keeps the NaN of an unused piecewise branch, or of a root at 0, out of the gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.nan_to_num(0.0, 0.0, 0.0)


def _guarded(value: Tensor) -> Tensor:
    return _FiniteGradient.apply(value) if value.requires_grad else value


class Function(Reservoir):
    """`function(x)` or `function(x, t)`, in torch. Of a module it keeps a frozen copy."""

    def __init__(
        self,
        name: str,
        species: Sequence[str],
        initial: ArrayLike,
        function: Callable[..., Tensor],
        scales: Scales | None = None,
    ) -> None:
        super().__init__(name, species, initial, scales)
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).requires_grad_(False).eval()
        self.function, self._timed = function, _takes_time(function)
        try:
            x = self.initial.float().repeat(len(species) + 1, 1).requires_grad_()
            with torch.enable_grad():
                rates = self(x)
        except (IndexError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{name} failed on a tensor [batch, {len(species)}]; write it in torch, and take a "
                f"species as x[..., i]: {error}"
            ) from error
        if not rates.requires_grad:
            raise ValueError(f"{name} has no gradient in x; write it in torch")

    def train(self, mode: bool = True) -> Function:
        return super().train(False)

    def plain(self) -> dict[str, Any]:
        """Code cannot be stored. Its rates at three states tell whether it is given again."""
        assert self.scales is not None
        z = torch.arange(3.0 * len(self.species)).view(3, -1).cos()
        sample = self.scales.read(self(self.scales.place(z)))
        return {**super().plain(), "sample": sample.tolist()}

    def _rates(self, x: State, t: float | Tensor) -> State:
        weight = next(self.parameters(), x)
        given = _guarded(x).to(weight.dtype)
        rates = self.function(given, t) if self._timed else self.function(given)
        if not isinstance(rates, Tensor) or rates.shape != x.shape:
            found = [*rates.shape] if isinstance(rates, Tensor) else f"a {type(rates).__name__}"
            raise ValueError(
                f"{self.name} must return a tensor of its state's shape, {[*x.shape]}, not {found}"
            )
        return rates.to(x.dtype)


def _takes_time(function: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # a built-in, such as torch.tanh
        return False
    second = list(parameters.values())[1:2]
    return any(
        p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        and (p.default is p.empty or p.name in ("t", "time"))
        for p in second
    )


class Network(Reservoir):
    """A control: SiLU layers of the `hidden` widths, or with none the identity. No scales."""

    def __init__(self, name: str, width: int, hidden: Sequence[int], *, trained: bool) -> None:
        super().__init__(name, [f"unit{i}" for i in range(width)], np.zeros(width), None)
        self.hidden, self.trained = list(hidden), trained
        self.layers = nn.Sequential()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            for n_in, n_out in (
                zip([width, *hidden], [*hidden, width], strict=True) if hidden else ()
            ):
                self.layers.extend([nn.Linear(n_in, n_out), nn.SiLU()])
        del self.layers[-1:]
        self.requires_grad_(trained)

    @property
    def scales(self) -> None:
        return None

    def plain(self) -> dict[str, Any]:
        return {**super().plain(), "hidden": self.hidden, "trained": self.trained}

    def _rates(self, x: State, t: float | Tensor) -> State:
        return self.layers(x.to(next(self.parameters(), x).dtype)).to(x.dtype)
