"""The kernels that memory bounds: formulas, sums by channel, packing, and the end of split-K."""

from functools import partialmethod
from math import prod

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.formulas import activations, arithmetic, batch_norm, updates
from numbaconv.emulator import Program
from numbaconv.emulator.counts import Counts
from numbaconv.functional import elementwise, losses
from tests.cuda.budget import cost_of
from tests.helpers import ORDERS, assert_close, needs

pytest.importorskip("numba_cuda")
from numbaconv.cuda.conv.packing import PackedAxis, PackedCopy
from numbaconv.cuda.elementwise.grid_stride import FormulaArrays, GridStride
from numbaconv.cuda.elementwise.lanes import VEC4
from numbaconv.cuda.elementwise.sums import sum_kernel
from numbaconv.cuda.runtime import emulated
from numbaconv.cuda.runtime.compiler import THREADS
from numbaconv.cuda.runtime.launch import GpuLaunch

pytestmark = needs("emulator")
each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
# Channels that are odd, few, a multiple of four, and more than a block covers.
each_shape = pytest.mark.parametrize(
    "shape", [(3, 29, 21, 17), (5, 3, 43, 37), (7, 44, 9, 13), (3, 1061, 5, 7)], ids=str
)


def assert_within_budget(traces, *arrays):
    cost = cost_of(traces, *arrays)
    assert cost.instructions_per_byte <= 10
    assert cost.used_share >= 0.8
    assert not any(trace.total.bank_conflicts for trace in traces)


def named(name, traces):
    return [trace for trace in traces if trace.name == name]


def conv_operands(dy):
    return dy, dy[:, :1], np.ones((dy.shape[1], 1, 1, 1), dy.dtype)


def bias_gradient(dy):
    return nc.conv2d_backward(*conv_operands(dy), needs=["bias"], device="emulator").bias


@each_shape
def test_formulas_keep_to_the_budget(shape, random):
    x = nc.channels_last(random.random(shape, np.float32))
    mean, settings = random.random(shape[1], np.float32), [np.ones(256, np.float32)] * 8
    apply, update = nc.trace(elementwise.apply), nc.trace(elementwise.update)
    assert_within_budget(apply(activations.relu, [x]), x, x)
    assert_within_budget(apply(batch_norm.normalise, [x], [mean] * 3), x, x)
    assert_within_budget(update(updates.adam, [x] * 4, settings, [x + 1, x + 2, x + 3]), *[x] * 7)


@each_order
@pytest.mark.parametrize("shape", [(37, 1000, 1), (250, 100, 1), (2, 21, 33, 35)], ids=str)
def test_what_the_loss_costs(shape, order, random):
    logits = order(random.standard_normal(shape, np.float32))
    traces = nc.trace(losses.cross_entropy)(logits, np.zeros(logits[:, 0].shape, np.int64))
    assert len(traces) == 1
    assert (
        cost_of(traces, logits, logits).instructions_per_byte <= 11
    )  # each logit takes two `exp`s


@each_shape
def test_sums_keep_to_the_budget(shape, random):
    x, mean = nc.channels_last(random.random(shape, np.float32)), np.ones(shape[1], np.float32)
    sums = nc.trace(elementwise.channel_sums)
    assert_within_budget(sums(arithmetic.identity, 1, [x]), x)
    assert_within_budget(sums(batch_norm.normalise_sums, 2, [x, x], [mean]), x, x)


@each_order
@pytest.mark.parametrize("shape", [(5, 19, 27, 23), (45, 10, 7, 7), (3, 6, 34, 26)], ids=str)
def test_the_bias_gradient_keeps_to_the_budget(shape, order, random):
    dy = order(random.random(shape, np.float32))
    assert_within_budget(nc.trace(nc.conv2d_backward)(*conv_operands(dy), needs=["bias"]), dy)


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("channels", [1, 3, 12, 255, 256, 257, 1020, 1024, 1028])
def test_each_element_meets_its_channel_once(channels, multiprocessors, random, replan):
    """Integers add up exactly."""
    replan(multiprocessors)
    x = random.integers(-9, 10, (3, channels, 4, 3 + 2000 // channels)).astype(np.float32)
    mean = random.integers(-9, 10, channels).astype(np.float32)
    each = mean[:, None, None]
    y = elementwise.apply(batch_norm.normalise, [x], [mean] * 3, "emulator")
    np.testing.assert_array_equal(y, (x - each) * each + each)
    sums = elementwise.channel_sums(batch_norm.normalise_sums, 2, [x, x], [mean], "emulator")
    np.testing.assert_array_equal(sums, [x.sum((0, 2, 3)), (x * (x - each)).sum((0, 2, 3))])


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize(
    "shape", [(1, 2, 99, 61), (11, 3, 9, 20), (301, 5, 1, 3), (7, 1, 31, 9), (9, 40, 1, 1)], ids=str
)
def test_each_plane_is_summed_once(shape, multiprocessors, random, replan):
    replan(multiprocessors)
    dy = random.integers(-9, 10, shape).astype(np.float32)
    np.testing.assert_array_equal(bias_gradient(dy), dy.sum((0, 2, 3)))


@each_order
@pytest.mark.parametrize("side", [99, 100])
def test_sums_are_compensated_and_keep_what_is_not_finite(side, order, replan):
    replan(1)
    dy = np.full((5, 4, side, side), 0.1, np.float32)
    dy[2, 1, 3, 4], dy[4, 2, -1, -1] = np.inf, np.nan
    dy[0, 3, 0, 0], dy[4, 3, 5, 6] = np.inf, -np.inf
    expected = [dy[:, 0].sum(dtype=np.float64), np.inf, np.nan, np.nan]
    np.testing.assert_allclose(bias_gradient(order(dy)), expected, rtol=1.2e-7)


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float16"])
def test_vec4s_of_mixed_dtypes(dtype, random):
    x, addend = random.integers(0, 99, (2, 5, 8))
    x, addend = x.astype(dtype), (addend - 99).astype(np.float32)
    y = elementwise.apply(activations.add_relu, [x, addend], device="emulator")
    np.testing.assert_array_equal(y, (x + addend).clip(0))


def test_offsets_pass_32_bits():
    """Only the grid's first block runs, so nearly all of the array is never touched."""
    x, sums = np.zeros(2**31 + 4, np.uint8), np.zeros(4, np.float32)
    x[:4], x[-4:], x.flags.writeable = [1, 2, 3, 4], [10, 20, 30, 40], False
    function = sum_kernel(arithmetic.identity, 1, VEC4, sums.dtype)
    launch = GpuLaunch(function, 1, THREADS, (GridStride(x.size, channels=4, stride=2**31),))
    emulated.Emulated().launch(launch, FormulaArrays((x,), (), (sums,)))
    assert sums.tolist() == [11, 22, 33, 44]


@pytest.mark.parametrize("seed", range(4))
def test_any_copy_is_packed_with_no_bank_conflict(seed, monkeypatch):
    random, runtime, counts = np.random.default_rng(seed), emulated.Emulated(), Counts()
    monkeypatch.setattr(Program, "run", partialmethod(Program.run, observer=counts))
    for _ in range(25):
        shape = random.choice([1, 2, 3, 6, 8, 9, 20, 32, 33, 70], random.integers(1, 5))
        if prod(shape) > 30_000:
            continue
        array = random.random(shape, np.float32)
        view = array.transpose(random.permutation(array.ndim))
        sizes = zip(view.shape, view.strides, random.choice([1, 1, 4], array.ndim), strict=True)
        axes = [PackedAxis.of(length, stride // 4, int(each)) for length, stride, each in sizes]
        expected = np.pad(view, [(0, axis.length.value - axis.filled) for axis in axes])
        copy = PackedCopy(axes, array.dtype).of(runtime, array.ravel())
        np.testing.assert_array_equal(copy, expected.ravel(), str(axes))
    assert counts.total.shared_requests > counts.total.bank_conflicts == 0


@each_order
@pytest.mark.parametrize(
    ("weight_shape", "groups"), [((83, 58, 3, 3), 1), ((101, 123, 1, 1), 1), ((150, 1, 5, 5), 150)]
)
def test_weights_are_packed_and_unpacked_within_the_budget(weight_shape, groups, order):
    weight = order(np.ones(weight_shape, np.float32))
    x = order(np.ones((1, weight_shape[1] * groups, 5, 5), np.float32))
    options = {"groups": groups, "stride": 2, "algorithm": "gemm" if groups == 1 else "depthwise"}
    dy = nc.conv2d(x, weight, **options, device="emulator")
    traces = nc.trace(nc.conv2d)(x, weight, **options)
    traces += nc.trace(nc.conv2d_backward)(dy, x, weight, **options, needs=["input", "weight"])
    packs = named("pack", traces)
    assert len(packs) == 3
    for trace in packs:
        assert_within_budget([trace], weight, weight)


def test_split_sums_are_added_within_the_budget():
    x, weight = np.ones((3, 90, 15, 13), np.float32), np.ones((21, 90, 3, 3), np.float32)
    bias, dy = np.ones(21, np.float32), np.ones((3, 21, 13, 11), np.float32)
    traces = nc.trace(nc.conv2d)(x, weight, bias, algorithm="gemm")
    assert_within_budget(named("finish_splits", traces), *[dy] * 3)  # two splits at least
    traces = nc.trace(nc.conv2d_backward)(dy, x, weight, needs=["weight"], algorithm="gemm")
    assert_within_budget(named("add_partial_sums", traces), *[np.ones((9, 92, 24), "f4")] * 3)


@each_order
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((2, 6, 7, 8, 9), (10, 3, 3, 4, 5), {"stride": (2, 3, 2), "groups": 2}),
        ((1, 5, 9, 9, 20), (7, 5, 2, 1, 7), {"stride": (3, 2, 6), "dilation": (1, 1, 2)}),
        # These axes are too short to have a pixel of every phase.
        ((1, 5, 1, 2, 1), (3, 5, 3, 4, 3), {"stride": 3, "padding": 2}),
    ],
)
def test_all_stride_phases_are_packed_in_one_launch(x_shape, weight_shape, options, order, random):
    x, weight = (
        order(random.standard_normal(shape, np.float32)) for shape in (x_shape, weight_shape)
    )
    dy = random.standard_normal(nc.reference.conv3d(x, weight, **options).shape, np.float32)
    options = options | {"needs": ["input"]}
    traces = nc.trace(nc.conv3d_backward)(dy, x, weight, **options, algorithm="gemm")
    assert len(named("pack", traces)) == 1
    dx = nc.conv3d_backward(dy, x, weight, **options, algorithm="gemm", device="emulator").input
    assert_close(dx, nc.reference.conv3d_backward(dy, x, weight, **options).input)
