import tracemalloc

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import nn
from numbaconv.arguments import Geometry, conv_problem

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
    ],
)
def test_single_layers(layer, shape, key, expected):
    assert count(layer, shape)["layers"][0][key] == expected


def test_a_transposed_convolution_counts_no_inserted_zeros():
    assert conv_problem((1, 3, 2, 2), (3, 1, 2, 2), *Geometry(2, transposed=True)).macs == 48


def conv(stride=1):
    return nn.Conv2d(1, 1, 3, stride)


@pytest.mark.parametrize(
    ("layers", "fields"),
    [
        ([conv(), conv(), nn.MaxPool2d(2), conv()], [3, 5, 6, 10]),
        ([conv()] * 4, [3, 5, 7, 9]),
        ([conv(), conv(2), conv(), conv()], [3, 5, 9, 13]),
    ],
)
def test_receptive_fields(layers, fields):
    report = count(nn.Sequential(*layers), (1, 1, 32, 32))
    assert [layer["receptive_field"][0] for layer in report["layers"]] == fields


def test_measuring_and_checking_leave_the_model_alone():
    model = nc.models.simple_cnn()
    before = [parameter.data.copy() for parameter in model.parameters()]
    report = nc.profile(model, (2, 3, 8, 8), check=True)
    for layer in report.to_dict()["layers"]:
        assert layer["error"] <= 1e-5
        assert layer["error"] > 0 or layer["kind"] != "conv"
        assert isinstance(layer["forward_seconds"], float)
    for parameter, data in zip(model.parameters(), before, strict=True):
        assert (parameter.data == data).all()
        assert not parameter.grad.any()
    assert max(map(len, str(report).splitlines())) <= 80


def test_peaks_are_close_to_measured_ones():
    model, x = nc.models.simple_cnn(), nc.channels_last(np.ones((32, 3, 32, 32), np.float32))
    total, weights = count(model, x)["total"], 4 * 288_298

    def train():
        y, saved = model.forward(x)
        model.backward(saved, y)

    for run, key, resident in (
        (lambda: model(x), "inference", weights),
        (train, "training", 2 * weights),
    ):
        run()
        tracemalloc.start()
        run()
        peak = tracemalloc.get_traced_memory()[1] + resident + x.nbytes
        tracemalloc.stop()
        assert total[f"{key}_peak_bytes"] == pytest.approx(peak, rel=0.1)


def test_a_missing_batch_axis_is_not_miscounted():
    with pytest.raises(ValueError, match="profiled on batches"):
        count(nn.MaxPool2d(2), (3, 8, 8))


def test_an_input_that_does_not_fit_names_the_layer():
    with pytest.raises(ValueError, match=r"layer 14 \(MaxPool2d\) cannot take .*\(1, 128, 1, 1\)"):
        count(nc.models.simple_cnn(), (1, 3, 4, 4))
