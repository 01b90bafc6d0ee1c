"""`nn.check_gradients`, and the profiler's check of a user's own layers."""

import pickle

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from tests.helpers import every_layer


class Elementwise(nn.Layer):
    def __init__(self, function, slope):
        self.function, self.slope = function, slope

    def forward(self, x):
        return self.function(x), x

    def backward(self, x, dy, needs_input=True):
        return dy * self.slope(x)


class Scale(nn.Layer):
    def __init__(self, mistake=1):
        self.factor, self.mistake = nn.Parameter(np.full(1, 2, np.float32)), mistake

    def forward(self, x):
        return x * self.factor.data, x

    def backward(self, x, dy, needs_input=True):
        self.factor.grad += self.mistake * (dy * x).sum()
        return dy * self.factor.data


class Forgetful(nn.Layer):
    """It does no work of its own, and leaves a layer out of its backward pass."""

    def __init__(self):
        self.first, self.second = nn.Tanh(), nn.Tanh()

    def forward(self, x):
        return self.second.forward(self.first.forward(x)[0])

    def backward(self, saved, dy, needs_input=True):
        return self.second.backward(saved, dy)


def wrong_tanh():
    return Elementwise(np.tanh, lambda x: -5)


def in_float16():
    return Elementwise(lambda x: np.sin(x.astype(np.float16)), np.cos)


DATA = {
    "signed": lambda x: x,
    "sparse": lambda x: x * (x > 1),
    "zeros": np.zeros_like,
    "integer": lambda x: (3 * x).astype(np.int16),
    "tiny": lambda x: 1e-12 * x,
    "huge": lambda x: 1e9 * x,
    "a view": lambda x: np.float32(x)[..., ::-1],
}


@pytest.mark.parametrize("data", DATA.values(), ids=DATA)
def test_right_gradients_pass_and_slightly_wrong_ones_fail(data, random):
    x = data(random.standard_normal((2, 2, 12, 12)))
    for layer in (
        Scale(),
        nn.MaxPool2d(2),
        Elementwise(abs, np.sign),
        Elementwise(np.square, lambda x: 2 * x),
    ):
        nn.check_gradients(layer, x)
    with pytest.raises(AssertionError, match=r"wrong gradient of the input \(error [^,]*$"):
        nn.check_gradients(Elementwise(np.square, lambda x: 2.002 * x), x)
    with pytest.raises(AssertionError, match=r"wrong gradient of 1\.factor \(error [^,]*$"):
        nn.check_gradients(nn.Sequential(Scale(), Scale(mistake=1.001)), x)


def test_a_network_with_dropout_and_batch_norm_passes_and_is_left_alone(random):
    model, x = every_layer(), random.standard_normal((3, 2, 12, 12), np.float32)
    before = pickle.dumps((model, x))
    nn.check_gradients(model, x)
    assert pickle.dumps((model, x)) == before


def test_a_root_of_zeros_and_a_million_kinks(random):
    x = random.standard_normal(10**6).clip(0)
    nn.check_gradients(Elementwise(np.sqrt, lambda x: 0.5 / np.sqrt(x)), x[:100])
    nn.check_gradients(nn.ReLU(), x - 0.5)


@pytest.mark.parametrize("slope", [np.nan, np.ones((2, 1, 1))], ids=["NaN", "another shape"])
def test_a_gradient_that_is_no_gradient(slope):
    with pytest.raises(AssertionError, match="the input"):
        nn.check_gradients(Elementwise(np.negative, lambda x: -slope), np.ones((3, 4)))


@pytest.mark.parametrize(
    "layer",
    [
        in_float16(),
        Elementwise(lambda x: x * np.random.default_rng().random(x.shape), np.ones_like),
        Elementwise(lambda x: x * np.nan, np.ones_like),
    ],
    ids=["float16", "random", "NaN"],
)
def test_what_cannot_be_checked_neither_passes_nor_is_blamed(layer, random):
    with pytest.raises(ValueError, match="cannot check the gradient of the input"):
        nn.check_gradients(layer, random.standard_normal((4, 30)))


def test_bad_arguments():
    with pytest.raises(TypeError, match="layer must be"):
        nn.check_gradients(np.tanh, np.ones(3))
    with pytest.raises(ValueError, match="nothing to check"):
        nn.check_gradients(Scale(), np.ones((0, 3)))


@pytest.mark.parametrize("name", ["wrong_tanh", "Forgetful"])
def test_the_profilers_check_finds_a_wrong_backward(name, command):
    status, _ = command("profile", f"{__name__}:{name}", "--check", "--shape", "2,3,4")
    assert "the error is over" in status


def test_the_profiler_says_what_it_could_not_check():
    report = nc.profile(nn.Sequential(Scale(), in_float16()), (2, 30), measure=False, check=True)
    checked, unchecked = report.to_dict()["layers"]
    assert checked["error"] < 1e-5
    assert unchecked["error"] is None
    assert str(report).count("not checked") == 1
