"""Mistakes that give a plausible result: each is a fault, or a note if a GPU would be right."""

import numpy as np
import pytest

import numbaconv as nc
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from numba import cuda, float32, int32
from numba.cuda.bf16 import bfloat16

pytestmark = needs("emulator")
POINT = np.dtype([("flag", np.int8), ("x", np.float32), ("y", np.float64)], align=True)


def count_to(length):
    return np.arange(length, dtype=np.float32)


def test_only_an_index_that_is_written_with_a_minus_counts_from_the_end():
    @cuda.jit
    def differences(x, y, back):
        index = cuda.grid(1)
        y[index] = x[-1] + x[-back] - x[index + 1 - back]

    nc.trace(differences)[1, 4](count_to(4), y := count_to(4), 1)
    assert y.tolist() == [6, 5, 4, 3]
    with pytest.raises(RuntimeError, match=r"at x\[-1\], which has the shape \(4,\)"):
        nc.trace(differences)[1, 4](count_to(4), y, 2)


def test_an_index_is_checked_in_a_device_function():
    @cuda.jit(device=True)
    def to_the_right(image, row, column):
        return image[row, column + 1]

    @cuda.jit
    def shift(a, y):
        y[cuda.grid(1)] = to_the_right(a, 1, cuda.grid(1))

    with pytest.raises(RuntimeError, match=r"at image\[1, 20\], which has the shape \(3, 20\)"):
        nc.trace(shift)[1, 20](count_to(60).reshape(3, 20), count_to(20))


def test_a_failing_assert_raises():
    names = {"cuda": cuda}  # pytest would rewrite an `assert` in this file
    exec("def demand(x):\n    assert x[cuda.grid(1)] < 5, 'too large'", names)
    demand = cuda.jit(names["demand"])
    nc.trace(demand)[1, 5](count_to(8))
    with pytest.raises(AssertionError, match=r"too large(?s:.*)thread \(5, 0, 0\)"):
        nc.trace(demand)[1, 8](count_to(8))


def test_a_local_array_that_is_never_zeroed():
    @cuda.jit
    def histogram(values, counts):
        bins = cuda.local.array(4, int32)
        for value in values:
            bins[value] += 1
        for place in range(4):
            counts[place] = bins[place]

    with pytest.raises(RuntimeError, match="uninitialised read"):
        nc.trace(histogram)[1, 1](np.int32([0, 3, 3]), np.zeros(4, np.int32))


def test_a_thread_may_leave_before_a_barrier():
    @cuda.jit
    def reverse(x):
        slots, thread = cuda.shared.array(64, float32), cuda.threadIdx.x
        if thread >= x.size:
            return
        slots[thread] = x[thread]
        cuda.syncthreads()
        x[thread] = slots[x.size - 1 - thread]

    (note,) = nc.trace(reverse)[1, 64](x := count_to(40)).notes
    assert (x == count_to(40)[::-1]).all()
    assert "barrier" in note


def test_an_uninitialised_value_that_is_thrown_away_hides_no_race():
    @cuda.jit
    def spread(x, step):
        slots, thread = cuda.shared.array(65, float32), cuda.threadIdx.x
        slots[thread] = x[thread]
        cuda.syncthreads()
        above = slots[thread + 1]
        x[thread * step] = cuda.selp(thread < 63, above, float32(0))

    (note,) = nc.trace(spread)[1, 64](count_to(64), 1).notes
    assert "slots[64]" in note
    with pytest.raises(RuntimeError, match="race"):
        nc.trace(spread)[1, 64](count_to(64), 0)


def test_a_block_has_only_so_many_registers():
    @cuda.jit
    def hoard(x):
        values = cuda.local.array(48, np.float64)
        for index in range(48):
            values[index] = x[index, cuda.threadIdx.x]
        cuda.syncthreads()
        for index in range(48):
            x[index, cuda.threadIdx.x] = values[47 - index]

    assert nc.trace(hoard).forall(256, 256)(np.zeros((48, 1024))).registers > 64
    with pytest.raises(RuntimeError, match="a block has 65,536"):
        nc.trace(hoard)[1, 1024](np.zeros((48, 1024)))


def test_a_nan_as_an_integer_and_a_sum_that_is_rounded_once():
    @cuda.jit
    def compute(x, whole):
        whole[0], x[1] = int(x[0]), cuda.fma(x[1], x[1], x[2])

    x, whole = np.float32([np.nan, 1 + 2**-12, 2**-80]), np.zeros(1, np.int64)
    nc.trace(compute)[1, 1](x, whole)
    assert (whole[0], x[1]) == (-(2**63), 1 + 2**-11 + 2**-23)


def test_records_in_shared_memory_and_as_arguments():
    @cuda.jit
    def reverse(points, offset):
        slots, thread = cuda.shared.array(32, POINT), cuda.threadIdx.x
        slots[thread].x, slots[thread].y = points[thread].x, offset.y
        cuda.syncthreads()
        points[thread].y = slots[31 - thread].x + slots[31 - thread].y

    points, offset = np.zeros(32, POINT), np.array([(0, 0, 0.5)], POINT)[0]
    points["x"] = range(32)
    nc.trace(reverse)[1, 32](points, offset)
    np.testing.assert_array_equal(points["y"], count_to(32)[::-1] + 0.5)


@cuda.jit
def square(x):
    index = cuda.grid(1)
    if index < x.size:
        x[index] = x[index] * x[index] - x[index]


def test_forall_and_float16():
    x = (count_to(1500) / 64).astype(np.float16)
    expected = x * x - x
    assert nc.trace(square).forall(x.size)(x).heading == "square[2, 1024]"
    np.testing.assert_array_equal(x, expected)


def test_a_strided_argument_costs_its_real_sectors():
    sectors = [nc.trace(square)[1, 32](count_to(32 * n)[::n]).total.sectors for n in (1, 8)]
    assert sectors == [2 * 4, 2 * 32]


def test_contended_atomics_are_counted():
    @cuda.jit
    def histogram(values, counts):
        cuda.atomic.add(counts, values[cuda.grid(1)], 1)

    def contended(values):
        return nc.trace(histogram)[1, 64](values, np.zeros(64, np.int32)).total.contended_atomics

    assert [contended(np.arange(64)), contended(np.zeros(64, int))] == [0, 2 * 31]


def test_the_literal_that_brought_float64_in_is_named():
    @cuda.jit
    def relu(x):
        x[0] = max(x[0], 0) * x[1]

    assert "0 is an int64" in (table := str(nc.trace(relu)[1, 1](count_to(2))))
    assert "write float32(0)" in table


def test_writes_of_one_value_are_a_note_and_of_two_a_race():
    @cuda.jit
    def find(x, flag):
        value = x[cuda.grid(1)]
        if value > 0:
            flag[0] = value

    x, flag = np.zeros(128, np.float32), count_to(1)
    x[[3, 4, 100]] = 7
    (note,) = nc.trace(find)[2, 64](x, flag).notes
    assert (flag[0], "two threads write flag[0]" in note) == (7, True)
    x[100] = 8
    with pytest.raises(RuntimeError, match="two threads write flag"):
        nc.trace(find)[2, 64](x, flag)


def test_a_lost_update_is_a_race_although_all_write_one_value():
    @cuda.jit
    def count(total):
        total[0] += 1

    with pytest.raises(RuntimeError, match="race"):
        nc.trace(count)[1, 32](count_to(1))


def test_bfloat16_is_rounded_to_eight_bits():
    @cuda.jit
    def add(x):
        x[0] = float32(bfloat16(x[0]) + bfloat16(x[1]))

    for addend, total in (2**-8, 1), (3 * 2**-8, 1 + 2**-6), (2**-7, 1 + 2**-7):
        nc.trace(add)[1, 1](x := np.float32([1, addend]))
        assert x[0] == total


def test_a_literal_is_found_through_a_loop():
    @cuda.jit
    def add_up(x):
        total = 0.0
        for index in range(x.size):
            total += x[index]
        x[0] = total

    assert "write float32(0.0)" in str(nc.trace(add_up)[1, 1](count_to(9)))
