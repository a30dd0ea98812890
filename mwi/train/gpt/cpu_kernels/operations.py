"""The tied GPT's operations on one game, forward and backward, compiled for the CPU.

`tied.py` says in plain torch what they compute. Channel `c` belongs to head `c % 8`, so eight
adjacent floats are one value for each head, and all heads attend at once, one to a SIMD lane.
Nothing here checks a bound: rows come in fours and each component's channels in sixteens.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float32
from numpy.lib.stride_tricks import as_strided

from mwi.jit import njit
from mwi.models.config import EPS
from mwi.models.symmetry import FOURIER, ORDER
from mwi.train.gpt.cpu_kernels.simd import (
    HAS_AVX512,
    WIDTH,
    Lanes,
    across,
    load,
    load_repeated,
    load_run,
    maximum,
    splat,
    store,
    zeros,
)

Stream = Float32[np.ndarray, "pos d"]
Vectors = Float32[np.ndarray, "row column lane"]
Weights = tuple[Float32[np.ndarray, "layer 4 m n"], Float32[np.ndarray, "layer 2*m 2*n"]]

ROWS, COLUMNS = 4, 2 * WIDTH
_FULL, _LOWER_OUT, _LOWER_A, _UPPER_A = range(4)
_INVERSE = np.ascontiguousarray(FOURIER.T)

kernel = njit(nogil=True, error_model="numpy")


@kernel
def _vectors(x: Stream) -> Vectors:
    return as_strided(x, (len(x), x.shape[1] // WIDTH, WIDTH), (x.strides[0], 4 * WIDTH, 4))


@kernel
def _t(x: Vectors) -> Vectors:
    return x.transpose(1, 0, 2)


@kernel
def _copy_transposed(x: Stream) -> Vectors:
    """`_t` with adjacent columns, which a product's right side needs."""
    source = _vectors(x)
    out = _vectors(np.empty((source.shape[1], len(x) * WIDTH), np.float32))
    for i in range(len(source)):
        for j in range(source.shape[1]):
            store(out, j, i, load(source, i, j))
    return out


@kernel
def _tiles(
    a: Stream | Vectors, b: Vectors, out: Vectors, shape: int, add: bool, zero: Lanes, step: int
) -> None:
    """A tile is four rows of `step` vectors, and `zero` is as wide."""
    for i in range(0, len(out), ROWS):
        start = i if shape == _UPPER_A else 0
        stop = i + ROWS if shape == _LOWER_A else len(b)
        for j in range(0, i + ROWS if shape == _LOWER_OUT else out.shape[1], step):
            s0 = s1 = s2 = s3 = zero
            for k in range(start, stop):
                run = load_run(b, k, j, zero)
                s0 += load_repeated(a, i, k, zero) * run
                s1 += load_repeated(a, i + 1, k, zero) * run
                s2 += load_repeated(a, i + 2, k, zero) * run
                s3 += load_repeated(a, i + 3, k, zero) * run
            for row, s in ((i, s0), (i + 1, s1), (i + 2, s2), (i + 3, s3)):
                store(out, row, j, s + load_run(out, row, j, zero) if add else s)


@kernel
def _product(a: Stream | Vectors, b: Vectors, out: Vectors, shape: int, add: bool) -> None:
    """`a @ b` in each lane, a tile at a time, skipping what the causal mask makes void.

    A tile's sums fill eight registers. Its width does not change the order of any sum.
    """
    if HAS_AVX512 and out.shape[1] % 4 == 0:
        _tiles(a, b, out, shape, add, zeros(4), 4)
    else:
        _tiles(a, b, out, shape, add, zeros(2), 2)


@kernel
def _block(x: Stream, block: int) -> Stream:
    """The columns of one of the four sign components, or of one of the plane's two rows."""
    m = x.shape[1] // ORDER
    start = block if block < 4 else 2 * block - 4
    return x[:, start * m : (start + (1 if block < 4 else 2)) * m]


@kernel
def _matrix(weights: Weights, layer: int, block: int) -> Vectors:
    return _vectors(weights[0][layer, block] if block < 4 else weights[1][layer])


@kernel
def linear(x: Stream, weights: Weights, layer: int, out: Stream, add: bool) -> None:
    for block in range(6):
        matrix = _matrix(weights, layer, block)
        _product(_block(x, block), matrix, _vectors(_block(out, block)), _FULL, add)


@kernel
def add_weight_gradient(x: Stream, d_out: Stream, d_weights: Weights, layer: int) -> None:
    for block in range(6):
        matrix = _matrix(d_weights, layer, block)
        _product(_block(x, block).T, _vectors(_block(d_out, block)), matrix, _FULL, True)


@kernel
def _exp(x: Lanes) -> Lanes:
    """exp of x <= 0, as the 64th power of a series. The floor keeps slow denormals away."""
    x = maximum(x, splat(-24)) * splat(1 / 64)
    y = splat(1)
    for n in range(6, 0, -1):
        y = splat(1) + y * (x * splat(1 / n))
    for _ in range(6):
        y = y * y
    return y


@kernel
def attend(q: Stream, k: Stream, v: Stream, pattern: Stream, z: Stream) -> None:
    p, scale = _vectors(pattern), splat((q.shape[1] / WIDTH) ** -0.5)
    _product(_vectors(q), _copy_transposed(k), p, _LOWER_OUT, False)
    for i in range(len(p)):
        top, total = load(p, i, 0), splat(0)
        for j in range(i + 1):
            top = maximum(load(p, i, j), top)
        for j in range(i + 1):
            weight = _exp((load(p, i, j) - top) * scale)
            store(p, i, j, weight)
            total += weight
        share = splat(1) / total
        for j in range(i - i % ROWS + ROWS):
            store(p, i, j, load(p, i, j) * share if j <= i else splat(0))
    _product(p, _vectors(v), _vectors(z), _LOWER_A, False)


@kernel
def attend_backward(
    q: Stream,
    k: Stream,
    v: Stream,
    pattern: Stream,
    d_z: Stream,
    d_scores: Stream,
    d_qkv: Float32[np.ndarray, "3 pos d"],
) -> None:
    p, d_s, scale = _vectors(pattern), _vectors(d_scores), splat((q.shape[1] / WIDTH) ** -0.5)
    _product(_vectors(d_z), _copy_transposed(v), d_s, _LOWER_OUT, False)
    for i in range(len(p)):
        mean = splat(0)
        for j in range(i + 1):
            mean += load(p, i, j) * load(d_s, i, j)
        for j in range(i - i % ROWS + ROWS):
            store(d_s, i, j, load(p, i, j) * (load(d_s, i, j) - mean) * scale)
    _product(d_s, _vectors(k), _vectors(d_qkv[0]), _LOWER_A, False)
    _product(_t(d_s), _vectors(q), _vectors(d_qkv[1]), _UPPER_A, False)
    _product(_t(p), _vectors(d_z), _vectors(d_qkv[2]), _UPPER_A, False)


@kernel
def _mix(basis: Float32[np.ndarray, "8 8"], x: Vectors, i: int) -> None:
    """Multiply the eight components of each channel of row `i` by `basis`, in place."""
    m = x.shape[1] // ORDER
    for c in range(m):
        x0, x1 = load(x, i, c), load(x, i, m + c)
        x2, x3 = load(x, i, 2 * m + c), load(x, i, 3 * m + c)
        x4, x5 = load(x, i, 4 * m + c), load(x, i, 5 * m + c)
        x6, x7 = load(x, i, 6 * m + c), load(x, i, 7 * m + c)
        parts = x0, x1, x2, x3, x4, x5, x6, x7
        for row in range(ORDER):
            total = splat(0)
            for column in range(ORDER):
                total += load(basis, row, column) * parts[column]
            store(x, i, row * m + c, total)


@kernel
def activate(hidden: Stream, bias: Stream, out: Stream) -> None:
    """Leaves the rectified neurons in `hidden`, for the backward pass."""
    x, b, y = _vectors(hidden), _vectors(bias), _vectors(out)
    for i in range(len(x)):
        _mix(_INVERSE, x, i)
        for j in range(x.shape[1]):
            rectified = maximum(load(x, i, j) + load(b, 0, j), splat(0))
            store(x, i, j, rectified)
            store(y, i, j, rectified * rectified)
        _mix(FOURIER, y, i)


@kernel
def activate_backward(rectified: Stream, gradient: Stream, d_bias: Stream) -> None:
    """Turns `gradient` from that of the output into that of the input."""
    r, d, d_b = _vectors(rectified), _vectors(gradient), _vectors(d_bias)
    for i in range(len(d)):
        _mix(_INVERSE, d, i)
        for j in range(d.shape[1]):
            value = splat(2) * load(r, i, j) * load(d, i, j)
            store(d, i, j, value)
            store(d_b, 0, j, load(d_b, 0, j) + value)
        _mix(FOURIER, d, i)


@kernel
def _mean_product(a: Vectors, b: Vectors, i: int) -> float:
    total = splat(0)
    for j in range(a.shape[1]):
        total += load(a, i, j) * load(b, i, j)
    return across(total) / (a.shape[1] * WIDTH)


@kernel
def normalise(stream: Stream, scales: Float32[np.ndarray, " pos"], out: Stream) -> None:
    x, y = _vectors(stream), _vectors(out)
    for i in range(len(x)):
        scales[i] = 1 / np.sqrt(_mean_product(x, x, i) + EPS)
        scale = splat(scales[i])
        for j in range(x.shape[1]):
            store(y, i, j, load(x, i, j) * scale)


@kernel
def add_normalise_backward(
    out: Stream, scales: Float32[np.ndarray, " pos"], d_out: Stream, d_stream: Stream
) -> None:
    y, d_y, d_x = _vectors(out), _vectors(d_out), _vectors(d_stream)
    for i in range(len(y)):
        along, scale = splat(_mean_product(y, d_y, i)), splat(scales[i])
        for j in range(y.shape[1]):
            store(d_x, i, j, load(d_x, i, j) + (load(d_y, i, j) - load(y, i, j) * along) * scale)
