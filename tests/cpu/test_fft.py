"""The FFT and its guard, on several blocks. The contract test has the small sizes."""

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.task import Pass
from numbaconv.cpu.conv.fft import guard, transform
from numbaconv.cpu.runtime.kernel import parallel
from numbaconv.cpu.runtime.launch import Launch
from tests.helpers import ORDERS, assert_close, fake_array

FFT = {"algorithm": "fft"}


@parallel
def correlate_circularly(part, a, b, plan, _):
    transform.forward(plan, a, a)
    transform.forward(plan, b, b)
    transform.correlate_spectra(plan, a, b, a, True)
    transform.inverse(plan, a)


def signals(length, random):
    steps = np.arange(length)
    yield random.integers(-(2**15), 2**15, length)
    yield np.full(length, 32749)
    yield 32749 * (steps == 37)
    yield 32749 * (-1) ** steps
    yield np.rint(32749 * np.cos(steps * (2 * np.pi * 5 / length)))
    yield np.rint(32749 * np.cos(steps**2 * (np.pi / length)))  # a chirp


@pytest.mark.parametrize("length", [64, 128, 2**11, 2**14])
def test_the_error_stays_under_the_guards_bound(length, random):
    """The exact answer is a sum of integers."""
    plan, worst = transform.transform_of(length), 0
    for first in (every := [each.astype(np.int64) for each in signals(length, random)]):
        for second in every:
            a, b = np.zeros((2, plan.signal_size))
            a[:length], b[:length] = first, second
            Launch(correlate_circularly, plan, 1)(a, b)
            shifts = [*range(64), *random.integers(0, length, 20)]
            exact = [np.roll(first, -shift) @ second for shift in shifts]
            bound = guard.ERROR * np.linalg.norm(first) * np.linalg.norm(second)
            worst = max(worst, np.abs(a[shifts] / length - exact).max() / bound)
    assert 0 < worst < 0.5


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        ((3, 1, 9000), (1, 1, 301), {"padding": "causal"}),
        ((1, 4, 150, 170), (6, 2, 13, 18), {"padding": (20, 3), "groups": 2}),
        ((1, 2, 190, 70), (2, 1, 15, 9), {"padding": 7, "groups": 2, "padding_mode": "reflect"}),
        ((1, 1, 30, 40, 50), (1, 1, 5, 6, 7), {"padding": 2}),
    ],
)
def test_many_blocks_in_every_pass(x_shape, weight_shape, options, order, random, guarded):
    x, weight = (
        order(random.standard_normal(each, np.float32)) for each in (x_shape, weight_shape)
    )
    name, bias = f"conv{x.ndim - 2}d", random.standard_normal(len(weight), np.float32)
    y = getattr(nc, name)(x, weight, bias, **options, **FFT)
    assert_close(y, getattr(nc.reference, name)(x, weight, bias, **options), tolerance=5e-8)
    found = getattr(nc, f"{name}_backward")(y, x, weight, **options, **FFT)
    expected = getattr(nc.reference, f"{name}_backward")(y, x, weight, **options)
    for gradient, right in zip(found, expected, strict=True):
        assert_close(gradient, right, tolerance=2e-7)
    guarded()


@pytest.mark.parametrize("later", [0, 1e3, 1e30, np.inf, np.nan])
def test_no_bit_depends_on_a_later_input(later, random):
    x, weight = random.standard_normal(60_000, np.float32), random.standard_normal(700, np.float32)
    before = nc.conv1d(x, weight, padding="causal")
    assert nc.explain(nc.conv1d, x, weight, padding="causal").algorithm == "fft"
    x[41_234:] *= np.float32(later)
    assert nc.conv1d(x, weight, padding="causal")[:41_234].tobytes() == before[:41_234].tobytes()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_blurred_square_keeps_its_signs_and_zeros(dtype):
    image, steps = np.zeros((300, 260), dtype), np.arange(-20, 21)
    image[100:140, 90:170] = 1
    bell = np.exp(-(steps**2) / 18)
    kernel = np.outer(bell, bell).astype(dtype)
    assert nc.explain(nc.conv2d, image, kernel, padding="same").algorithm == "fft"
    found, right = (each.conv2d(image, kernel, padding="same") for each in (nc, nc.reference))
    np.testing.assert_allclose(found, right, rtol=1e-5, atol=1e-38 * (dtype == "float32"))
    assert not np.signbit(found).any()


def test_float64_signals_are_summed_directly(random):
    x, weight = random.standard_normal(30_000), random.standard_normal(9001)
    assert nc.explain(nc.conv1d, x, weight).algorithm == "stencil"
    assert_close(nc.conv1d(x, weight), np.correlate(x, weight))


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "expected"),
    [
        ((1, 1, 1024, 1024), (1, 1, 7, 7), "stencil"),
        ((1, 1, 1024, 1024), (1, 1, 127, 127), "fft"),
        ((1, 1, 10**6), (1, 1, 65), "stencil"),
        ((1, 1, 10**6), (1, 1, 50_000), "fft"),
        ((8, 64, 56, 56), (64, 64, 13, 13), "gemm"),
    ],
)
def test_auto(x_shape, weight_shape, expected):
    function = getattr(nc, f"conv{len(x_shape) - 2}d")
    (step,) = function.prepare(fake_array(*x_shape), fake_array(*weight_shape)).steps
    assert (step.task.pass_, step.choice.algorithm) == (Pass.CONV, expected)
