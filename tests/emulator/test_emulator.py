"""The emulator notices each kind of fault, planted in an otherwise sound kernel."""

import inspect
import math
import re
import textwrap

import numpy as np
import pytest

from numbaconv.core import arrays
from numbaconv.emulator import EmulatorError, Program, program, scheduler
from numbaconv.emulator.counts import Counts
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import read_vec4
from numbaconv.cuda.runtime import compiler, emulated
from numbaconv.cuda.runtime.compiler import cuda, kernel
from numbaconv.cuda.runtime.launch import flatten

pytestmark = needs("emulator")


def run(function, blocks, threads, *arguments, counts=None):
    pointers = [each for each in arguments if isinstance(each, np.ndarray)]
    constants = arguments[len(pointers) :]
    signature = compiler.signature(tuple(each.dtype for each in pointers), constants)
    values = [*pointers, *flatten(constants)]
    emulated.program(function, signature).run(blocks, threads, values, counts)


def numbers(size):
    array = arrays.empty((size,), arrays.Format(np.dtype(np.float32)))
    array[:] = np.arange(size)
    return array


NONE, NO_FIRST_BARRIER, NO_SECOND_BARRIER, SHORT_FILL, SAME_SLOT, SAME_RESULT = range(6)
PAST_SLOTS, PAST_INPUT, BEFORE_INPUT, EARLY_RETURN, FOREVER, MISALIGNED, WRITES_INPUT = range(6, 13)


@kernel
def reverse_twice(x, y, bug):
    """Each block of 64 threads reverses two runs of 64 values, through shared memory."""
    slots = cuda.shared.array(64, np.float32)
    thread, block = cuda.threadIdx.x, cuda.blockIdx.x
    if bug == EARLY_RETURN and block == 1 and thread == 40:
        return
    for turn in range(2):
        index = (2 * block + turn) * 64 + thread
        value = x[index + (bug == PAST_INPUT) - (bug == BEFORE_INPUT)]  # load
        if bug == MISALIGNED:
            value = read_vec4(x, 2 * thread)[1] * read_vec4(x, 2 * thread)[3]  # wide load
        if bug == WRITES_INPUT:
            x[index] = 0  # overwrite
        if bug != SHORT_FILL or thread != 5:
            slots[(thread >> (bug == SAME_SLOT)) + (bug == PAST_SLOTS)] = value  # stash
        if bug != NO_FIRST_BARRIER:
            cuda.syncthreads()  # first barrier
        y[index % 128 if bug == SAME_RESULT else index] = slots[63 - thread]  # pass on
        if bug != NO_SECOND_BARRIER:
            cuda.syncthreads()
    while bug == FOREVER and y[index] >= 0:  # spin
        y[index] *= 2  # spin


def reverse(bug):
    x, y = numbers(256), numbers(256)
    x.flags.writeable = False
    run(reverse_twice, 2, 64, x, y, bug)
    return y


def test_the_sound_kernel_passes():
    np.testing.assert_array_equal(reverse(NONE), np.arange(256).reshape(4, 64)[:, ::-1].ravel())


@pytest.mark.parametrize("wave_lanes", [64, program.WAVE_LANES])
@pytest.mark.parametrize(
    ("bug", "message", "block", "thread", "line"),
    [
        (PAST_INPUT, "out-of-bounds read of 4 bytes at byte 1024 of argument 0", 1, 63, "load"),
        (BEFORE_INPUT, "out-of-bounds read of 4 bytes at byte -4 of argument 0", 0, 0, "load"),
        (PAST_SLOTS, "out-of-bounds write of 4 bytes at slots\\[64\\], which", 0, 63, "stash"),
        (MISALIGNED, "misaligned read of 16 bytes at byte 8", 0, 1, "wide load"),
        (WRITES_INPUT, "write to argument 0, which is read-only", 0, 0, "overwrite"),
        (NO_FIRST_BARRIER, "race: read of slots\\[63\\] .* since its write", 0, 0, "pass on"),
        (NO_SECOND_BARRIER, "race: write to slots\\[0\\] .* since it was read", 0, 0, "stash"),
        (SAME_SLOT, "race: two threads write slots\\[0\\]", 0, 0, "stash"),
        (SHORT_FILL, "uninitialised read at slots\\[5\\]", 0, 58, "pass on"),
        (SAME_RESULT, "two threads write byte 0 of argument 1", 1, 0, "pass on"),
        (EARLY_RETURN, "uninitialised read at slots\\[40\\]", 1, 23, "pass on"),
        (FOREVER, "stopped after 5,000 instructions", 0, 0, "spin"),
    ],
)
def test_planted_bug(bug, message, block, thread, line, wave_lanes, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_INSTRUCTIONS", 5000)
    monkeypatch.setattr(program, "WAVE_LANES", wave_lanes)
    with pytest.raises(EmulatorError, match=message) as caught:
        reverse(bug)
    text = str(caught.value)
    assert f"block ({block}, 0, 0), thread ({thread}, 0, 0)" in text
    source, first = inspect.getsourcelines(reverse_twice.py_func)
    lines = [number for number, code in enumerate(source, first) if code.endswith(f"# {line}\n")]
    assert any(f'{__file__}", line {number}\n' in text for number in lines), text


@kernel
def two_barriers(y):
    if cuda.threadIdx.x < 32:
        y[cuda.threadIdx.x] = 1
        cuda.syncthreads()
    else:
        cuda.syncthreads()
        y[cuda.threadIdx.x] = 2


@kernel
def too_much_shared_memory(y):
    slots = cuda.shared.array(12289, np.float32)
    slots[cuda.threadIdx.x] = y[0]
    cuda.syncthreads()
    y[1] = slots[1]


@kernel
def sleeps(y):
    cuda.nanosleep(cuda.threadIdx.x)


@pytest.mark.parametrize(
    ("function", "blocks", "threads", "message"),
    [
        (two_barriers, 1, 64, r"divergent barrier(?s:.*)cuda.syncthreads\(\)"),
        (
            sleeps,
            1,
            4,
            r"not know the instruction nanosleep(?s:.*)thread \(0, 0, 0\)(?s:.*)cuda.nanosleep",
        ),
        (too_much_shared_memory, 1, 4, "shared memory is 49156, but must be from 1 to 49152"),
        (two_barriers, (1, 65536), 1, "the grid is 1x65536x1(?s:.*)test_emulator.py"),
        (two_barriers, 0, 1, "the grid is 0x1x1"),
        (two_barriers, 1, (1, 1, 65), "the block is 1x1x65"),
        (two_barriers, 1, (32, 9), "threads in a block is 288, but must be from 1 to 256"),
    ],
)
def test_other_faults(function, blocks, threads, message):
    with pytest.raises(EmulatorError, match=message):
        run(function, blocks, threads, numbers(64))


def test_arrays_that_overlap_or_have_gaps():
    x = numbers(512)
    for y in (x[1:], numbers(512)[::2]):
        with pytest.raises(EmulatorError, match="argument 1 must be a contiguous array of its own"):
            run(reverse_twice, 2, 64, x, y, NONE)


def test_lanes_that_skip_a_guarded_write_keep_their_value():
    text = """.visible .entry keep(.param .u64 y)
    {
        .reg .pred %p<2>;
        .reg .b32 %r<3>;
        .reg .b64 %rd<4>;
        ld.param.u64 %rd1, [y];
        mov.u32 %r1, %tid.x;
        mul.wide.u32 %rd2, %r1, 4;
        add.s64 %rd3, %rd1, %rd2;
        setp.lt.u32 %p1, %r1, 2;
        mov.u32 %r2, 7;
        @%p1 ld.global.u32 %r2, [%rd3];
        add.s32 %r2, %r2, 10;
        st.global.u32 [%rd3], %r2;
        ret;
    }"""
    y = np.arange(4, dtype=np.int32)
    Program(textwrap.dedent("    " + text)).run(1, 4, [y])
    assert y.tolist() == [10, 11, 17, 17]


def test_text_that_is_not_a_kernel():
    with pytest.raises(EmulatorError, match="no complete kernel"):
        Program(".visible .entry cut_short(\n.param .u64 first")


@kernel
def integer_arithmetic(left, right, results):
    index = cuda.grid(1)
    a, b = left[index], right[index]
    values = (
        a + b,
        a - b,
        a * b,
        a // b,
        a % b,
        a // 7,
        a >> (b & 63),
        a << (b & 63),
        a & ~b,
        abs(a),
    )
    for number, value in enumerate(values):
        results[10 * index + number] = value


@kernel
def float_arithmetic(left, right, results):
    index = cuda.grid(1)
    a, b = left[index], right[index]
    values = (
        a + b,
        a / b,
        math.sqrt(a),
        -abs(a),
        np.float32(a < b),
        np.float32(a != b),
        np.float32(not a >= b),
    )
    for number, value in enumerate(values):
        results[7 * index + number] = value


def test_arithmetic_is_numpys(random):
    a, b = random.integers(-(2**62), 2**62, (2, 256)) >> random.integers(0, 62, (2, 256)) | 1
    results = np.empty(2560, np.int64)
    run(integer_arithmetic, 2, 128, a, b, results)
    expected = (
        a + b,
        a - b,
        a * b,
        a // b,
        a % b,
        a // 7,
        a >> (b & 63),
        a << (b & 63),
        a & ~b,
        abs(a),
    )
    np.testing.assert_array_equal(results.reshape(-1, 10).T, expected)

    special = np.float32([0, -0.0, 1.5, -3, 1e-40, 3e38, np.inf, np.nan])
    a, b, results = special.repeat(8), np.tile(special, 8), np.empty(7 * 64, np.float32)
    run(float_arithmetic, 1, 64, a, b, results)
    with np.errstate(all="ignore"):
        expected = a + b, a / b, np.sqrt(a), -abs(a), a < b, a != b, ~(a >= b)
    np.testing.assert_array_equal(results.reshape(-1, 7).T, expected)


@kernel
def quotients(values, divisor):
    values[cuda.threadIdx.x] = fast_divmod(values[cuda.threadIdx.x], divisor)[0]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 65536, 65537, 2**30 + 1, 2**31 - 1])
def test_division_by_multiplication(divisor, random):
    top = (2**31 - 1) // divisor * divisor
    values = np.int32(
        [0, divisor - 1, divisor, top - 1, top, 2**31 - 1, *random.integers(2**31, size=99)]
    )
    results = values.copy()
    run(quotients, 1, len(values), results, FastDivmod(*map(np.int32, FastDivmod.of(divisor))))
    np.testing.assert_array_equal(results, values // divisor)


@kernel
def strided(y, stride, wide):
    slots = cuda.shared.array(4096, np.float32, alignment=16)
    for slot in range(cuda.threadIdx.x, 4096, 32):
        slots[slot] = slot
    cuda.syncthreads()
    slot = cuda.threadIdx.x * stride
    y[cuda.threadIdx.x] = sum(read_vec4(slots, slot)) if wide else slots[slot]


@pytest.mark.parametrize(
    ("stride", "wide", "extra_passes"),
    # 32 lanes over 32 / gcd(stride, 32) banks; 16-byte loads go in four quarters of eight lanes.
    [
        (0, 0, 0),
        (1, 0, 0),
        (2, 0, 1),
        (8, 0, 7),
        (32, 0, 31),
        (33, 0, 0),
        (4, 1, 0),
        (8, 1, 4),
        (32, 1, 28),
    ],
)
def test_bank_conflicts(stride, wide, extra_passes):
    counts = Counts()
    run(strided, 1, 32, numbers(32), stride, wide, counts=counts)
    assert counts.total.bank_conflicts == extra_passes


def test_damaged_ptx_runs_or_is_refused(random, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_INSTRUCTIONS", 2000)
    signature = compiler.signature((np.dtype(np.float32),) * 2, (0,))
    words = re.findall(r"[\w$%]+|\s+|.", emulated.program(reverse_twice, signature).text)
    refusals = 0
    for _ in range(300):
        damaged, (place, other) = words.copy(), random.integers(len(words), size=2)
        damage = [[], [words[other]], [words[place]] * 2, ["9" * 30], ["0"], words[other:][:9]]
        damaged[place : place + random.choice([1, 1, 5])] = damage[random.integers(len(damage))]
        try:
            Program("".join(damaged)).run(2, 64, [numbers(256), numbers(256), np.int64(NONE)])
        except EmulatorError:
            refusals += 1
    assert 50 < refusals < 300
