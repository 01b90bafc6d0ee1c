"""Choices and limits of the CUDA algorithms. The contract test holds their results."""

from functools import partialmethod

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.emulator import Program
from numbaconv.emulator.counts import Counts
from tests.helpers import ORDERS, assert_close, fake_array, needs

pytest.importorskip("numba_cuda")
from numbaconv.cuda.conv import gemm
from numbaconv.cuda.runtime import emulated

pytestmark = needs("emulator")
on_cuda = pytest.mark.parametrize(
    "device", [each.name for each in nc.devices() if each.available and each.name != "cpu"]
)


def steps(x_shape, weight_shape, **options):
    """The three passes, planned for arrays that need not exist."""
    x, weight, name = fake_array(*x_shape), fake_array(*weight_shape), f"conv{len(x_shape) - 2}d"
    (forward,) = getattr(nc, name).prepare(x, weight, device="emulator", **options).steps
    arrays, options = (fake_array(*forward.shape), x, weight), options | {"device": "emulator"}
    return [forward, *getattr(nc, f"{name}_backward").prepare(*arrays, **options).steps[:2]]


def check_all_passes(x, weight, device, random, **options):
    bias = random.standard_normal(len(weight), np.float32)
    y = nc.conv2d(x, weight, bias, **options, device=device, algorithm="gemm")
    assert_close(y, nc.reference.conv2d(x, weight, bias, **options))
    grads = nc.conv2d_backward(y, x, weight, **options, device=device, algorithm="gemm")
    for grad, right in zip(
        grads, nc.reference.conv2d_backward(y, x, weight, **options), strict=True
    ):
        assert_close(grad, right)


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options", "expected"),
    [
        ((128, 64, 56, 56), (64, 64, 3, 3), {"padding": 1}, "gemm gemm gemm"),
        ((128, 3, 224, 224), (64, 3, 7, 7), {"stride": 2, "padding": 3}, "gemm tiled gemm"),
        ((128, 3, 224, 224), (64, 3, 11, 11), {"stride": 4}, "gemm tiled gemm"),
        (
            (8, 37, 20, 20),
            (51, 37, 3, 3),
            {"padding": 1, "padding_mode": "reflect"},
            "gemm gemm gemm",
        ),
        ((8, 96, 56, 56), (96, 1, 7, 7), {"groups": 96}, "depthwise depthwise depthwise"),
        ((1, 1, 1024, 1024), (1, 1, 15, 15), {}, "stencil stencil stencil"),
        ((1, 1, 1024, 1024), (1, 1, 3, 3), {}, "depthwise depthwise depthwise"),
        ((1, 3, 1080, 1920), (3, 3, 5, 5), {}, "stencil stencil stencil"),
        ((1, 3, 1080, 1920), (3, 3, 5, 5), {"dilation": 2}, "tiled tiled gemm"),
        ((1, 1, 10**6), (1, 1, 65), {}, "tiled tiled depthwise"),
        ((1024, 64, 224, 224), (64, 64, 3, 3), {}, "gemm gemm gemm"),  # over 2**31, in chunks
        ((1, 64, 6000, 6000), (64, 64, 3, 3), {}, "direct direct direct"),  # and in one image
        (
            (1, 16, 8, 8),
            (16, 16, 3, 3),
            {"padding": 999, "dilation": 999, "padding_mode": "circular"},
            "direct direct direct",
        ),
        ((1, 10**6, 1), (16, 10**6, 1), {}, "direct gemm gemm"),  # too long for a plain sum
        ((1, 16, 4200), (1024, 16, 64), {"stride": 64, "dilation": 64}, "gemm direct gemm"),
        ((1, 1, 4, 4), (1, 1, 3, 3), {"padding": 2**29, "dilation": 2**29}, "direct direct direct"),
    ],
)
def test_auto(x_shape, weight_shape, options, expected):
    planned = steps(x_shape, weight_shape, **options)
    assert " ".join(step.choice.algorithm for step in planned) == expected
    allowed = 4 * (np.prod(x_shape) + np.prod(planned[0].shape) + 2 * np.prod(weight_shape)) + 2**26
    assert max(step.choice.plan.workspace_bytes for step in planned) <= allowed


@pytest.mark.parametrize(
    ("algorithm", "x_shape", "options", "message"),
    [
        ("gemm", (1, 4, 30000, 30000), {}, "too large for 32-bit indices"),
        ("tiled", (1, 4, 300, 300), {"dilation": 100}, "would not fit in shared memory"),
        ("depthwise", (1, 4, 9, 9), {}, "one input channel and one output channel"),
    ],
)
def test_rejections(algorithm, x_shape, options, message):
    with pytest.raises(ValueError, match=message):
        steps(x_shape, (4, 4, 3, 3), algorithm=algorithm, **options)


@on_cuda
@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize("tile", gemm.FLOAT32_TILES, ids=str)
def test_each_tile_is_right_and_free_of_bank_conflicts(
    tile, order, device, random, replan, monkeypatch
):
    counts = Counts()
    monkeypatch.setattr(Program, "run", partialmethod(Program.run, observer=counts))
    monkeypatch.setattr(gemm, "choose_tile", lambda *_: tile)
    replan(1)
    x = order(random.standard_normal((2, 36, 9, 8), np.float32))
    check_all_passes(
        x, random.standard_normal((132, 36, 2, 2), np.float32), device, random, padding=1
    )
    assert counts.total.bank_conflicts == 0
    assert (
        sum(line.shared_requests > 0 for line in counts.lines.values()) >= 4 or device != "emulator"
    )


@on_cuda
@pytest.mark.parametrize(
    "limits", [{"MOST_ELEMENTS": 1000}, {"SPARE_BYTES": 0}, {"LONGEST_SUM": 8}]
)
def test_a_batch_in_chunks(limits, device, random, replan):
    x, weight = random.random((5, 8, 3, 3), np.float32), random.random((4, 8, 3, 3), np.float32)
    options = {"padding": 2, "padding_mode": "reflect"}
    before = [
        step.choice.plan.workspace_bytes
        for step in steps(x.shape, weight.shape, algorithm="gemm", **options)
    ]
    replan(emulated.MULTIPROCESSORS, **limits)
    after = [
        step.choice.plan.workspace_bytes
        for step in steps(x.shape, weight.shape, algorithm="gemm", **options)
    ]
    assert before != after
    check_all_passes(x, weight, device, random, **options)


@on_cuda
def test_wide_windows_find_the_same_maximum(device, random):
    x = random.integers(0, 50, (1, 4, 40, 50)).astype(np.float32)  # with many ties
    x[0, 1, [3, 30], 7], x[0, 2] = np.nan, -np.inf
    found = nc.adaptive_max_pool2d(x, 1, return_indices=True, device=device)
    for result, right in zip(found, nc.reference.adaptive_max_pool2d(x, 1, True), strict=True):
        np.testing.assert_array_equal(result, right)


@on_cuda
def test_long_sums(device, random):
    x, dy = random.random((2, 2, 1, 1000, 1000), np.float32)
    grads = nc.conv2d_backward(
        dy, x, np.float32([[[[1]]]]), needs=("weight", "bias"), device=device
    )
    assert_close(grads.weight.ravel(), (x * np.float64(dy)).sum()[None])
    assert_close(grads.bias, dy.sum(dtype=np.float64)[None])
    tenths = np.full(10**6, 0.1, np.float32)  # a plain float32 sum of these is off by 1%
    assert nc.global_avg_pool1d(tenths, device=device) == pytest.approx(0.1, rel=2e-7)
