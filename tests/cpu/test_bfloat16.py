"""`gemm` on pairs of bfloat16. A processor with no such instruction takes its usual way."""

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.cpu import simd
from numbaconv.cpu.conv.gemm import pairs
from tests.helpers import ORDERS, assert_close, dtype_named


def every_pass(module, dy, x, weight, bias, **options):
    y = module.conv2d(x, weight, bias, **options)
    return y, *module.conv2d_backward(dy, x, weight, **options)[:2]


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options", "paired"),
    [
        ((4, 22, 9, 11), (18, 22, 3, 3), {"padding": 1}, 3),
        ((2, 44, 8, 7), (36, 22, 2, 3), {"stride": 2, "groups": 2}, 3),
        ((2, 22, 5, 6), (18, 22, 3, 3), {"padding": 2, "padding_mode": "reflect"}, 2),
        ((3, 22, 5, 6), (19, 22, 1, 1), {}, 1),  # an odd number of terms cannot be paired
    ],
)
def test_small_integers_are_exact(
    x_shape, weight_shape, options, paired, order, random, monkeypatch
):
    x, weight, bias = (random.integers(-1, 2, s) for s in (x_shape, weight_shape, weight_shape[0]))
    dy = random.integers(-1, 2, nc.reference.conv2d(x, weight, **options).shape)
    expected = every_pass(nc.reference, dy, x, weight, bias, **options)

    calls, pairs_of = [], pairs.Pairing.pairs_of
    monkeypatch.setattr(pairs.Pairing, "pairs_of", lambda *a: calls.append(1) or pairs_of(*a))
    dy, x, weight, bias = (each.astype(dtype_named("bfloat16")) for each in (dy, x, weight, bias))
    for _ in range(3):  # the third is a replay
        results = every_pass(nc, order(dy), order(x), weight, bias, algorithm="gemm", **options)
        for result, answer in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result.astype(np.float64), answer)
    assert len(calls) == 2 * 2 * paired * simd.HAS_BFLOAT16  # two operands, run and recorded


def test_an_infinite_weight_spoils_nothing_of_its_partners(random):
    shapes = (2, 18, 6, 6), (2, 22, 6, 6), (18, 22, 3, 3), 18
    given = [random.standard_normal(shape).astype(dtype_named("bfloat16")) for shape in shapes]
    given[2][3, 4, 0, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = every_pass(nc.reference, *given, padding=1)
    for result, answer in zip(every_pass(nc, *given, padding=1), expected, strict=True):
        is_finite = np.isfinite(answer)
        np.testing.assert_array_equal(result.astype(np.float64)[~is_finite], answer[~is_finite])
        assert_close(result[is_finite], answer[is_finite])
