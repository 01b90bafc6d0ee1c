"""Adaptive pools with far more outputs than pixels."""

from math import prod

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.cpu.pooling import direct
from tests.helpers import ORDERS, assert_close


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("size", [(120, 2), (3, 97), (101, 70), (96, 64)])
def test_results(size, order, random, guarded, replan):
    replan(3, SMALLEST_PART=1)
    x = order(random.standard_normal((2, 3, 5, 3), np.float32))
    for _ in range(2):
        assert_close(
            nc.adaptive_avg_pool2d(x, size, algorithm="direct"),
            nc.reference.adaptive_avg_pool2d(x, size),
        )
        results = nc.adaptive_max_pool2d(x, size, True, algorithm="direct")
        np.testing.assert_equal(results, nc.reference.adaptive_max_pool2d(x, size, True))
        guarded()


def test_each_distinct_window_is_searched_once(monkeypatch):
    searched, axes = [], direct.pool_axes
    monkeypatch.setattr(direct, "pool_axes", lambda own: searched.append(own) or axes(own))
    nc.explain(nc.adaptive_max_pool2d, np.ones((1, 3, 224, 224), np.float32), (10**8, 1))
    assert [prod(each.output_shape[2:]) for each in searched] == [2 * 224 - 1]
