"""Ordinary host code under `nc.emulate()`."""

import importlib
import math
import unittest

import numpy as np
import pytest

import numbaconv as nc
from tests.helpers import needs

pytest.importorskip("numba_cuda")
from numba import cuda
from numba.cuda import random

pytestmark = needs("emulator")


@cuda.jit
def double(x):
    index = cuda.grid(1)
    if index < x.size:
        x[index] += x[index]


@pytest.fixture
def traces():
    with nc.emulate() as launched:
        yield launched


def test_slices_and_copies(traces):
    x = cuda.to_device(np.arange(12, dtype=np.float32).reshape(3, 4))
    double[1, 32](x[:, 1])
    x[0].copy_to_device(x[2])
    x[1, 2:] = -1
    assert x.copy_to_host().tolist() == [[8, 18, 10, 11], [4, 10, -1, -1], [8, 18, 10, 11]]
    assert (x[2, 1], traces[0].heading) == (18, "double[1, 32]")


def test_a_signature_and_forall(traces):
    @cuda.jit("void(float32[::1], float32)")
    def fill(x, value):
        index = cuda.grid(1)
        if index < x.size:
            x[index] = value

    fill.forall(2000)(x := cuda.device_array(2000, np.float32), 3)
    assert (x.copy_to_host() == 3).all()
    assert fill.get_regs_per_thread() == traces[0].registers
    for wrong in cuda.device_array(4), cuda.device_array((2, 2), np.float32), x[::2]:
        with pytest.raises(TypeError, match="x is not what the kernel's signature says"):
            fill[1, 1](wrong, 3)


@pytest.mark.parametrize("allocate", ["pinned_array", "mapped_array", "managed_array"])
def test_streams_and_kinds_of_memory(allocate, traces):
    stream, x = cuda.stream(), getattr(cuda, allocate)(8, np.float32)
    x[:] = range(8)
    with stream.auto_synchronize():
        on_device = cuda.to_device(x, stream) if allocate == "pinned_array" else x
        double[1, 8, stream](on_device)
        if on_device is not x:
            on_device.copy_to_host(x, stream)
    assert x.tolist() == [*range(0, 16, 2)]


def test_events_give_no_time(traces):
    start, stop = cuda.event(), cuda.event()
    start.record()
    stop.record()
    stop.synchronize()
    assert math.isnan(cuda.event_elapsed_time(start, stop))


def test_queries(traces):
    device = cuda.get_current_device()
    assert (cuda.is_available(), len(cuda.gpus), "emulator" in device.name) == (True, 1, True)
    assert (device.compute_capability, device.WARP_SIZE) == ((9, 0), 32)
    with pytest.raises(AttributeError, match="the emulated device has no CLOCK_RATE"):
        _ = device.CLOCK_RATE


def test_random_numbers_are_those_of_the_same_generator_on_the_host(traces):
    @cuda.jit
    def draw(states, x):
        x[cuda.grid(1)] = random.xoroshiro128p_uniform_float32(states, cuda.grid(1))

    states = random.create_xoroshiro128p_states(64, seed=1)
    on_host = states.copy_to_host()
    draw[2, 32](states, x := cuda.device_array(64, np.float32))
    expected = [random.xoroshiro128p_uniform_float32(on_host, thread) for thread in range(64)]
    assert x.copy_to_host().tolist() == expected


def test_what_is_not_supported_is_named(traces):
    @cuda.jit
    def wait_for_all():
        cuda.cg.this_grid().sync()

    with pytest.raises(NotImplementedError, match="barrier across the grid"):
        wait_for_all[1, 1]()
    with pytest.raises(NotImplementedError, match="between processes"):
        cuda.device_array(1).get_ipc_handle()


def test_numba_is_left_as_it_was_even_after_an_exception():
    def state():
        owners = cuda, cuda.driver.driver, cuda.devices, type(double), type(cuda.gpus)
        return cuda.is_available(), [dict(vars(owner)) for owner in owners]

    before = state()
    with pytest.raises(RuntimeError, match="race"), nc.emulate():
        double[(1, 2), 4](cuda.to_device(np.ones(4)))
    assert state() == before


def test_the_library_does_not_take_the_emulated_device_for_a_gpu():
    before = [(device.name, device.available) for device in nc.devices()]
    with nc.emulate():
        assert [(device.name, device.available) for device in nc.devices()] == before


# `cg`, `laplace` and `sessionize` need a barrier across the grid. `random` draws 450 million.
EXAMPLES = "cpointer cpu_gpu_compat ffi globals matmul montecarlo reduction ufunc vecadd"


@pytest.mark.filterwarnings("ignore::numba.cuda.core.errors.NumbaPerformanceWarning")
@pytest.mark.parametrize("name", EXAMPLES.split())
def test_an_example_from_numba_cudas_documentation(name, traces):
    module = importlib.import_module(f"numba.cuda.tests.doc_examples.test_{name}")
    suite = unittest.defaultTestLoader.loadTestsFromModule(module)
    if function := getattr(module, f"test_{name}", None):
        suite.addTest(unittest.FunctionTestCase(function))
    result = suite.run(unittest.TestResult())
    assert not [text for _, text in (*result.errors, *result.failures, *result.skipped)]
    assert traces
