"""Geometry, and the identities that tie each backward pass to its forward pass."""

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import numbaconv as nc
from numbaconv.core.window import Window
from numbaconv.cpu.common.blocking import BlockGrid
from tests.helpers import MODES, ORDERS, assert_close

lengths = st.integers(1, 12)
windows = st.builds(
    Window,
    size=st.integers(1, 5),
    stride=st.integers(1, 5),
    dilation=st.sampled_from([1, 1, 2, 3, 7]),
    before=st.integers(0, 8),
    after=st.integers(0, 8),
    mode=st.sampled_from(("zeros",) * 4 + MODES),
    ceil_mode=st.just(False),
)
with_fixtures = settings(max_examples=150, suppress_health_check=list(HealthCheck))


def positions(window, output):
    return [
        output * window.stride + tap * window.dilation - window.before for tap in range(window.size)
    ]


@given(windows, lengths)
def test_output_size_counts_the_windows_that_fit(window, length):
    fitting = sum(positions(window, output)[-1] < length + window.after for output in range(40))
    assert max(window.output_size(length), 0) == fitting


@given(windows, st.integers(1, 12))
def test_input_size_is_the_shortest_that_gives_the_outputs(window, outputs):
    length = window.input_size(outputs)
    assert (window.output_size(length), window.output_size(length - 1)) == (outputs, outputs - 1)


@given(windows, lengths)
def test_same_padding(window, length):
    same = window.padded_same(length)
    assert same.output_size(length) == -(-length // window.stride)
    assert same.after - same.before in (0, 1)


@settings(max_examples=500)
@given(windows, st.integers(1, 6), st.booleans())
def test_empty_windows_are_found(window, length, ceil_mode):
    window = window._replace(ceil_mode=ceil_mode)
    assume(window.output_size(length) > 0)
    inside = set(range(length))
    empty = [inside.isdisjoint(positions(window, o)) for o in range(window.output_size(length))]
    assert window.has_empty_window(length) == any(empty)


@given(st.lists(st.tuples(lengths, lengths), min_size=4, max_size=4), lengths, lengths)
def test_work_is_dealt_out_once(axes, threads, items_per_block):
    grid = BlockGrid([range(length) for length, _ in axes], tuple(min(axis) for axis in axes))
    for bounds, items in (
        (grid.even_bounds(threads), 1),
        (grid.job_bounds(threads, items_per_block), items_per_block),
    ):
        assert (bounds[0], bounds[-1]) == (0, grid.total * items)
        assert (np.diff(bounds) >= 0).all()


@st.composite
def convolutions(draw):
    """Small whole numbers, so that every identity holds exactly."""
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 3]))
    axes = [draw(windows) for _ in range(rank)]
    sizes = [max(draw(lengths) // rank, axis.input_size(1), 1) for axis in axes]
    inputs, outputs = (draw(st.sampled_from([1, 2, 5, 8, 16, 33][: 7 - rank])) for _ in range(2))
    random = np.random.default_rng(draw(st.integers(0, 99)))

    def noise(*shape):
        return ORDERS[draw(st.sampled_from(list(ORDERS)))](random.integers(-3, 4, shape) * 1.0)

    batch = draw(st.integers(1, 3))
    options = {
        "stride": [axis.stride for axis in axes],
        "padding": [(axis.before, axis.after) for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding_mode": [axis.mode for axis in axes],
        "groups": groups,
    }
    x = noise(batch, groups * inputs, *sizes)
    weight = noise(groups * outputs, inputs, *(axis.size for axis in axes))
    dy = noise(batch, groups * outputs, *map(Window.output_size, axes, sizes))
    extra = [
        size - axis.input_size(axis.output_size(size))
        for axis, size in zip(axes, sizes, strict=True)
    ]
    return rank, x, weight, dy, options, extra


machines = st.tuples(st.sampled_from([1, 2, 7]), st.sampled_from([2_000, 30_000, 500_000]))


def test_convolution_adjoints(device, guarded, replan):
    @settings(max_examples=25 if device == "emulator" else 150)
    @given(convolutions(), machines)
    def check(case, machine):
        replan(machine[0], SMALLEST_PART=1, BLOCK_BYTES=machine[1])
        check_adjoints(device, case)
        guarded()

    check()


def check_adjoints(device, case):
    rank, x, weight, dy, options, extra = case
    expected = getattr(nc.reference, f"conv{rank}d")(x, weight, **options)
    options = options | {"device": device}
    y = getattr(nc, f"conv{rank}d")(x, weight, **options)
    np.testing.assert_array_equal(y, expected)
    grads = getattr(nc, f"conv{rank}d_backward")(dy, x, weight, **options)
    assert (y * dy).sum() == (x * grads.input).sum() == (weight * grads.weight).sum()
    assert grads.bias.sum() == dy.sum()

    options["output_padding"] = extra
    transposed = getattr(nc, f"conv_transpose{rank}d")(dy, weight, **options)
    np.testing.assert_array_equal(transposed, grads.input)
    back = getattr(nc, f"conv_transpose{rank}d_backward")(x, dy, weight, **options)
    np.testing.assert_array_equal(back.input, y)
    np.testing.assert_array_equal(back.weight, grads.weight)


@with_fixtures
@given(st.data(), st.integers(1, 3), st.sampled_from(["max", "avg"]), st.booleans(), machines)
def test_pooling_adjoints(device, guarded, replan, data, rank, kind, adaptive, machine):
    replan(machine[0], SMALLEST_PART=1, BLOCK_BYTES=machine[1] // 10)
    sizes = [data.draw(lengths) for _ in range(rank)]
    if adaptive:
        name, options = (
            f"adaptive_{kind}_pool{rank}d",
            {"output_size": [data.draw(lengths) for _ in sizes]},
        )
    else:
        name, ceil_mode = f"{kind}_pool{rank}d", data.draw(st.booleans())
        axes = [data.draw(windows)._replace(ceil_mode=ceil_mode) for _ in sizes]
        axes = [w._replace(before=w.before % w.span, after=w.after % w.span) for w in axes]
        sizes = [max(size, axis.span) for size, axis in zip(sizes, axes, strict=True)]
        options = {
            "kernel_size": [axis.size for axis in axes],
            "stride": [axis.stride for axis in axes],
            "padding": [(axis.before, axis.after) for axis in axes],
            "dilation": [axis.dilation for axis in axes],
            "ceil_mode": ceil_mode,
        }
    random = np.random.default_rng(0)
    x = data.draw(st.sampled_from(list(ORDERS.values())))(random.random((2, 3, *sizes)))
    y = getattr(nc, name)(x, **options, device=device)
    assert_close(y, getattr(nc.reference, name)(x, **options))
    dy = random.random(y.shape)
    dx = getattr(nc, f"{name}_backward")(dy, x, **options, device=device)
    assert (x * dx).sum() == pytest.approx((y * dy).sum(), rel=1e-12)
    guarded()


@pytest.mark.parametrize(
    ("mode", "scipy_mode"),
    [*zip(MODES, ("constant", "mirror", "nearest", "wrap", "reflect"), strict=True)],
)
def test_scipy_agrees(device, random, mode, scipy_mode):
    image, kernel = random.random((9, 11)), random.random((3, 5))
    y = nc.conv2d(image, kernel, padding="same", padding_mode=mode, device=device)
    assert_close(y, scipy.ndimage.correlate(image, kernel, mode=scipy_mode))
