"""Random graphs, optimised and replayed, against their nodes one at a time."""

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from numbaconv.cpu.runtime.replay import recording
from numbaconv.graph import Executor, FrozenModel, Graph, optimise
from numbaconv.graph.nodes import numbered
from numbaconv.graph.operators.elementwise import add_batch_norm
from tests.helpers import assert_close, seeds


class RandomGraph:
    """Every value has the input's pixels, so that any two can be joined."""

    def __init__(self, seed):
        self.random, self.graph, self.channels = np.random.default_rng(seed), Graph(["x"]), {"x": 8}
        x = "x"
        for _ in range(9):
            add = self.choose(
                self.conv, self.conv, self.norm, self.activation, self.join, self.gate, self.sum
            )
            x, count = add(x if self.random.random() < 0.8 else self.choose(*self.channels))
            self.channels[x] = count
        self.graph.outputs = [self.conv(x)[0], self.choose(*self.channels)]

    def choose(self, *choices):
        return choices[self.random.integers(len(choices))]

    def constant(self, *shape, mean=0):
        values = self.random.normal(mean, 0.2, shape)
        return self.graph.add_constant("constant", np.float32(values))

    def conv(self, x, filters=None):
        filters, size = filters or self.choose(5, 8, 16), self.choose(1, 1, 3)
        weight = self.constant(filters, self.channels[x], size, size)
        inputs = {"x": x, "weight": weight, "bias": self.choose(None, self.constant(filters))}
        mode = self.choose("zeros", "zeros", "reflect")
        return self.graph.add("conv", inputs, padding=size // 2, padding_mode=mode), filters

    def norm(self, x):
        stored = [self.constant(self.channels[x], mean=1) for _ in range(4)]
        stored[:2] = (self.choose(each, None) for each in stored[:2])
        y = add_batch_norm(self.graph, x, stored, eps=0.5)
        return self.choose(y, self.graph.add("relu", {"x": y})), self.channels[x]

    def activation(self, x):
        return self.graph.add(self.choose("relu", "relu6", "silu"), {"x": x}), self.channels[x]

    def join(self, x):
        new, count = self.conv(x)
        self.channels[new] = count
        parts = self.choose([x, new], [new, x], [new, self.choose(*self.channels), x])
        return self.graph.add("concat", numbered(parts), axis=1), sum(map(self.channels.get, parts))

    def gate(self, x):
        mean = self.graph.add("adaptive_avg_pool", {"x": x}, output_size=1)
        gate = self.graph.add("sigmoid", {"x": self.choose(mean, mean, x)})
        return self.graph.add("multiply", {"x": x, "y": gate}), self.channels[x]

    def sum(self, x):
        y, count = self.conv(x, self.channels[x])
        other = self.choose(x, x, self.constant(count, 1, 1), self.constant(1))
        return self.graph.add("add", {"x": other, "y": y}), count


def test_random_graphs(request, guarded):
    for seed in seeds(request, range(40)):
        maker = RandomGraph(seed)
        frozen, plain = FrozenModel(optimise(maker.graph)), Executor(maker.graph)
        shape = maker.choose((1, 8, 7, 6), (3, 8, 4, 5), (2, 8, 2, 2))
        x = maker.random.standard_normal(shape, np.float32) * (maker.random.random(shape) < 0.7)
        x = maker.choose(x, nc.channels_last(x), x[::-1], np.float32(np.round(3 * x)))
        for _ in range(3):
            for pair in zip(frozen(x), plain.run([x]), strict=True):
                assert_close(*pair, f"with the seed {seed}, in {frozen}")
        guarded()


def dense_block(random, channels):
    graph, features = Graph(["x"]), []
    for _ in range(3):
        x, count = "x", channels
        if features:
            count = channels * len(features)
            stored = [
                graph.add_constant("norm", 1 + random.random(count, np.float32)) for _ in range(4)
            ]
            x = add_batch_norm(graph, graph.add("concat", numbered(features), axis=1), stored, 0)
        shape = (channels, count, 1, 1) if features else (channels, count, 3, 3)
        weight = graph.add_constant("weight", random.standard_normal(shape, np.float32))
        features.append(graph.add("conv", {"x": x, "weight": weight}))
    graph.outputs = [graph.add("concat", numbered(features), axis=1)]
    return graph


@pytest.mark.parametrize("channels", [32, 37])
def test_a_dense_block_copies_nothing(channels, random, guarded, monkeypatch):
    """Its first layer is large enough for Winograd."""
    graph = dense_block(random, channels)
    x = nc.channels_last(random.standard_normal((2, channels, 26, 26), np.float32))
    (expected,), frozen = Executor(graph).run([x]), FrozenModel(optimise(graph))
    copied, copy = [], recording.Recording.copy

    def noted(self, target, source):
        copied.append(target.size)
        copy(self, target, source)

    monkeypatch.setattr(recording.Recording, "copy", noted)
    for _ in range(3):
        assert_close(frozen(x), expected)
    assert 0 < max(copied) < 8  # flags
    x[0, 0, ::3, ::3] = np.nan  # Winograd then leaves the call to another plan
    np.testing.assert_allclose(frozen(x), Executor(graph).run([x])[0], rtol=1e-4, atol=1e-2)
    guarded()


def test_parts_that_do_not_fit_their_place(random):
    """They may differ in their dtypes, and a layer may be given something that it cannot join."""
    body = nn.Conv2d(4, 4, 1, seed=0).to("float64")
    model = nn.Sequential(nn.Conv2d(2, 4, 3, seed=0), nn.SkipConcat(body))
    x = random.standard_normal((2, 2, 6, 6), np.float32)
    np.testing.assert_array_equal(model.freeze()(x), model(x), strict=True)
    with pytest.raises(ValueError, match="SkipConcat needs a batch"):
        model.freeze()(x[0])


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.Residual(nn.Sequential(nn.GlobalAvgPool1d())), (4, 4, 4), "one shape"),
        (nn.Residual(nn.Conv2d(4, 1, 1)), (2, 4, 3, 3), "one shape"),
        (nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(3)), (2, 2, 3, 3), "3 channels"),
        (nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(2, 4, 1)), (2, 2, 3, 3), "3 channels"),
        (nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm1d(4)), (2, 2, 3, 3), "2 or 3 axes"),
        (nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)), (2, 4, 4), "4 axes"),
        (nn.Linear(3, 2), (2, 4), "3 features"),
    ],
)
def test_a_frozen_model_refuses_what_its_model_does(model, shape, message):
    for each in model, model.freeze():
        with pytest.raises(ValueError, match=message):
            each(nc.channels_last(np.ones(shape, np.float32)) if shape[2:] else np.ones(shape))


def test_a_norm_before_a_convolution_keeps_a_large_mean_exact(random):
    model = nn.Sequential(norm := nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1, seed=0))
    norm.running_mean, norm.running_var = np.float32([1e6] * 8), np.float32([3] * 8)
    x = nc.channels_last(1e6 + random.standard_normal((2, 8, 5, 5), np.float32))
    assert_close(model.freeze()(x), model(x))


def test_a_badly_scaled_norm_is_not_folded_into_float16(random):
    model = nn.Sequential(nn.Conv2d(8, 8, 1, seed=0), norm := nn.BatchNorm2d(8, eps=0))
    norm.weight.data[:], norm.running_var[:] = 3000, 1e-4
    x = np.float16(1e-2 * random.standard_normal((2, 8, 5, 5)))
    assert_close(model.to("float16").freeze()(x), model(x))


def test_a_frozen_model_prints_its_graph():
    model = nn.Sequential(nn.Linear(3, 2), nn.Dropout(), nn.ReLU())
    assert str(model.freeze()).splitlines() == [
        "graph(x):",
        "    relu = linear(x=x, weight=weight, bias=bias, precision='full', activation='relu')",
        "    return relu",
    ]
