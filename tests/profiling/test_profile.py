import tracemalloc

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from tests.helpers import every_layer

SIMPLE_CNN = [
    ("conv", [32, 32, 32], 896, 884_736, 3),
    ("conv", [32, 32, 32], 9_248, 9_437_184, 5),
    ("max_pool", [32, 16, 16], 0, 0, 6),
    ("conv", [64, 16, 16], 18_496, 4_718_592, 10),
    ("conv", [64, 16, 16], 36_928, 9_437_184, 14),
    ("max_pool", [64, 8, 8], 0, 0, 16),
    ("conv", [128, 8, 8], 73_856, 4_718_592, 24),
    ("conv", [128, 8, 8], 147_584, 9_437_184, 32),
    ("max_pool", [128, 4, 4], 0, 0, 36),
    ("avg_pool", [128], 0, 0, None),
    ("linear", [10], 1_290, 1_280, None),
]


def count(model, shape):
    return nc.profile(model, shape, measure=False).to_dict()


@pytest.mark.parametrize("batch", [1, 3])
def test_simple_cnn(batch):
    report = count(nc.models.simple_cnn(), (batch, 3, 32, 32))
    layers = [layer for layer in report["layers"] if layer["kind"] != "relu"]
    for layer, (kind, shape, parameters, macs, field) in zip(layers, SIMPLE_CNN, strict=True):
        assert (layer["kind"], layer["output_shape"]) == (kind, [batch, *shape])
        assert (layer["parameters"], layer["macs"]) == (parameters, batch * macs)
        assert layer["receptive_field"] == (field and [field, field])
    assert layers[0]["flops"] == batch * 1_802_240
    assert (report["total"]["parameters"], report["total"]["macs"]) == (288_298, batch * 38_634_752)


@pytest.mark.parametrize(
    ("layer", "shape", "key", "expected"),
    [
        (nn.Conv2d(3, 64, 3), (1, 3, 9, 9), "parameters", 1_792),
        (nn.Conv2d(64, 128, 3), (1, 64, 9, 9), "parameters", 73_856),
        (nn.Conv2d(16, 32, 5), (1, 16, 32, 32), "parameters", 12_832),
        (nn.Conv2d(16, 32, 5), (1, 16, 32, 32), "macs", 10_035_200),
        (nn.Conv2d(64, 64, 3, padding=1), (1, 64, 224, 224), "macs", 1_849_688_064),
        (nn.Conv2d(8, 8, 3, groups=8, bias=False), (1, 8, 4, 4), "backward_flops", 1_152),
        (nn.ConvTranspose2d(3, 1, 2, 2), (1, 3, 2, 2), "macs", 48),
        (nn.ReLU(), (2, 3, 5), "flops", 30),
        (nn.AvgPool1d(3, 1), (2, 3, 5), "flops", 54),
        (nn.Linear(5, 2), (3, 5), "arithmetic_intensity", (60 + 6) / (4 * (15 + 12 + 6))),
        (nn.Conv2d(3, 4, 3), (2, 3, 9, 9), "saved_bytes", 4 * 2 * 3 * 81),
    ],
)
def test_single_layers(layer, shape, key, expected):
    assert count(layer, shape)["layers"][0][key] == expected


def conv(stride=1):
    return nn.Conv2d(1, 1, 3, stride)


@pytest.mark.parametrize(
    ("layers", "fields"),
    [
        ([conv(), conv(), nn.MaxPool2d(2), conv()], [3, 5, 6, 10]),
        ([conv()] * 4, [3, 5, 7, 9]),
        ([conv(), conv(2), conv(), conv()], [3, 5, 9, 13]),
        ([nn.Residual(conv(), conv())], [3, 3, 3]),
        ([conv(), nn.ConvTranspose2d(1, 1, 3, 2, 1)], [3, 4]),
    ],
)
def test_receptive_fields(layers, fields):
    report = count(nn.Sequential(*layers), (1, 1, 32, 32))
    assert [layer["receptive_field"][0] for layer in report["layers"]] == fields


@pytest.mark.parametrize(
    ("name", "parameters", "macs"),
    [
        ("lenet5", 61_706, 416_520),
        ("alexnet", 61_100_840, 714_188_480),
        ("vgg16", 138_357_544, 15_470_264_320),
        ("resnet18", 11_689_512, 1_814_073_344),
        ("resnet50", 25_557_032, 4_089_184_256),
        ("unet", 31_030_658, 150_428_424_448),
    ],
)
def test_well_known_networks(name, parameters, macs):
    build, channels, size, sizes = nc.models.CATALOGUE[name]
    model = build()
    report = nc.profile(model, (1, channels, size, size), measure=False)
    total = report.to_dict()["total"]
    assert (total["parameters"], total["macs"]) == (parameters, macs)
    assert max(map(len, str(report).splitlines())) <= 80
    assert count(model, (1, channels, sizes[0], sizes[0]))
    with pytest.raises(ValueError, match=r"cannot take|must be between"):
        count(model, (1, channels, sizes[0] - 1, sizes[0] - 1))


def line(size=3, stride=1, padding=0, dilation=1):
    return nn.Conv1d(1, 1, size, stride, padding, dilation)


def up(*geometry, **options):
    return nn.ConvTranspose1d(1, 1, *geometry, **options)


def u_shape(*inner):
    skip = nn.SkipConcat(nn.Sequential(nn.AvgPool1d(2), *inner, up(2, 2)))
    return line(), skip, nn.Conv1d(2, 1, 3)


@pytest.mark.parametrize(
    "layers",
    [
        (line(3, dilation=2), line(2, 3), line(3, dilation=4)),
        (line(), up(3, 2, 1), line(2), up(4, 3, dilation=2), line(3, 2)),
        (line(1, 2), up(1, 2), line(4)),
        (nn.Residual(line(3, padding="causal", dilation=2), line(5, padding=2)), line(3, 2)),
        (nn.Residual(nn.Sequential(line(3, 2, 1), nn.BatchNorm1d(1), up(4, 2, 1))), line()),
        u_shape(*u_shape(line(), line())),
        (line(), nn.AdaptiveAvgPool1d(37), line(2)),
    ],
)
def test_a_receptive_field_is_the_widest_support_of_a_gradient(layers):
    model = nn.Sequential(*layers).eval()
    for parameter in model.parameters():
        parameter.data[...] = 1
    x = np.ones((1, 1, 96))
    outputs = model(x).shape[-1]
    _, saved = model.forward(x.repeat(outputs, axis=0))
    supports = map(np.flatnonzero, model.backward(saved, np.eye(outputs)[:, None]))
    widest = max(np.ptp(pixels) + 1 for pixels in supports if len(pixels))
    assert count(model, x)["layers"][-1]["receptive_field"] == [widest]


def test_measuring_and_checking_leave_the_model_alone(device):
    model, untouched = every_layer(), every_layer()
    for parameter in model.parameters():
        parameter.grad += 1
    report = nc.profile(model, (2, 2, 12, 12), check=True, device=device)
    for layer in report.to_dict()["layers"]:
        assert layer["error"] <= 1e-5
        assert layer["error"] > 0 or layer["kind"] not in ("conv", "add", "batch_norm", "tanh")
        assert (layer["forward_seconds"] is None) == (device == "emulator")
    np.testing.assert_equal(model.state_dict(), untouched.state_dict())
    assert all((parameter.grad == 1).all() for parameter in model.parameters())
    x = np.ones((2, 2, 12, 12))
    assert (model.forward(x)[0] == untouched.forward(x)[0]).all()  # the same dropout, on the CPU
    assert max(map(len, str(report).splitlines())) <= 80


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("simple_cnn", (32, 3, 32, 32)),
        ("vgg16", (2, 3, 224, 224)),
        ("resnet18", (4, 3, 224, 224)),
        ("unet", (1, 1, 252, 252)),
    ],
)
def test_peaks_are_close_to_measured_ones(name, shape):
    model, x = nc.models.CATALOGUE[name].build(), np.ones(shape, np.float32)
    total = count(model, x)["total"]
    weights = sum(parameter.data.nbytes for parameter in model.parameters())

    def train():
        y, saved = model.forward(x)
        model.backward(saved, np.ones_like(y))

    for run, key, resident in (
        (lambda: model(x), "inference", weights),
        (train, "training", 2 * weights),
    ):
        run()
        tracemalloc.start()
        run()
        passing = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # Stricter than 10% of the whole peak, most of which is the weights.
        assert total[f"{key}_peak_bytes"] - resident - x.nbytes == pytest.approx(passing, rel=0.1)


class Gated(nn.Layer):
    """A layer as a user would write it, with NumPy arithmetic around a layer of the library."""

    def __init__(self):
        self.inner = [nn.Conv2d(2, 2, 3, padding=1, seed=0)]
        self.slope = nn.Parameter(np.full((2, 1, 1), 0.1, np.float32))

    def forward(self, x):
        y, saved = self.inner[0].forward(x)
        return np.where(y > 0, y, self.slope.data * y) + x, (y, saved)

    def backward(self, saved, dy, needs_input=True):
        y, inner = saved
        self.slope.grad += (dy * np.minimum(y, 0)).sum(axis=(0, 2, 3)).reshape(2, 1, 1)
        return self.inner[0].backward(inner, np.where(y > 0, dy, self.slope.data * dy)) + dy


def test_a_layer_of_ones_own():
    twice = Gated()
    report = nc.profile(nn.Sequential(twice, twice), (1, 2, 5, 5), check=True).to_dict()
    keys = "name", "kind", "flops", "parameters", "receptive_field"
    assert [tuple(map(layer.get, keys)) for layer in report["layers"]] == [
        ("0.inner.0", "conv", 1850, 38, [3, 3]),
        ("0", "gated", 150, 2, [3, 3]),
        ("1.inner.0", "conv", 1850, 38, [5, 5]),
        ("1", "gated", 150, 2, [5, 5]),
    ]
    assert report["total"]["parameters"] == 40
    assert 0 < report["layers"][1]["error"] < 1e-5


def test_what_cannot_be_counted_is_listed():
    class Own(nn.Identity):
        def forward(self, x):
            spread = x.var(axis=1, keepdims=True).repeat(3, axis=1)
            return np.concatenate([np.sort(x), spread @ np.ones((3, 2), x.dtype)], 1)[
                :, [0, 6]
            ], None

        def backward(self, saved, dy, needs_input=True):
            return np.pad(dy, [(0, 0), (0, 3)])

    report = nc.profile(nn.Sequential(nn.ReLU(), Own(), nn.Linear(2, 4)), (3, 5))
    relu, own, linear = report.to_dict()["layers"]
    assert (relu["uncounted"], own["output_shape"], linear["macs"]) == ([], [3, 2], 24)
    assert {"numpy.ndarray.var", "numpy.ndarray.repeat", "numpy.pad"} < set(own["uncounted"])
    assert "Not counted, for lack of a rule: indexing by an array, numpy.conc" in str(report)


def test_a_branch_on_values_is_named():
    class Branching(nn.Identity):
        def forward(self, x):
            return (x if x.max() > 0 else -x), None

    with pytest.raises(ValueError, match=r"layer 1 \(Branching\) .* cannot follow a branch"):
        count(nn.Sequential(nn.ReLU(), Branching()), (1, 2))


def test_counting_needs_no_memory():
    total = count(nc.models.simple_cnn(), (10**6, 3, 512, 512))["total"]
    assert total["inference_peak_bytes"] > 10**13


def test_names_stay_text(tmp_path):
    name = "<b>[red]$\\frac$:smile:"
    report = nc.profile(nn.Sequential({name: nn.ReLU(), "x" * 200: nn.Tanh()}), (1, 2))
    assert name in str(report)
    assert max(map(len, str(report).splitlines())) <= 80
    assert "&lt;b&gt;[red]" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    assert len(report.plot(tmp_path / "plot.png").axes) == 4


def test_the_roofline_counts_what_is_executed():
    report = nc.profile(nn.Conv2d(256, 64, 3, padding=1, bias=False), (4, 256, 2, 2)).to_dict()
    (layer,), roof = report["layers"], report["roofline"]
    assert 0 < layer["executed_flops"] < layer["flops"] / 2
    arithmetic = layer["executed_flops"] / roof["flops_per_second"]
    least = max(arithmetic, layer["moved_bytes"] / roof["cache_bytes_per_second"])
    assert layer["forward_roofline_share"] == pytest.approx(least / layer["forward_seconds"])


def test_a_missing_batch_axis_is_not_miscounted():
    with pytest.raises(ValueError, match="profiled on batches"):
        count(nn.MaxPool2d(2), (3, 8, 8))


def test_an_input_that_does_not_fit_names_the_layer():
    with pytest.raises(ValueError, match=r"layer 14 \(MaxPool2d\) cannot take .*\(1, 128, 1, 1\)"):
        count(nc.models.simple_cnn(), (1, 3, 4, 4))


def test_a_layer_that_writes_its_weights_writes_a_copy():
    class Masked(nn.Conv2d):
        def forward(self, x):
            self.weight.data[:, :, 2] = 0
            np.clip(self.weight.data, -0.1, 0.1, out=self.weight.data)
            return super().forward(x.clip(0, 6) - x.mean(dtype=np.float32))

    layer = Masked(2, 2, 3)
    before = layer.weight.data.copy()
    nc.profile(layer, (1, 2, 4, 4), check=True)
    assert np.array_equal(layer.weight.data, before)


@pytest.mark.parametrize("fault", [lambda x: x.shape[9], lambda x: (x, x), lambda x: np.ones(1)])
def test_any_failure_names_its_layer(fault):
    class Faulty(nn.Identity):
        def forward(self, x):
            return fault(x), None

    with pytest.raises(ValueError, match=r"layer 1 \(Faulty\)"):
        nc.profile(nn.Sequential(nn.Tanh(), Faulty()), (1, 2), measure=False)


def test_a_layer_that_works_in_place_passes_the_check():
    class Halved(nn.Layer):
        def forward(self, x):
            x *= 0.5
            return x, None

        def backward(self, saved, dy, needs_input=True):
            dy *= 0.5
            return dy

    model = nn.Sequential(nn.Tanh(), Halved(), nn.Residual(Halved()))
    report = nc.profile(model, (1, 2, 4, 4), measure=False, check=True).to_dict()
    assert [layer["kind"] for layer in report["layers"]] == ["tanh", "halved", "halved", "add"]
    assert report["total"]["error"] < 1e-5


def test_activations_group_norm_and_resizing_are_counted_and_checked():
    kinds = nn.ReLU6, nn.LeakyReLU, nn.Sigmoid, nn.Hardsigmoid, nn.Hardswish, nn.SiLU, nn.GELU
    others = nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2, mode="bilinear")
    model = nn.Sequential(*(kind() for kind in kinds), *others)
    rows = nc.profile(model, (2, 4, 5, 3), check=True).to_dict()["layers"]
    assert [row["flops"] for row in rows[: len(kinds)]] == [2 * 4 * 5 * 3] * len(kinds)
    assert all(row["flops"] and row["backward_flops"] and not row["uncounted"] for row in rows)
    assert max(row["error"] for row in rows) < 1e-5
