"""The tracer's counts, against patterns worked out on paper, and the faults that it names."""

import numpy as np
import pytest

import numbaconv as nc
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from numba import cuda, float32

pytestmark = needs("emulator")


def zeros(*shape):
    return np.zeros(shape, np.float32)


def tally_of(trace, comment):
    (tally,) = (each for line, each in trace.lines.items() if line.text.endswith(f"# {comment}"))
    return tally


@cuda.jit
def gather(x, y, stride, offset):
    index = cuda.grid(1)
    value = x[index * stride + offset]  # load
    y[index] = value * value + value  # store


traced_gather = nc.trace(gather)


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "used"),
    # A warp wants 32 values of 4 bytes, and a sector holds 8 of them.
    [
        (1, 0, 4, 128),
        (1, 1, 5, 128),
        (2, 0, 8, 128),
        (8, 0, 32, 128),
        (9, 0, 32, 128),
        (0, 3, 1, 4),
    ],
)
def test_sectors(stride, offset, sectors, used):
    trace = traced_gather[3, 64](zeros(2000), zeros(192), stride, offset)
    load, store = tally_of(trace, "load"), tally_of(trace, "store")
    assert (load.sectors, load.used_bytes, load.global_reads) == (6 * sectors, 6 * used, 192)
    assert (store.sectors, store.global_writes, store.flops) == (24, 192, 2 * 192)
    assert trace.total.sectors == 6 * sectors + 24


def transposer(width):
    @cuda.jit
    def transpose(x, y):
        tile = cuda.shared.array((32, width), float32)
        across, down = cuda.threadIdx.x, cuda.threadIdx.y
        tile[down, across] = x[down, across]  # in
        cuda.syncthreads()
        y[down, across] = tile[across, down]  # out

    return nc.trace(transpose)[1, (32, 32)](zeros(32, 32), zeros(32, 32))


@pytest.mark.parametrize(("width", "passes"), [(32, 32), (33, 1), (34, 2)])
def test_bank_conflicts(width, passes):
    trace = transposer(width)
    going_in, coming_out = tally_of(trace, "in"), tally_of(trace, "out")
    assert (going_in.shared_requests, going_in.bank_conflicts) == (32, 0)
    assert (coming_out.shared_requests, coming_out.bank_conflicts) == (32, 32 * (passes - 1))
    assert trace.shared_bytes == 32 * width * 4


@cuda.jit
def reduce(x, y, is_interleaved):
    sums, thread = cuda.shared.array(128, float32), cuda.threadIdx.x
    sums[thread] = x[thread]
    step = 1
    while step < cuda.blockDim.x:
        cuda.syncthreads()
        own = thread if is_interleaved else 2 * step * thread
        if (own & (2 * step - 1) == 0) & (own < 128):  # choose
            sums[own] += sums[own + step]  # add
        step *= 2
    y[thread] = sums[thread]  # end


@pytest.mark.parametrize(
    ("is_interleaved", "divergent", "busy"),
    # Interleaved, 4, 4, 4, 4, 4, 2 and 1 warps add, none wholly. Packed, 2, 1 and five parts do.
    [(True, 23, 23), (False, 5, 8)],
)
def test_divergence(is_interleaved, divergent, busy):
    trace = nc.trace(reduce)[1, 128](np.ones(128, np.float32), y := zeros(128), is_interleaved)
    assert y[0] == 128
    assert tally_of(trace, "choose").divergent_branches == divergent
    assert (tally_of(trace, "add").flops, tally_of(trace, "add").shared_requests) == (127, 3 * busy)
    assert tally_of(trace, "end").active_lanes == 32 * tally_of(trace, "end").instructions


def test_threads_join_up_after_each_turn_of_a_loop():
    @cuda.jit
    def uneven(x, y, z, turns):
        thread = cuda.threadIdx.x
        for turn in range(turns):
            if x[turn, thread] > 0:  # each turn
                continue
            for _ in range(thread % 5):
                z[thread] += x[0, 0]
        y[thread] = 1  # after

    x = np.float32(np.arange(7 * 32).reshape(7, 32) % 3)
    trace = nc.trace(uneven)[1, 32](x, zeros(32), zeros(32), 7)
    assert (tally_of(trace, "each turn").sectors, tally_of(trace, "after").sectors) == (28, 4)


def test_float64_that_crept_in():
    @cuda.jit
    def halve(x):
        x[0] = x[0] * float32(0.1)
        x[1] = x[1] * 0.1  # a Python float

    trace = nc.trace(halve)[1, 1](zeros(2))
    assert [line.text for line in trace.stray_float64] == ["x[1] = x[1] * 0.1  # a Python float"]
    assert "float64 crept in" in str(trace)
    assert not nc.trace(halve)[1, 1](np.zeros(2)).stray_float64


def test_registers_and_spills():
    def hoard(x):
        values = cuda.local.array(24, np.float64)
        for index in range(24):
            values[index] = x[index]
        cuda.syncthreads()
        for index in range(24):
            x[index] = values[23 - index]

    free, tight = (
        nc.trace(cuda.jit(max_registers=most)(hoard))[1, 1](np.zeros(24)) for most in (None, 32)
    )
    assert (free.registers >= 48, free.spilled_bytes) == (True, 0)
    assert (tight.registers <= 32, tight.spilled_bytes >= 4 * (48 - 32)) == (True, True)


def test_touches_and_their_plot():
    trace = traced_gather[3, 4](zeros(40), zeros(12), 3, 1)
    read, written = trace.touches(2)
    assert (read.label.name, read.kind, written.label.name) == ("x", "read", "y")
    assert [read.threads.tolist(), read.cells.tolist()] == [[0, 1, 2, 3], [25, 28, 31, 34]]
    with pytest.raises(ValueError, match=r"in the grid \(3, 1, 1\)"):
        trace.plot(3)
    panels = {axes.get_title(): axes for axes in transposer(33).plot().axes}
    picture = panels["tile (shared), read"].images[0].get_array()
    np.testing.assert_array_equal(picture[:, :32], np.arange(1024).reshape(32, 32).T)
    assert picture.mask[:, 32].all()


def test_source_is_text_in_html():
    html = nc.trace(reduce)[1, 128](zeros(128), zeros(128), True)._repr_html_()
    assert "(own &lt; 128)" in html


(SOUND, IN_PLACE, SUM, ACROSS_BLOCKS, MIXED, NO_WARP_BARRIER, OTHER_WARP, SKIP, PAST) = range(9)


@cuda.jit
def planted(x, total, bug):
    slots, thread, block = cuda.shared.array(64, float32), cuda.threadIdx.x, cuda.blockIdx.x
    value = x[block + (bug == PAST), (thread + 1) % 64]
    if bug != IN_PLACE:
        cuda.syncthreads()
    x[block, thread] = value
    cuda.syncthreads()
    slots[thread] = x[1 - block if bug == ACROSS_BLOCKS else block, 63 - thread]
    if bug != NO_WARP_BARRIER and (bug != SKIP or thread != 3):
        cuda.syncwarp()
    if bug == SKIP:
        cuda.syncthreads()
    value = slots[thread ^ (32 if bug == OTHER_WARP else 1)]
    if bug == SUM:
        total[0] += value
    else:
        cuda.atomic.add(total, 0, value)
    if bug == MIXED and thread == 0:
        x[block, 63] = total[0]


traced_planted = nc.trace(planted)


def test_barriers_order_global_memory_and_warps():
    x, total = np.arange(128, dtype=np.float32).reshape(2, 64), zeros(1)
    traced_planted[2, 64](x, total, SOUND)
    assert (x[1, 0], total[0]) == (65, 127 * 64)


@pytest.mark.parametrize("wave_lanes", [64, 8192])
@pytest.mark.parametrize(
    ("bug", "message"),
    [
        (IN_PLACE, r"write to x\[0, 0\] with no barrier since it was read"),
        (SUM, r"write to total\[0\] with no barrier since it was read"),
        (ACROSS_BLOCKS, r"race: .* x\[\d, \d+\](?s:.*)no barrier can order two blocks"),
        (MIXED, r"read of total\[0\] with no barrier since its atomic update"),
        (NO_WARP_BARRIER, r"read of slots\[1\] with no barrier since its write"),
        (OTHER_WARP, r"read of slots\[32\] with no barrier since its write"),
        (SKIP, r"divergent warp(?s:.*)thread \(3, 0, 0\)"),
        (PAST, r"out-of-bounds read of 4 bytes at x\[2, 1\], which has the shape \(2, 64\)"),
    ],
)
def test_a_fault_is_named_and_the_arrays_are_kept(bug, message, wave_lanes, monkeypatch):
    monkeypatch.setattr("numbaconv.emulator.program.WAVE_LANES", wave_lanes)
    x = np.arange(128, dtype=np.float32).reshape(2, 64)
    with pytest.raises(RuntimeError, match=message):
        traced_planted[2, 64](x, zeros(1), bug)
    np.testing.assert_array_equal(x.ravel(), np.arange(128))


def test_an_array_that_is_passed_twice_is_one():
    x = np.arange(64, dtype=np.float32)
    traced_gather[1, 63](x, x, 1, 0)
    assert x[3] == 12
    with pytest.raises(RuntimeError, match="race"):
        traced_gather[1, 63](x, x, 1, 1)
    with pytest.raises(ValueError, match="y overlaps another array"):
        traced_gather[1, 63](x, x[1:], 1, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nc.trace(gather.py_func), "a function under @cuda.jit"),
        (lambda: traced_gather(zeros(1)), "needs a grid"),
        (lambda: traced_gather[1], r"takes \[blocks, threads\]"),
        (lambda: traced_gather[1.5, 32], "blocks must be one, two or three integers"),
        (lambda: traced_gather[1, 1](zeros(1)), r"takes \(x, y, stride, offset\), got 1"),
        (lambda: traced_gather[1, 1]([0.0], zeros(1), 0, 0), "x must be a NumPy array"),
        (lambda: nc.trace(nc.conv2d)[1, 1], "choose their own grids"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("algorithm", ["direct", "tiled", "gemm", "depthwise"])
def test_the_librarys_kernels_have_no_race(algorithm):
    groups = 8 if algorithm == "depthwise" else 1
    x, weight = zeros(1, 8, 10, 10), zeros(8, 8 // groups, 3, 3)
    traces = nc.trace(nc.conv2d)(x, weight, groups=groups, algorithm=algorithm)
    assert sum(trace.total.flops for trace in traces) >= 2 * weight.size * 64
    assert not any(trace.stray_float64 for trace in traces)
    if algorithm == "direct":  # two loads for each product, and a store for each result
        (trace,) = traces
        assert (trace.total.global_reads, trace.total.global_writes) == (2 * weight.size * 64, 512)
