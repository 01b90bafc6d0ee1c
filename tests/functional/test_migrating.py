"""Each row of docs/migrating.md."""

from itertools import product

import numpy as np
import pytest
from scipy import ndimage, signal

import numbaconv as nc
from tests.helpers import assert_close

SHAPES = [((11,), (4,)), ((11,), (5,)), ((8, 9), (4, 3)), ((8, 9), (3, 2)), ((5, 6, 7), (2, 3, 4))]
NDIMAGE_MODES = {
    "constant": "zeros",
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
}
BOUNDARIES = {"fill": "zeros", "symm": "symmetric", "wrap": "circular"}


def correlate(x, k, **options):
    if x.ndim == 3:
        return nc.conv3d(x[None], k[None, None], **options)[0]
    return (nc.conv1d if x.ndim == 1 else nc.conv2d)(x, k, **options)


def paddings(k):
    same = [(m // 2, (m - 1) // 2) for m in k.shape]
    return {"valid": 0, "full": [m - 1 for m in k.shape], "same": same}


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_signal(shapes, random):
    x, k = map(random.standard_normal, shapes)
    for mode, padding in paddings(k).items():
        assert_close(correlate(x, k, padding=padding), signal.correlate(x, k, mode))
        assert_close(correlate(x, np.flip(k), padding=padding), signal.convolve(x, k, mode))


@pytest.mark.parametrize("shapes", SHAPES[2:4], ids=str)
def test_signal_in_two_dimensions(shapes, random):
    x, k = map(random.standard_normal, shapes)
    for (mode, padding), (boundary, ours) in product(paddings(k).items(), BOUNDARIES.items()):
        y = nc.conv2d(x, np.flip(k), padding=padding, padding_mode=ours)
        assert_close(y, signal.convolve2d(x, k, mode, boundary))
        y = nc.conv2d(x, k, padding="same" if mode == "same" else padding, padding_mode=ours)
        assert_close(y, signal.correlate2d(x, k, mode, boundary))


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_ndimage(shapes, random):
    x, k = map(random.standard_normal, shapes)
    for (mode, ours), n in product(NDIMAGE_MODES.items(), (0, -1)):
        padding = [(m // 2 + n, (m - 1) // 2 - n) for m in k.shape]
        y = correlate(x, k, padding=padding, padding_mode=ours)
        assert_close(y, ndimage.correlate(x, k, mode=mode, origin=n))
        padding = [((m - 1) // 2 - n, m // 2 + n) for m in k.shape] if n else "same"
        y = correlate(x, np.flip(k), padding=padding, padding_mode=ours)
        assert_close(y, ndimage.convolve(x, k, mode=mode, origin=n))


@pytest.mark.parametrize(
    ("image", "kernel", "results"),
    [
        ("uint8", "uint8", ["uint8", "uint8", "float64"]),
        ("uint8", "float32", ["uint8", "float32", "float32"]),
        ("int32", "float32", ["int32", "float64", "float32"]),
        ("float32", "float64", ["float32", "float64", "float64"]),
    ],
)
def test_dtypes_beside_scipy(image, kernel, results):
    x, k = np.full((4, 4), 200, image), np.ones((2, 2), kernel)
    ours = nc.conv2d.prepare(x, k).steps[0].task.results[0]  # planned, so that nothing compiles
    assert [ndimage.correlate(x, k).dtype, signal.correlate(x, k).dtype, ours.dtype] == results


@pytest.mark.filterwarnings("ignore:Use of fft convolution")
def test_differences_from_scipy():
    x, k = np.ones(9), np.array([1.0, 0, 1])
    assert signal.convolve(x * 1j, k).dtype == complex
    with pytest.raises(TypeError):
        nc.conv1d(x * 1j, k)
    assert len(signal.convolve(k, x, "valid")) == 7
    with pytest.raises(ValueError, match="weight spans"):
        nc.conv1d(k, x)
    x[4] = np.nan
    assert np.isnan(signal.convolve(x, k, method="fft")).all()
    assert np.flatnonzero(np.isnan(ndimage.convolve(x, k))).tolist() == [3, 5]
    assert np.flatnonzero(np.isnan(nc.conv1d(x, k, padding="same"))).tolist() == [3, 4, 5]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_mappings_from_pytorch(torch, random):
    """`test_pytorch.py` compares the functions of the same name, and their gradients."""
    F = torch.nn.functional
    x, w = random.standard_normal((2, 3, 6, 8)), random.standard_normal((2, 3, 2, 3))
    tensor = torch.from_numpy
    for mode in "constant", "reflect", "replicate", "circular":
        ours = mode.replace("constant", "zeros")
        y = nc.conv2d(x=x, weight=w, padding=[(3, 0), (1, 2)], padding_mode=ours)
        assert_close(y, F.conv2d(F.pad(tensor(x), (1, 2, 3, 0), mode), tensor(w)).numpy())
    assert_close(nc.global_avg_pool2d(x), F.adaptive_avg_pool2d(tensor(x), 1).flatten(1).numpy())
    for stride in 2, 1:
        y, indices = nc.max_pool2d(x, 2, stride, return_indices=True)
        ours = nc.max_pool2d_backward(y, x, 2, stride, indices=indices)
        theirs = F.max_unpool2d(tensor(y), tensor(indices), 2, stride).numpy()
        assert np.array_equal(ours, theirs) == (stride == 2)
    last = tensor(x).to(memory_format=torch.channels_last)
    assert nc.channels_last(x).strides == last.numpy().strides
    w = nc.channels_last(w)
    assert not F.conv2d(tensor(x), tensor(w)).is_contiguous()
    assert nc.conv2d(x, w).flags.c_contiguous


def test_what_only_pytorch_refuses(torch):
    F, x = torch.nn.functional, np.ones((1, 1, 3))
    tensor = torch.from_numpy(x)
    for call in [
        lambda: F.conv1d(tensor.float(), tensor),
        lambda: F.conv1d(tensor, tensor, stride=2, padding="same"),
        lambda: F.pad(tensor, (4, 4), "reflect"),
        lambda: F.pad(tensor, (4, 4), "circular"),
        lambda: F.max_pool1d(tensor, 3, padding=2),
        lambda: F.conv1d(tensor[..., :2], tensor),
    ]:
        with pytest.raises(RuntimeError):
            call()
    assert nc.conv1d(x, x, stride=2, padding="same").shape == (1, 1, 2)
    for mode in "reflect", "circular":
        assert nc.conv1d(x, x, padding=4, padding_mode=mode).tolist() == [[[3] * 9]]
    assert nc.max_pool1d(x, 3, padding=2).tolist() == [[[1, 1]]]


def test_what_pytorch_answers_differently(torch):
    F, x = torch.nn.functional, np.array([[[[1, 2]]]])
    tensor = torch.from_numpy(x)
    assert F.conv2d(tensor, tensor).dtype == torch.int64
    assert (F.avg_pool2d(tensor, (1, 2)).item(), nc.avg_pool2d(x, (1, 2)).item()) == (1, 1.5)
    assert F.conv2d(tensor * 1j, tensor * 1j).item() == -5
    assert F.max_pool1d(torch.ones(1, 1), 2, 1, 1, 2).item() == -np.inf
    with pytest.raises(ValueError, match="no input pixel"):
        nc.max_pool1d(np.ones((1, 1)), 2, 1, 1, 2)
    assert F.adaptive_avg_pool2d(tensor.float(), 0).shape == (1, 1, 0, 0)
    with pytest.raises(ValueError, match="output_size"):
        nc.adaptive_avg_pool2d(x, 0)
