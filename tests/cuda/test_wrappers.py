"""A fused epilogue and packed weights survive the padding modes, batch chunks and conversions."""

from collections import Counter

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.task import RELU, Epilogue
from tests.helpers import assert_close, needs

pytest.importorskip("numba_cuda")
from numbaconv.cuda.runtime import emulated

pytestmark = needs("emulator")
each_pass = pytest.mark.parametrize("name", ["conv2d", "conv2d_backward"])
each_wrapper = pytest.mark.parametrize(
    ("algorithm", "mode", "chunks"),
    [
        ("gemm", "reflect", 1),
        ("gemm", "zeros", 3),
        ("tiled", "circular", 3),
        ("tensor_core", "zeros", 1),
        ("tensor_core", "replicate", 3),
    ],
)


@pytest.fixture
def launched(monkeypatch):
    """How often each kernel was launched, by the first word of its name."""
    counts, launch = Counter(), emulated.Emulated.launch

    def counted(runtime, what, *arrays):
        counts[what.kernel.py_func.__name__.partition("_")[0]] += 1
        launch(runtime, what, *arrays)

    monkeypatch.setattr(emulated.Emulated, "launch", counted)
    return counts


@pytest.fixture
def wrapped(name, algorithm, mode, chunks, random, replan):
    """A function that prepares the pass's one step, and the step's right result."""
    dtype = np.float16 if algorithm == "tensor_core" else np.float32
    x, dy = random.standard_normal((2, 5, 8, 4, 5)).astype(dtype)
    weight, bias = (random.standard_normal(shape).astype(dtype) for shape in [(8, 8, 3, 3), 8])
    if chunks > 1:  # room for two padded images, so the five go as two, two and one
        replan(emulated.MULTIPROCESSORS, MOST_ELEMENTS=2 * 8 * 6 * 7)
    options = {"padding": 1, "padding_mode": mode}
    if name == "conv2d":
        arrays = x, weight, bias
        expected = nc.reference.conv2d(*arrays, **options)
    else:
        arrays, options = (dy, x, weight), options | {"needs": ["input"]}
        expected = nc.reference.conv2d_backward(*arrays, **options).input
    options |= {"device": "emulator", "algorithm": algorithm}
    return lambda: getattr(nc, name).prepare(*arrays, **options).steps[0], expected


@each_pass
@each_wrapper
def test_the_epilogue_is_fused(wrapped, algorithm, chunks, launched, random):
    prepare, plain = wrapped
    dtype = prepare().task.results[0].dtype
    addend, gate = random.standard_normal((2, *plain.shape)).astype(dtype)
    for epilogue, expected in [
        (RELU._replace(addend=addend), (plain + addend).clip(0)),
        (Epilogue(addend, gate=gate), np.where(gate > 0, plain + addend, 0)),
    ]:
        step = prepare()
        assert step.fuse(epilogue)
        assert_close(*step.run(), expected)
    assert launched[algorithm.partition("_")[0]] == 2 * chunks


@each_pass
@each_wrapper
def test_frozen_weights_are_packed_once(wrapped, launched):
    (prepare, expected), cache, packs = wrapped, {}, []
    step = prepare()
    step.keep_weights_in(cache)
    for _ in range(2):
        launched.clear()
        assert_close(*step.run(), expected)
        packs.append(launched["pack"])  # `tensor_core` also packs its source, in every run
    assert len(cache) == 1
    assert packs[1] == packs[0] - 1


def test_an_infinite_weight_keeps_the_epilogue_of_a_folded_gradient(random):
    x, dy, gate = random.standard_normal((3, 2, 4, 5, 6), np.float32)
    weight = random.standard_normal((4, 4, 3, 3), np.float32)
    weight[1, 2, 0, 0] = np.inf
    options = {"padding": 1, "padding_mode": "reflect", "needs": ["input"]}
    with np.errstate(invalid="ignore"):
        plain = nc.reference.conv2d_backward(dy, x, weight, **options).input
    call = nc.conv2d_backward.prepare(dy, x, weight, **options, device="emulator", algorithm="gemm")
    assert call.steps[0].fuse(Epilogue(gate=gate))
    np.testing.assert_allclose(call.run().input, np.where(gate > 0, plain, 0), atol=1e-4)


def test_cached_weights_are_complete_before_another_stream_can_use_them(launched, monkeypatch):
    waits = []
    monkeypatch.setattr(emulated.Emulated, "synchronize", lambda _: waits.append(dict(launched)))
    x, weight = np.ones((1, 8, 4, 5), np.float32), np.ones((8, 8, 3, 3), np.float32)
    (step,) = nc.conv2d.prepare(x, weight, device="emulator", algorithm="gemm").steps
    step.run()
    assert waits == []
    launched.clear()
    step.keep_weights_in({})
    step.run()
    step.run()
    assert waits == [{"pack": 1}]
