"""The tied GPT's attention, activation and normalisation, forward and backward, for the CPU.

Channel `c` belongs to head `c % 8`, so eight adjacent floats are one value for each head and all
heads attend at once, one to a SIMD lane. `ops.py` says in plain torch what each kernel computes.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float32
from numba import njit

from mwi.train.lanes import WIDTH, Lanes, load, maximum, splat, store
from mwi.train.symmetry import FOURIER, ORDER

Matrix = Float32[np.ndarray, "row column lane"]
Rows = Float32[np.ndarray, "token d"]

_INVERSE = np.ascontiguousarray(FOURIER.T)
_TILE = 4
_LOWER_OUT, _LOWER_A, _UPPER_A = range(3)


@njit(cache=True)
def _product(a: Matrix, b: Matrix, out: Matrix, triangle: int) -> None:
    """`out = a @ b` in each lane, in 4x2 tiles, skipping what the causal mask makes void."""
    for j in range(0, out.shape[1], 2):
        for i in range(j - j % _TILE if triangle == _LOWER_OUT else 0, out.shape[0], _TILE):
            start = i if triangle == _UPPER_A else 0
            stop = i + _TILE if triangle == _LOWER_A else a.shape[1]
            s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = splat(0)
            for k in range(start, stop):
                a0, a1 = load(a, i, k), load(a, i + 1, k)
                a2, a3 = load(a, i + 2, k), load(a, i + 3, k)
                b0, b1 = load(b, k, j), load(b, k, j + 1)
                s0, s1, s2, s3 = s0 + a0 * b0, s1 + a1 * b0, s2 + a2 * b0, s3 + a3 * b0
                t0, t1, t2, t3 = t0 + a0 * b1, t1 + a1 * b1, t2 + a2 * b1, t3 + a3 * b1
            for row, (left, right) in enumerate(((s0, t0), (s1, t1), (s2, t2), (s3, t3))):
                store(out, i + row, j, left)
                store(out, i + row, j + 1, right)


@njit(cache=True)
def _exp(x: Lanes) -> Lanes:
    """exp of x <= 0, as the 64th power of a series. The floor keeps slow denormals away."""
    x = maximum(x, splat(-24)) * splat(1 / 64)
    y = splat(1)
    for n in range(6, 0, -1):
        y = splat(1) + y * (x * splat(1 / n))
    for _ in range(6):
        y = y * y
    return y


@njit(cache=True)
def _t(matrix: Matrix) -> Matrix:
    return matrix.transpose(1, 0, 2)


@njit(cache=True)
def _scratch(n: int, rows: int, columns: int) -> Float32[np.ndarray, "n row column lane"]:
    """Zeroed matrices on cache-line bounds, their rows spaced so as not to share cache sets."""
    size = n * rows * (columns + 2) * WIDTH
    flat = np.zeros(size + 16, dtype=np.float32)
    start = -np.int64(flat.ctypes.data) % 64 // 4
    return flat[start : start + size].reshape(n, rows, columns + 2, WIDTH)[:, :, :columns]


@njit(cache=True)
def _copy(stream: Matrix, matrix: Matrix, part: int, into_matrix: bool) -> None:
    """Move q, k or v between a matrix and a stream, which holds its parts within each component."""
    width, stride = matrix.shape[1] // ORDER, stream.shape[1] // ORDER
    for pos in range(len(stream)):
        for component in range(ORDER):
            for c in range(width):
                here, there = component * width + c, component * stride + part * width + c
                if into_matrix:
                    store(matrix, pos, here, load(stream, pos, there))
                else:
                    store(stream, pos, there, load(matrix, pos, here))


def padded(n_pos: int) -> int:
    return -(-n_pos // _TILE) * _TILE


@njit(cache=True, nogil=True)
def attend(
    qkv: Float32[np.ndarray, "game pos 3*d_head head"],
    z: Float32[np.ndarray, "game pos d_head head"],
    patterns: Float32[np.ndarray, "game padded padded head"],
) -> None:
    n_rows, d_head = patterns.shape[1], z.shape[2]
    work, scale = _scratch(4, n_rows, d_head), splat(d_head**-0.5)
    q, k, v, out = work[0], work[1], work[2], work[3]
    for game in range(len(qkv)):
        p = patterns[game]
        for part in range(3):
            _copy(qkv[game], work[part], part, True)
        _product(q, _t(k), p, _LOWER_OUT)
        for i in range(n_rows):
            top, total = load(p, i, 0), splat(0)
            for j in range(i + 1):
                top = maximum(load(p, i, j), top)
            for j in range(i + 1):
                weight = _exp((load(p, i, j) - top) * scale)
                store(p, i, j, weight)
                total += weight
            share = splat(1) / total
            for j in range(i - i % _TILE + _TILE):
                store(p, i, j, load(p, i, j) * share if j <= i else splat(0))
        _product(p, v, out, _LOWER_A)
        _copy(z[game], out, 0, False)


@njit(cache=True, nogil=True)
def attend_backward(
    qkv: Float32[np.ndarray, "game pos 3*d_head head"],
    patterns: Float32[np.ndarray, "game padded padded head"],
    d_z: Float32[np.ndarray, "game pos d_head head"],
    d_qkv: Float32[np.ndarray, "game pos 3*d_head head"],
) -> None:
    n_rows, d_head = patterns.shape[1], d_z.shape[2]
    work, scale = _scratch(5, n_rows, d_head), splat(d_head**-0.5)
    q, k, v, d_out, out = work[0], work[1], work[2], work[3], work[4]
    d_scores = _scratch(1, n_rows, n_rows)[0]
    for game in range(len(qkv)):
        p = patterns[game]
        for part in range(3):
            _copy(qkv[game], work[part], part, True)
        _copy(d_z[game], d_out, 0, True)
        _product(d_out, _t(v), d_scores, _LOWER_OUT)
        for i in range(n_rows):
            mean = splat(0)
            for j in range(i + 1):
                mean += load(p, i, j) * load(d_scores, i, j)
            for j in range(i - i % _TILE + _TILE):
                store(d_scores, i, j, load(p, i, j) * (load(d_scores, i, j) - mean) * scale)
        _product(d_scores, k, out, _LOWER_A)
        _copy(d_qkv[game], out, 0, False)
        _product(_t(d_scores), q, out, _UPPER_A)
        _copy(d_qkv[game], out, 1, False)
        _product(_t(p), d_out, out, _UPPER_A)
        _copy(d_qkv[game], out, 2, False)


@njit(cache=True, inline="always")
def _component(basis: Float32[np.ndarray, "8 8"], row: int, x: Matrix, i: int, c: int) -> Lanes:
    """One row of `basis` times the eight components of channel `c` of `x[i]`."""
    total, width = splat(0), x.shape[1] // ORDER
    for column in range(ORDER):
        if basis[row, column] != 0:  # known when compiling
            total += splat(basis[row, column]) * load(x, i, column * width + c)
    return total


@njit(cache=True, nogil=True)
def activate(x: Matrix, bias: Matrix, rectified: Matrix, out: Matrix) -> None:
    width = x.shape[1] // ORDER
    squared = np.empty((1, ORDER, WIDTH), dtype=np.float32)
    for i in range(len(x)):
        for c in range(width):
            for g in range(ORDER):
                value = maximum(_component(_INVERSE, g, x, i, c) + load(bias, 0, c), splat(0))
                store(rectified, i, g * width + c, value)
                store(squared, 0, g, value * value)
            for g in range(ORDER):
                store(out, i, g * width + c, _component(FOURIER, g, squared, 0, 0))


@njit(cache=True, nogil=True)
def activate_backward(rectified: Matrix, d_out: Matrix, d_x: Matrix, d_bias: Matrix) -> None:
    width = d_out.shape[1] // ORDER
    d_plain = np.empty((1, ORDER, WIDTH), dtype=np.float32)
    for i in range(len(d_out)):
        for c in range(width):
            total = load(d_bias, 0, c)
            for g in range(ORDER):
                slope = splat(2) * load(rectified, i, g * width + c)
                value = slope * _component(_INVERSE, g, d_out, i, c)
                store(d_plain, 0, g, value)
                total += value
            store(d_bias, 0, c, total)
            for g in range(ORDER):
                store(d_x, i, g * width + c, _component(FOURIER, g, d_plain, 0, 0))


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def normalise(x: Rows, eps: float, out: Rows, scales: Float32[np.ndarray, " token"]) -> None:
    for i in range(len(x)):
        total = np.float32(0)
        for j in range(x.shape[1]):
            total += x[i, j] * x[i, j]
        scales[i] = scale = np.float32(1 / np.sqrt(total / x.shape[1] + eps))
        for j in range(x.shape[1]):
            out[i, j] = x[i, j] * scale


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def normalise_backward(
    out: Rows, scales: Float32[np.ndarray, " token"], d_out: Rows, d_x: Rows
) -> None:
    for i in range(len(out)):
        total = np.float32(0)
        for j in range(out.shape[1]):
            total += out[i, j] * d_out[i, j]
        along, scale = total / np.float32(out.shape[1]), scales[i]
        for j in range(out.shape[1]):
            d_x[i, j] = (d_out[i, j] - out[i, j] * along) * scale
