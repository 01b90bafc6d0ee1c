"""Accuracy, locality and memory. The contract test holds repeatability."""

import tracemalloc
from functools import partial

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.window import ceil_div
from numbaconv.cpu.conv.gemm import chunks
from numbaconv.cpu.simd import lanes
from tests.helpers import MODES, ORDERS, assert_close, fake_array

each_order = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
LANES = lanes(4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sums_of_millions_of_terms(dtype, random):
    x, dy = random.random((2, 3, 1, 2000, 1500), dtype)  # all positive: errors cannot cancel out
    grads = nc.conv2d_backward(dy, x, np.ones((1, 1, 1, 1), dtype), needs=("weight", "bias"))
    assert_close(grads.weight.ravel(), (x * dy.astype(np.float64)).sum()[None])
    assert_close(grads.bias, dy.sum(dtype=np.float64)[None])
    assert_close(nc.global_avg_pool2d(x), x.mean((2, 3), np.float64))
    assert_close(nc.conv2d(x[0, 0], dy[0, 0]), (x[0] * dy[0].astype(np.float64)).sum()[None, None])


@pytest.mark.parametrize("mode", ["replicate", "circular"])
def test_a_million_padded_pixels_fold_accurately(mode, random):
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
    unspoiled = results(nc, x, dy, device=device)
    spoiled = results(nc, marked(x, mark), marked(dy, mark), device=device)
    for mask, before, after in zip(covered, unspoiled, spoiled, strict=True):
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

    x, weight, name = fake_array(*x_shape), fake_array(*weight_shape), f"conv{len(x_shape) - 2}d"
    (step,) = getattr(nc, name).prepare(x, weight, **options).steps
    dy = fake_array(*step.shape)
    allowed = (x.nbytes + dy.nbytes) // 20 + 2 * weight.nbytes + 64 * 2**20
    assert step.workspace_bytes <= allowed
    assert (
        nc.explain(getattr(nc, f"{name}_backward"), dy, x, weight, **options).workspace_bytes
        <= allowed
    )


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
def test_explain_accounts_for_all_scratch(dtype):
    """In an ordinary call, whose weights are not integers. No array gets a converted copy."""
    x = np.ones((1, 18, 500, 500), dtype)
    weight = np.full((20, 18, 3, 3), 0.3, "float32" if dtype == "uint8" else dtype)
    dy = nc.conv2d(x, weight, padding=1)
    for function, arguments in [
        (nc.conv2d, (x, weight, None, 1, 1)),
        (nc.conv2d_backward, (dy, x, weight, 1, 1)),
        (nc.max_pool2d_backward, (dy[:, :18], x, 3, 1, 1)),
    ]:
        announced = nc.explain(function, *arguments).workspace_bytes
        for _ in range(2):  # the second call is recorded
            function(*arguments)
        for run in function.prepare(*arguments).run, partial(function, *arguments):
            tracemalloc.start()
            results = run()
            kept, peak = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            del results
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


def call_of(need, x, weight, dy, **options):
    """One pass, as a function, its arguments and its options."""
    name = f"conv{x.ndim - 2}d"
    if need == "forward":
        return getattr(nc, name), (x, weight), options
    return getattr(nc, f"{name}_backward"), (dy, x, weight), options | {"needs": [need]}


def promised_bytes(need, x, weight, dy, groups=1):
    """Activations, weights that are packed in whole vectors, and 64 MiB."""
    columns = weight.shape[1] if need == "input" else weight.shape[0] // groups
    packed = weight.size // columns * ceil_div(columns, LANES) * LANES * 4
    return x.nbytes + dy.nbytes + packed + 64 * 2**20


def traced(function, *arguments, **options):
    """The result, and the peak of the memory that it took."""
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("need", ["forward", "input", "weight"])
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((1, 1, 2**21), (1, 1, 2**20), {}),
        ((2, 1, 1500, 1500), (1, 1, 1001, 1001), {"padding": 500, "padding_mode": "reflect"}),
        ((1, 2, 20, 20, 20), (2, 1, 101, 101, 101), {"padding": 50, "groups": 2}),
        ((1, 1, 2**21), (1, 1, 2**20), {"stride": 2**20}),
        ((1, 4 * 10**6, 1), (2, 4 * 10**6, 1), {}),
        ((1, 2, 1), (4 * 10**6, 2, 1), {}),
        ((1, 10**5, 2), (256, 10**5, 1), {"padding": 2000, "padding_mode": "circular"}),
    ],
)
def test_huge_kernels_keep_the_memory_promise(x_shape, weight_shape, options, need, replan):
    replan(256)
    x, weight = fake_array(*x_shape), fake_array(*weight_shape)
    forward, *_ = call_of("forward", x, weight, None)
    dy = fake_array(*forward.prepare(x, weight, **options, algorithm="direct").steps[0].shape)
    function, arguments, named = call_of(need, x, weight, dy, **options, algorithm="gemm")
    plan, tables = traced(nc.explain, function, *arguments, **named)
    allowed = promised_bytes(need, x, weight, dy, options.get("groups", 1))
    assert tables + plan.workspace_bytes <= allowed


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float16", {"padding": 1, "padding_mode": "reflect"}),
        ("float16", {"padding": 40, "padding_mode": "replicate"}),
        ("float32", {"padding": 40, "padding_mode": "replicate"}),
        ("float16", {"algorithm": "direct"}),
        ("float32", {"algorithm": "direct"}),
    ],
)
def test_wide_sums_of_a_huge_image_keep_the_memory_promise(dtype, options, replan):
    replan(256)
    x, weight = np.empty((1, 1, 9001, 9001), dtype), np.ones((1, 1, 3, 3), dtype)
    side = (8998 + 2 * options.get("padding", 0)) // 4 + 1
    dy = np.empty((1, 1, side, side), dtype)
    plan = nc.explain(nc.conv2d_backward, dy, x, weight, 4, **options, needs=["input"])
    assert plan.workspace_bytes <= promised_bytes("input", x, weight, dy)


def run_within_promise(need, x, weight, dy, **options):
    """One pass's result. Its peak counts the planning, and so the tables that the plan keeps."""
    function, arguments, named = call_of(need, x, weight, dy, **options)
    result, peak = traced(function, *arguments, **named)
    result = result if need == "forward" else getattr(result, need)
    announced = nc.explain(function, *arguments, **named).workspace_bytes
    assert peak - result.nbytes - 2**20 <= announced <= promised_bytes(need, x, weight, dy)
    return result


def test_a_million_taps_in_memory(random):
    taps = 2**20
    x, weight = random.random((1, 1, taps + 3), np.float32), random.random((1, 1, taps), np.float32)
    dy = random.random((1, 1, 4), np.float32)
    nc.conv1d_backward(dy, x[..., :6], weight[..., :3], algorithm="gemm")  # compiles
    signal, kernel, gradient = (array.ravel().astype(np.float64) for array in (x, weight, dy))
    y, dweight = (
        run_within_promise(need, x, weight, dy, algorithm="gemm") for need in ("forward", "weight")
    )
    assert_close(y.ravel(), np.correlate(signal, kernel))
    assert_close(dweight.ravel(), np.correlate(signal, gradient))
    # With the long signal as `dy`, the input gradient is four sums of a million terms.
    dx = run_within_promise("input", dy, weight, x, padding=taps - 1, algorithm="gemm")
    assert_close(dx.ravel(), np.convolve(signal, kernel, "valid"))


def test_a_huge_float16_input_gradient_in_memory(random):
    x, weight = np.empty((1, 16, 1601, 1601), np.float16), np.ones((1, 16, 1, 1), np.float16)
    dy = random.integers(-9, 9, (1, 1, 202, 202)).astype(np.float16)
    options = {"stride": 8, "padding": 4, "padding_mode": "reflect"}
    nc.conv2d_backward(
        dy[..., :3, :3], x[..., :9, :9], weight, **options, needs=["input"]
    )  # compiles
    dx = run_within_promise("input", x, weight, dy, **options)
    expected = nc.conv_transpose2d(np.float32(dy), np.ones((1, 1, 1, 1), "f4"), **options)
    assert (dx.view(np.int16) == np.float16(expected).view(np.int16)).all()


@each_order
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options", "table_bytes", "buffer_bytes"),
    [
        ((2, 2, 19), (3, 2, 21), {"padding": [(45, 7)], "stride": 2}, 11_000, 250),
        ((1, 4, 5, 3), (6, 2, 3, 2), {"padding": [(7, 1), (0, 2)], "groups": 2}, 4000, 350),
        ((1, 2, 7, 6), (2, 2, 5, 6), {"padding": 2, "dilation": (2, 1)}, 16_000, 1000),
        ((3, 270, 4), (290, 270, 1), {"padding": 2}, 20_000, 10_000),
        ((1, 21, 2, 3, 4), (21, 1, 1, 1, 2), {"padding": 1, "groups": 21}, 9000, 10**4),
    ],
)
def test_chunks_add_up(
    x_shape,
    weight_shape,
    options,
    table_bytes,
    buffer_bytes,
    mode,
    order,
    random,
    replan,
    monkeypatch,
    guarded,
):
    """With tiny limits, small problems are cut up as huge ones are."""
    monkeypatch.setattr(chunks, "TABLE_BYTES", table_bytes)
    monkeypatch.setattr(chunks, "BUFFER_BYTES", buffer_bytes)
    replan(2)

    def integers(*shape):
        return random.integers(-3, 4, shape).astype(np.float32)

    name, options = f"conv{len(x_shape) - 2}d", options | {"padding_mode": mode}
    x, weight = order(integers(*x_shape)), order(integers(*weight_shape))
    dy = order(integers(*getattr(nc.reference, name)(x, weight, **options).shape))
    for function, arrays in [
        (name, (x, weight, integers(len(weight)))),
        (f"{name}_backward", (dy, x, weight)),
    ]:
        results = getattr(nc, function)(*arrays, **options, algorithm="gemm")
        np.testing.assert_equal(results, getattr(nc.reference, function)(*arrays, **options))
    guarded()


@pytest.mark.parametrize("mode", MODES)
def test_direct_sums_a_plane_in_rounds(mode, random, replan):
    replan(2, SCRATCH_BYTES=1)
    dy, weight = np.float32(random.integers(-3, 4, (2, 1, 1, 5, 5)))
    arguments, options = (dy, weight, np.float32([7]), 2, 3), {"padding_mode": mode}
    plan = nc.explain(nc.conv_transpose2d, *arguments, **options, algorithm="direct")
    result = nc.conv_transpose2d(*arguments, **options, algorithm="direct")
    assert plan.workspace_bytes < 8 * result.size
    np.testing.assert_equal(result, nc.reference.conv_transpose2d(*arguments, **options))
