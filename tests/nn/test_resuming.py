"""A run that is saved and resumed, with no pickle, goes on as if it had not stopped."""

from functools import partial

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn

OPTIMIZERS = [
    partial(nn.SGD, lr=0.1),
    partial(nn.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    partial(nn.Adam, lr=0.01, betas=(0.8, 0.9)),
    partial(nn.AdamW, lr=0.01, weight_decay=0.3),
]


def network(seed):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, seed=seed), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))
    model[2].weight.data[...] = seed + 1
    model[0].weight.data = nc.channels_last(model[0].weight.data)
    return model


def train(model, optimizer, steps):
    for step in steps:
        y, saved = model.forward(np.random.default_rng(step).random((2, 2, 5, 5), np.float32))
        optimizer.zero_grad()
        model.backward(saved, y)
        if step < 4:  # so that the parameters' step counts differ, and one has no state yet
            model[2].bias.grad = None
        optimizer.step()


@pytest.mark.parametrize("stop", [0, 3, 5])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_run_resumes_to_the_bit(make, stop, tmp_path):
    model, other = network(0), network(1)
    optimizer, resumed = make(model.parameters()), make.func(other.parameters())
    train(model, optimizer, range(stop))
    train(other, resumed, range(2))
    for old, new in (model, other), (optimizer, resumed):
        nn.save(old, tmp_path / "state")
        nn.load(new, tmp_path / "state")
    for pair in (model, optimizer), (other, resumed):
        train(*pair, range(stop, 8))
    np.testing.assert_equal(other.state_dict(), model.state_dict())
    np.testing.assert_equal(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"0.mean": np.zeros(3)}, "'0.mean' has shape"),
        ({"9.steps": 1}, "unexpected key '9.steps'"),
        ({"1.steps": -1}, "steps must be"),
        ({"betas": [0.5, 1]}, "below 1"),
        ({"lr": np.nan}, "lr must be"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    optimizer = nn.Adam((model := network(0)).parameters())
    train(model, optimizer, range(2))
    earlier = optimizer.state_dict()
    train(model, optimizer, range(2))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(earlier | change)
    with pytest.raises(ValueError, match="missing keys"):
        optimizer.load_state_dict(nn.SGD(model.parameters()).state_dict())
    np.testing.assert_equal(optimizer.state_dict(), before)


@pytest.mark.parametrize(("saved", "loaded"), [(nn.Adam, nn.AdamW), (nn.AdamW, nn.Adam)])
def test_adam_and_adamw_refuse_each_others_state(saved, loaded):
    parameters = network(0).parameters()
    with pytest.raises(ValueError, match="decoupled_weight_decay"):
        loaded(parameters).load_state_dict(saved(parameters).state_dict())
