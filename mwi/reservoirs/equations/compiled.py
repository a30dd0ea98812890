"""A program's values and gradients on the CPU, a whole batch at each step."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from mwi.jit import njit
from mwi.reservoirs.equations.program import OPERATIONS, Program

Batch = Float[np.ndarray, "species batch"]
Registers = Float[np.ndarray, "step batch"]

_KINDS = ("constant", "state", "time", *OPERATIONS)
(CONSTANT, STATE, TIME, EXP, LOG, SQRT, SIN, COS, TAN, TANH, ASIN, ACOS, ATAN, FLOOR) = range(14)
(ADD, SUBTRACT, MULTIPLY, DIVIDE, POW, LESS, LESS_EQUAL, NOT_EQUAL, WHERE) = range(14, len(_KINDS))

_kernel = njit(nogil=True, error_model="numpy")


class Compiled:
    """`backward` belongs to the latest `forward`. A term of a gradient that is not finite is 0."""

    def __init__(self, program: Program) -> None:
        self._code = np.zeros((len(program.steps), 4), dtype=np.int64)
        self._numbers = np.zeros(len(program.steps))
        for index, (kind, *operands) in enumerate(program.steps):
            self._code[index, 0] = _KINDS.index(kind)
            if kind == "constant":
                self._numbers[index] = operands[0]
            else:
                self._code[index, 1 : 1 + len(operands)] = operands
        self._outputs = np.array(program.outputs)

    def forward(self, x: Batch, t: float = 0.0) -> Batch:
        self._values, rates = _forward(self._code, self._numbers, self._outputs, x, t)
        return rates

    def backward(self, gradient: Batch) -> Batch:
        return _backward(self._code, self._outputs, self._values, gradient)


@_kernel
def _rare(kind: int, a: float, b: float) -> tuple[float, float]:
    """The value and the slope in `a` of the operations that no processor does a batch at a time."""
    if kind == POW:
        value = a**b
        return value, b * value / a
    if kind == EXP:
        return np.exp(a), np.exp(a)
    if kind == LOG:
        return np.log(a), 1 / a
    if kind == SIN:
        return np.sin(a), np.cos(a)
    if kind == COS:
        return np.cos(a), -np.sin(a)
    if kind == TAN:
        return np.tan(a), 1 + np.tan(a) ** 2
    if kind == TANH:
        return np.tanh(a), 1 - np.tanh(a) ** 2
    if kind == ASIN:
        return np.arcsin(a), 1 / np.sqrt(1 - a * a)
    if kind == ACOS:
        return np.arccos(a), -1 / np.sqrt(1 - a * a)
    if kind == ATAN:
        return np.arctan(a), 1 / (1 + a * a)
    if kind == FLOOR:
        return np.floor(a), 0.0
    holds = a < b if kind == LESS else a <= b if kind == LESS_EQUAL else a != b
    return 1.0 if holds else 0.0, 0.0


@_kernel
def _forward(
    code: Int[np.ndarray, "step 4"],
    numbers: Float[np.ndarray, " step"],
    outputs: Int[np.ndarray, " species"],
    x: Batch,
    t: float,
) -> tuple[Registers, Batch]:
    n = x.shape[1]
    v = np.empty((len(code), n), dtype=x.dtype)
    for step in range(len(code)):
        kind, a, b, c = code[step, 0], code[step, 1], code[step, 2], code[step, 3]
        if kind in (CONSTANT, TIME):
            v[step] = numbers[step] if kind == CONSTANT else t
        elif kind == STATE:
            for i in range(n):
                v[step, i] = x[a, i]
        elif kind == ADD:
            for i in range(n):
                v[step, i] = v[a, i] + v[b, i]
        elif kind == SUBTRACT:
            for i in range(n):
                v[step, i] = v[a, i] - v[b, i]
        elif kind == MULTIPLY:
            for i in range(n):
                v[step, i] = v[a, i] * v[b, i]
        elif kind == DIVIDE:
            for i in range(n):
                v[step, i] = v[a, i] / v[b, i]
        elif kind == SQRT:
            for i in range(n):
                v[step, i] = np.sqrt(v[a, i])
        elif kind == WHERE:
            for i in range(n):
                v[step, i] = v[b, i] if v[a, i] != 0 else v[c, i]
        else:
            for i in range(n):
                v[step, i] = _rare(kind, v[a, i], v[b, i])[0]
    rates = np.empty_like(x)
    for species, step in enumerate(outputs):
        for i in range(n):
            rates[species, i] = v[step, i]
    return v, rates


@njit(inline="always")
def _finite(term: float) -> float | np.float32:
    return term if abs(term) < np.inf else np.float32(0)


@_kernel
def _backward(
    code: Int[np.ndarray, "step 4"],
    outputs: Int[np.ndarray, " species"],
    v: Registers,
    gradient: Batch,
) -> Batch:
    n = v.shape[1]
    d, dx = np.zeros_like(v), np.zeros_like(gradient)
    for species, step in enumerate(outputs):
        for i in range(n):
            d[step, i] += gradient[species, i]
    for step in range(len(code) - 1, -1, -1):
        kind, a, b, c = code[step, 0], code[step, 1], code[step, 2], code[step, 3]
        if kind == STATE:
            for i in range(n):
                dx[a, i] += d[step, i]
        elif kind in (ADD, SUBTRACT):
            sign = np.float32(1 if kind == ADD else -1)
            for i in range(n):
                d[a, i] += d[step, i]
            for i in range(n):
                d[b, i] += sign * d[step, i]
        elif kind == MULTIPLY:
            for i in range(n):
                d[a, i] += _finite(d[step, i] * v[b, i])
            for i in range(n):
                d[b, i] += _finite(d[step, i] * v[a, i])
        elif kind == DIVIDE:
            for i in range(n):
                d[a, i] += _finite(d[step, i] / v[b, i])
            for i in range(n):
                d[b, i] -= _finite(d[step, i] * (v[step, i] / v[b, i]))
        elif kind == SQRT:
            for i in range(n):
                d[a, i] += _finite(d[step, i] / (v[step, i] + v[step, i]))
        elif kind == WHERE:
            for i in range(n):
                d[b if v[a, i] != 0 else c, i] += d[step, i]
        elif kind not in (CONSTANT, TIME):
            for i in range(n):
                d[a, i] += _finite(d[step, i] * _rare(kind, v[a, i], v[b, i])[1])
            if kind == POW and code[b, 0] != CONSTANT:
                for i in range(n):
                    d[b, i] += _finite(d[step, i] * v[step, i] * np.log(v[a, i]))
    return dx
