"""Eight floats in one SIMD register, as a numba type.

numba vectorises simple loops but will not keep a tile of sums in registers, which attention needs.
LLVM lowers these operations to AVX on x86 and to pairs of NEON instructions on Arm.
"""

from __future__ import annotations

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


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    index = [args[1], args[2], context.get_constant(types.intp, 0)]
    first = cgutils.get_item_pointer(context, builder, signature.args[0], array, index)
    return builder.bitcast(first, _VECTOR.as_pointer())


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """`array[i, j]`, of a float32 array whose third axis is eight adjacent values. Unchecked."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4, typ=_VECTOR)

    return _LANES(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, types.intp, _LANES), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same number in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), args[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _LANES(types.float32), emit


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    """The larger in each lane. A NaN in `a` stays, so that a diverged run shows in its loss."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), args[1], args[0])

    return _LANES(_LANES, _LANES), emit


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
