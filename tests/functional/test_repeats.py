"""A repeated call skips its checks. That must never change what it returns or raises."""

import ctypes
import os
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from numbaconv.cpu.runtime.replay import program
from numbaconv.functional import call, repeats
from tests.guards import Guards
from tests.helpers import ORDERS, assert_close, every_layer


@pytest.fixture
def noise(random):
    return lambda *shape: random.standard_normal(shape, np.float32)


def test_a_repeat_uses_its_own_arrays_and_keeps_none(noise, monkeypatch):
    first = noise(2, 3, 7, 11)
    for _ in range(2):
        nc.conv2d(first, noise(4, 3, 3, 3), noise(4), padding=(1, 2))
    first = weakref.ref(first)
    assert first() is None
    monkeypatch.setattr(call, "_task_for", None)  # which a first call needs
    given = noise(2, 3, 7, 11), noise(4, 3, 3, 3), noise(4)
    assert_close(nc.conv2d(*given, padding=(1, 2)), nc.reference.conv2d(*given, padding=(1, 2)))


def test_one_array_in_two_roles_does_not_confuse_them(noise):
    same, x, weight = (noise(3, 2, 5, 5) for _ in range(3))
    for _ in range(2):
        nc.conv2d(weight=same, x=same, padding=1)
    assert_close(
        nc.conv2d(weight=weight, x=x, padding=1), nc.reference.conv2d(x, weight, padding=1)
    )


@pytest.mark.parametrize("equal", [True, 1.0, (True, 1), (1.0, 1)], ids=str)
def test_an_equal_option_of_the_wrong_type_still_raises(equal, noise):
    x = noise(1, 4, 6, 6)
    nc.max_pool2d(x, 2, (1, 1) if isinstance(equal, tuple) else 1)
    with pytest.raises(TypeError, match="stride"):
        nc.max_pool2d(x, 2, equal)


def test_views_short_forms_and_several_results_repeat(noise):
    unaligned = np.zeros(4 * 4 * 36 + 1, np.uint8)[1:].view(np.float32).reshape(1, 4, 6, 6)
    unaligned[:] = noise(1, 4, 6, 6)
    for x in 3 * [noise(1, 4, 6, 6), unaligned, noise(1, 4, 6, 12)[..., ::2], noise(4, 6, 6)]:
        assert_close(nc.avg_pool2d(x, 2), nc.reference.avg_pool2d(x, 2))
        assert_close(nc.global_max_pool2d(x), nc.reference.global_max_pool2d(x))
        results = (each.max_pool2d(x, 2, return_indices=True) for each in (nc, nc.reference))
        for ours, expected in zip(*results, strict=True):
            np.testing.assert_array_equal(ours, expected)


@pytest.fixture
def last_program(monkeypatch):
    """Call it for the last recording. Some of a network's layers may have been recorded before."""
    programs, record = [], repeats.record

    def noted(*given):
        programs.append(record(*given))
        return programs[-1]

    repeats.shared.cache_clear()
    monkeypatch.setattr(repeats, "record", noted)
    return lambda: programs[-1]


def always_exits(program):
    """How often it must return to Python, whatever the values."""
    entries = program.code.entries
    return sum((entries["function"] == 0) & (entries["first_patch"] == entries["patch_stop"]))


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("algorithm", "channels", "groups"),
    [
        ("gemm", 3, 1),
        ("gemm", 20, 1),
        ("winograd", 20, 1),
        ("depthwise", 20, 20),
        ("stencil", 2, 1),
        ("fft", 2, 1),
    ],
)
def test_a_backward_pass_never_leaves_compiled_code(
    algorithm, channels, groups, order, noise, last_program
):
    options = {"padding": 1, "groups": groups, "algorithm": algorithm}
    for _ in range(3):
        given = (
            order(noise(2, 20, 8, 9)),
            order(noise(2, channels, 8, 9)),
            noise(20, channels // groups, 3, 3),
        )
        expected = nc.conv2d_backward.prepare(*given, **options).run()
        for found, right in zip(nc.conv2d_backward(*given, **options), expected, strict=True):
            np.testing.assert_array_equal(found, right, strict=True)
            assert found.strides == right.strides
    assert always_exits(last_program()) == 0


@pytest.mark.parametrize("algorithm", ["gemm", "winograd"])
def test_unusual_values_take_their_own_way_after_a_recording(algorithm, noise):
    x, weight = nc.channels_last(noise(2, 40, 9, 9)), noise(32, 40, 3, 3)
    infinite, spoiled = weight.copy(), x.copy("K")
    infinite[3, 2, 0, 0], spoiled[:, :, ::2, ::2] = np.inf, np.nan
    options = {"padding": 1, "algorithm": algorithm}
    for given in (
        (x, weight),
        (x, weight),
        (x, infinite),
        (x, weight.round()),
        (spoiled, weight),
        (x, weight),
    ):
        expected = nc.conv2d.prepare(*given, **options).run()
        np.testing.assert_array_equal(nc.conv2d(*given, **options), expected)


def test_a_repeat_still_checks_indices_and_out(noise):
    x = noise(1, 8, 6, 6)
    y, indices = nc.max_pool2d(x, 2, return_indices=True)
    memory = noise(2, 1, 8, 6, 6)
    for _ in range(3):
        nc.max_pool2d_backward(y, x, 2, indices=indices)
        nc.max_pool2d(memory[0], 1, out=memory[1])
    with pytest.raises(ValueError, match="outside their windows"):
        nc.max_pool2d_backward(y, x, 2, indices=np.zeros_like(indices))
    with pytest.raises(ValueError, match="between 0 and 35"):
        nc.max_pool2d_backward(y, x, 2, indices=indices + 36)
    with pytest.raises(ValueError, match="shares memory"):
        nc.max_pool2d(memory[0], 1, out=memory[0])


def test_an_operand_that_is_a_list_is_not_taken_for_an_option(noise):
    for x in noise(3, 7):
        assert_close(nc.conv1d(x, [1, 2, 1]), nc.reference.conv1d(x, [1, 2, 1]))
        assert_close(nc.conv1d((1, 2, 3) * 3, x), nc.reference.conv1d((1, 2, 3) * 3, x))


class Size(tuple):
    def __new__(cls, height, width):
        return super().__new__(cls, (height, width))


@pytest.mark.parametrize("form", [np.array, np.uint8, lambda sizes: Size(*sizes)])
def test_an_option_may_be_an_array_or_any_tuple(form, noise):
    x, weight = noise(2, 4, 12, 12), noise(3, 4, 3, 3)
    for sizes in [[6, 6]] * 3 + [[2, 3]] * 3:
        assert_close(
            nc.adaptive_avg_pool2d(x, form(sizes)), nc.reference.adaptive_avg_pool2d(x, sizes)
        )
        y = nc.conv2d(x, weight, padding=form(sizes))
        assert_close(y, nc.reference.conv2d(x, weight, padding=sizes))


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a file with holes")
def test_a_file_that_is_larger_than_memory(tmp_path):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    x = np.memmap(tmp_path / "holes", np.float32, "w+", shape=(1, 1, memory))
    x[..., :2] = 1, 3
    try:
        for _ in range(3):
            y = nc.avg_pool1d(np.asarray(x), 2, 2**30, algorithm="direct")
            assert y[0, 0, :2].tolist() == [2, 0]
    finally:
        (tmp_path / "holes").unlink()


def test_a_recording_may_fail_in_any_way(noise, monkeypatch):
    attempts, x = [], noise(1, 3, 5, 13)
    monkeypatch.setattr(repeats, "record", lambda *_: attempts.append(1) or 1 / 0)
    repeats.shared.cache_clear()
    for _ in range(4):
        assert_close(nc.max_pool2d(x, 2), nc.reference.max_pool2d(x, 2))
    assert attempts == [1]
    repeats.shared.cache_clear()


def test_with_replay_off_a_debugger_sees_every_call(noise, monkeypatch):
    steps, run = [], call.Step.run
    monkeypatch.setattr(call.Step, "run", lambda step: steps.append(1) or run(step))
    monkeypatch.setenv("NUMBACONV_REPLAY", "0")
    repeats.shared.cache_clear()
    frozen, x = nn.Conv2d(2, 4, 3).freeze(), noise(1, 2, 6, 6)
    for _ in range(4):
        nc.max_pool2d(frozen(x), 2)
    assert len(steps) == 8


@pytest.mark.parametrize("array", ["the result", "scratch"])
def test_the_guards_catch_a_replay_that_strays(array, noise, monkeypatch, last_program):
    guards, x, weight = Guards(), noise(1, 16, 8, 8), noise(16, 16, 3, 3)
    guards.install(monkeypatch)
    for _ in range(2):
        nc.conv2d(x, weight, algorithm="gemm")
    guards.check()
    patches = last_program().code.patches
    patches["offset"][patches["array"] == {"the result": 2, "scratch": 3}[array]] += 64
    nc.conv2d(x, weight, algorithm="gemm")
    repeats.shared.cache_clear()
    with pytest.raises(AssertionError, match="guard byte"):
        guards.check()


def test_a_frozen_model_is_one_list_that_threads_can_share(noise, last_program):
    model = every_layer()
    frozen, inputs = model.freeze(), list(noise(40, 3, 2, 12, 12))
    frozen(inputs[0]), frozen(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(frozen, inputs))
    assert not always_exits(last_program())
    for x, y in zip(inputs, results, strict=True):
        assert_close(y, model(x))
    assert_close(pickle.loads(pickle.dumps(frozen))(inputs[0]), results[0])


def test_a_frozen_model_reuses_its_arena(noise, last_program):
    frozen = nn.Sequential(*(nn.Conv2d(16, 16, 1) for _ in range(12))).freeze()
    x = nc.channels_last(noise(1, 16, 64, 64))
    first, second = frozen(x), frozen(x)
    assert not np.shares_memory(second, frozen(x))
    np.testing.assert_array_equal(first, second)
    assert last_program().arena_bytes < 4 * x.nbytes


def test_a_users_own_layer_runs_every_time(noise):
    class Counting(nn.ReLU):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x)

    frozen = nn.Sequential(nn.Conv2d(2, 4, 3), Counting()).freeze()
    for _ in range(4):
        frozen(noise(1, 2, 5, 5))
    assert Counting.calls == 4


def test_tuples_and_arrays_are_laid_out_as_the_compiled_loop_expects():
    arrays = np.ones(3)[1:], np.ones(2)
    for number, array in enumerate(arrays):
        item = ctypes.c_size_t.from_address(id(arrays) + program.FIRST_ITEM + 8 * number).value
        assert item == id(array)
        assert ctypes.c_size_t.from_address(item + program.DATA).value == array.ctypes.data
