"""The matrices, the choice, and above all the guard."""

import re
from itertools import product

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.cpu.conv import winograd
from numbaconv.cpu.conv.winograd import early_exit
from numbaconv.cpu.conv.winograd.matrices import MinimalFilter
from numbaconv.cpu.runtime.launch import Launch
from numbaconv.functional import repeats
from tests.helpers import ORDERS, assert_close

MARKS = [np.nan, np.inf, -np.inf, 1e7, 1e30, -3e38]
REGIONS = {
    "one value": np.s_[1, 3, 5, 6],
    "a corner": np.s_[0, :, 0, 0],
    "the last row": np.s_[1, :, -1],
    "a tile and its halo": np.s_[1, :, 3:9, 3:9],
    "half of a channel": np.s_[:, 7, :, 6:],
    "every third pixel": np.s_[0, :, :7:3, ::3],
}


@pytest.mark.parametrize(
    "form",
    [MinimalFilter(1, 1), MinimalFilter(2, 3), MinimalFilter(4, 3), MinimalFilter(2, 5)],
    ids=str,
)
def test_the_matrices_correlate_exactly(form, random):
    inputs, taps = (random.integers(-99, 99, size).tolist() for size in (form.points, form.taps))
    products = (np.array(form.filter_transform()) @ taps) * (
        np.array(form.input_transform()) @ inputs
    )
    outputs = np.array(form.output_transform()) @ products
    assert outputs.tolist() == np.correlate(inputs, taps).tolist()


@pytest.fixture(params=[0, 1], ids=["F(4x4)", "F(2x2)"])
def either_tile(request, monkeypatch, replan):
    def tiling(task):
        return winograd.Tiling(task, list(winograd.schemes(task.problem))[request.param])

    monkeypatch.setattr(winograd, "_best_tiling", tiling)
    replan(2)


def passes(library, x, weight, dy, **options):
    options["padding"] = 1
    gradients = library.conv2d_backward(dy, x, weight, **options)
    return library.conv2d(x, weight, **options), *gradients[:2]


@pytest.mark.parametrize(("region", "order"), [*product(REGIONS, ORDERS)])
@pytest.mark.parametrize("marked", ["x", "dy"])
def test_marks_stay_local(marked, region, order, either_tile, random):
    weight = random.standard_normal((32, 20, 3, 3), np.float32) / 100
    shapes = {"x": (2, 20, 13, 12), "dy": (2, 32, 13, 12)}
    clean = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def arrays(mark):
        given = {name: ORDERS[order](array.copy()) for name, array in clean.items()}
        given[marked][REGIONS[region]] = mark
        return given

    before = passes(nc.reference, weight=weight, **arrays(0))
    # With positive factors nothing cancels, and a tap on padding adds nothing.
    ones = {name: np.ones_like(array) for name, array in clean.items()}
    ones[marked] *= 0
    ones[marked][REGIONS[region]] = 1
    reached = passes(nc.reference, weight=np.ones_like(weight), **ones)
    for mark in MARKS:
        results = passes(nc, weight=weight, **arrays(mark), algorithm="winograd")
        expected = passes(nc.reference, weight=weight, **arrays(mark))
        own = (0, 2) if marked == "x" else (1, 2)
        for number in own:
            result, right = results[number], expected[number]
            untouched = (reached[number] == 0) & np.isfinite(right)
            np.testing.assert_allclose(result[untouched], before[number][untouched], atol=2e-4)
            if abs(mark) <= 1e30:
                assert_close(result, right)
            elif np.isnan(mark):
                assert np.isnan(result[reached[number] > 0]).all()


def test_an_impulse_leaves_exact_zeros_around_it(either_tile, random):
    x = np.zeros((1, 16, 12, 12), np.float32)
    x[0, :, 5, 6] = random.random(16)
    y = nc.conv2d(x, random.random((16, 16, 3, 3), np.float32), algorithm="winograd")
    assert np.count_nonzero(y) == 16 * 9


def test_a_mark_under_a_masked_loss_does_no_harm(either_tile, random):
    x, dy = random.standard_normal((2, 1, 16, 12, 12), np.float32)
    x[..., 5, 5], dy[..., 4:7, 4:7] = 1e30, 0
    weight = np.ones((16, 16, 3, 3), np.float32)
    assert_close(
        passes(nc, x, weight, dy, algorithm="winograd")[2], passes(nc.reference, x, weight, dy)[2]
    )


@pytest.fixture
def verdicts(monkeypatch):
    """For each run of a Winograd kernel, whether it went on to the end."""
    found, run = [], Launch.__call__

    def record(launch, *given):
        memory = run(launch, *given)
        if re.match(r"winograd_(weights_)?f\d", launch._kernel.__name__):
            found.append(not given[-1][early_exit.IS_ABANDONED])
        return memory

    monkeypatch.setattr(
        repeats, "call", lambda function, args, kwargs, *_: function(*args, **kwargs)
    )
    monkeypatch.setattr(Launch, "__call__", record)
    return found


@pytest.mark.parametrize("scale", [1e-14, 1, 1e6])
def test_ordinary_data_is_not_left_to_the_plain_product(scale, verdicts, random):
    """Rectified, with zero regions, and with the dead filters of a trained network."""
    x, dy = scale * random.standard_normal((2, 4, 64, 16, 16), np.float32).clip(0)
    x[:, :, :7], weight = 0, random.standard_normal((64, 64, 3, 3), np.float32)
    weight[1::8], weight[:, 2::8] = 0, 1e-12 * weight[:, 2::8]
    dy /= max(scale, 1) ** 2
    results = passes(nc, x, weight, dy)
    assert verdicts == [True] * 3
    for result, plain in zip(results, passes(nc, x, weight, dy, algorithm="gemm"), strict=True):
        assert_close(result, plain)
        assert (result != plain)[plain != 0].mean() > 0.5


def test_a_call_that_is_mostly_doubted_is_left_to_gemm(verdicts, random):
    x, dy = random.standard_normal((2, 4, 64, 16, 16), np.float32)
    x[..., ::4, ::4] = dy[..., ::4, ::4] = np.nan
    weight = random.standard_normal((64, 64, 3, 3), np.float32)
    results = passes(nc, x, weight, dy)
    assert verdicts == [False] * 3
    for result, plain in zip(results, passes(nc, x, weight, dy, algorithm="gemm"), strict=True):
        np.testing.assert_array_equal(result, plain)


@pytest.mark.parametrize("scale", [1e-30, 1e-19, 1, 1e25])
@pytest.mark.parametrize("channels", [24, 512])
def test_doubts_in_one_image_among_many(channels, scale, either_tile, verdicts, random):
    """The others keep the call from going to `gemm`. Identical channels round alike."""
    x = random.random((12, channels, 13, 12), np.float32) + 1
    weight = np.full((40, channels, 3, 3), 0.3, np.float32)
    weight[::2, : channels // 2] = weight[1::2, channels // 2 :] = 0
    x[-1] = 0
    x[-1, : channels // 2] = scale * (random.random((13, 12)) < 0.06)
    x[-1, channels // 2 :] = scale * (random.random((13, 12)) < 0.5)
    y = nc.conv2d(x, weight, padding=1, algorithm="winograd")[-1]
    assert verdicts == [True]
    right = nc.reference.conv2d(x[-1], weight, padding=1)
    np.testing.assert_array_equal(np.sign(y), np.sign(right))
    assert_close(y, right)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("density", [0.01, 0.05, 0.2])
def test_sparse_weight_gradients_keep_their_zeros(density, dtype, either_tile, verdicts, random):
    x, dy = (
        (random.lognormal(0, 1, shape) * (random.random(shape) < density)).astype(dtype)
        for shape in [(9, 37, 11, 10), (9, 70, 11, 10)]
    )
    arguments = dy, x, np.ones((70, 37, 3, 3), dtype), 1, 1
    result = nc.conv2d_backward(*arguments, needs=["weight"], algorithm="winograd").weight
    assert verdicts == [True]
    right = nc.reference.conv2d_backward(*arguments).weight
    np.testing.assert_array_equal(np.sign(result), np.sign(right))
    assert_close(result, right)


@pytest.mark.parametrize(
    "filters", ["dense", "one channel each", "unevenly scaled", "small channel"]
)
def test_an_outlier_of_any_size_stays_local(filters, either_tile, random):
    x, weight = (random.standard_normal(s, np.float32) for s in [(8, 32, 16, 16), (32, 32, 3, 3)])
    if filters in ("one channel each", "small channel"):
        weight *= np.eye(32, dtype=np.float32)[..., None, None]
    if filters == "small channel":
        x[:, np.arange(32) != 5] *= 1e4
    elif filters == "unevenly scaled":
        weight *= np.geomspace(1e-3, 1e3, 32, dtype=np.float32)[:, None, None, None]
    place = np.s_[-1, 5, 2::7, 1::6]
    x[place], marked = 0, np.zeros_like(x)
    marked[place] = 1
    right, is_clear = nc.reference.conv2d(x, weight), nc.reference.conv2d(marked, weight) == 0
    signal = right.std(axis=(0, 2, 3), keepdims=True)
    for x[place] in np.geomspace(10, 1e8, 30):
        errors = np.abs(nc.conv2d(x, weight, algorithm="winograd") - right) / signal
        assert errors[is_clear].max() <= 2e-4


@pytest.mark.parametrize("others", [1, 30, 1e4])
@pytest.mark.parametrize("places", [[(0, 4)], [(0, 4), (5, 0)]], ids=["one border", "two"])
def test_an_outlier_in_a_small_channel_of_dy_stays_local(places, others, either_tile, random):
    x, dy = random.standard_normal((2, 2, 32, 12, 12), np.float32)
    dy[:, 1:] *= others
    place, weight = (1, 0, *zip(*places, strict=True)), np.ones((32, 32, 3, 3), np.float32)
    dy[place], marked = 0, np.zeros_like(dy)
    marked[place] = 1
    right = passes(nc.reference, x, weight, dy)[2][0]
    is_clear = passes(nc.reference, np.ones_like(x), weight, marked)[2][0] == 0
    for dy[place] in np.geomspace(10, 1e8, 30):
        errors = np.abs(passes(nc, x, weight, dy, algorithm="winograd")[2][0] - right)
        assert errors[is_clear].max() <= 2e-4 * right.std()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("batch", "channels"), [(1, 2048), (600, 16)])
def test_long_sums_of_positive_terms_stay_accurate(batch, channels, dtype, random):
    x, dy = (
        random.random((batch, channels, 16, 16), dtype),
        random.random((batch, 16, 16, 16), dtype),
    )
    weight = random.random((16, channels, 3, 3), dtype)
    results = passes(nc, x, weight, dy, algorithm="winograd")
    for result, expected in zip(results, passes(nc.reference, x, weight, dy), strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options", "algorithm"),
    [
        ((8, 64, 56, 56), (64, 64, 3, 3), {}, "winograd"),
        ((8, 64, 56, 56), (64, 64, 3, 3), {"stride": 2}, "gemm"),
        ((8, 3, 224, 224), (64, 3, 3, 3), {}, "gemm"),
        ((64, 512, 3, 3), (512, 512, 3, 3), {}, "gemm"),
        ((8, 64, 56, 56), (64, 1, 3, 3), {"groups": 64}, "depthwise"),
        ((1, 1, 500, 500), (1, 1, 3, 3), {}, "stencil"),
    ],
)
def test_the_choice(x_shape, weight_shape, options, algorithm):
    arrays = np.empty(x_shape, np.float32), np.empty(weight_shape, np.float32)
    assert nc.explain(nc.conv2d, *arrays, **options).algorithm == algorithm


@pytest.mark.parametrize(("shape", "padding"), [((2, 16, 40), 1), ((2, 16, 9, 9), "causal")])
def test_explain_names_the_algorithm_that_stands_in(shape, padding, random):
    function = getattr(nc, f"conv{len(shape) - 2}d")
    x, weight = random.random(shape, "f4"), random.random((16, 16, 3, 3)[: len(shape)], "f4")
    plan = nc.explain(function, x, weight, padding=padding, algorithm="winograd")
    assert plan.algorithm == "gemm"
    assert "gemm stands in" in plan.passed_over["winograd"]
    results = (
        function(x, weight, padding=padding, algorithm=name) for name in ("winograd", "gemm")
    )
    np.testing.assert_array_equal(*results)
