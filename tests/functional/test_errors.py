"""Bad arguments raise before any kernel runs, and say what is wrong."""

import re

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.functional.call import Step
from tests.helpers import KERNELS

X, W, Y = np.ones((2, 4, 6, 6)), np.ones((8, 4, 3, 3)), np.ones((2, 8, 4, 4))
POOLED = np.ones((2, 4, 3, 3))
INDICES = nc.reference.max_pool2d(X, 2, return_indices=True)[1]


class OnAGpu:
    __cuda_array_interface__ = None


def conv(**changes):
    return nc.conv2d(**{"x": X, "weight": W} | changes)


def transposed(**changes):
    return nc.conv_transpose2d(**{"x": Y, "weight": W} | changes)


def conv_backward(**changes):
    return nc.conv2d_backward(**{"dy": Y, "x": X, "weight": W} | changes)


def max_pool(**changes):
    return nc.max_pool2d(**{"x": X, "kernel_size": 2} | changes)


def avg_pool(**changes):
    return nc.avg_pool2d(**{"x": X, "kernel_size": 2} | changes)


def max_backward(**changes):
    return nc.max_pool2d_backward(**{"dy": POOLED, "x": X, "kernel_size": 2} | changes)


def adaptive(**changes):
    return nc.adaptive_avg_pool2d(X, **changes)


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        (conv, {"x": X + 1j}, TypeError, "x must hold .* got complex128"),
        (conv, {"weight": W.astype(object)}, TypeError, "weight must hold .* got object"),
        (conv, {"x": np.ma.masked_array(X)}, TypeError, "x is a masked array"),
        (conv, {"x": None}, TypeError, "x must hold"),
        (conv, {"x": [[1, 2], [3]]}, TypeError, "x cannot be read"),
        (conv, {"x": X[None]}, ValueError, r"x must have shape .* got \(1, 2, 4, 6, 6\)"),
        (conv, {"x": X[:, :, :0]}, ValueError, "only its batch axis may be empty"),
        (conv, {"x": X[:, :3]}, ValueError, "needs x to have 4 channels, got 3"),
        (conv, {"x": X[0, 0]}, ValueError, "weight must have 2 non-empty axes"),
        (conv, {"weight": W[0]}, ValueError, "weight must have 4 non-empty axes"),
        (conv, {"bias": np.ones(4)}, ValueError, r"bias must have shape \(8,\)"),
        (conv, {"stride": 0}, ValueError, "stride must be between 1 and"),
        (conv, {"stride": 1.0}, TypeError, "stride takes integers, got 1.0"),
        (conv, {"stride": True}, TypeError, "stride takes integers"),
        (conv, {"stride": (1, 1, 1)}, ValueError, "each of the 2 spatial axes"),
        (conv, {"dilation": 3}, ValueError, "weight spans 7 pixels .* only 6"),
        (conv, {"padding": -1}, ValueError, "padding must be between 0 and"),
        (conv, {"padding": "full"}, ValueError, "padding must be one of 'valid', 'same'"),
        (conv, {"padding": [(1, 2, 3), 1]}, ValueError, r"\(before, after\) pair"),
        (conv, {"padding": 2**30}, ValueError, "impossibly large"),
        (conv, {"padding_mode": "wrap"}, ValueError, "padding_mode must be one of .*'circular'"),
        (conv, {"weight": W[:7, :2], "groups": 2}, ValueError, "groups=2 must divide"),
        (conv, {"precision": "half"}, ValueError, "precision must be one of 'full', 'tf32'"),
        (conv, {"device": "gpu"}, ValueError, "device must be one of 'cpu'"),
        (conv, {"device": "cuda:99"}, ValueError, "'cuda:99' (is unavailable|does not exist)"),
        (conv, {"weight": OnAGpu()}, TypeError, "weight is on a GPU but is no CuPy array"),
        (conv, {"algorithm": "tiled"}, ValueError, "'tiled' cannot run.* 'gemm', 'direct'"),
        (conv, {"algorithm": None}, TypeError, "algorithm must be a name"),
        (conv, {"out": Y.tolist()}, TypeError, "out must be a NumPy or CuPy array"),
        (conv, {"out": Y[0]}, ValueError, r"out must have shape \(2, 8, 4, 4\)"),
        (conv, {"out": np.float32(Y)}, TypeError, "out must have dtype float64, got float32"),
        (conv, {"out": np.broadcast_to(1.0, Y.shape)}, ValueError, "out is read-only"),
        (conv, {"out": np.lib.stride_tricks.as_strided(Y, None, (8,) * 4)}, ValueError, "overlap"),
        (conv, {"out": X.ravel()[: Y.size].reshape(Y.shape)}, ValueError, "out shares memory"),
        (transposed, {"x": X}, ValueError, "needs x to have 8 channels, got 4"),
        (transposed, {"output_padding": 1}, ValueError, "output_padding must be less than"),
        (transposed, {"padding": 3}, ValueError, "crops away the whole result"),
        (conv_backward, {"dy": X}, ValueError, r"dy must have the shape .* \(2, 8, 4, 4\)"),
        (conv_backward, {"needs": ("weights",)}, ValueError, "needs must be one of 'input'"),
        (max_pool, {"kernel_size": 7}, ValueError, "kernel_size spans 7 pixels"),
        (max_pool, {"padding": 2}, ValueError, "no input pixel"),
        (max_pool, {"padding": 6, "dilation": 7, "stride": 1}, ValueError, "no input pixel"),
        (max_pool, {"ceil_mode": "yes"}, TypeError, "ceil_mode must be True or False"),
        (max_pool, {"algorithm": "gemm"}, ValueError, "no kernel for the maximum"),
        (avg_pool, {"divisor_override": 0}, ValueError, "divisor_override must be a non-zero"),
        (adaptive, {"output_size": 0}, ValueError, "output_size must be between 1"),
        (max_backward, {"indices": INDICES * 1.0}, TypeError, "indices must be integers"),
        (max_backward, {"indices": INDICES[0]}, ValueError, "indices must have the shape"),
    ],
)
def test_bad_argument(function, changes, error, message, monkeypatch):
    monkeypatch.delattr(Step, "run")
    with pytest.raises(error, match=message):
        function(**changes)


@pytest.mark.parametrize("library", [nc, nc.reference])
def test_a_wrong_call_names_the_public_function(library):
    for name in KERNELS:
        function = getattr(library, name)
        with pytest.raises(TypeError, match=rf"^{name}\(\) got an unexpected keyword .*'mode'"):
            function(X, mode="same")
        with pytest.raises(TypeError, match=rf"^{name}\(\) missing"):
            function()
        with pytest.raises(TypeError, match=rf"^{name}\(\) too many positional"):
            function(*[X] * 12)
    with pytest.raises(TypeError, match=r"^conv2d\(\) got an unexpected"):
        nc.explain(nc.conv2d, X, W, mode="same")


def test_the_advice_for_a_photograph_works(random):
    photo, kernel = random.random((6, 7, 3)), random.random((3, 3))
    advice = "Channels go first.*" + re.escape("np.moveaxis(x, -1, -3)")
    for weight in (np.ones((8, 3, 3, 3)), np.ones((3, 3, 3)), kernel):
        with pytest.raises(ValueError, match=advice) as caught:
            nc.conv2d(photo, weight)
    assert "np.tile(weight, (channels, 1, 1, 1)) and groups=channels" in str(caught.value)
    y = nc.reference.conv2d(np.moveaxis(photo, -1, -3), np.tile(kernel, (3, 1, 1, 1)), groups=3)
    np.testing.assert_allclose(y[1], nc.reference.conv2d(photo[..., 1], kernel))


def test_a_result_too_large_to_allocate():
    with pytest.raises(ValueError, match="more than this machine can allocate"):
        conv(padding=10**7)


def test_indices_of_other_windows_lose_no_gradient(replan, device):
    replan(2, SMALLEST_PART=1, BLOCK_BYTES=100)
    with pytest.raises(ValueError, match="indices point outside their windows"):
        max_backward(indices=INDICES[:, :, ::-1], device=device)


def test_explain_runs_nothing(monkeypatch):
    monkeypatch.delattr(Step, "run")
    explanation = nc.explain(nc.conv2d, X, W, padding=1)
    assert explanation.algorithm == "gemm"
    assert explanation.workspace_bytes >= W.nbytes
    assert "conv2d 2x4x6x6 to 8 k3x3 p1 on cpu" in str(explanation)
    assert "not direct: gemm is expected to be faster" in str(explanation)
    assert nc.explain(nc.conv2d_backward, Y, X, W, algorithm="direct").algorithm == "direct"
    assert "no kernel" in nc.explain(nc.max_pool2d, X, 2).passed_over["gemm"]
    with pytest.raises(TypeError, match="function must be a kernel"):
        nc.explain(np.sum, X)


def test_unavailable_devices_give_a_reason_and_a_fix():
    assert {device.name.split(":")[0] for device in nc.devices()} == {"cpu", "cuda", "emulator"}
    assert all(device.available or (device.reason and device.fix) for device in nc.devices())


@pytest.mark.parametrize("algorithm", ["vector", "direct"])
@pytest.mark.parametrize("shift", [-1, 36, 2**24, 2**63 - 40])
def test_indices_beyond_their_plane(shift, algorithm):
    with pytest.raises(ValueError, match="indices must be between 0 and 35"):
        max_backward(indices=INDICES + shift, algorithm=algorithm)
