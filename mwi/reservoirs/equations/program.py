"""Rate equations as a list of arithmetic steps: data that can be stored, checked and compiled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

UNARY = ("exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "asin", "acos", "atan", "floor")
BINARY = ("add", "subtract", "multiply", "divide", "pow", "less", "less_equal", "not_equal")
OPERATIONS = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "where": 3}
"""How many operands each takes. numpy and torch both know them by these names."""

MAX_STEPS = 200_000
_MAX_UNROLLED_POWER = 64

Step: TypeAlias = tuple[Any, ...]
"""`("constant", number)`, `("state", index)`, `("time",)`, or an operation and earlier steps."""


@dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    """The step that is each species' rate."""

    def plain(self) -> dict[str, Any]:
        # Constants are text, since JSON has no infinity.
        steps = [[s[0], repr(s[1])] if s[0] == "constant" else list(s) for s in self.steps]
        return {"steps": steps, "outputs": list(self.outputs)}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Program:
        """Every index is checked here, as the compiled interpreter checks none."""

        def within(indices: Sequence[Any], size: int) -> bool:
            return all(type(index) is int and 0 <= index < size for index in indices)

        steps: list[Step] = []
        arity = {**OPERATIONS, "constant": 1, "state": 1, "time": 0}
        for kind, *operands in plain["steps"]:
            size = len(plain["outputs"]) if kind == "state" else len(steps)
            if arity.get(kind) != len(operands) or not (
                kind == "constant" or within(operands, size)
            ):
                raise ValueError(f"step {len(steps)} of the equations is malformed")
            steps.append((kind, float(operands[0])) if kind == "constant" else (kind, *operands))
        if not within(plain["outputs"], len(steps)):
            raise ValueError("an output of the equations is not one of their steps")
        return cls(tuple(steps), tuple(plain["outputs"]))


class Builder:
    """Collects steps, folding constants and sharing equal expressions. A value is an index."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._known: dict[Step, int] = {}

    def leaf(self, *step: Any) -> int:
        if step not in self._known:
            if len(self._steps) == MAX_STEPS:
                raise ValueError(f"the equations take more than {MAX_STEPS:,} operations")
            self._known[step] = len(self._steps)
            self._steps.append(step)
        return self._known[step]

    def constant(self, number: float) -> int:
        return self.leaf("constant", float(number))

    def number(self, value: int) -> float | None:
        kind, *operands = self._steps[value]
        return operands[0] if kind == "constant" else None

    def __call__(self, operation: str, *values: int) -> int:
        numbers = [self.number(value) for value in values]
        if None not in numbers:
            with np.errstate(all="ignore"):
                return self.constant(getattr(np, operation)(*numbers))
        if operation == "where" and numbers[0] is not None:
            return values[1] if numbers[0] else values[2]
        neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(operation, math.nan)
        if numbers[-1] == neutral:
            return values[0]
        if numbers[0] == neutral and operation in ("add", "multiply"):
            return values[1]
        if operation == "pow" and numbers[1] is not None:
            return self._power(*values, exponent=numbers[1])
        return self.leaf(operation, *values)

    def _power(self, base: int, power: int, *, exponent: float) -> int:
        """Hill exponents are mostly whole, and a product is many times faster than a power."""
        if exponent == 0.5:
            return self("sqrt", base)
        if not exponent.is_integer() or abs(exponent) > _MAX_UNROLLED_POWER:
            return self.leaf("pow", base, power)
        if exponent < 0:
            return self("divide", self.constant(1), self("pow", base, self.constant(-exponent)))
        if exponent == 0:
            return self.constant(1)
        half = self("pow", base, self.constant(exponent // 2))
        square = self("multiply", half, half)
        return self("multiply", square, base) if exponent % 2 else square

    def program(self, outputs: Sequence[int]) -> Program:
        """Only the steps that `outputs` need."""
        needed = set(outputs)
        for index in reversed(range(len(self._steps))):
            if index in needed and self._steps[index][0] in OPERATIONS:
                needed.update(self._steps[index][1:])
        place = {old: new for new, old in enumerate(sorted(needed))}
        steps = (self._steps[old] for old in place)
        return Program(
            tuple((s[0], *map(place.get, s[1:])) if s[0] in OPERATIONS else s for s in steps),
            tuple(place[output] for output in outputs),
        )
