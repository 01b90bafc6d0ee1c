"""The tuned pools and depthwise kernels: their cost, and the values that they could mishandle."""

from itertools import product

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.task import RELU
from numbaconv.functional import pooling
from tests.cuda.budget import cost_of
from tests.cuda.test_machine_code import faults
from tests.helpers import ORDERS, assert_close, dtype_named, fake_array, needs

pytest.importorskip("numba_cuda")
from numbaconv.cuda.runtime import emulated

pytestmark = needs("emulator")
in_each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
EMULATOR = {"device": "emulator"}


def traced_cost(function, arguments, counted, **options):
    return cost_of(nc.trace(function)(*arguments, **options), *counted)


def least_used_share(order, stride):
    """A warp's run of a row starts anywhere in a sector, and a stride skips part of the run."""
    return 0.8 if order is nc.channels_last else 0.65 / stride


def pool_costs(stem, x, *window):
    """Those of each pass, by name."""
    maximum, average, maximum_backward, average_backward = (
        getattr(nc, f"{stem}{kind}_pool2d{suffix}")
        for suffix, kind in product(("", "_backward"), ("max", "avg"))
    )
    y, indices = maximum(x, *window, return_indices=True, **EMULATOR)
    forward, backward = (x, *window), (y, x, *window)
    return {
        "maximum": traced_cost(maximum, forward, (x, y)),
        "with indices": traced_cost(maximum, forward, (x, y, indices), return_indices=True),
        "by indices": traced_cost(maximum_backward, backward, (y, indices, x), indices=indices),
        "by search": traced_cost(maximum_backward, backward, (y, x, x)),
        "average": traced_cost(average, forward, (x, y)),
        "average gradient": traced_cost(average_backward, backward, (y, x)),
    }


@in_each_order
@pytest.mark.parametrize("window", [(2, 2), (3, 2, 1), (3, 1, 1)], ids=str)
def test_what_a_pool_costs(window, order, random):
    x = order(random.standard_normal((1, 24, 37, 59), np.float32))
    for name, cost in pool_costs("", x, *window).items():
        searches_nine_times = name == "by search" and window == (3, 1, 1)
        assert cost.instructions_per_byte <= (12.5 if searches_nine_times else 10), name
        assert cost.used_share >= least_used_share(order, 2), name


@in_each_order
@pytest.mark.parametrize("shape", [(8, 40, 7, 7), (8, 8, 13, 15)], ids=str)
def test_what_a_global_pool_costs(shape, order, random):
    x = order(random.standard_normal(shape, np.float32))
    for name, cost in pool_costs("adaptive_", x, 1).items():
        assert cost.instructions_per_byte <= 10, name
        assert cost.used_share >= (0.8 if order is nc.channels_last else 0.5), name


@in_each_order
@pytest.mark.parametrize("outputs", [2, (4, 5), 7], ids=str)
def test_what_an_adaptive_pool_costs(outputs, order, random):
    x = order(random.standard_normal((2, 24, 37, 59), np.float32))
    for name, cost in pool_costs("adaptive_", x, outputs).items():
        assert cost.instructions_per_byte <= 10, name
        assert cost.used_share >= 0.8 or order is not nc.channels_last, name


@in_each_order
@pytest.mark.parametrize(
    ("size", "stride", "budget"), [(3, 1, 10), (3, 2, 10), (5, 1, 16), (7, 1, 24)]
)
def test_what_depthwise_costs(size, stride, budget, order, random, replan):
    replan(1)  # so that these small arrays fill the GPU, as a layer's would
    x = order(random.standard_normal((2, 8, 47, 59), np.float32))
    weight = random.standard_normal((8, 1, size, size), np.float32)
    options = {"stride": stride, "padding": size // 2, "groups": 8}
    y = nc.conv2d(x, weight, **options, **EMULATOR)
    assert_close(y, nc.reference.conv2d(x, weight, **options))
    costs = [traced_cost(nc.conv2d, (x, weight), (x, weight, y), **options)]
    for needed in ("input", "weight"):
        given = y, x, weight
        costs.append(traced_cost(nc.conv2d_backward, given, given, needs=[needed], **options))
    assert max(cost.instructions_per_byte for cost in costs) <= budget
    assert min(cost.used_share for cost in costs) >= least_used_share(order, stride)


@in_each_order
@pytest.mark.parametrize(("channels", "size"), [(3, 5), (1, 15)])
def test_what_an_image_filter_costs(channels, size, order, random, replan):
    """Its arithmetic alone fills the budget for each byte, so count for each multiply-add."""
    replan(1)
    x = order(random.standard_normal((1, channels, 79, 101), np.float32))
    weight = random.standard_normal((channels, channels, size, size), np.float32)
    calls = [nc.trace(nc.conv2d)(x, weight, padding="same")]
    for needed in ("input", "weight"):
        calls.append(nc.trace(nc.conv2d_backward)(x, x, weight, padding="same", needs=[needed]))
    macs_per_byte = x[0, 0].size * weight.size / x.nbytes
    assert max(cost_of(each, x).instructions_per_byte for each in calls) <= 4 * macs_per_byte


def with_ties_and_non_finite_values(shape, random):
    x = random.integers(-4, 0, shape).astype(np.float32)
    x[:, 0], x[:, 1][random.random(x[:, 1].shape) < 0.1] = -np.inf, np.nan
    return x


@in_each_order
@pytest.mark.parametrize(
    ("name", "window", "algorithm"),
    [
        ("max_pool2d", (3, 2, 1), "patch"),
        ("adaptive_max_pool2d", ((2, 3),), "adaptive"),
        ("max_pool2d", (3, 1, 1), "patch"),
        ("adaptive_max_pool2d", ((8, 7),), "adaptive"),
        ("adaptive_max_pool2d", (1,), "adaptive"),
        ("adaptive_max_pool2d", (1,), "direct"),
    ],
)
def test_the_same_pixel_wins_as_in_the_reference(name, window, algorithm, order, random):
    x = order(with_ties_and_non_finite_values((1, 3, 35, 31), random))
    found = getattr(nc, name)(x, *window, return_indices=True, algorithm=algorithm, **EMULATOR)
    expected = getattr(nc.reference, name)(x, *window, return_indices=True)
    for result, right in zip(found, expected, strict=True):
        np.testing.assert_array_equal(result, right)


@pytest.mark.parametrize("stray", [0, -1, 99, 2**32 + 40, 7 * 9 - 1])
@pytest.mark.parametrize(
    ("name", "window"), [("max_pool2d", (3, 2, 1)), ("adaptive_max_pool2d", ((4, 5),))]
)
def test_a_stray_index_makes_its_window_nan(name, window, stray, random, monkeypatch):
    monkeypatch.setattr(pooling, "check_windows", lambda *_: None)  # as on a GPU
    x = random.standard_normal((1, 2, 7, 9), np.float32)
    dy, indices = getattr(nc, name)(x, *window, return_indices=True, **EMULATOR)
    indices[0, 0, 2, 2] = stray  # pixel 40 lies in this window
    tuned, plain = (
        getattr(nc, f"{name}_backward")(dy, x, *window, indices=indices, algorithm=each, **EMULATOR)
        for each in ("auto", "direct")
    )
    assert np.isnan(tuned).sum() == 9
    np.testing.assert_allclose(tuned, plain, rtol=1e-6)


@pytest.mark.parametrize("algorithm", ["depthwise", "stencil"])
def test_a_weight_gradient_has_no_term_beyond_the_last_output(algorithm):
    x, weight = np.ones((1, 4, 11, 3), np.float32), np.ones((4, 1, 3, 3), np.float32)
    x[..., -1, :] = np.inf  # only the filter's last row reaches it
    dy = np.ones((1, 4, 9, 1), np.float32)
    grads = nc.conv2d_backward(
        dy, x, weight, groups=4, algorithm=algorithm, needs=["weight"], **EMULATOR
    )
    np.testing.assert_array_equal(grads.weight[:, 0, :, 0], [[9, 9, np.inf]] * 4)


@in_each_order
def test_depthwise_fuses_the_epilogue(order, random):
    x, addend, gate = map(order, random.standard_normal((3, 2, 5, 9, 6), np.float32))
    weight, bias = random.standard_normal((5, 1, 3, 3), np.float32), np.arange(5, dtype=np.float32)
    call = nc.conv2d.prepare(x, weight, bias, padding=1, groups=5, **EMULATOR)
    assert call.steps[0].fuse(RELU._replace(addend=addend, gate=gate))
    y = nc.reference.conv2d(x, weight, bias, padding=1, groups=5)
    assert_close(call.run(), np.maximum(y + addend, 0) * (gate > 0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_padding_loses_to_any_short_float(dtype, random):
    x = (-random.random((1, 2, 9, 5))).astype(dtype_named(dtype))
    y = nc.max_pool2d(x, 2, 2, 1, algorithm="patch", **EMULATOR)
    np.testing.assert_array_equal(y.astype(np.float64), nc.reference.max_pool2d(x, 2, 2, 1))


@pytest.mark.parametrize(
    ("name", "x", "window", "expected"),
    [
        ("max_pool2d", fake_array(8, 64, 112, 112), (3, 2, 1), "patch"),
        ("max_pool2d", fake_array(8, 64, 112, 112), (4,), "direct"),
        ("max_pool2d", fake_array(8, 64, 112, 112), ((2, 3), 2), "direct"),
        ("max_pool2d", fake_array(1, 64, 6000, 6000), (2,), "direct"),
        ("max_pool2d", np.ones((1, 1, 4, 4), np.int64), (2,), "direct"),
        ("global_avg_pool3d", fake_array(8, 64, 4, 7, 7), (), "adaptive"),
        ("adaptive_avg_pool3d", fake_array(8, 64, 4, 7, 7), (2,), "direct"),
        ("adaptive_avg_pool2d", fake_array(8, 64, 7, 7), (9,), "direct"),
        ("adaptive_avg_pool1d", fake_array(1, 1, 10**6), (10**4,), "direct"),
    ],
)
def test_auto(name, x, window, expected):
    (step,) = getattr(nc, name).prepare(x, *window, **EMULATOR).steps
    assert step.choice.algorithm == expected


@pytest.mark.parametrize("capability", [(7, 5), (12, 0)], ids="sm_{0[0]}{0[1]}".format)
def test_the_largest_filter_stays_in_registers(capability, tmp_path, monkeypatch):
    found = {}

    def record(self, launch, *arrays):
        if (name := launch.kernel.py_func.__qualname__).startswith(("depthwise", "stencil")):
            found[name] = launch.kernel, launch.signature(arrays)

    monkeypatch.setattr(emulated.Emulated, "launch", record)
    x, weight = np.ones((1, 4, 8, 8), np.float32), np.ones((4, 1, 7, 7), np.float32)
    nc.conv2d_backward(x, x, weight, padding=3, groups=4, **EMULATOR)
    x, weight = np.ones((1, 4, 25, 8), np.float32), np.ones((4, 4, 25, 1), np.float32)
    nc.conv2d_backward(x, x, weight, padding="same", **EMULATOR)
    assert [*found] == [
        "depthwise_k7s1_float32",
        "depthwise_weight_k7s1_float32",
        "stencil_k25s1f4_float32",
        "stencil_weight_k25s1f4_float32",
    ]
    for name, pair in found.items():
        assert not [*faults(name, *pair, capability, tmp_path)]
