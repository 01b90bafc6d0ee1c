"""What kernels do on the side: epilogues, and keeping packed weights."""

import numpy as np
import pytest
from scipy import special

import numbaconv as nc
from numbaconv import nn
from numbaconv.core.formulas import activations
from numbaconv.core.task import RELU, Epilogue
from numbaconv.cpu.common.panels import WeightPacking
from tests.helpers import assert_close, needs


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        *(
            ("conv2d", [(2, 16, size, 8), (filters, 16, 3, 3), (filters,)], {"padding": 1, **more})
            for size, filters in ((8, 32), (7, 32), (8, 21))
            for more in ({"algorithm": "gemm"}, {"algorithm": "winograd"})
        ),
        ("conv2d", [(2, 160, 3, 3), (96, 160, 3, 3)], {"padding": 1, "algorithm": "gemm"}),
        ("conv_transpose2d", [(2, 16, 4, 5), (16, 32, 1, 1)], {"stride": 2}),
        ("conv2d", [(2, 20, 6, 9), (20, 1, 3, 3), (20,)], {"groups": 20}),
        ("max_pool2d_backward", [(2, 20, 3, 4), (2, 20, 7, 8)], {"kernel_size": 2}),
    ],
)
@pytest.mark.parametrize("mark", [0, 1e7])
def test_a_fused_epilogue(name, shapes, options, mark, random, guarded):
    def noise(shape):
        array = random.standard_normal(shape, np.float32)
        return nc.channels_last(array) if array.ndim > 2 else array

    arrays = [*map(noise, shapes)]
    arrays[0][1, 0, 0, 0] = mark
    plain = getattr(nc, name)(*arrays, **options)
    addend, gate = noise(plain.shape), noise(plain.shape)
    for epilogue, expected in [
        (RELU, plain.clip(0)),
        (RELU._replace(addend=addend), (plain + addend).clip(0)),
        (Epilogue(addend, gate=gate), np.where(gate > 0, plain + addend, 0)),
    ]:
        call = getattr(nc, name).prepare(*arrays, **options)
        assert call.steps[0].fuse(epilogue)
        np.testing.assert_array_equal(call.run(), expected)
        guarded()
    if name.startswith("conv"):
        scale, shift = noise((2, plain.shape[1]))
        normalised = np.float64(plain) * scale[:, None, None] + shift[:, None, None]
        for epilogue, expected in [
            (Epilogue(), normalised),
            (RELU, normalised.clip(0)),
            (RELU._replace(addend=addend), (normalised + addend).clip(0)),
        ]:
            call = getattr(nc, name).prepare(*arrays, **options)
            assert call.steps[0].fuse(epilogue._replace(norm=(scale, shift)))
            np.testing.assert_allclose(call.run(), expected, rtol=1e-5, atol=1e-5)
            guarded()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("activation", "definition"),
    [
        (activations.relu6, lambda x: x.clip(0, 6)),
        (activations.hardswish, lambda x: x * (x + 3).clip(0, 6) / 6),
        (activations.silu, lambda x: x * special.expit(x)),
        (activations.gelu, lambda x: x * special.ndtr(x)),
        (
            activations.tanh_gelu,
            lambda x: x * special.expit((x + 0.044715 * x**3) * (8 / np.pi) ** 0.5),
        ),
    ],
)
def test_an_activation_at_every_scale(activation, definition, dtype):
    sizes = np.concatenate([np.linspace(0, 20, 800), np.geomspace(1e-30, 1e37, 798), [0, np.nan]])
    values = np.concatenate([sizes, -sizes]).astype(dtype)
    x = np.moveaxis(values.reshape(1, 10, 10, 32), -1, 1)
    call = nc.conv2d.prepare(x, np.ones((32, 1, 1, 1), dtype), groups=32, algorithm="depthwise")
    assert call.steps[0].fuse(Epilogue(activation=activation))
    y, expected = call.run(), definition(np.float64(x))
    tolerance = 4e-7 if dtype is np.float32 else 2e-15
    assert (np.isnan(y) == np.isnan(x)).all()
    assert not (abs(y - expected) > tolerance * abs(x)).any()


@needs("emulator")
@pytest.mark.parametrize(
    ("algorithm", "channels", "groups", "dtype"),
    [
        ("gemm", 6, 1, "f4"),
        ("gemm", 64, 1, "f4"),
        ("tiled", 3, 1, "f4"),
        ("stencil", 3, 1, "f4"),
        ("depthwise", 6, 6, "f4"),
        ("tensor_core", 18, 1, "f2"),
    ],
)
@pytest.mark.parametrize(("name", "stride"), [("conv2d", 1), ("conv_transpose2d", 4)])
def test_an_epilogue_on_cuda(name, stride, algorithm, channels, groups, dtype, random):
    """With 64 channels the sums use split-K. A stride of 4 leaves pixels with no tap."""
    shapes = (1, channels, 10, 5), (channels, channels // groups, 3, 3), (channels,)
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    plain = getattr(nc.reference, name)(*arrays, stride, groups=groups)
    addend, gate = random.standard_normal((2, *plain.shape)).astype(dtype)
    for epilogue, expected in [
        (RELU._replace(addend=addend), (plain + addend).clip(0)),
        (Epilogue(gate=gate), np.where(gate > 0, plain, 0)),
    ]:
        call = getattr(nc, name).prepare(
            *arrays, stride, groups=groups, device="emulator", algorithm=algorithm
        )
        assert call.steps[0].fuse(epilogue)
        assert_close(call.run(), expected)


def test_a_frozen_model_packs_once_and_takes_any_input(random, monkeypatch):
    layers = nn.Conv2d(32, 32, 3, seed=0), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1, seed=1)
    model, x = nn.Sequential(*layers), random.standard_normal((4, 32, 34, 34), np.float32)
    frozen = model.freeze()
    for given in (x, x[0], x[:1, :, :4, :5], x[:0], np.float64(x[:1]), x[::-1], x):
        assert_close(frozen(given), model(given))
    expected = model(2 * x)
    monkeypatch.setattr(WeightPacking, "pack", None)
    assert_close(frozen(2 * x), expected)
    with pytest.raises(TypeError):
        model(x[:3])
