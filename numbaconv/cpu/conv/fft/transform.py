"""A complex FFT for lengths that are powers of two, on vectors of float64.

The forward transform decimates in frequency and the inverse in time. A spectrum then lies in a
scrambled order, which a convolution never needs to undo.

    for span in N, N / 4, N / 16, ...:          # a stage. An odd power starts with radix 2.
        for each run of `span` values, and j in range(span / 4):
            butterfly(run[j], run[j + span / 4], ...), then multiply by the twiddle factors

Once a run is one vector long, its values share a register. So squares of runs are transposed, and
the last stages work across vectors too. Stages go depth first, which keeps short runs in the cache.

A *signal* is a flat array: its real parts, and from its middle on its imaginary parts.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, compiled, inlined
from numbaconv.cpu.runtime.launch import table

LANES = simd.lanes(8)
CHUNK = 1024  # values that stay in the first-level cache
SKEW = 72  # between the two halves of a signal, so that they fall in different sets of the cache
TRANSPOSITION = 1  # in place of a radix

Complex = tuple[simd.Vector, simd.Vector]


class Stage(NamedTuple):
    radix: int
    span: int
    first_twiddle: int


class Transform(NamedTuple):
    length: int
    signal_size: int
    stages: Sequence[Stage]
    twiddles: Flat  # for each stage: [vector, factor, real or imaginary, lane]


def signal_size(length: int) -> int:
    return 2 * (length + SKEW)


@lru_cache(maxsize=4)
def transform_of(length: int) -> Transform:
    stages: list[Stage] = []
    factors: list[np.ndarray] = []
    for whole, shortest, spread in (length, LANES, 1), (LANES, 1, LANES):
        span = whole
        while span > shortest:
            radix = 4 if (span // shortest).bit_length() % 2 else 2
            places = np.arange(span // radix).repeat(spread).reshape(-1, 1, LANES)
            roots = np.exp(-2j * np.pi / span * (places * np.arange(1, radix)[:, None]))
            stages.append(Stage(radix, span * spread, sum(map(len, factors))))
            factors.append(np.stack([roots.real, roots.imag], axis=2).ravel())
            span //= radix
        if spread == 1:
            stages.append(Stage(TRANSPOSITION, LANES * LANES, 0))
    twiddles = arrays.empty((sum(map(len, factors)),), Format(np.dtype(np.float64)))
    return Transform(
        length, signal_size(length), table(stages), np.concatenate(factors, out=twiddles)
    )


@inlined
def load(signal: Flat, index: int) -> Complex:
    return simd.load(signal, signal, index, LANES), simd.load(
        signal, signal, len(signal) // 2 + index, LANES
    )


@inlined
def store(value: Complex, signal: Flat, index: int) -> None:
    simd.store(value[0], signal, index, LANES)
    simd.store(value[1], signal, len(signal) // 2 + index, LANES)


@inlined
def plus(a: Complex, b: Complex) -> Complex:
    return a[0] + b[0], a[1] + b[1]


@inlined
def minus(a: Complex, b: Complex) -> Complex:
    return a[0] - b[0], a[1] - b[1]


@inlined
def times(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@inlined
def times_conjugate(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] + a[1] * b[1], a[1] * b[0] - a[0] * b[1]


@inlined
def twiddle(twiddles: Flat, number: int) -> Complex:
    return load(twiddles[2 * LANES * number :][: 2 * LANES], 0)


@inlined
def butterfly(a: Complex, b: Complex, c: Complex, d: Complex) -> tuple[Complex, ...]:
    """The transform of four values. Its inverse has the second and fourth results exchanged."""
    even, odd, near, far = plus(a, c), plus(b, d), minus(a, c), minus(b, d)
    second, fourth = (near[0] + far[1], near[1] - far[0]), (near[0] - far[1], near[1] + far[0])
    return plus(even, odd), second, minus(even, odd), fourth


@compiled
def run_stage(
    stage: Stage,
    twiddles: Flat,
    source: Flat,
    target: Flat,
    start: int,
    stop: int,
    is_inverse: bool,
) -> None:
    simd.keep_small()
    factors, gap = twiddles[stage.first_twiddle :], stage.span // stage.radix
    for run in range(start, stop, stage.span):
        if stage.radix == TRANSPOSITION:
            for corner in (run, run + len(source) // 2):
                square = simd.load_square(source, source, corner, LANES, LANES, LANES)
                simd.store_square(simd.transpose(square), target, corner, LANES, LANES, LANES)
        elif stage.radix == 2:
            for number in range(gap // LANES):
                j, factor = run + number * LANES, twiddle(factors, number)
                a, b = load(source, j), load(source, j + gap)
                b = times_conjugate(b, factor) if is_inverse else b
                store(plus(a, b), target, j)
                store(minus(a, b) if is_inverse else times(minus(a, b), factor), target, j + gap)
        else:
            for number in range(gap // LANES):
                j = run + number * LANES
                u, v, w = (
                    twiddle(factors, 3 * number),
                    twiddle(factors, 3 * number + 1),
                    twiddle(factors, 3 * number + 2),
                )
                a, b = load(source, j), load(source, j + gap)
                c, d = load(source, j + 2 * gap), load(source, j + 3 * gap)
                if is_inverse:
                    a, d, c, b = butterfly(
                        a, times_conjugate(b, u), times_conjugate(c, v), times_conjugate(d, w)
                    )
                else:
                    a, b, c, d = butterfly(a, b, c, d)
                    b, c, d = times(b, u), times(c, v), times(d, w)
                store(a, target, j)
                store(b, target, j + gap)
                store(c, target, j + 2 * gap)
                store(d, target, j + 3 * gap)


@compiled
def forward(transform: Transform, signal: Flat, spectrum: Flat) -> None:
    """The two may be one array."""
    simd.keep_small()
    chunk, stages = min(CHUNK, transform.length), transform.stages
    for start in range(0, transform.length, chunk):
        for number in range(len(stages)):
            stage, source = stages[number], spectrum if number else signal
            if start % stage.span == 0:
                stop = start + max(stage.span, chunk)
                run_stage(stage, transform.twiddles, source, spectrum, start, stop, np.bool_(False))


@compiled
def inverse(transform: Transform, signal: Flat) -> None:
    """In place. The result is `length` times too large."""
    simd.keep_small()
    chunk, stages = min(CHUNK, transform.length), transform.stages
    for stop in range(chunk, transform.length + 1, chunk):
        for number in range(len(stages) - 1, -1, -1):
            if stop % stages[number].span == 0:
                start = stop - max(stages[number].span, chunk)
                run_stage(
                    stages[number], transform.twiddles, signal, signal, start, stop, np.bool_(True)
                )


@compiled
def correlate_spectra(transform: Transform, a: Flat, b: Flat, sums: Flat, is_first: bool) -> None:
    """Add `a * conjugate(b)` to the sums, or start them with it."""
    simd.keep_small()
    for index in range(0, transform.length, LANES):
        product = times_conjugate(load(a, index), load(b, index))
        store(product if is_first else plus(load(sums, index), product), sums, index)


@compiled(inline="always")  # a call could not return an array
def signal_at(transform: Transform, signals: Flat, number: int) -> Flat:
    return signals[number * transform.signal_size :][: transform.signal_size]
