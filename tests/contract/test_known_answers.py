"""Inputs with known answers, for the kernels on every device and for the reference."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import numbaconv as nc
from tests.helpers import DEVICES, KERNELS

nan, inf = np.nan, np.inf
X, W = np.array([0.0, 1, 3, 2, 0, 0]), np.array([-1.0, 0, 1])


@pytest.fixture(params=["reference", *DEVICES])
def lib(request):
    if request.param == "reference":
        return nc.reference
    return SimpleNamespace(**{n: partial(getattr(nc, n), device=request.param) for n in KERNELS})


def floats(*values):
    return np.array(values, np.float64)


@pytest.mark.parametrize(
    ("x", "weight", "options", "expected"),
    [
        (X, W, {"padding": 1}, (1, 3, 1, -3, -2, 0)),
        (np.roll(X, 1), W, {"padding": 1}, (0, 1, 3, 1, -3, -2)),
        ((2, 2, 2, 5, 5, 5), W, {"padding": 1}, (2, 0, 3, 3, 0, -5)),
        (range(1, 7), (1, 1, 1), {"stride": 2, "padding": "same"}, (6, 12, 11)),
        (range(1, 7), (1, 1, 1), {"stride": 2, "padding": 1}, (3, 9, 15)),
        (range(1, 5), (1, 10), {"padding": "same"}, (21, 32, 43, 4)),
        (range(1, 5), (1, 1, 1), {"padding": [(2, 0)]}, (1, 3, 6, 9)),
        (range(1, 5), (1, 1, 1), {"padding": "causal"}, (1, 3, 6, 9)),
        (
            (1, 2, 3),
            (1,),
            {"padding": 4, "padding_mode": "circular"},
            (3, 1, 2, 3, 1, 2, 3, 1, 2, 3, 1),
        ),
        ((1, 2, 3), (1, 0, 0), {"padding": 1, "padding_mode": "symmetric"}, (1, 1, 2)),
        ((1, 2, 3), (1, 0, 0), {"padding": 1, "padding_mode": "reflect"}, (2, 1, 2)),
        ((1, 1, nan, 1, 1, 1, 1, 1), (1, 1, 1), {}, (nan, nan, nan, 3, 3, 3)),
    ],
)
def test_signals(lib, x, weight, options, expected):
    assert_array_equal(lib.conv1d(floats(*x), floats(*weight), **options), floats(*expected))


def test_relu_of_the_worked_example(lib):
    assert_array_equal(nc.nn.ReLU()(lib.conv1d(X, W, padding=1)), (1, 3, 1, 0, 0, 0))


def test_gradients_of_the_worked_example(lib):
    grads = lib.conv1d_backward(floats(0, 1, 0, -1, 0, 0), X, W, padding=1)
    assert_array_equal(grads.weight, (-3, -1, 3))
    assert_array_equal(grads.input, (-1, 0, 2, 0, -1, 0))
    assert_array_equal(grads.bias, [0])
    assert_array_equal(lib.conv1d_backward(np.eye(6)[0], X, W, padding=1).weight, (0, 0, 1))


def test_as_a_dense_layer(lib):
    matrix = np.stack([lib.conv1d(unit, W, padding=1) for unit in np.eye(6)], axis=1)
    assert_array_equal(matrix, np.eye(6, k=1) - np.eye(6, k=-1))
    dy = floats(3, 1, 4, 1, 5, 9)
    assert_array_equal(lib.conv1d_backward(dy, X, W, padding=1).input, matrix.T @ dy)


@pytest.mark.parametrize("shift", range(6))
def test_circular_padding_commutes_with_shifts(lib, shift):
    convolve = partial(lib.conv1d, weight=W, padding=1, padding_mode="circular")
    assert_array_equal(convolve(np.roll(X, shift)), np.roll(convolve(X), shift))


@pytest.mark.parametrize(
    ("length", "options", "expected"),
    [
        (6, {"padding": 1}, 6),
        (6, {"padding": 1, "stride": 2}, 3),
        (6, {}, 4),
        (6, {"padding": 1, "dilation": 2}, 4),
        (32, {"padding": 1, "stride": 2}, 16),
    ],
)
def test_output_lengths(lib, length, options, expected):
    assert lib.conv1d(np.ones(length), W, **options).shape == (expected,)


def test_a_mode_for_each_axis(lib):
    weight = np.zeros((3, 3))
    weight[0, 0] = 1
    y = lib.conv2d(
        floats((1, 2, 3), (4, 5, 6)), weight, padding=1, padding_mode=("zeros", "circular")
    )
    assert_array_equal(y, [[0, 0, 0], [3, 1, 2]])


@pytest.mark.parametrize(("mode", "last"), [("zeros", 200), ("circular", 201)])
def test_transposed(lib, mode, last):
    y = lib.conv_transpose1d(floats(1, 2), floats(1, 10, 100), None, 2, 1, 1, padding_mode=mode)
    assert_array_equal(y, (10, 102, 20, last))


def test_transposed_same_multiplies_the_length(lib):
    y = lib.conv_transpose1d(floats(1, 2), floats(1, 10, 100), stride=2, padding="same")
    assert_array_equal(y, (1, 10, 102, 20))
    assert_array_equal(lib.conv_transpose1d(floats(1, 2), floats(1), None, 2, "same"), (1, 0, 2, 0))


def test_two_by_two_pools(lib):
    x = floats((1, 3, 2, 0), (4, 2, 1, 1), (0, 1, 5, 2), (2, 2, 3, 4))
    assert_array_equal(lib.max_pool2d(x, 2), [[4, 2], [2, 5]])
    assert_array_equal(lib.avg_pool2d(x, 2), [[2.5, 1], [1.25, 3.5]])


def test_ceil_mode(lib):
    x = floats(*range(1, 7))
    y, indices = lib.max_pool1d(x[:5], 2, 2, 1, ceil_mode=True, return_indices=True)
    assert_array_equal(y, (1, 3, 5))
    assert_array_equal(indices, (0, 2, 4))
    assert_array_equal(lib.avg_pool1d(x, 3, 2, 1, True), (1, 3, 5, 3))
    assert_array_equal(lib.avg_pool1d(x, 3, 2, 1, True, False), (1.5, 3, 5, 6))


@pytest.mark.parametrize("channels", [1, 20])
@pytest.mark.parametrize(
    ("x", "value", "index"),
    [
        ((1, nan, 3, 2), nan, 1),
        ((nan, 1, nan, 2), nan, 2),
        ((-inf,) * 4, -inf, 0),
        ((5,) * 4, 5, 0),
    ],
)
def test_maxima_of_special_values(lib, x, value, index, channels):
    x = nc.channels_last(np.tile(floats(*x), (1, channels, 1)))
    y, indices = lib.max_pool1d(x, 4, return_indices=True)
    assert_array_equal(y.ravel(), [value] * channels)
    assert_array_equal(indices.ravel(), [index] * channels)
    dx = lib.max_pool1d_backward(np.ones(y.shape), x, 4)
    assert_array_equal(dx[0], [np.eye(4)[index]] * channels)


def test_adaptive_average_gradient(lib):
    dx = lib.adaptive_avg_pool1d_backward(np.ones(3), np.zeros(5), 3)
    assert_allclose(dx, (1 / 2, 5 / 6, 1 / 3, 5 / 6, 1 / 2), rtol=1e-15)


def test_empty_batch(lib):
    x, weight = np.ones((0, 2, 5, 5)), np.ones((3, 2, 3, 3))
    y = lib.conv2d(x, weight)
    assert y.shape == (0, 3, 3, 3)
    grads = lib.conv2d_backward(y, x, weight)
    assert grads.input.shape == x.shape
    assert_array_equal(grads.weight, np.zeros(weight.shape), strict=True)
    assert_array_equal(grads.bias, np.zeros(3), strict=True)
    assert lib.conv_transpose2d(y, weight).shape == x.shape
    assert lib.global_avg_pool2d(x).shape == (0, 2)
    assert lib.max_pool2d_backward(lib.max_pool2d(x, 2), x, 2).shape == x.shape
    assert lib.avg_pool2d_backward(lib.avg_pool2d(x, 2), x, 2).shape == x.shape


def test_reversed_input(lib):
    assert_array_equal(lib.conv1d(floats(1, 2, 3, 4)[::-1], floats(1, 10)), (34, 23, 12))


def test_integers_do_not_wrap(lib):
    y = lib.conv1d(np.uint8([200, 100, 0]), np.uint8([1, 1]))
    assert_array_equal(y, floats(300, 100), strict=True)


def test_float32_keeps_all_its_bits(lib):
    assert lib.conv1d(np.float32([1 + 2**-12]), np.float32([1])) == 1 + 2**-12
