"""Eight floats in one SIMD register, as a numba type.

numba vectorises simple loops but will not keep a tile of sums in registers, as a product needs.
LLVM lowers these operations to AVX on x86 and to pairs of NEON instructions on Arm.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 8
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES = _LanesType()
Lanes = Any  # for annotations: the type exists in compiled code only


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, _VECTOR)


def _pointer(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    index = [args[1], args[2], context.get_constant(types.intp, 0)][: kind.ndim]
    array = context.make_array(kind)(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, kind, array, index)


def _repeat(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """`array[i, j]` of float32, unchecked: eight adjacent values, or one value in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, signature, args)
        if array.ndim == 2:
            return _repeat(builder, builder.load(pointer))
        return builder.load(builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return _LANES(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _pointer(context, builder, signature, args)
        builder.store(args[3], builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    return types.void(array, types.intp, types.intp, _LANES), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same number in every lane."""
    return _LANES(types.float32), lambda context, builder, _, args: _repeat(builder, args[0])


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger in each lane. A NaN in `a` stays, so that a diverged run shows in its loss."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), args[1], args[0])

    return _LANES(_LANES, _LANES), emit


@intrinsic
def across(_: Any, a: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = [builder.extract_element(args[0], ir.IntType(32)(i)) for i in range(WIDTH)]
        return functools.reduce(builder.fadd, lanes)

    return types.float32(_LANES), emit


def _define(operation: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(*args, flags=["contract"])  # allows a fused FMA

        return _LANES(_LANES, _LANES), emit

    @overload(operation)
    def _(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if a == b == _LANES else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
