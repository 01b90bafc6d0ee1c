import numpy as np
import pytest
from helpers import assert_close, is_channels_last

import numbaconv as nc
from numbaconv import nn


def small_model():
    twice = nn.Conv2d(4, 4, (2, 3), padding="same", groups=2, bias=False, seed=1)
    layers = nn.Conv2d(2, 4, 3, 2, 1, seed=0), nn.ReLU(), nn.Sequential(twice, nn.ReLU(), twice)
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.GlobalAvgPool2d(), nn.Linear(4, 3, seed=2))
    for parameter in model.parameters():
        parameter.data, parameter.grad = np.float64(parameter.data), np.float64(parameter.grad)
    return model


def test_gradients_match_finite_differences(random):
    model, x, dy = small_model(), random.standard_normal((2, 2, 8, 9)), random.random((2, 3))
    y, saved = model.forward(x)
    np.testing.assert_array_equal(y, model(x))
    dx = model.backward(saved, dy)
    assert len(model.parameters()) == 5
    for array, grad in [(x, dx), *((each.data, each.grad) for each in model.parameters())]:
        step = 1e-6 * random.standard_normal(array.shape)
        array += step
        above = (model(x) * dy).sum()
        array -= 2 * step
        below = (model(x) * dy).sum()
        array += step
        assert (above - below) / 2 == pytest.approx((grad * step).sum(), rel=1e-5)


def test_backward_adds_and_can_skip_the_input(random):
    model = small_model()
    y, saved = model.forward(random.random((1, 2, 8, 8)))
    model.backward(saved, y)
    once = [parameter.grad.copy() for parameter in model.parameters()]
    assert model.backward(saved, y, needs_input=False) is None
    for parameter, grad in zip(model.parameters(), once, strict=True):
        assert_close(parameter.grad, 2 * grad)


@pytest.mark.parametrize("shape", [(5,), (0, 5), (4, 5), (2, 3, 5)])
def test_linear_is_a_matrix_product(shape, random):
    layer, x = nn.Linear(5, 7, seed=0), random.random(shape)
    layer.bias.data += 1
    y, saved = layer.forward(x)
    assert_close(y, x @ layer.weight.data.T + 1)
    assert_close(layer.backward(saved, y), y @ layer.weight.data)


def test_activations_are_channels_last_float32():
    y = nc.models.simple_cnn()[0](np.ones((2, 3, 8, 8), np.float32))
    assert is_channels_last(y)
    assert y.dtype == np.float32


def test_the_seed_fixes_the_weights():
    first, same, other = (nc.models.simple_cnn(seed=seed)[2].weight.data for seed in (0, 0, 1))
    assert (first == same).all()
    assert (first != other).any()
    assert first.std() == pytest.approx((2 / 288) ** 0.5, rel=0.05)


def test_bad_layers():
    with pytest.raises(TypeError, match="one or more layers"):
        nn.Sequential([nn.ReLU()])
    with pytest.raises(ValueError, match="in_channels must be a multiple of groups=2, got 3"):
        nn.Conv2d(3, 4, 3, groups=2)
    with pytest.raises(ValueError, match="stride must be between"):
        nn.Conv2d(3, 4, 3, stride=0)
    for layer in (nn.Linear(5, 5), nn.ReLU()):
        with pytest.raises(ValueError, match="dy must have the shape"):
            layer.backward(layer.forward(np.ones((2, 1, 5)))[1], np.ones((1, 2, 5)))
    with pytest.raises(ValueError, match="5 features"):
        nn.Linear(5, 7)(np.ones((2, 4)))
