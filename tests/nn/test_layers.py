from copy import deepcopy

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from numbaconv.core.arrays import to_host
from tests.helpers import assert_close, every_layer, is_channels_last, train_briefly


def conv(**options):
    return nn.Conv2d(2, 2, 3, padding=1, **options)


def twice(layer):
    return nn.Sequential(layer, nn.ReLU(), nn.Sequential(layer, nn.ReLU()), nn.ReLU())


def layers_of_rank(rank):
    for name, arguments in [
        ("Conv", (2, 4, 3, 2, 1, 1, 2, True, "reflect")),
        ("ConvTranspose", (2, 4, 3, 2, 1, 1, 2)),
        ("MaxPool", (3, 2, 1)),
        ("AvgPool", (3, 2, 1, True, False)),
        ("AdaptiveMaxPool", (3,)),
        ("AdaptiveAvgPool", (3,)),
        ("GlobalMaxPool", ()),
        ("GlobalAvgPool", ()),
        ("BatchNorm", (2,)),
    ]:
        yield getattr(nn, f"{name}{rank}d")(*arguments), (3, 2, *[5] * rank)
    yield nn.GroupNorm(2, 6), (3, 6, *[4] * (rank - 1))
    yield nn.Upsample(None, 1.7, ("linear", "bilinear", "trilinear")[rank - 1]), (3, 2, *[5] * rank)


IMAGES = 3, 2, 6, 7
LAYERS = [
    *(case for rank in (1, 2, 3) for case in layers_of_rank(rank)),
    (nn.BatchNorm1d(5, affine=False, track_running_stats=False), (4, 5)),
    (nn.Linear(5, 3), (2, 4, 5)),
    (conv(), IMAGES[1:]),
    (every_layer(), (3, 2, 12, 12)),
    (every_layer().eval(), (3, 2, 12, 12)),
    *(
        (layer, IMAGES)
        for layer in (
            *(nn.ReLU(), nn.Tanh(), nn.Dropout(), nn.Flatten(), nn.Identity(), nn.Sequential()),
            *(nn.ReLU6(), nn.LeakyReLU(), nn.Sigmoid(), nn.Hardsigmoid(), nn.Hardswish()),
            *(nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Upsample((4, 9))),
            twice(conv(groups=2, bias=False)),
            nn.Residual(nn.Identity()),
            nn.Residual(nn.ReLU(), conv()),
            twice(nn.Residual(nn.Residual(twice(conv())), nn.Residual(nn.BatchNorm2d(2), conv()))),
            nn.SkipConcat(nn.Identity()),
            nn.SkipConcat(nn.Sequential(nn.Conv2d(2, 3, (2, 4)), nn.ReLU())),
        )
    ),
]


def test_no_layer_is_left_out():
    public = {getattr(nn, name) for name in nn.__all__} - {nn.Layer}
    layers = {kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Layer)}
    assert layers == {type(layer) for layer, _ in LAYERS}


@pytest.mark.parametrize(
    ("layer", "shape"), LAYERS, ids=[type(each).__name__ for each, _ in LAYERS]
)
def test_gradients_match_finite_differences(layer, shape, random):
    model, x = deepcopy(layer).to("float64"), random.standard_normal(shape)
    for parameter in model.parameters():
        parameter.data[...] = random.normal(0, 0.5, parameter.data.shape)

    def loss():  # a copy draws the same dropout each time
        return (deepcopy(model).forward(x)[0] * dy).sum()

    runner = deepcopy(model)
    y, saved = runner.forward(x)
    assert_close(model.freeze()(x), model(x))
    dy = random.standard_normal(y.shape)
    given = x.copy(), dy.copy()
    dx = runner.backward(saved, dy)
    np.testing.assert_equal((x, dy), given)
    grads = [dx, *(parameter.grad for parameter in runner.parameters())]
    for array, grad in zip([x, *(each.data for each in model.parameters())], grads, strict=True):
        step = 1e-6 * random.standard_normal(array.shape)
        array += step
        above = loss()
        array -= 2 * step
        below = loss()
        array += step
        assert (above - below) / 2 == pytest.approx((grad * step).sum(), rel=1e-5, abs=1e-12)


def test_backward_adds_and_can_skip_the_input(random):
    model = every_layer()
    y, saved = model.forward(random.random((2, 2, 12, 12)))
    model.backward(saved, y)
    once = [parameter.grad.copy() for parameter in model.parameters()]
    assert model.backward(saved, y, needs_input=False) is None
    for parameter, grad in zip(model.parameters(), once, strict=True):
        assert_close(parameter.grad, 2 * grad)


def test_every_device_trains_alike(device):
    assert train_briefly(every_layer().to(device)) == pytest.approx(
        train_briefly(every_layer().to("float64")), rel=1e-4
    )


def test_inference_changes_nothing_and_freezing_takes_a_snapshot(random):
    model, x = every_layer(), random.standard_normal((2, 2, 12, 12), np.float32)
    train_briefly(model)
    before, frozen, y = model.state_dict(), model.freeze(), model(x)
    np.testing.assert_equal(model.state_dict(), before)
    np.testing.assert_array_equal(model.eval().forward(x)[0], y)
    assert_close(frozen(x), y)
    for parameter in model.parameters():
        parameter.data *= 2
    assert_close(frozen(x), y)
    assert not np.allclose(model(x), y)


def test_folding_handles_groups_transposes_and_shared_layers(random):
    shared, norms = nn.Conv2d(4, 4, 3, groups=2, seed=0), [nn.BatchNorm2d(4) for _ in range(2)]
    up = nn.ConvTranspose2d(4, 4, 2, 2, groups=2, bias=False, seed=0)
    model, x = nn.Sequential(shared, norms[0], shared, up, norms[1]), random.random((2, 4, 7, 7))
    for array in model.stored_arrays().values():
        array[...] = 1 + random.random(array.shape)
    assert_close(model.freeze()(np.float32(x)), model(x))


def test_a_subclass_keeps_its_own_passes(random):
    class Doubled(nn.Conv2d):
        def forward(self, x):
            y, saved = super().forward(x)
            return 2 * y, saved

    layer, norm, x = Doubled(2, 2, 1, seed=0), nn.BatchNorm2d(2, eps=0), random.random(IMAGES)
    norm.bias.data += 1
    model = nn.Sequential(layer, norm, nn.ReLU())
    expected = np.maximum(2 * nc.conv2d(x, layer.weight.data) + 1, 0)
    assert_close(model(x), expected)
    assert_close(model.freeze()(x), expected)


def test_relu_keeps_a_nan(device):
    layer, x = nn.ReLU().to(device), np.float32([-1, 0, 2, np.nan, -np.inf])
    y, saved = layer.forward(x)
    np.testing.assert_equal(to_host(y), [0, 0, 2, np.nan, 0])
    np.testing.assert_equal(to_host(layer.backward(saved, x + 5)), [0, 0, 7, np.nan, 0])


def test_batch_norm_survives_a_large_mean_and_a_long_sum(random):
    x = np.float32(1000 + random.standard_normal((64, 3, 128, 128)))
    layer = nn.BatchNorm2d(3, momentum=1)
    y, _ = layer.forward(x)
    assert_close(layer.running_var, x.var((0, 2, 3), np.float64, ddof=1))
    np.testing.assert_allclose(y.mean((0, 2, 3), np.float64), 0, atol=1e-4)


def test_dropout_keeps_the_mean():
    y, _ = nn.Dropout(0.25, seed=0).forward(np.ones(10**5, np.float32))
    assert set(y) == {0, np.float32(4 / 3)}
    assert y.mean() == pytest.approx(1, abs=0.01)
    assert not nn.Dropout(1).forward(y)[0].any()


def test_a_named_layer_can_be_replaced():
    model = nc.models.resnet18()
    model.fc = nn.Linear(model.fc.in_features, 3)
    assert model.state_dict()["fc.weight"].shape == (3, 512)
    assert model(np.ones((1, 3, 8, 8), np.uint8)).shape == (1, 3)


def test_a_small_unet_learns_to_find_discs(random):
    def batch():
        centres = random.uniform(4, 20, (2, 8, 1, 1))
        distances = np.hypot(*(np.indices((24, 24))[:, None] - centres))
        inside = distances < random.uniform(4, 8, (8, 1, 1))
        return np.float32(inside + random.normal(0, 0.7, inside.shape))[:, None], inside

    model = nc.models.unet(width=8, depth=2, padding=1)
    optimizer = nn.Adam(model.parameters(), lr=3e-3)
    for _ in range(150):
        images, inside = batch()
        logits, saved = model.forward(images)
        optimizer.zero_grad()
        model.backward(saved, nn.cross_entropy(logits, inside)[1], needs_input=False)
        optimizer.step()
    images, inside = batch()
    found = model(images).argmax(axis=1) == 1
    assert (found & inside).sum() / (found | inside).sum() > 0.8


def test_losses_with_known_values():
    loss, dlogits = nn.cross_entropy([[1000, 1000, -np.inf], [0, np.log(3), -1e9]], [0, 1])
    assert loss == pytest.approx((np.log(2) + np.log(4 / 3)) / 2)
    np.testing.assert_allclose(dlogits, [[-1 / 4, 1 / 4, 0], [1 / 8, -1 / 8, 0]])
    loss, gradient = nn.mse_loss(np.uint8([1, 4]), np.uint8([3, 4]))
    assert (loss, *gradient) == (2, -2, 0)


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


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Sequential([nn.ReLU()]), "must be a numbaconv.nn layer"),
        (lambda: nn.Sequential({"a.b": nn.ReLU()}), "no dot"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "in_channels must be a multiple of groups=2, got 3"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), "stride must be between"),
        (lambda: nn.Dropout(1.5), "p must be between 0 and 1"),
        (lambda: nn.ReLU().backward(nn.ReLU().forward(ones(2))[1], ones(3)), "dy must have the"),
        (lambda: nn.Linear(5, 7)(ones(2, 4)), "5 features"),
        (lambda: nn.BatchNorm2d(3)(ones(2, 4, 5, 5)), "3 channels"),
        (lambda: nn.BatchNorm1d(3).forward(ones(1, 3)), "more than one value per channel"),
        (lambda: nn.Residual(nn.Conv2d(2, 3, 1))(ones(*IMAGES)), "must have one shape"),
        (lambda: nn.SkipConcat(nn.ConvTranspose2d(2, 2, 2))(ones(*IMAGES)), "cannot be cropped"),
        (lambda: nn.ReLU().to("tpu"), "device must be one of"),
        (lambda: nn.ReLU().to(int), "takes a device's name or one of"),
        (lambda: nn.cross_entropy(ones(2, 3), [0, 3]), "labels must be between 0 and 2"),
        (lambda: nn.cross_entropy(ones(2, 3), [-1, 0]), "labels must be between 0 and 2"),
        (lambda: nn.cross_entropy(ones(2, 3), [0.0, 1.0]), "labels must be integers"),
        (lambda: nn.cross_entropy(ones(2, 3), [[0], [1]]), r"got \(2, 3\) and \(2, 1\)"),
        (lambda: nn.mse_loss(ones(2, 1), ones(2)), r"target must have shape \(2, 1\)"),
        (lambda: nn.SGD(conv()), "model.parameters"),
        (lambda: nn.Adam(conv().parameters(), lr=float("nan")), "lr must be finite"),
        (lambda: nn.Adam(conv().parameters(), betas=(0.9, 1)), "below 1"),
        (lambda: nc.models.resnet18(num_classes=10, pretrained=True), "num_classes=1000"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_freezing_leaves_layers_that_are_called_alone(random):
    class Both(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[0] + self[0](x), None

    unbatched = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4))
    for model, shape in (Both(conv(), nn.BatchNorm2d(2)), (1, 2, 4, 4)), (unbatched, (3, 4)):
        x = random.random(shape, np.float32)
        model[1].running_mean += np.arange(model[1].num_features)
        assert_close(model.freeze()(x), model(x))


def test_a_layer_of_ones_own_can_tell_inference():
    class Telltale(nn.Layer):
        def forward(self, x):
            return self.is_training, None

        def backward(self, saved, dy, needs_input=True):
            raise NotImplementedError

    layer = Telltale()
    assert [layer.forward(0)[0], layer(0), layer.eval().forward(0)[0]] == [True, False, False]


def test_edits_to_a_model_take_effect(random):
    model, x = nn.Sequential(conv(), nn.BatchNorm2d(2)), random.random((2, 2, 8, 8), np.float32)
    model[0].stride, model[1].bias, model.pool = 2, None, nn.MaxPool2d(4)
    model.pool.kernel_size = 2
    y, saved = model.forward(x)
    model.backward(saved, np.ones_like(y))
    assert y.shape == (2, 2, 2, 2)
    assert model[1].weight.grad.all()


def test_a_skip_needs_a_batch():
    with pytest.raises(ValueError, match="needs a batch"):
        nn.SkipConcat(conv())(np.ones((2, 4, 4)))


@pytest.mark.parametrize("optimizer", [nn.SGD, nn.Adam])
def test_an_infinite_parameter_stays_so(optimizer):
    mask = nn.Parameter(np.float32([-np.inf, 1]))
    mask.grad = np.zeros(2)
    optimizer([mask]).step()
    assert mask.data.tolist() == [-np.inf, 1]


@pytest.mark.parametrize(("kind", "sizes"), [(nn.BatchNorm2d, [4]), (nn.GroupNorm, [2, 4])])
def test_a_norm_with_a_weight_and_no_bias(kind, sizes, random):
    layer, usual = kind(*sizes, bias=False), kind(*sizes)
    layer.weight.data[:] = usual.weight.data[:] = 1, 2, 3, 4
    x = random.standard_normal((2, 4, 3, 3), np.float32)
    assert layer.parameters() == [layer.weight]
    for each in layer, layer.freeze():
        assert_close(each(x), usual(x))
    nn.check_gradients(layer, x)
