"""The kernels, called from a user's own `@njit` function."""

import numpy as np
import pytest
from numba import TypingError, njit

import numbaconv as nc
from tests.helpers import ORDERS, assert_close, run_python


def convolve(x, weight, bias):
    y = nc.conv2d(x, weight, bias, 1, (1, 2), padding_mode="reflect")
    gradients = nc.conv2d_backward(y, x, weight, padding=(1, 2), padding_mode="reflect")
    only_weight = nc.conv2d_backward(y, x, weight, needs=("weight",), padding=(1, 2))
    larger = nc.conv_transpose2d(y, weight, stride=2, padding="same")
    if only_weight.input is not None:
        raise ValueError("it was not asked for")
    return y + 1, gradients.input, gradients.weight, gradients.bias, only_weight.weight, larger


def pool(x):
    y, indices = nc.max_pool2d(x, 2, return_indices=True)
    means = nc.global_avg_pool2d(x)
    out = nc.avg_pool2d(x, (2, 2))
    nc.adaptive_avg_pool2d(x, out.shape[2:], out=out)
    dx = nc.max_pool2d_backward(y, x, 2, indices=indices)
    return y, indices, means, out, dx, nc.global_avg_pool2d_backward(means, x)


def filter_bare(image, kernel):
    return nc.conv2d(image, kernel, 0.5, padding="same").reshape(-1), nc.max_pool1d(image[0], 3)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_results_are_those_of_the_same_function_in_python(order, random):
    shapes = (2, 3, 8, 9), (4, 3, 3, 3), (4,)
    x, weight, bias = (random.standard_normal(shape, np.float32) for shape in shapes)
    image = random.integers(0, 256, (8, 9), np.uint8)
    for function, given in (
        (convolve, (order(x), weight, bias)),
        (pool, (order(x),)),
        (filter_bare, (image, weight[0, 0])),
    ):
        for compiled, plain in zip(njit(function)(*given), function(*given), strict=True):
            np.testing.assert_array_equal(compiled, plain, strict=True)


def test_a_result_that_is_typed_as_c_contiguous_is(random):
    x, weight = nc.channels_last(random.random((1, 3, 1, 1))), random.random((2, 3, 1, 1))
    y = njit(lambda x, weight: nc.conv2d(x, weight, padding=1).reshape(-1))(x, weight)
    assert_close(y, nc.reference.conv2d(x, weight, padding=1).reshape(-1))


def test_errors_name_their_cause():
    x = np.ones((1, 2, 4, 4), np.float32)
    with pytest.raises(ValueError, match="stride"):
        njit(lambda x: nc.max_pool2d(x, 2, 0))(x)
    with pytest.raises(TypingError, match="unexpected keyword argument 'strides'"):
        njit(lambda x: nc.max_pool2d(x, 2, strides=1))(x)
    with pytest.raises(TypingError, match="return_indices must be a constant"):
        njit(lambda x, wanted: nc.max_pool2d(x, 2, return_indices=wanted))(x, True)


@pytest.mark.parametrize("layer", ["workqueue", "omp"])
def test_inside_prange_and_from_the_disk_cache(layer, tmp_path):
    (tmp_path / "own.py").write_text("""
import numba, numpy as np, numbaconv as nc

@numba.njit(parallel=True, nogil=True, cache=True)
def pool_each(x):
    y = np.empty((len(x), 32, 100, 100), x.dtype)
    for number in numba.prange(len(x)):
        y[number] = nc.max_pool2d(x[number], 2)
    return y
""")
    code = f"""
        import sys, warnings; sys.path.insert(0, {str(tmp_path)!r}); warnings.simplefilter("error")
        from own import nc, np, pool_each
        x = np.random.default_rng(0).random((6, 32, 200, 200), np.float32)
        y = nc.reference.max_pool2d(x, 2)
        print((pool_each(x) == y).all(), len(pool_each.stats.cache_hits))
    """
    settings = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": 2}
    assert [run_python(code, **settings) for _ in range(2)] == ["True 0", "True 1"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nc.conv1d(x[0], (0.25, 0.5, 0.25)),
        lambda x: nc.conv1d(x[0], (1, 2, 1), 0.5),
        lambda x: nc.conv2d(x, ((1, 0.5), (2, 1))),
        lambda x: nc.conv2d(x, (x[0, :2], x[1, :2])),
        lambda x: nc.conv1d(x, x.reshape(2, 4, 3), (0.5, 1.5)),
        lambda x: nc.conv1d_backward(x[0], x[0], (0.5, 1.0, 2.0), padding=1).weight,
    ],
)
def test_a_tuple_as_an_operand(function, random):
    x = random.standard_normal((4, 6), np.float32)
    np.testing.assert_array_equal(njit(function)(x), function(x), strict=True)
