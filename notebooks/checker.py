"""`check(kernel)` tries an exercise's kernel on several cases. Its name says which exercise."""

from typing import NamedTuple

import numpy as np
from numba.core.errors import NumbaError

import numbaconv as nc
from numbaconv import reference

THREADS = 64  # in a block of one dimension
TILE = 16  # a square block has TILE x TILE threads
MOST_TAPS = 7  # along each axis of a filter


class Case(NamedTuple):
    """The kernel gets the inputs, and then an array to fill with what is expected."""

    inputs: tuple
    expected: np.ndarray
    grid: tuple  # blocks and threads
    budget: dict  # the most that the trace's totals may be
    start: float = np.nan  # what the result holds at first


class Verdict(NamedTuple):
    passed: bool
    message: str
    trace: object = None  # of the last case that ran to its end

    def __repr__(self):
        return f"{'Passed' if self.passed else 'Not yet'}: {self.message}"


def check(kernel):
    tracer, random = nc.trace(kernel), np.random.default_rng(0)
    if kernel.__name__ not in EXERCISES:
        raise ValueError(f"{kernel.__name__} is none of the exercises: {', '.join(EXERCISES)}")
    cases = list(EXERCISES[kernel.__name__](lambda *shape: random.standard_normal(shape, "f4")))
    for case in cases:
        result = np.full(case.expected.shape, case.start, np.float32)
        shapes = " and ".join(str(each.shape) for each in case.inputs)
        try:
            trace = tracer[case.grid](*case.inputs, result)
        except (RuntimeError, NumbaError) as error:
            return Verdict(False, f"with {shapes}: {error}")
        if complaint := next(complaints(case, result, trace), None):
            return Verdict(False, f"with {shapes}: {complaint}", trace)
    return Verdict(True, f"right and within budget, in {len(cases)} cases", trace)


def complaints(case, result, trace):
    is_wrong = ~np.isclose(result, case.expected, rtol=1e-4, atol=1e-4)
    if is_wrong.any():
        first = tuple(np.argwhere(is_wrong)[0].tolist())
        yield (
            f"{is_wrong.sum()} of {result.size} results are wrong. That at {list(first)} is "
            f"{result[first]:.4g}, and should be {case.expected[first]:.4g}"
        )
    if trace.stray_float64:
        yield ". ".join(trace.notes)
    for count, most in ({"bank_conflicts": 0} | case.budget).items():
        if (spent := getattr(trace.total, count)) > most:
            yield f"right, but {spent:,} {count.replace('_', ' ')} are over the budget of {most:,}"


def blocks_for(length, threads=THREADS):
    return -(-length // threads)


def in_a_line(length):
    return blocks_for(length), THREADS


def in_tiles(shape):
    """The grid's x goes along the columns."""
    return (blocks_for(shape[1], TILE), blocks_for(shape[0], TILE)), (TILE, TILE)


def sectors_of(shape):
    """To move an array once, in rows of TILE values: two sectors each, or three if askew."""
    return shape[0] * blocks_for(shape[1], TILE) * 3


def relu(normal):
    for length in 5, 64, 201:
        x = normal(length)
        yield Case((x,), np.maximum(x, 0), in_a_line(length), {"global_reads": length})


def add_bias(normal):
    for shape in (48, 48), (35, 40), (3, 21):
        x, bias = normal(*shape), normal(shape[1])
        yield Case((x, bias), x + bias, in_tiles(shape), {"sectors": 3 * sectors_of(shape)})


def convolve(normal):
    for length, taps in (10, 3), (64, 5), (150, 7), (2, 5):
        x, weight = normal(length), normal(taps)
        expected = reference.conv1d(x, weight, padding="same")
        yield Case((x, weight), expected, in_a_line(length), {"global_reads": 2 * taps * length})


def average_pool(normal):
    for shape in (8, 8), (37, 70):
        x = normal(*shape)
        expected = reference.avg_pool2d(x, 2)
        yield Case((x,), expected, in_tiles(expected.shape), {"global_reads": x.size})


def reverse_blocks(normal):
    for length in 64, 150:
        x = normal(length)
        expected = np.concatenate([x[at : at + THREADS][::-1] for at in range(0, length, THREADS)])
        yield Case((x,), expected, in_a_line(length), {"global_reads": length})


def convolve_shared(normal):
    for case in convolve(normal):
        most = case.grid[0] * (THREADS + 2 * MOST_TAPS)
        yield case._replace(budget={"global_reads": most})


def transpose(normal):
    for shape in (64, 64), (37, 70):
        x = normal(*shape)
        grid = (blocks_for(shape[1], 32), blocks_for(shape[0], 32)), (32, 32)
        yield Case((x,), x.T, grid, {"sectors": sectors_of(shape) + sectors_of(shape[::-1])})


def filter_image(normal):
    for shape, taps in ((16, 16), (3, 3)), ((21, 37), (3, 5)), ((33, 9), (7, 1)):
        x, weight = normal(*shape), normal(*taps)
        (across, down), _ = grid = in_tiles(shape)
        most = across * down * ((TILE + taps[0] - 1) * (TILE + taps[1] - 1) + weight.size)
        expected = reference.conv2d(x, weight, padding="same")
        # A warp holds two rows of the tile, so it is hard to keep them off each other's banks.
        yield Case((x, weight), expected, grid, {"global_reads": most, "bank_conflicts": np.inf})


def block_sums(normal):
    for length in 128, 150, 1:
        x = normal(length)
        expected = np.add.reduceat(x, range(0, length, THREADS))
        yield Case((x,), expected, in_a_line(length), {"global_reads": length, "atomics": 0})


def input_gradient(normal):
    for length, taps in (10, 3), (150, 4), (65, 7):
        weight, dy = normal(taps), normal(length - taps + 1)
        expected = reference.conv1d_backward(dy, np.zeros(length), weight).input
        budget = {"global_reads": 2 * taps * length, "global_writes": length, "atomics": 0}
        yield Case((dy, weight), expected, in_a_line(length), budget, start=0)


def weight_gradient(normal):
    for outputs, taps in (64, 3), (150, 4), (301, 7):
        x, dy = normal(outputs + taps - 1), normal(outputs)
        expected = reference.conv1d_backward(dy, x, np.zeros(taps)).weight
        warps = blocks_for(outputs) * THREADS // 32
        budget = {"global_reads": (taps + 1) * outputs, "atomics": taps * warps}
        yield Case((x, dy), expected, in_a_line(outputs), budget, start=0)


def matrix_product(normal):
    for m, k, n in (32, 32, 32), (21, 40, 35), (3, 5, 17):
        a, b = normal(m, k), normal(k, n)
        (across, down), _ = grid = in_tiles((m, n))
        yield Case((a, b), a @ b, grid, {"global_reads": across * a.size + down * b.size})


EXERCISES = {
    cases.__name__: cases
    for cases in (
        *(relu, add_bias, convolve, average_pool, reverse_blocks, convolve_shared, transpose),
        *(filter_image, block_sums, input_gradient, weight_gradient, matrix_product),
    )
}
