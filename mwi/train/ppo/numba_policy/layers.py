"""A policy's layers with their gradients written out, for the CPU.

At these sizes torch spends its time between operations, not in them. Each layer here shares its
memory with the torch module that it mirrors. Batches are `[feature, batch]`, so that loops run
along the batch however narrow the system is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Float32
from torch import nn

from mwi.jit import njit
from mwi.reservoirs.dynamics import Reservoir
from mwi.reservoirs.scales import INFINITE_RATE, Scales

Batch = Float32[np.ndarray, "feature batch"]
Vector = Float32[np.ndarray, " feature"]
Matrix = Float32[np.ndarray, "out in"]

f32 = np.float32
# Sums may be reordered, but NaN and infinity keep their meaning.
kernel = njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})


class Layer(Protocol):
    def forward(self, x: Batch, /) -> Batch: ...

    def backward(self, gradient: Batch, /) -> Batch:
        """Of the latest `forward`. Sets its own gradients, and may overwrite its argument."""


class Chain:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = list(layers)

    def forward(self, x: Batch) -> Batch:
        for layer in self.layers:
            x = layer.forward(x)
        return x

    def backward(self, gradient: Batch) -> Batch:
        for layer in reversed(self.layers):
            gradient = layer.backward(gradient)
        return gradient


def shared(parameter: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Its values and its gradient. That of a frozen one goes nowhere."""
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return parameter.detach().numpy(), gradient.numpy()


class Torch:
    """A user's function, through autograd."""

    def __init__(self, reservoir: Reservoir) -> None:
        self._reservoir = reservoir

    def forward(self, x: Batch) -> Batch:
        self._x = torch.tensor(x.T, requires_grad=True)
        with torch.enable_grad():
            self._rates = self._reservoir(self._x)
        return self._rates.detach().numpy().T.copy()

    def backward(self, gradient: Batch) -> Batch:
        (found,) = torch.autograd.grad(self._rates, self._x, torch.from_numpy(gradient.T))
        return found.numpy().T.copy()


class Linear:
    """The `first` layer reads the observations, whose gradient nothing needs: it returns none."""

    def __init__(self, module: Any, *, first: bool = False) -> None:
        (self._w, self._dw), (self._b, self._db) = shared(module.weight), shared(module.bias)
        self._first = first

    def forward(self, x: Batch) -> Batch:
        self._x = x
        return _add_bias(np.dot(self._w, x), self._b)

    def backward(self, gradient: Batch) -> Batch:
        np.dot(gradient, self._x.T, out=self._dw)
        _row_sums(gradient, self._db)
        return gradient[:0] if self._first else np.dot(self._w.T, gradient)


@kernel
def _add_bias(y: Batch, bias: Vector) -> Batch:
    for j in range(len(y)):
        b = bias[j]
        for i in range(y.shape[1]):
            y[j, i] += b
    return y


@kernel
def _row_sums(x: Batch, out: Vector) -> None:
    for j in range(len(x)):
        total = f32(0)
        for i in range(x.shape[1]):
            total += x[j, i]
        out[j] = total


class TwoToOne:
    """Two linear layers that end in one number. Their product is a vector, and so is cheap."""

    def __init__(self, first: Any, second: Any) -> None:
        (self._w, self._dw), (self._b, self._db) = shared(first.weight), shared(first.bias)
        (self._v, self._dv), (self._c, self._dc) = shared(second.weight), shared(second.bias)

    def forward(self, x: Batch) -> Batch:
        self._x, self._product = x, self._v @ self._w
        return self._product @ x + (self._v @ self._b + self._c)

    def backward(self, gradient: Batch) -> Batch:
        weighted, total = gradient @ self._x.T, gradient.sum()
        self._dc[:], self._db[:] = total, total * self._v
        self._dv[:] = weighted @ self._w.T + total * self._b
        self._dw[:] = _outer(self._v[0], weighted[0])
        return _outer(self._product[0], gradient[0])


@kernel
def _outer(a: Vector, b: Vector) -> Matrix:
    out = np.empty((len(a), len(b)), dtype=f32)
    for j in range(len(a)):
        for i in range(len(b)):
            out[j, i] = a[j] * b[i]
    return out


class SiLU:
    def __init__(self, _: nn.SiLU) -> None:
        self._slope = np.empty((0, 0), dtype=f32)

    def forward(self, x: Batch) -> Batch:
        if self._slope.shape != x.shape:
            self._slope = np.empty_like(x)
        _silu(x.reshape(-1), self._slope.reshape(-1))
        return x

    def backward(self, gradient: Batch) -> Batch:
        gradient *= self._slope
        return gradient


@kernel
def _silu(x: Vector, slope: Vector) -> None:
    """In place. exp(-x) is a series in x / 32, squared five times: libm's does not vectorise."""
    for i in range(len(x)):
        t = min(max(x[i], f32(-24)), f32(24)) * f32(-1 / 32)
        e = f32(1 / 720) + t * (f32(1 / 5040) + t * f32(1 / 40320))
        e = f32(1 / 2) + t * (f32(1 / 6) + t * (f32(1 / 24) + t * (f32(1 / 120) + t * e)))
        e = f32(1) + t * (f32(1) + t * e)
        for _ in range(5):
            e *= e
        gate = f32(1) / (f32(1) + e)
        x[i] *= gate
        slope[i] = gate + x[i] * (f32(1) - gate)


class Norm:
    def __init__(self, module: nn.BatchNorm1d) -> None:
        (self._w, self._dw), (self._b, self._db) = shared(module.weight), shared(module.bias)
        self._running = [module.get_buffer(f"running_{name}").numpy() for name in ("mean", "var")]
        self._constants, self.training = (module.momentum, module.eps), False

    def forward(self, x: Batch) -> Batch:
        y, self._unit, self._factor = _normalise(
            x, self._w, self._b, *self._running, *self._constants, self.training
        )
        return y

    def backward(self, gradient: Batch) -> Batch:
        saved = self._unit, self._factor, self._dw, self._db
        return _normalise_backward(gradient, *saved, self.training)


@kernel
def _normalise(
    x: Batch,
    gain: Vector,
    shift: Vector,
    running_mean: Vector,
    running_var: Vector,
    momentum: float,
    eps: float,
    training: bool,
) -> tuple[Batch, Batch, Vector]:
    n = x.shape[1]
    y, unit, factor = np.empty_like(x), np.empty_like(x), np.empty_like(gain)
    for j in range(len(x)):
        mean, var = np.float64(running_mean[j]), np.float64(running_var[j])
        if training:
            mean = var = np.float64(0)
            for i in range(n):
                mean += x[j, i]
            mean /= n
            for i in range(n):
                var += (x[j, i] - mean) ** 2
            running_mean[j] += momentum * (mean - running_mean[j])
            running_var[j] += momentum * (min(var / (n - 1), 1e38) - running_var[j])
            var /= n
        centre, scale, w, b = f32(mean), f32(1 / np.sqrt(var + eps)), gain[j], shift[j]
        factor[j] = w * scale
        for i in range(n):
            unit[j, i] = (x[j, i] - centre) * scale
            y[j, i] = unit[j, i] * w + b
    return y, unit, factor


@kernel
def _normalise_backward(
    dy: Batch, unit: Batch, factor: Vector, dw: Vector, db: Vector, training: bool
) -> Batch:
    n = dy.shape[1]
    for j in range(len(dy)):
        along = total = f32(0)
        for i in range(n):
            along += dy[j, i] * unit[j, i]
            total += dy[j, i]
        dw[j], db[j] = along, total
        along, total, scale = along / f32(n), total / f32(n), factor[j]
        if not training:  # running statistics do not depend on the batch
            along = total = f32(0)
        for i in range(n):
            dy[j, i] = scale * (dy[j, i] - total - unit[j, i] * along)
    return dy


class Place:
    """`Scales.place`."""

    def __init__(self, scales: Scales) -> None:
        self._table, self._pools = scales.table().astype(f32), scales.pools

    def forward(self, z: Batch) -> Batch:
        self._x = x = _clamped(z, self._table)
        self._factors = [total / x[start:stop].sum(0) for start, stop, total in self._pools]
        for (start, stop, _), factor in zip(self._pools, self._factors, strict=True):
            x[start:stop] *= factor
        return x

    def backward(self, gradient: Batch) -> Batch:
        for (start, stop, total), factor in zip(self._pools, self._factors, strict=True):
            pool = gradient[start:stop]
            pool[:] = factor * (pool - (pool * self._x[start:stop]).sum(0) / total)
        return gradient * self._table[1, :, None]


@kernel
def _clamped(z: Batch, table: Matrix) -> Batch:
    x = np.empty_like(z)
    for j in range(len(z)):
        mean, deviation, low, high = table[:4, j]
        for i in range(z.shape[1]):
            x[j, i] = min(max(mean + deviation * z[j, i], low), high)
    return x


class Read:
    """`Scales.read`."""

    def __init__(self, scales: Scales) -> None:
        self._table = scales.table().astype(f32)

    def forward(self, rates: Batch) -> Batch:
        y, self._slope = _read(rates, self._table)
        return y

    def backward(self, gradient: Batch) -> Batch:
        return gradient * self._slope


@kernel
def _read(rates: Batch, table: Matrix) -> tuple[Batch, Batch]:
    y, slope = np.empty_like(rates), np.empty_like(rates)
    for j in range(len(rates)):
        mean, deviation = table[4:, j]
        for i in range(rates.shape[1]):
            rate, finite = rates[j, i], abs(rates[j, i]) < np.inf
            instead = f32(INFINITE_RATE * ((rate > 0) - (rate < 0)))
            y[j, i] = ((rate if finite else instead) - mean) / deviation
            slope[j, i] = f32(finite) / deviation
    return y, slope
