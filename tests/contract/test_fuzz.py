"""Extreme shapes and options on the CPU, with every array right beside a page that faults.

By default this is a short, seeded run. `--fuzz-seconds 600` goes on, with more seeds and dtypes.
If the process dies, `last_case.txt` in pytest's temporary folder says in which call.
"""

import ctypes
import gc
import mmap
import sys
import time
from itertools import count
from math import prod
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

import numbaconv as nc
from numbaconv.core import arrays
from numbaconv.core.window import Window
from numbaconv.cpu.algorithms import CPU
from tests.helpers import MODES, assert_close, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
MOST_WORK = 3_000_000  # of the reference
EDGES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 129, 257, 1025]
HUGE = [2**15, 2**16 + 1, 2**30 - 1, 2**30]


def fenced(shape, form, at_end):
    """An array full of NaNs that ends, or starts, where a forbidden page does."""
    size, page = prod(shape) * form.dtype.itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    memory[:] = 0xFF
    for offset in 0, page + room:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, page, 0) == 0
    strides = arrays.dense_steps(shape, form.channels_last, form.dtype.itemsize)
    return np.ndarray(shape, form.dtype, memory, page + (room - size) * at_end, strides)


@st.composite
def axes(draw, is_pool):
    """A length and a window. The ordinary ones reach the fast kernels."""
    length = draw(st.sampled_from(EDGES) | st.integers(1, 40))
    if draw(st.booleans()):
        size, stride = draw(st.sampled_from([(3, 1), (3, 1), (5, 1), (1, 1), (2, 2), (3, 2)]))
        before, after, dilation = *(draw(st.integers(0, size - 1)) for _ in range(2)), 1
    else:
        steps = st.integers(1, 4) | st.sampled_from(EDGES + HUGE)
        size, stride, dilation = draw(st.sampled_from(EDGES[:15])), draw(steps), draw(steps)
        reach = min((size - 1) * dilation + (0 if is_pool else 3 * stride), 2**30)
        before, after = (draw(st.integers(0, reach) | st.just(reach)) for _ in range(2))
    mode = "zeros" if is_pool else draw(st.sampled_from(("zeros",) * 6 + MODES))
    # A gradient visits every padded pixel that copies another.
    assume(mode == "zeros" or before + after < 5000)
    window = Window(size, stride, dilation, before, after, mode, is_pool and draw(st.booleans()))
    assume(0 < window.output_size(length) < 5000)
    assume(not is_pool or not window.has_empty_window(length))
    return length, window


@st.composite
def cases(draw):
    """A function's name, the shapes of its arrays, and its options."""
    kind = draw(st.sampled_from(["conv"] * 4 + ["max_pool", "avg_pool"]))
    rank = draw(st.sampled_from([1, 2, 2, 2, 3]))
    lengths, windows = zip(*(draw(axes(kind != "conv")) for _ in range(rank)), strict=True)
    batch, channels = draw(st.sampled_from([1, 1, 2, 3, 17, 0])), draw(st.sampled_from(EDGES))
    taps = [window.size for window in windows]
    options = {
        "stride": [window.stride for window in windows],
        "padding": [(window.before, window.after) for window in windows],
        "dilation": [window.dilation for window in windows],
    }
    groups, filters = channels, 1
    if kind == "conv":
        groups = draw(st.sampled_from([1, 1, 1, 2, 3, channels]))
        filters = 1 if groups == channels > 3 else draw(st.sampled_from(EDGES))
        channels = channels if groups == channels else channels * groups
        options |= {"groups": groups, "padding_mode": [window.mode for window in windows]}
    else:
        options |= {"kernel_size": taps, "ceil_mode": windows[0].ceil_mode}
        assume(len({window.ceil_mode for window in windows}) == 1)
    reads = max(prod(map(Window.output_size, windows, lengths)), 20) * prod(taps) + prod(lengths)
    assume(max(batch, 1) * reads * (channels + groups * filters) <= MOST_WORK)
    assume(reads * channels * filters <= 30 * MOST_WORK and prod(taps) < 2000)
    weight = [(groups * filters, channels // groups, *taps)] * (kind == "conv")
    return f"{kind}{rank}d", [(batch, channels, *lengths), *weight], options


def check_case(name, shapes, options, dtype, choose):
    random = np.random.default_rng(0)

    def noise(shape):
        array = arrays.empty(shape, arrays.Format(np.dtype(dtype), choose([False, True])))
        array[...] = random.standard_normal(shape) + 1  # off zero, so that sums seldom cancel
        return array

    operands = [*map(noise, shapes)]
    dy = noise(getattr(nc.reference, name)(*operands, **options).shape)
    calls = [(name, operands, {}), (f"{name}_backward", [dy, *operands], {})]
    if "conv" in name:
        needs = ["input"], ["weight", "bias"]
        calls[1:] = [(*calls[1][:2], {"needs": needed}) for needed in needs]
    for function, given_arrays, more in calls:
        step, *_ = getattr(nc, function).prepare(*given_arrays, **options, **more).steps
        able = [each.name for each in CPU.algorithms if not each.rejection(step.task)]
        algorithm = choose(["auto", *able])
        results = getattr(nc, function)(*given_arrays, **options, **more, algorithm=algorithm)
        expected = getattr(nc.reference, function)(*given_arrays, **options, **more)
        pairs = zip(results, expected, strict=True) if more else [(results, expected)]
        for result, right in pairs:
            if result is not None and (abs(right) < np.finfo(dtype).max).all():
                # The promise is for long arrays. A few values can be unlucky, so add one that is 1.
                result, right = (np.append(each, each.dtype.type(1)) for each in (result, right))
                assert_close(result, right, f"in {function} by {algorithm}")


def test_extreme_calls_are_right_and_stay_in_bounds(request, replan, monkeypatch, tmp_path):
    seconds, done = request.config.getoption("--fuzz-seconds"), count()
    deadline = time.monotonic() + seconds
    dtypes = ["float32", *(["float32", "float64", "float16"] if seconds else [])]
    sizes = st.sampled_from([2_000, 30_000, 500_000])
    threads = st.sampled_from([1, 2, 7])

    @settings(max_examples=100 if seconds else 25, suppress_health_check=list(HealthCheck))
    @given(cases(), st.sampled_from(dtypes), st.booleans(), threads, sizes, st.randoms())
    def check(case, dtype, at_end, threads, block_bytes, choices):
        given_values = case, dtype, at_end, threads, block_bytes
        (tmp_path / "last_case.txt").write_text(repr(given_values))
        monkeypatch.setattr(arrays, "empty", lambda *given: fenced(*given, at_end))
        replan(threads, SMALLEST_PART=1, BLOCK_BYTES=block_bytes)
        check_case(*case, dtype, choices.choice)
        next(done)

    check()
    while time.monotonic() < deadline:
        seed(time.time_ns())(check)()
    print(next(done), "cases")


def test_a_step_over_the_fence_is_fatal():
    code = f"""
        import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.contract.test_fuzz import arrays, fenced, np
        array = fenced((5,), arrays.Format(np.dtype("f4")), at_end=True)
        print(np.lib.stride_tricks.as_strided(array, (6,))[4], file=sys.stderr, flush=True)
        print(np.lib.stride_tricks.as_strided(array, (6,))[5], file=sys.stderr)
    """
    with pytest.raises(AssertionError, match=r"^nan\n(?!\S*\n).*"):
        run_python(code)


def test_memory_stays_flat_while_shapes_keep_changing(random):
    def call(numbers):
        for number in numbers:
            x = np.ones((1, 4, 3 + number % 101, 3 + number // 101), np.float32)
            if number % 2:
                nc.max_pool2d(x, 2)
            else:
                nc.conv2d(x, np.ones((8, 4, 2, 2), np.float32), algorithm="gemm")
        gc.collect()
        return sys.getallocatedblocks()

    numbers = random.permutation(10_000).tolist()  # mixed, since larger shapes have larger plans
    full = call(numbers[:2000])  # by now every cache is as large as it gets
    assert call(numbers[2000:]) - full < 2000  # either function is called 4,000 times
