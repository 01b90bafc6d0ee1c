"""Activations, group norm and resizing, in both passes, against PyTorch's layers in float64."""

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from tests.helpers import assert_close, needs

torch = pytest.importorskip("torch")

ACTIVATIONS = [
    *((name, ()) for name in ("ReLU6", "Sigmoid", "Hardsigmoid", "Hardswish", "SiLU", "Tanh")),
    ("LeakyReLU", (-0.3,)),
    ("GELU", ()),
    ("GELU", ("tanh",)),
]
RESIZES = [
    (None, 2),
    (None, (1.5, 0.6)),
    (None, (1.5, 0.6), "nearest", None, True),
    ((11, 3), None, "nearest-exact"),
    (None, 2.3, "bilinear"),
    ((1, 16), None, "bilinear"),
    ((9, 4), None, "bilinear", True),
]


def check(name, arguments, x, random, device="cpu", tolerance=None):
    ours, theirs = (getattr(library, name)(*arguments) for library in (nn, torch.nn))
    for parameter in ours.to(x.dtype).parameters():
        parameter.data[...] = random.standard_normal(parameter.data.shape)
    theirs.double().load_state_dict({key: torch.tensor(a) for key, a in ours.state_dict().items()})
    tensor = torch.tensor(np.float64(x).copy(), requires_grad=True)
    expected = theirs(tensor)
    dy = random.standard_normal(expected.shape).astype(x.dtype)
    expected.backward(torch.tensor(np.float64(dy)))
    y, saved = ours.to(device).forward(x)
    results = y, ours.freeze()(x), ours.backward(saved, dy), *(p.grad for p in ours.parameters())
    wanted = expected, expected, tensor.grad, *(each.grad for each in theirs.parameters())
    for result, tensor in zip(results, wanted, strict=True):
        assert result.dtype == x.dtype
        assert_close(result, tensor.detach().numpy(), f"in {name}{arguments}", tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "arguments"), ACTIVATIONS)
def test_an_activation(name, arguments, dtype, random):
    noise = random.standard_normal((2, 3, 50)).astype(dtype)
    corners = np.concatenate([noise.ravel(), [0, 6, 7]], dtype=dtype)
    # PyTorch's gradient of the hard sigmoid has one sixth in float32.
    tolerance = 1e-7 if (name, dtype) == ("Hardsigmoid", np.float64) else None
    for x in 3 * noise, 1e-20 * noise, 40 * noise[::-1, :, ::2], corners:
        check(name, arguments, x, random, tolerance=tolerance)
    assert np.isnan(getattr(nn, name)(*arguments)(np.array([np.nan], dtype))).all()


@needs("emulator")
@pytest.mark.parametrize(("name", "arguments"), [*ACTIVATIONS, ("GroupNorm", (2, 4))])
def test_on_cuda(name, arguments, random):
    check(name, arguments, 3 * random.standard_normal((2, 4, 6), np.float32), random, "emulator")


@pytest.mark.parametrize("arguments", [(1, 12), (3, 12, 0.1), (12, 12, 1e-5, False)])
def test_group_norm(arguments, random):
    x = random.standard_normal((3, 12, 5, 7), np.float32)
    for given in x, nc.channels_last(x)[:1], x[..., 0], np.float64(x) + 1e3:
        check("GroupNorm", arguments, given, random, tolerance=1e-5)
    assert nn.GroupNorm(*arguments)(x[:0]).shape == x[:0].shape
    with pytest.raises(ValueError, match="group norm needs x of shape"):
        nn.GroupNorm(*arguments)(x[:, :10])


@pytest.mark.parametrize("arguments", RESIZES)
def test_upsample(arguments, random, guarded):
    x = random.standard_normal((2, 19, 5, 7), np.float32)
    for given in x, nc.channels_last(x[:, :1]):
        check("Upsample", arguments, given, random)
    guarded()
