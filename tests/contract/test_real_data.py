"""Everyday computations whose results are known exactly, at sizes where `"auto"` is Winograd."""

import numpy as np
import pytest

import numbaconv as nc

BLUR = np.float32(np.eye(32)[:, :, None, None] * np.ones((3, 3)) / 9)


def conv2d(x, weight, **options):
    x, weight = np.float32(x), np.float32(weight)
    assert nc.explain(nc.conv2d, x, weight, **options).algorithm == "winograd"
    return nc.conv2d(x, weight, **options)


def test_the_root_of_a_blurred_square(random):
    x = random.standard_normal((2, 32, 64, 64)).clip(0)
    assert not np.isnan(np.sqrt(conv2d(x * x, BLUR, padding=1))).any()


def test_the_support_of_a_blurred_mask(random):
    classes = random.integers(0, 32, (2, 1, 9, 9)).repeat(7, 2).repeat(7, 3)
    mask = classes == np.arange(32)[:, None, None]
    support = nc.reference.max_pool2d(mask, 3, 1, 1)
    np.testing.assert_array_equal(np.sign(conv2d(mask, BLUR, padding=1)), support)


def test_the_weight_gradient_of_a_sparse_loss(random):
    x = random.standard_normal((2, 64, 64, 64), np.float32).clip(0)
    dy = np.float32(random.random(x.shape) < 0.002)
    arguments = dy, x, np.ones((64, 64, 3, 3), np.float32), 1, 1
    assert nc.explain(nc.conv2d_backward, *arguments, needs=["weight"]).algorithm == "winograd"
    right = nc.reference.conv2d_backward(*arguments, needs=["weight"]).weight
    np.testing.assert_array_equal(np.sign(nc.conv2d_backward(*arguments).weight), np.sign(right))


def test_integers_can_be_truncated(random):
    x, weight = random.integers(0, 256, (2, 32, 32, 32)), random.integers(-3, 4, (32, 32, 3, 3))
    np.testing.assert_array_equal(conv2d(x, weight).astype(int), nc.reference.conv2d(x, weight))


def test_filters_that_sum_to_zero_see_nothing_in_a_flat_image(random):
    weight = random.integers(-3, 4, (32, 32, 3, 3))
    weight[..., 1, 1] -= weight.sum(axis=(2, 3))
    assert not conv2d(np.full((2, 32, 32, 32), 30000), weight).any()


@pytest.mark.parametrize("has_large_channel", [False, True])
def test_a_no_data_mark_leaves_its_neighbours_alone(has_large_channel, random):
    x, weight = 3 * random.standard_normal((2, 32, 62, 62)), random.standard_normal((32, 32, 3, 3))
    channels = slice(None)
    if has_large_channel:
        x, channels = x / 3000, 1
        x[:, 0], weight[:, 0] = 290, weight[:, 0] / 290e3
    right, x[0, channels, 31, 31] = nc.reference.conv2d(x, weight), -9999
    errors = np.abs(conv2d(x, weight) - right)
    errors[0, :, 29:32, 29:32] = 0
    assert errors.max() <= 2e-4 * right.std()


def test_a_no_data_mark_in_a_small_channel_that_is_filtered_alone(random):
    x = 290 + random.standard_normal((2, 32, 64, 64))
    x[:, 0] = 1e-3 * random.standard_normal((2, 64, 64))
    right, x[1, 0, 30, 30] = nc.reference.conv2d(x, BLUR)[:, 0], -9999
    errors = np.abs(conv2d(x, BLUR)[:, 0] - right)
    errors[1, 28:31, 28:31] = 0
    assert errors.max() <= 2e-4 * right.std()


def test_an_infinite_weight(random):
    x, weight = 1 + random.random((2, 32, 32, 32)), random.standard_normal((32, 32, 3, 3))
    weight[3, 4, 0, 1] = np.inf
    y = conv2d(x, weight)
    assert np.isposinf(y[:, 3]).all()
    assert np.isfinite(np.delete(y, 3, axis=1)).all()


def test_a_causal_filter_does_not_see_the_future(random):
    x, weight = (random.standard_normal(s, np.float32) for s in [(4, 64, 1024), (64, 64, 3)])
    before = nc.conv1d(x, weight, padding="causal")
    x[..., 502:] = random.standard_normal((4, 64, 522))
    np.testing.assert_array_equal(
        nc.conv1d(x, weight, padding="causal")[..., :502], before[..., :502]
    )


def test_an_accelerated_pixel_cnn_does_not_see_later_pixels():
    torch = pytest.importorskip("torch")
    from numbaconv.torch import accelerate

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(5)))
    for conv in accelerate(model):
        conv.weight.data.flatten(2)[..., 5:] = 0
    x, pixel = torch.randn(2, 64, 32, 32, requires_grad=True), 14 * 32 + 13
    y = model(x).flatten(2)
    y[..., pixel].sum().backward()
    assert x.grad.flatten(2)[..., pixel].all()
    assert not x.grad.flatten(2)[..., pixel + 1 :].any()
    x.data.flatten(2)[..., pixel + 1 :].normal_()
    assert torch.equal(model(x).flatten(2)[..., : pixel + 1], y[..., : pixel + 1])
