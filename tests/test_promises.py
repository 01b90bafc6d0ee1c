"""Accuracy, locality and memory. The contract test holds repeatability."""

import tracemalloc

import numpy as np
import pytest
from helpers import ORDERS, assert_close, stand_in

import numbaconv as nc

each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_of_millions_of_terms(dtype, random):
    x, dy = random.random((2, 3, 1, 2000, 1500), dtype)  # all positive: errors cannot cancel out
    grads = nc.conv2d_backward(dy, x, np.ones((1, 1, 1, 1), dtype), needs=("weight", "bias"))
    assert_close(grads.weight.ravel(), (x * dy.astype(np.float64)).sum()[None])
    assert_close(grads.bias, dy.sum(dtype=np.float64)[None])
    assert_close(nc.global_avg_pool2d(x), x.mean((2, 3), np.float64))
    assert_close(nc.conv2d(x[0, 0], dy[0, 0]), (x[0] * dy[0].astype(np.float64)).sum()[None, None])


@pytest.mark.parametrize("mode", ["replicate", "circular"])
def test_a_million_padded_cells_fold_accurately(mode, random):
    dy, options = random.random(2_000_003, np.float32), {"padding": 10**6, "padding_mode": mode}
    expected = nc.conv_transpose1d(np.float64(dy), [1.0], **options)
    assert_close(nc.conv_transpose1d(dy, np.float32([1]), **options), expected)


def test_a_huge_kernel_that_is_mostly_on_padding(random):
    x, weight = random.random((2, 1, 16, 2**17), np.float32)
    y = nc.conv1d(x, weight, stride=2**17 - 1, padding=[(2**17 - 1, 0)])
    assert_close(
        y.ravel(),
        np.array([x[..., 0].ravel() @ weight[..., -1].ravel(), (np.float64(x) * weight).sum()]),
    )


@pytest.mark.parametrize(
    ("length", "taps", "options"),
    [
        (2**20 + 10, 2**20, {}),
        (11, 3, {"padding": "same", "dilation": 10**8, "padding_mode": "circular"}),
    ],
)
def test_few_windows_on_a_long_axis_go_to_plain_loops(length, taps, options):
    arrays = np.ones(11), np.ones(length), np.ones(taps)
    assert nc.explain(nc.conv1d_backward, *arrays, **options, needs=["input"]).algorithm == "direct"


@each_order
@pytest.mark.parametrize("mark", [np.nan, np.inf, 1e7, -3e38])
@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (3, {"padding": 1}),
        (3, {"padding": 1, "stride": 2}),
        (20, {"padding": 2, "stride": 2, "groups": 2}),
        (20, {"padding": 2, "dilation": 2, "padding_mode": "reflect"}),
        (128, {"padding": 1}),
    ],
)
def test_a_bad_value_stays_local(channels, options, mark, order, random, device):
    """Results whose window does not cover the mark keep their very bits.

    These are too small for Winograd, which has tests of its own.
    """
    x = order(random.standard_normal((2, channels, 7, 8), np.float32))
    weight = random.standard_normal((32, channels // options.get("groups", 1), 3, 3), np.float32)
    dy = order(random.standard_normal(nc.conv2d(x, weight, **options).shape, np.float32))

    def results(lib, x, dy, **extra):
        return lib.conv2d(x, weight, **options, **extra), *lib.conv2d_backward(
            dy, x, weight, **options, **extra
        )

    def marked(array, value):
        array = array.copy("K")
        array[1, 1, 2, 0] = value
        return array

    covered = map(np.isnan, results(nc.reference, marked(x, np.nan), marked(dy, np.nan)))
    clean = results(nc, x, dy, device=device)
    spoiled = results(nc, marked(x, mark), marked(dy, mark), device=device)
    for mask, before, after in zip(covered, clean, spoiled, strict=True):
        assert 0 < mask.mean() < 0.6
        np.testing.assert_array_equal(after[~mask], before[~mask])
        assert (after[mask] != before[mask]).any()


@each_order
@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
def test_a_nan_stays_local_in_pools(name, order, random, device):
    x, dy = order(random.random((1, 3, 9, 9))), order(random.random((1, 3, 4, 4)))
    x[0, 1, 4, 3] = dy[0, 2, 1, 1] = np.nan
    for function, arrays in ((name, (x,)), (f"{name}_backward", (dy, x))):
        expected = getattr(nc.reference, function)(*arrays, 3, 2)
        np.testing.assert_allclose(getattr(nc, function)(*arrays, 3, 2, device=device), expected)


@pytest.mark.parametrize("thread_count", [2, 256])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((64, 256, 224, 224), (256, 256, 3, 3), {"padding": 1}),
        ((1, 1, 20000, 20000), (1, 1, 15, 15), {"padding": 7, "padding_mode": "reflect"}),
        ((1, 1, 10**9), (1, 1, 65), {"padding": "causal"}),
        ((1, 3, 4000, 4000), (64, 3, 7, 7), {"stride": 2}),
        ((1, 2048, 33, 33), (256, 2048, 3, 3), {"padding": 36, "dilation": 36}),
        (
            (1, 16, 8, 8),
            (16, 16, 3, 3),
            {"padding": 5000, "dilation": 5000, "padding_mode": "circular"},
        ),
        ((1, 64, 100, 100, 100), (64, 64, 5, 5, 5), {"stride": 50}),
        ((4096, 1024, 1), (1024, 1024, 1), {}),
    ],
)
def test_scratch_is_bounded(x_shape, weight_shape, options, thread_count, replan):
    """Well inside the promise: the weights twice over, and a few percent of the activations."""
    replan(thread_count)

    x, weight, name = stand_in(*x_shape), stand_in(*weight_shape), f"conv{len(x_shape) - 2}d"
    (step,) = getattr(nc, name).prepare(x, weight, **options).steps
    dy = stand_in(*step.shape)
    allowed = (x.nbytes + dy.nbytes) // 20 + 2 * weight.nbytes + 64 * 2**20
    assert step.workspace_bytes <= allowed
    assert (
        nc.explain(getattr(nc, f"{name}_backward"), dy, x, weight, **options).workspace_bytes
        <= allowed
    )


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_explain_accounts_for_all_scratch(dtype):
    """In particular, no converted copy of the input or the result is made."""
    x = np.ones((1, 18, 500, 500), dtype)
    weight = np.ones((20, 18, 3, 3), "float32" if dtype == "uint8" else dtype)
    dy = nc.conv2d(x, weight, padding=1)
    for function, arguments in [
        (nc.conv2d, (x, weight, None, 1, 1)),
        (nc.conv2d_backward, (dy, x, weight, 1, 1)),
        (nc.max_pool2d_backward, (dy[:, :18], x, 3, 1, 1)),
    ]:
        function(*arguments)
        tracemalloc.start()
        results = function(*arguments)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del results
        announced = nc.explain(function, *arguments).workspace_bytes
        assert peak - kept <= announced + 50_000
        assert announced <= x.nbytes + dy.nbytes + 2**20


@pytest.mark.parametrize(
    ("x_shape", "taps", "outputs", "options", "need"),
    [
        ((1, 8, 8, 10**5), (63, 1), (4, 50_000), {"stride": 2, "padding": "same"}, "input"),
        (
            (4, 8, 1, 10**7),
            (3, 31),
            (1, 10**7),
            {"padding": "same", "algorithm": "direct"},
            "input",
        ),
        ((1, 256, 8, 8), (3, 3), (406, 406), {"padding": 200, "padding_mode": "reflect"}, "weight"),
    ],
)
def test_odd_depthwise_gradients_keep_the_memory_promise(
    x_shape, taps, outputs, options, need, replan
):
    replan(64)
    x, weight = np.empty(x_shape, "f4"), np.empty((x_shape[1], 1, *taps), "f4")
    x = nc.channels_last(x) if need == "weight" else x
    options, dy = {**options, "groups": x_shape[1]}, np.empty((*x_shape[:2], *outputs), "f4")
    plan = nc.explain(nc.conv2d_backward, dy, x, weight, **options, needs=[need])
    assert plan.workspace_bytes <= x.nbytes + dy.nbytes + 64 * 2**20
