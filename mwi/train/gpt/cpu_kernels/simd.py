"""Floats in SIMD registers, eight or a multiple of eight, as a numba type.

numba vectorises simple loops but will not keep a tile of sums in registers, as a product needs.
LLVM lowers these operations to AVX or AVX-512 on x86, and to NEON on Arm.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 8
HAS_AVX512 = "+avx512f" in codegen.get_host_cpu_features()


class _LanesType(types.Type):
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(name=f"Lanes{count}")


_LANES = _LanesType(WIDTH)
Lanes = Any  # for annotations: the type exists in compiled code only


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, _floats(lanes.count))


def _floats(count: int) -> Any:
    return ir.VectorType(ir.FloatType(), count)


def _pointer(context: Any, builder: Any, signature: Any, args: Any, count: int) -> Any:
    kind = signature.args[0]
    index = [args[1], args[2], context.get_constant(types.intp, 0)][: kind.ndim]
    array = context.make_array(kind)(context, builder, args[0])
    first = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(first, _floats(count).as_pointer())


def _repeat(builder: Any, vector: Any, count: int) -> Any:
    picks = [i % vector.type.count for i in range(count)]
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), count)(picks))


def _loader(n_read: int, count: int) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, signature, args, n_read)
        return _repeat(builder, builder.load(pointer, align=4), count)

    return emit


@intrinsic
def load(_: Any, array: Any, i: Any, j: Any) -> Any:
    """`array[i, j]` of float32, unchecked: eight adjacent values, or one value in every lane."""
    return _LANES(array, types.intp, types.intp), _loader(WIDTH if array.ndim == 3 else 1, WIDTH)


@intrinsic
def load_repeated(_: Any, array: Any, i: Any, j: Any, like: Any) -> Any:
    """What `load` gives, repeated until it has as many lanes as `like`."""
    emit = _loader(WIDTH if array.ndim == 3 else 1, like.count)
    return like(array, types.intp, types.intp, like), emit


@intrinsic
def load_run(_: Any, array: Any, i: Any, j: Any, like: Any) -> Any:
    """As many adjacent values as `like` has lanes, from `array[i, j]` on."""
    return like(array, types.intp, types.intp, like), _loader(like.count, like.count)


@intrinsic
def store(_: Any, array: Any, i: Any, j: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _pointer(context, builder, signature, args, value.count), align=4)

    return types.void(array, types.intp, types.intp, value), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, n_vectors: Any) -> Any:
    """Zero in `n_vectors` times eight lanes. The number must be a constant."""
    count = n_vectors.literal_value * WIDTH
    return _LanesType(count)(n_vectors), lambda *_: _floats(count)(None)


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """The same number in eight lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        one = builder.insert_element(_floats(1)(None), args[0], ir.IntType(32)(0))
        return _repeat(builder, one, WIDTH)

    return _LANES(types.float32), emit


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

        return a(a, a), emit

    @overload(operation)
    def _(a: Any, b: Any) -> Any:
        def implementation(a: Any, b: Any) -> Any:
            return apply(a, b)

        return implementation if isinstance(a, _LanesType) and a == b else None


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
