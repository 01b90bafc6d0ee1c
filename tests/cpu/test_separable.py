"""Separable pools on images of every kind, with several strips and bands."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numbaconv as nc
from numbaconv.cpu.pooling import separable
from tests.helpers import ORDERS, assert_close

SEPARABLE = {"algorithm": "separable"}


@st.composite
def windows(draw):
    sizes = [draw(st.sampled_from([1, 2, 3, 5, 6, 13, 31])) for _ in range(2)]
    return {
        "kernel_size": sizes,
        "stride": [draw(st.sampled_from([1, 1, 2, 7])) for _ in sizes],
        "padding": [
            (draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))) for size in sizes
        ],
        "ceil_mode": draw(st.booleans()),
    }


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_every_pass_agrees_with_the_reference(dtype, random, replan, monkeypatch):
    monkeypatch.setattr(separable, "LINE_BYTES", 64)
    replan(3, SMALLEST_PART=1)

    @settings(max_examples=40)
    @given(windows(), st.sampled_from([1, 3, 5]), st.sampled_from([*ORDERS]), st.booleans())
    def check(window, channels, order, counts_padding):
        x = random.integers(0, 9, (2, channels, 70, 110)).astype(dtype)  # with many ties
        if dtype == "float32":
            x = (x - 8) * random.choice(
                np.float32([1, -0.0, np.nan]), x.shape, p=[0.989, 0.01, 0.001]
            )
        x = ORDERS[order](x)
        y, indices = nc.reference.max_pool2d(x, **window, return_indices=True)
        np.testing.assert_array_equal(nc.max_pool2d(x, **window, **SEPARABLE), y)
        for found, right in zip(
            nc.max_pool2d(x, **window, return_indices=True, **SEPARABLE), (y, indices), strict=True
        ):
            np.testing.assert_array_equal(found, right)
        dy = random.standard_normal(y.shape, np.float32)
        assert_close(
            nc.max_pool2d_backward(dy, x, **window, **SEPARABLE),
            nc.reference.max_pool2d_backward(dy, x, **window),
        )

        window |= {"count_include_pad": counts_padding}
        means = nc.avg_pool2d(x, **window, **SEPARABLE)
        np.testing.assert_array_equal(
            means, nc.reference.avg_pool2d(x, **window).astype(means.dtype)
        )
        assert_close(
            nc.avg_pool2d_backward(dy, x, **window, **SEPARABLE),
            nc.reference.avg_pool2d_backward(dy, x, **window),
        )

    check()


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "uint64"])
def test_the_extremes_of_an_integer_type(dtype, random):
    ends = [False, True] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max - 1]
    x = random.choice(np.array(ends, dtype), (1, 40, 90), p=[0.98, 0.02])
    assert nc.explain(nc.max_pool2d, x, 7, 1, 3).algorithm == "separable"
    np.testing.assert_array_equal(
        nc.max_pool2d(x, 7, 1, 3), nc.max_pool2d(x, 7, 1, 3, algorithm="direct"), strict=True
    )


def test_an_outlier_leaves_nothing_behind_it(random):
    """A running sum would, as it subtracts the outlier again."""
    x = random.random((200, 200), np.float32)
    x[20, 20] = 1e30
    assert_close(nc.avg_pool2d(x, 15, 1)[21:], nc.reference.avg_pool2d(x, 15, 1)[21:])
