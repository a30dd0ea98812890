"""The range in which a system lives, from simulations. It may be stiff, and in any units."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float

from mwi.reservoirs.scales import CEILING, FLOOR, Scales

Rates = Callable[[Float[np.ndarray, "species batch"], float], Float[np.ndarray, "species batch"]]

_STARTS, _SAMPLES = 20, 200
_TIME_SCALES = 30
_MAX_SOLVER_STEPS = 600
_RUNAWAY = 1e9


def calibrate(rates: Rates, initial: Float[np.ndarray, " species"]) -> Scales:
    """The mean and deviation over the second half of simulations from seeded random starts.

    A steady state has no deviation, so it is at least a tenth of the mean, and a twentieth of the
    way travelled. A species that is never negative is clamped above 0. Rates get scales of their
    own, as their unit of time is arbitrary.
    """
    rng = np.random.default_rng(0)
    typical = np.median(np.abs(initial[initial != 0])) if initial.any() else 1.0
    spread = rng.uniform(-1, 1, (_STARTS, len(initial)))
    starts = np.where(initial == 0, typical * (spread + 1) / 2, initial * np.exp(spread))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the solver's, about runs that are then dropped
        span = _TIME_SCALES * _slowest(rates, starts[0])
        runs = [run for start in starts if (run := _simulate(rates, start, span)) is not None]
        if not runs:
            raise ValueError(
                "every simulation failed or ran away, so the range of the species is unknown; "
                "pass mean= and deviation="
            )
        whole = np.array(runs)
        late = whole[:, _SAMPLES // 2 :]
        mean = late.mean((0, 1))
        travelled = np.ptp(whole, axis=1).mean(0)
        deviation = np.max([late.std((0, 1)), 0.1 * np.abs(mean), 0.05 * travelled], axis=0)
        signed = (whole.min((0, 1)) < -0.01 * deviation) | (initial < 0)
        return around(rates, mean, np.where(deviation > 0, deviation, typical), signed)


def goes_negative(
    rates: Rates, mean: Float[np.ndarray, " species"], deviation: Float[np.ndarray, " species"]
) -> Bool[np.ndarray, " species"]:
    """A concentration stops falling at 0. A species near 0 that falls past it is not one."""
    z = np.random.default_rng(0).standard_normal((len(mean), 100))
    states = mean[:, None] + deviation[:, None] * z
    states[mean >= 0] = abs(states[mean >= 0])
    found = mean < 0
    for species in np.flatnonzero(~found & (mean < deviation)):
        at_zero = states.copy()
        at_zero[species] = 0
        found[species] = (rates(at_zero, 0.0)[species] < 0).any()
    return found


def around(
    rates: Rates,
    mean: Float[np.ndarray, " species"],
    deviation: Float[np.ndarray, " species"],
    signed: np.ndarray | bool,
) -> Scales:
    """Scales for a range that is known."""
    high = CEILING * np.maximum(deviation, 1)
    low = np.where(signed, -high, FLOOR * np.minimum(deviation, 1))
    z = np.random.default_rng(0).standard_normal((1000, len(mean)))
    states = np.ascontiguousarray((mean + deviation * z).clip(low, high).T)
    found = np.nan_to_num(rates(states, 0.0), posinf=0, neginf=0)
    below, middle, above = np.percentile(found, [16, 50, 84], axis=1)  # a pole would spoil a mean
    spread = np.where(above > below, (above - below) / 2, found.std(1))
    spread = np.where(spread > 1e-9 * np.abs(middle), spread, np.maximum(np.abs(middle), 1))
    return Scales(*map(tuple, (mean, deviation, low, high, middle, spread)))


def _slowest(rates: Rates, x: Float[np.ndarray, " species"]) -> float:
    """The longest time scale of the linearised system, leaving out conserved quantities."""
    nudges = 1e-6 * np.abs(x)
    ahead, behind = (rates(x[:, None] + sign * np.diag(nudges), 0.0) for sign in (1, -1))
    jacobian = np.nan_to_num((ahead - behind) / (2 * nudges), posinf=0, neginf=0)
    speeds = np.abs(np.linalg.eigvals(jacobian))
    moving = speeds[speeds > 1e-6 * speeds.max()]
    return 1 / moving.min() if len(moving) else 1.0


def _simulate(
    rates: Rates, start: Float[np.ndarray, " species"], span: float
) -> Float[np.ndarray, "sample species"] | None:
    """Evenly spaced states, as far as a fixed number of solver steps reaches."""
    from scipy.integrate import BDF

    times, states = [0.0], [start]
    try:
        solver = BDF(
            lambda t, x: rates(np.ascontiguousarray(x), t),
            0.0,
            start,
            span,
            rtol=1e-4,
            atol=1e-7 * np.abs(start),
            vectorized=True,
        )
        while solver.status == "running" and len(times) < _MAX_SOLVER_STEPS:
            solver.step()
            times.append(solver.t)
            states.append(solver.y)
    except ValueError:  # a rate was not finite
        return None
    if solver.status == "failed" or not np.abs(states).max() < _RUNAWAY * np.abs(start).max():
        return None
    even = np.linspace(0, times[-1], _SAMPLES)
    return np.transpose([np.interp(even, times, series) for series in np.transpose(states)])
