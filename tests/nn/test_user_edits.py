"""Nothing done to an input, a result or an attribute changes a gradient or a file in silence."""

import pickle
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from multiprocessing import get_context
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import numbaconv as nc
from numbaconv import nn
from numbaconv.models.resnet import resnet
from tests.helpers import ORDERS, assert_close, every_layer

IMAGES = 3, 2, 6, 6


def conv(seed=0):
    return nn.Conv2d(2, 2, 3, padding=1, seed=seed)


def gradients(model, x, between=lambda model, x, y: None):
    """The result and all gradients, from a copy of the model. `between` runs after `forward`."""
    model, x = deepcopy(model), x.copy(order="K")
    parameters, (y, saved) = model.parameters(), model.forward(x)
    result, dy = y.copy(), np.random.default_rng(1).standard_normal(y.shape)
    between(model, x, y)
    given = dy.copy()
    dx = model.backward(saved, dy)
    assert_array_equal(dy, given)
    return [result, dx, *(parameter.grad for parameter in parameters)]


def assert_all_close(results, expected):
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, right, rtol=1e-9, atol=1e-9)


def overwrite_arrays(model, x, y):
    for array in (x, y, *model.stored_arrays().values()):
        array[...] = 1 - array


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (conv(), IMAGES),
        (conv(), IMAGES[1:]),
        (nn.ConvTranspose2d(2, 2, 2, 2), IMAGES),
        (nn.Linear(6, 3), IMAGES),
        (nn.BatchNorm2d(2), IMAGES),
        (nn.BatchNorm2d(2).eval(), IMAGES),
        (nn.MaxPool2d(2), IMAGES),
        (nn.GlobalMaxPool2d(), IMAGES[1:]),
        (nn.ReLU(), IMAGES),
        (nn.Tanh(), IMAGES),
        (nn.Sequential(conv(), nn.ReLU()), IMAGES),
        (nn.Sequential(nn.Flatten(), nn.Linear(72, 3), nn.Tanh(), nn.Flatten()), IMAGES),
        (nn.Sequential(nn.Dropout(0), conv(), nn.ReLU(), nn.Identity(), conv())[:-1], IMAGES),
        (nn.Residual(conv(), nn.MaxPool2d(1)), IMAGES),
        (nn.SkipConcat(conv()), IMAGES),
        (every_layer(), (3, 2, 12, 12)),
    ],
)
def test_arrays_may_be_overwritten_before_backward(model, shape, order, random):
    model, x = deepcopy(model).to("float64"), order(random.standard_normal(shape))
    assert_all_close(gradients(model, x, overwrite_arrays), gradients(model, x))


def step_an_optimizer(model, x, y):
    for parameter in model.parameters():
        parameter.grad += 1
    optimizer = nn.SGD(model.parameters(), lr=1)
    optimizer.step()
    optimizer.zero_grad()


def change_options(model, x, y):
    model.conv.padding_mode, model.conv.padding[0], model.pool.stride = "circular", (2, 0), 2
    model.pool.kernel_size[0] = 1
    model.eval()


def replace_weights(model, x, y):
    model.conv.weight, model.conv.bias = conv(1).to("float64").weight, None
    model.norm.weight, model.norm.bias = nn.Parameter(np.zeros(2)), None
    model.residual.body.weight.data = np.ones((2, 2, 3, 3))


def replace_layers(model, x, y):
    model.residual.body, model.residual.shortcut = conv(1), nn.Tanh()
    model.skip.body, model.conv = nn.Identity(), nn.Identity()


@pytest.mark.parametrize(
    "change", [step_an_optimizer, change_options, replace_weights, replace_layers]
)
def test_the_model_may_change_before_backward(change, random):
    layers = {
        "conv": nn.Conv2d(2, 2, 3, padding=[1, 1]),
        "norm": nn.BatchNorm2d(2),
        "residual": nn.Residual(conv()),
        "skip": nn.SkipConcat(conv()),
        "pool": nn.MaxPool2d([2, 2]),
    }
    model, x = nn.Sequential(layers).to("float64"), random.standard_normal(IMAGES)
    assert_all_close(gradients(model, x, change), gradients(model, x))


def test_what_another_layer_saved_is_refused():
    y, saved = conv().forward(np.ones(IMAGES, np.float32))
    with pytest.raises(ValueError, match="forward of another Conv2d"):
        conv(1).backward(saved, y)


class Affine(nn.Layer):
    """`2 * x - 1`, in a new array, in the one that it is given, or always in the same one."""

    def __init__(self, place):
        self.place, self.buffer = place, np.empty(IMAGES)

    def _out(self, given):
        return {"new": None, "given": given, "same": self.buffer}[self.place]

    def forward(self, x):
        y = np.multiply(x, 2, out=self._out(x))
        y -= 1
        return y, None

    def backward(self, saved, dy, needs_input=True):
        return np.multiply(dy, 2, out=self._out(dy))


class Around(nn.Layer):
    """Calls a fusible layer itself, between two layers of a user's."""

    def __init__(self, own):
        self.own, self.inner = own, nn.Sequential(nn.MaxPool2d(3, 1, 1), conv(), nn.Tanh())

    def forward(self, x):
        y, saved = self.inner.forward(self.own.forward(x)[0])
        return self.own.forward(y)[0], saved

    def backward(self, saved, dy, needs_input=True):
        return self.own.backward(None, self.inner.backward(saved, self.own.backward(None, dy)))


@pytest.mark.parametrize("place", ["given", "same"])
@pytest.mark.parametrize(
    "build",
    [
        lambda own: nn.Sequential(conv(), nn.ReLU(), own, nn.MaxPool2d(3, 1, 1), nn.Tanh(), own),
        lambda own: nn.Residual(own),
        lambda own: nn.Residual(nn.Sequential(nn.Tanh(), own), own),
        lambda own: nn.SkipConcat(own),
        lambda own: nn.Sequential(nn.Tanh(), Around(own)),
    ],
)
def test_a_users_layer_may_write_to_any_array_that_it_sees(build, place, random):
    model, plain = (build(Affine(each)).to("float64") for each in (place, "new"))
    x = random.standard_normal(IMAGES)
    assert_all_close(gradients(model, x), gradients(plain, x))
    given, expected = x.copy(), plain(x)
    assert_all_close([model(x), model.freeze()(x), x], [expected, expected, given])


def test_fusible_layers_copy_only_weights_between_them(monkeypatch):
    model, copied, copy_of = every_layer(), [], nc.core.arrays.copy_of
    monkeypatch.setattr(nc.core.arrays, "copy_of", lambda x: copied.append(x.size) or copy_of(x))
    x = np.ones((3, 2, 12, 12), np.float32)
    model(x)
    model.backward(*model.forward(x)[::-1])
    assert copied
    assert sorted(copied) == sorted(p.data.size for p in model.parameters() if p.data.ndim > 1)


class Scale(nn.Layer):
    def __init__(self):
        self.factor = nn.Parameter(np.ones(1, np.float32))

    def forward(self, x):
        return x * self.factor.data, x

    def backward(self, saved, dy, needs_input=True):
        self.factor.grad += (dy * saved).sum()
        return dy * self.factor.data


def small_resnet():
    return resnet(2, 3, (1, 1), False, 0, width=4)


@pytest.mark.parametrize(
    ("layer", "name", "values"),
    [
        (conv(), "weight", [np.ones((2, 2, 3, 3)), None]),
        (nn.Linear(2, 2, bias=False), "bias", [np.ones(2), 0]),
        (nn.BatchNorm2d(2, affine=False), "weight", [np.ones(2)]),
        (nn.BatchNorm2d(2), "running_mean", [None]),
        (Scale(), "factor", [np.ones(1)]),
        (small_resnet(), "fc", [None, np.tanh, np.ones(1)]),
        (small_resnet(), "softmax", [np.tanh, nn.ReLU]),
        (small_resnet().layer1[0], "relu", [None]),
        (nn.Residual(conv()), "body", [None, np.tanh]),
        (nn.Residual(conv()), "shortcut", [np.tanh]),
        (nn.SkipConcat(conv()), "body", [None]),
    ],
)
def test_what_would_not_be_run_or_saved_is_refused(layer, name, values):
    before, state = getattr(layer, name, None), layer.state_dict()
    for value in values:
        with pytest.raises(TypeError, match=name):
            setattr(layer, name, value)
    assert getattr(layer, name, None) is before
    assert_equal(layer.state_dict(), state)


def test_deleting():
    model = nn.Sequential({"a": conv(), "b": nn.ReLU(), "c": nn.Residual(conv()), "d": conv()})
    del model.a, model[0], model["d"]
    assert [*model.state_dict()] == ["c.body.weight", "c.body.bias"]
    with pytest.raises(TypeError, match=r"Residual\.body can be replaced, but not deleted"):
        del model.c.body


def test_settings_that_would_do_nothing_are_refused():
    with pytest.raises(AttributeError, match="leave it out of the optimizer"):
        conv().weight.requires_grad = False
    with pytest.raises(AttributeError, match="track_running_stats=True"):
        nn.BatchNorm2d(2, track_running_stats=False).running_mean = np.ones(2)


def test_an_assigned_gradient_or_statistic_is_copied():
    norm, zeros = nn.BatchNorm1d(2, eps=0), np.zeros(2, np.float32)
    norm.weight.grad = norm.bias.grad = norm.running_mean = norm.running_var = zeros
    _, saved = norm.forward(np.float32([[1, 1], [3, 3]]))
    norm.backward(saved, np.float32([[1, 1], [2, 2]]))
    assert_equal([zeros, norm.weight.grad, norm.bias.grad], [[0, 0], [1, 1], [3, 3]])
    assert_close(norm.running_mean, np.float32([0.2, 0.2]))


def test_integer_weights_do_not_truncate_what_is_loaded():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = [[1, -1]]
    with pytest.raises(ValueError, match="do not fit the model's int"):
        layer.load_state_dict({"weight": [[0.5, 1.5]]})


def test_layers_added_to_a_resnet_block_run_and_are_saved():
    block = small_resnet().layer1[0]
    block["gain"], block.head = Scale(), nn.Conv2d(4, 7, 1)
    assert {"gain.factor", "head.weight"} <= set(block.state_dict())
    assert block(np.ones((1, 4, 2, 2), np.float32)).shape == (1, 7, 2, 2)
    block.conv1 = nn.Conv2d(7, 7, 1)
    with pytest.raises(ValueError, match=r"two arrays .* the key 'conv1\.weight'"):
        block.state_dict()


def test_any_attribute_of_a_sequential_is_saved():
    class Distilled(nn.Sequential):
        def __init__(self):
            super().__init__(nn.ReLU())
            self._frozen_teacher = conv()

    assert "_frozen_teacher.weight" in Distilled().state_dict()


def test_parameters_with_no_key_are_named():
    class Shared(Scale):
        extra = conv()

    class Slotted(Scale):
        __slots__ = ("extra",)

    models = [Slotted(), Scale(), Scale(), Scale()]
    holders = conv(), {conv()}, deque([conv().weight]), SimpleNamespace(parts=[conv()])
    for model, holder in zip(models, holders, strict=True):
        model.extra = holder
    for model in (*models, Shared()):
        for use in (nn.Layer.parameters, nn.Layer.state_dict):
            with pytest.raises(TypeError, match=r"0\.extra holds parameters"):
                use(nn.Sequential(model))


def test_a_layer_may_keep_what_refers_to_parameters():
    model = Scale()
    model.inner, model.teacher = nn.Sequential(conv()), conv().freeze()
    keys = [*model.state_dict()]
    model.optimizer = nn.SGD(model.parameters())
    model.last = model.inner.forward(np.ones(IMAGES, np.float32))
    assert [*model.state_dict()] == keys


def test_weights_need_no_count_of_batches():
    model, state = nn.Sequential(nn.BatchNorm2d(2)), nn.BatchNorm2d(2).state_dict()
    model.load_state_dict({f"0.{key}": state[key] + 2 for key in state if "num_" not in key})
    assert (*model[0].running_var, model[0].num_batches_tracked) == (3, 3, 0)


def clip(parameter):
    parameter.grad *= 0.5
    parameter.grad = np.clip(parameter.grad, -1, 1)


@pytest.mark.parametrize("optimizer", [nn.SGD, nn.Adam])
@pytest.mark.parametrize("use", [id, lambda parameter: np.linalg.norm(parameter.grad), clip])
def test_a_parameter_with_no_gradient_is_left_alone(optimizer, use):
    model, x = nn.Sequential(Scale(), Scale()), np.ones(2, np.float32)
    optimizer = optimizer(model.parameters(), lr=0.1, weight_decay=0.1)
    for trained in (model, model[1], model[1]):
        before = model.state_dict()
        optimizer.zero_grad()
        trained.backward(trained.forward(x)[1], 0 * x)  # zeros are a gradient too
        for parameter in model.parameters():
            use(parameter)
        optimizer.step()
        assert model[1].factor.data < before["1.factor"]
        assert (model[0].factor.data == before["0.factor"]) == (trained is not model)


def test_a_gradient_may_be_written_in_place():
    parameter = nn.Parameter(np.ones(2, np.float32))
    optimizer = nn.SGD([parameter], lr=1)
    for index in (0, 1):
        optimizer.zero_grad()
        parameter.grad[index] = 3
        optimizer.step()
    assert parameter.data.tolist() == [-2, -2]


def test_a_frozen_model_works_in_a_process_pool(random):
    frozen = nn.Sequential(conv(), nn.BatchNorm2d(2), nn.ReLU()).freeze()
    x, before = random.standard_normal(IMAGES, np.float32), pickle.dumps(frozen)
    y = frozen(x)
    for pickled in (before, pickle.dumps(frozen)):
        assert_array_equal(pickle.loads(pickled)(x), y)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert_close(pool.submit(frozen, x).result(), y)


def test_a_frozen_layer_of_ones_own_may_set_weights_on_each_call():
    class Modulated(nn.Layer):
        def __init__(self):
            self.inner = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2, eps=0))

        def forward(self, x):
            self.inner[0].weight.data[...] = x.mean()
            return self.inner.forward(x)

        def backward(self, saved, dy, needs_input=True):
            return self.inner.backward(saved, dy, needs_input)

    frozen = nn.Sequential(Modulated()).freeze()
    for value in (1, 3):
        assert (frozen(np.full((1, 2, 4, 4), value, np.float32)) == 2 * value**2).all()
