"""What a first course writes runs under `nc.trace`, and gives what a GPU would."""

import math

import numpy as np
import pytest
from scipy import special

import numbaconv as nc
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from numba import cuda, float32, int32

pytestmark = needs("emulator")
EVERY_LANE, TAPS = 0xFFFFFFFF, np.float32([[1, 2, 3], [4, 5, 6]])


@cuda.jit(device=True)
def clamped(image, row, column):
    return image[min(row, image.shape[0] - 1), min(column, image.shape[1] - 1)]


@cuda.jit
def filter_planes(x, y, scale, offsets):
    taps, window = cuda.const.array_like(TAPS), cuda.local.array((2, 3), float32)
    column, row, plane = cuda.grid(3)
    if plane < x.shape[0] and row < x.shape[1] and column < x.shape[2]:
        for down in range(2):
            for across in range(3):
                window[down, across] = clamped(x[plane], row + down, column + across)
        total = offsets[0] + offsets[1]
        for tap in range(column % 7):
            total += window[tap // 3, tap % 3] * taps[tap // 3, tap % 3]
        y[plane, row, column] = total * scale


@pytest.mark.parametrize("order", ["C", "F", "strided"])
def test_indexing_device_functions_and_constant_and_local_arrays(order, random):
    x = random.integers(9, size=(3, 5, 22)).astype(np.float32)
    y = np.zeros_like(x)
    x, y = (each[:, ::-1, ::2] if order == "strided" else each.copy(order) for each in (x, y))
    trace = nc.trace(filter_planes)[(6, 2, 2), (4, 4, 2)](x, y, np.float32(2), (1, 0.5))
    padded = np.pad(x, [(0, 0), (0, 1), (0, 2)], "edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3), (1, 2))
    is_summed = np.arange(6) < np.arange(x.shape[2])[:, None] % 7
    expected = ((windows * TAPS).reshape(*x.shape, 6) * is_summed).sum(axis=-1)
    np.testing.assert_array_equal(y, 2 * (expected + 1.5))
    assert trace.total.constant_reads == is_summed.sum() * 15
    reading = [line.text for line, tally in trace.lines.items() if tally.global_reads]
    assert reading == [
        "return image[min(row, image.shape[0] - 1), min(column, image.shape[1] - 1)]"
    ]


def test_dynamic_shared_arrays_are_one():
    @cuda.jit
    def reverse(x, sizes):
        floats, integers = cuda.shared.array(0, float32), cuda.shared.array(0, int32)
        thread = cuda.threadIdx.x
        floats[thread] = x[thread]
        cuda.syncthreads()
        x[thread] = floats[floats.size - 1 - thread]
        sizes[thread] = integers[thread]

    x, bits = np.arange(40, dtype=np.float32), np.zeros(40, np.int32)
    assert nc.trace(reverse)[1, 40, 0, 160](x, bits).shared_bytes == 160
    np.testing.assert_array_equal([x[::-1], bits.view(np.float32)], [np.arange(40)] * 2)
    with pytest.raises(RuntimeError, match=r"out-of-bounds write .*\[39\].* shape \(39,\)"):
        nc.trace(reverse)[1, 40, 0, 156](x, bits)


def test_atomics(random):
    @cuda.jit
    def gather(values, floats, integers, tickets, wrapped):
        index = cuda.grid(1)
        value, bins = values[index], cuda.shared.array(4, int32)
        if cuda.threadIdx.x < 4:
            bins[cuda.threadIdx.x] = 0
        cuda.syncthreads()
        cuda.atomic.add(bins, value % 4, 1)
        cuda.syncthreads()
        if cuda.threadIdx.x < 4:
            cuda.atomic.add(integers, (0, cuda.threadIdx.x), bins[cuda.threadIdx.x])
        cuda.atomic.add(floats, 0, value)
        cuda.atomic.sub(floats, 1, value)
        cuda.atomic.max(floats, 2, value)
        cuda.atomic.min(integers, (1, 0), -value)
        cuda.atomic.xor(integers, (1, 1), value)
        cuda.atomic.add(integers, (1, 2), cuda.atomic.cas(integers, (2, 0), 0, 1) == 0)
        tickets[index] = cuda.atomic.add(integers, (1, 3), 1)
        cuda.atomic.inc(wrapped, 0, 6)
        cuda.atomic.dec(wrapped, 1, 6)

    values = random.integers(1000, size=150, dtype=np.int32)
    floats, integers = np.zeros(3, np.float32), np.zeros((3, 4), np.int32)
    tickets, wrapped = np.zeros(150, np.int32), np.zeros(2, np.uint32)
    nc.trace(gather)[3, 50](values, floats, integers, tickets, wrapped)
    assert floats.tolist() == [values.sum(), -values.sum(), values.max()]
    assert integers[0].tolist() == np.bincount(values % 4).tolist()
    assert integers[1].tolist() == [-values.max(), np.bitwise_xor.reduce(values), 1, 150]
    assert sorted(tickets) == list(range(150))
    assert wrapped.tolist() == [150 % 7, -150 % 7]


def test_shuffles_and_votes():
    @cuda.jit
    def talk(x, heard):
        thread = cuda.grid(1)
        value = x[thread]
        heard[0, thread] = cuda.shfl_down_sync(EVERY_LANE, value, 3)
        heard[1, thread] = cuda.shfl_up_sync(EVERY_LANE, value, 2)
        heard[2, thread] = cuda.shfl_xor_sync(EVERY_LANE, value, 5)
        heard[3, thread] = cuda.shfl_sync(EVERY_LANE, value, 7)
        heard[4, thread] = cuda.popc(cuda.ballot_sync(EVERY_LANE, value > 40) & cuda.lanemask_lt())
        heard[5, thread] = cuda.any_sync(EVERY_LANE, value > 40)
        heard[6, thread] = cuda.all_sync(EVERY_LANE, value > 40)
        heard[7, thread] = cuda.syncthreads_count(int32(value > 40))
        heard[8, thread] = cuda.syncthreads_or(int32(value == 70))
        heard[9, thread] = cuda.match_any_sync(EVERY_LANE, int32(value) // 16)
        if cuda.laneid < 3:
            heard[10, thread] = cuda.activemask() + cuda.warpsize

    x, heard = np.arange(128.0), np.zeros((11, 128))
    nc.trace(talk)[2, 64](x, heard)
    lane = np.arange(128) % 32
    expected = [
        np.where(lane < 29, x + 3, x),
        np.where(lane >= 2, x - 2, x),
        x - lane + (lane ^ 5),
        x - lane + 7,
        np.maximum(x - np.maximum(x - lane, 41), 0),
        x >= 32,
        x >= 64,
        np.where(x < 64, 23, 64),
        x >= 64,
        np.where(lane < 16, 0xFFFF, -0x10000),
        np.where(lane < 3, 7 + 32, 0),
    ]
    np.testing.assert_array_equal(heard, expected)


def test_threads_meet_from_both_sides_of_a_branch():
    @cuda.jit
    def swap(x, y):
        thread = cuda.threadIdx.x
        if thread >= x.size:
            return  # the others do not wait for it, and may not ask for its value
        if thread % 2:
            x[thread] = cuda.shfl_xor_sync(EVERY_LANE, x[thread], 1)
        else:
            y[thread] = cuda.shfl_xor_sync(EVERY_LANE, y[thread], 3)

    x, y = np.float32(range(6)), np.float32(range(10, 16))
    with pytest.raises(RuntimeError, match="shuffle from lane 7 of the warp, which has left"):
        nc.trace(swap)[1, 32](x, y)
    nc.trace(swap)[1, 32](x[:4], y[:4])
    np.testing.assert_array_equal([x, y], [[0, 10, 2, 12, 4, 5], [3, 11, 1, 13, 14, 15]])


def use_math(x, results):
    index = cuda.grid(1)
    value = x[index]
    size = abs(value)
    for row, result in enumerate(
        (
            *(math.sin(value), math.cos(value), math.tan(value), math.atan2(value, size + size)),
            *(math.exp(value), math.log(size), math.log1p(size), math.tanh(value)),
            *(math.erf(value), math.lgamma(size), size**value, math.hypot(value, value)),
            *(math.sqrt(size), math.copysign(size, -value), math.fmod(value, x[3])),
        )
    ):
        results[row, index] = result


@pytest.mark.parametrize(
    ("dtype", "fastmath", "tolerance"),
    [(np.float32, False, 5e-7), (np.float64, False, 1e-15), (np.float32, True, 1e-5)],
)
def test_math(dtype, fastmath, tolerance, random):
    x = np.array([*random.uniform(-9, 9, 60), *([] if fastmath else [1e-20, 3e5, -1e30])], dtype)
    results = np.zeros((15, len(x)), dtype)
    nc.trace(cuda.jit(fastmath=fastmath)(use_math))[1, len(x)](x, results)
    x, size = x.astype(float), abs(x).astype(float)
    with np.errstate(over="ignore"):
        expected = [
            *(np.sin(x), np.cos(x), np.tan(x), np.arctan2(x, 2 * size)),
            *(np.exp(x), np.log(size), np.log1p(size), np.tanh(x)),
            *(special.erf(x), special.gammaln(size), size**x, np.hypot(x, x)),
            *(np.sqrt(size), -x, np.fmod(x, x[3])),
        ]
    np.testing.assert_allclose(results, expected, rtol=tolerance, atol=tolerance)


def test_bits_and_rounding():
    @cuda.jit
    def count(words, x, results):
        index = cuda.grid(1)
        word, value = words[index], x[index]
        results[0, index], results[1, index] = cuda.clz(word), cuda.brev(word)
        results[2, index], results[3, index] = cuda.ffs(word), round(value)
        results[4, index], results[5, index] = math.floor(value), value // float32(2)

    words, results = np.uint32([0, 1, 6, 2**31]), np.zeros((6, 4))
    nc.trace(count)[1, 4](words, np.float32([0.5, 1.5, -2.5, -0.2]), results)
    assert results.tolist() == [
        *([32, 31, 29, 0], [0, 2**31, 3 * 2**29, 1], [0, 1, 2, 32]),
        *([0, 2, -2, 0], [0, 1, -3, -1], [0, 0, -2, -1]),
    ]


def test_print_complex_and_boolean(capsys):
    @cuda.jit
    def greet(x, factor, is_loud):
        index = cuda.grid(1)
        x[index] *= factor
        if is_loud:
            print("thread", index, x[index].imag)

    trace = nc.trace(greet)[2, 1](np.complex64([1, 2]), 1.5j, True)
    trace.touches(1)
    assert capsys.readouterr().out == "thread 0 1.500000\nthread 1 3.000000\n"
