"""Miniatures of published networks, from both of PyTorch's exporters, against ONNX Runtime."""

import warnings

import pytest

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402

import numbaconv as nc  # noqa: E402
from tests.helpers import assert_close  # noqa: E402


class Classifier(nn.Module):
    """A block each of DenseNet, Inception, ResNet, MobileNet and EfficientNet, and VGG's head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(3, 2, ceil_mode=True))
        self.dense = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, 8, 1))
            for width in (8, 16)
        )
        self.branches = nn.ModuleList(
            [nn.Conv2d(24, 8, (1, 3), padding="same"), nn.AvgPool2d(3, 1, 1)]
        )
        self.body = nn.Sequential(
            *(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32), nn.ReLU6()),
            *(nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.SiLU()),
        )
        self.gate = nn.Sequential(nn.Conv2d(32, 32, 1), nn.Hardsigmoid())
        self.project = nn.Conv2d(32, 32, 1)
        self.head = nn.Sequential(
            *(nn.Hardswish(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()),
            *(nn.Linear(32, 9), nn.ReLU(), nn.Linear(9, 5, bias=False), nn.Softmax(1)),
        )

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.dense:
            features.append(layer(torch.cat(features, 1)))
        x = torch.cat([branch(torch.cat(features, 1)) for branch in self.branches], 1)
        hidden = self.body(x)
        gated = hidden * self.gate(hidden.mean((2, 3), keepdim=True))
        return self.head(x + self.project(gated))


class UNet(nn.Module):
    """It fits its levels together in the two usual ways: by padding, and by resizing."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU())
        self.inner = nn.Sequential(nn.MaxPool2d(2), nn.InstanceNorm2d(8), nn.LeakyReLU(0.2))
        self.up, self.nearest = nn.ConvTranspose2d(8, 8, 2, 2), nn.Upsample(scale_factor=2)
        self.last = nn.Conv2d(24, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        skip = self.down(x)
        inner = self.inner(skip)
        up = self.up(inner) + self.nearest(inner)
        rows, columns = skip.shape[2] - up.shape[2], skip.shape[3] - up.shape[3]
        padded = functional.pad(up, [columns // 2, columns - columns // 2, 0, rows])
        resized = functional.interpolate(inner, skip.shape[2:], mode="bilinear")
        return self.last(torch.cat([skip, padded, resized], 1))[:, :, 1:-1].tanh()


class Signals(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv1d(3, 8, 5, 2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(8, 8, 3, dilation=2), nn.AvgPool1d(2)),
            nn.AdaptiveAvgPool1d(1),
        )
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = self.features(x)
        return self.head(x.view(x.size(0), -1))


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "TorchScript"])
@pytest.mark.parametrize(
    ("network", "sizes"),
    [(Classifier, [(15, 18), (24, 21)]), (UNet, [(13, 15), (16, 9)]), (Signals, [(70,), (45,)])],
)
def test_against_onnx_runtime(network, sizes, dynamo, tmp_path):
    if not dynamo and torch.__version__ >= (2, 15):
        pytest.skip("this PyTorch has no TorchScript")
    torch.manual_seed(0)
    model, path = network(), tmp_path / "model.onnx"
    inputs = [torch.randn(batch, 3, *size) for batch, size in zip((2, 1), sizes, strict=True)]
    torch.optim.swa_utils.update_bn(inputs[:1], model)
    axes = 0, *range(2, inputs[0].dim())
    if dynamo:
        open_axes = {"dynamic_shapes": (dict.fromkeys(axes, torch.export.Dim.AUTO),)}
    else:
        open_axes = {"dynamic_axes": {"x": {axis: f"axis_{axis}" for axis in axes}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(), (inputs[0],), path, input_names=["x"], dynamo=dynamo, **open_axes
        )
    frozen, session = nc.load_onnx(path), onnxruntime.InferenceSession(path)
    for x in (each.numpy() for each in inputs):
        for _ in range(3):
            assert_close(frozen(x), session.run(None, {"x": x})[0])
