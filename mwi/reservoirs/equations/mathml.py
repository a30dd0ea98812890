"""libsbml's expression trees, walked into a program. No text is ever evaluated."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import libsbml

from mwi.reservoirs.equations.program import UNARY, Builder

Tree = Any  # libsbml.ASTNode

_MAX_NODES = 1_000_000
_KINDS = {
    value: name.removeprefix("AST_").removeprefix("FUNCTION_").lower()
    for name, value in vars(libsbml).items()
    if name.startswith("AST_") and isinstance(value, int)
}
_CONSTANTS = {
    "constant_e": math.e,
    "constant_pi": math.pi,
    "constant_true": 1.0,
    "constant_false": 0.0,
    "name_avogadro": 6.02214179e23,  # the value that SBML Level 3 fixes
}
_DERIVED = {
    "abs": "piecewise(-a, a < 0, a)",
    "ceiling": "-floor(-a)",
    "sec": "1 / cos(a)",
    "csc": "1 / sin(a)",
    "cot": "1 / tan(a)",
    "sinh": "(exp(a) - exp(-a)) / 2",
    "cosh": "(exp(a) + exp(-a)) / 2",
    "sech": "1 / cosh(a)",
    "csch": "1 / sinh(a)",
    "coth": "1 / tanh(a)",
    "arcsec": "acos(1 / a)",
    "arccsc": "asin(1 / a)",
    "arccot": "atan(1 / a)",
    "arcsinh": "piecewise(-ln(sqrt(a^2 + 1) - a), a < 0, ln(sqrt(a^2 + 1) + a))",
    "arccosh": "ln(a + sqrt(a^2 - 1))",
    "arctanh": "ln((1 + a) / (1 - a)) / 2",
    "arcsech": "arccosh(1 / a)",
    "arccsch": "arcsinh(1 / a)",
    "arccoth": "arctanh(1 / a)",
    "logical_not": "1 - (a != 0)",
    "logical_implies": "!a || b",
    "log": "ln(b) / ln(a)",
    "root": "b^(1 / a)",
    "quotient": "piecewise(ceiling(a / b), a / b < 0, floor(a / b))",
    "rem": "a - b * quotient(a, b)",
}
_DIRECT = {
    **{name: name for name in UNARY if name != "log"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan")},
    "ln": "log",
    "divide": "divide",
    "power": "pow",
}


def parse(formula: str) -> Tree:
    return libsbml.parseL3Formula(formula)


class Translator:
    """`functions` maps an id to its arguments and body, which is inlined at every call."""

    def __init__(self, build: Builder, functions: Mapping[str, tuple[Sequence[str], Tree]]) -> None:
        self.build, self._functions, self._nodes = build, functions, 0
        self.without_formula: set[str] = set()
        """The functions that were called and only say NaN, as COPASI writes `rateOf`."""

    def __call__(self, tree: Tree, lookup: Callable[[str], int], time: int) -> int:
        # libsbml holds a long sum as a deep tree, so its first terms are reached without recursion.
        spine = []
        while _KINDS.get(tree.getType()) in ("plus", "minus", "times") and tree.getNumChildren():
            spine.append(tree)
            tree = tree.getChild(0)
        value = self._node(tree, lookup, time, [])
        for node in reversed(spine):
            value = self._node(node, lookup, time, [value])
        return value

    def _node(self, tree: Tree, lookup: Callable[[str], int], time: int, values: list[int]) -> int:
        """`values` are those of its first children, if they are known."""
        self._nodes += 1
        if self._nodes > _MAX_NODES:
            raise ValueError(f"the equations expand to more than {_MAX_NODES:,} terms")
        kind = _KINDS.get(tree.getType(), "unknown")
        if tree.isNumber():
            return self.build.constant(tree.getValue())
        if kind in _CONSTANTS:
            return self.build.constant(_CONSTANTS[kind])
        if kind in ("name", "name_time"):
            return lookup(tree.getName()) if kind == "name" else time
        rest = range(len(values), tree.getNumChildren())
        values += [self(tree.getChild(i), lookup, time) for i in rest]
        if not tree.hasCorrectNumberArguments():
            raise ValueError(f"{kind} cannot take {len(values)} arguments")
        if kind == "function":
            if tree.getName() not in self._functions:
                raise ValueError(f"the function {tree.getName()!r} is not defined")
            names, body = self._functions[tree.getName()]
            if body.isNaN():
                self.without_formula.add(tree.getName())
            if len(names) != len(values):
                raise ValueError(
                    f"{tree.getName()} takes {len(names)} arguments, not {len(values)}"
                )
        elif kind in _DERIVED:
            if len(values) == 1 and kind in ("log", "root"):
                values.insert(0, self.build.constant(10 if kind == "log" else 2))
            names, body = "ab", parse(_DERIVED[kind])
        else:
            return self._apply(kind, values)
        given = dict(zip(names, values, strict=False))
        return self(body, lambda name: given[name] if name in given else lookup(name), time)

    def _apply(self, kind: str, values: list[int]) -> int:
        build, zero, one = self.build, self.build.constant(0), self.build.constant(1)

        def fold(operation: str, terms: Sequence[int], start: int) -> int:
            return reduce(lambda a, b: build(operation, a, b), terms, start)

        if kind in _DIRECT:
            return build(_DIRECT[kind], *values)
        if kind in ("plus", "times"):
            return fold("add", values, zero) if kind == "plus" else fold("multiply", values, one)
        if kind == "minus":
            return build("subtract", *[zero, *values][-2:])
        if kind in ("min", "max"):
            best = values[0]
            for value in values[1:]:
                lower, upper = (value, best) if kind == "min" else (best, value)
                best = build("where", build("less", lower, upper), value, best)
            return best
        if kind == "piecewise":
            result = values.pop() if len(values) % 2 else build.constant(math.nan)
            while values:  # from the last piece back, so that the first true one wins
                result = build("where", values.pop(), values.pop(), result)
            return result
        if kind.startswith("relational_"):
            held = [self._compare(kind.removeprefix("relational_"), *p) for p in pairwise(values)]
            return fold("multiply", held, one)
        if kind in ("logical_and", "logical_or", "logical_xor"):
            truths = [build("not_equal", value, zero) for value in values]
            if kind == "logical_and":
                return fold("multiply", truths, one)
            if kind == "logical_xor":
                return fold("not_equal", truths, zero)
            return build("less", zero, fold("add", truths, zero))
        if kind == "factorial" and (n := build.number(values[0])) is not None:
            return build.constant(math.gamma(n + 1) if 0 <= n <= 170 else math.nan)
        raise ValueError(f"{kind}{' of a variable' * (kind == 'factorial')} is not supported")

    def _compare(self, relation: str, a: int, b: int) -> int:
        if relation in ("eq", "neq"):
            differ = self.build("not_equal", a, b)
            if relation == "neq":
                return differ
            return self.build("subtract", self.build.constant(1), differ)
        pair = (a, b) if relation in ("lt", "leq") else (b, a)
        return self.build("less" if relation in ("lt", "gt") else "less_equal", *pair)
