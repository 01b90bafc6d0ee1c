"""Networks of different kinds, as people write them in PyTorch. `small=True` makes a miniature."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv_norm(
    inputs: int,
    outputs: int,
    kernel: int = 1,
    stride: int = 1,
    groups: int = 1,
    activation: type[nn.Module] = nn.Identity,
) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation(inplace=True))


def classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000)]


class Residual(nn.Module):
    def __init__(self, *body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, hidden: int, gate: nn.Module) -> None:
        super().__init__()
        squeeze, excite = nn.Conv2d(channels, hidden, 1), nn.Conv2d(hidden, channels, 1)
        self.scale = nn.Sequential(nn.AdaptiveAvgPool2d(1), squeeze, nn.ReLU(), excite, gate)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale(x)


def inverted_residual(small: bool = False) -> nn.Module:
    """MobileNetV2's stages. As in MobileNetV3, the later ones have Hardswish and gates."""
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
    stages = [(1, 16, 1, 1), (2, 96, 2, 2)] if small else [*stages, (6, 160, 3, 2), (6, 320, 1, 1)]
    layers, channels = [conv_norm(3, 32, 3, 2, activation=nn.ReLU6)], 32
    for expansion, outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            hidden, is_late = channels * expansion, outputs >= 96
            activation = nn.Hardswish if is_late else nn.ReLU6
            body = [conv_norm(channels, hidden, activation=activation)] * (expansion > 1)
            body.append(conv_norm(hidden, hidden, 3, stride, hidden, activation))
            body += [SqueezeExcite(hidden, hidden // 4, nn.Hardsigmoid())] * is_late
            body.append(conv_norm(hidden, outputs))
            keeps_shape = stride == 1 and channels == outputs
            layers.append(Residual(*body) if keeps_shape else nn.Sequential(*body))
            channels = outputs
    last = conv_norm(channels, 4 * channels, activation=nn.Hardswish)
    return nn.Sequential(*layers, last, *classifier(4 * channels))


def _stages(channels: int, widths: list[int], depths: list[int], block: type) -> list[nn.Module]:
    layers = []
    for width, depth in zip(widths, depths, strict=True):
        for _ in range(depth):
            layers += [block(channels, width), nn.ReLU(inplace=True)]
            channels = width
    return [*layers, *classifier(channels)]


class BasicBlock(Residual):
    def __init__(self, inputs: int, width: int) -> None:
        stride = 1 if inputs == width else 2
        body = conv_norm(inputs, width, 3, stride, activation=nn.ReLU), conv_norm(width, width, 3)
        super().__init__(*body, shortcut=conv_norm(inputs, width, 1, 2) if stride > 1 else None)


def resnet18(small: bool = False) -> nn.Module:
    widths, depths = ([16, 32], [1, 1]) if small else ([64, 128, 256, 512], [2] * 4)
    stem = conv_norm(3, widths[0], 7, 2, activation=nn.ReLU), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, *_stages(widths[0], widths, depths, BasicBlock))


class RegNetBlock(Residual):
    def __init__(self, inputs: int, width: int) -> None:
        stride = 1 if inputs == width else 2
        super().__init__(
            conv_norm(inputs, width, activation=nn.ReLU),
            conv_norm(width, width, 3, stride, width // 8, nn.ReLU),
            SqueezeExcite(width, inputs // 4, nn.Sigmoid()),
            conv_norm(width, width),
            shortcut=conv_norm(inputs, width, 1, 2) if stride > 1 else None,
        )


def regnet(small: bool = False) -> nn.Module:
    """RegNetY-400MF."""
    widths, depths = ([48], [2]) if small else ([48, 104, 208, 440], [1, 3, 6, 6])
    stem = conv_norm(3, 32, 3, 2, activation=nn.ReLU)
    return nn.Sequential(stem, *_stages(32, widths, depths, RegNetBlock))


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
        expand, project = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), expand, nn.GELU(), project)
        self.scale = nn.Parameter(torch.full((width, 1, 1), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.mlp(self.mix(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext(small: bool = False) -> nn.Module:
    """ConvNeXt-Femto."""
    widths, depths = ([16, 32], [1, 1]) if small else ([48, 96, 192, 384], [2, 2, 6, 2])
    layers = [nn.Conv2d(3, widths[0], 4, 4), ChannelNorm(widths[0])]
    for width, depth in zip(widths, depths, strict=True):
        if width > widths[0]:
            layers += [ChannelNorm(width // 2), nn.Conv2d(width // 2, width, 2, 2)]
        layers += [ConvNeXtBlock(width) for _ in range(depth)]
    return nn.Sequential(*layers, *classifier(widths[-1]))


def _twice(inputs: int, width: int) -> nn.Sequential:
    layers = []
    for channels in inputs, width:
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()]
    return nn.Sequential(*layers)


class UNetLevel(nn.Module):
    def __init__(self, inputs: int, width: int, levels: int) -> None:
        super().__init__()
        self.down, self.merge = _twice(inputs, width), _twice(2 * width, width)
        self.inner = UNetLevel(width, 2 * width, levels - 1) if levels else _twice(width, 2 * width)
        self.pool, self.up = nn.MaxPool2d(2), nn.ConvTranspose2d(2 * width, width, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.merge(torch.cat([skip, self.up(self.inner(self.pool(skip)))], 1))


def unet(small: bool = False) -> nn.Module:
    width, levels = (16, 0) if small else (32, 2)
    return nn.Sequential(UNetLevel(3, width, levels), nn.Conv2d(width, 3, 1))


class AudioFrontEnd(nn.Module):
    """Strided convolutions on a waveform, then a grouped one for positions, as in wav2vec 2.0."""

    def __init__(self, small: bool = False) -> None:
        super().__init__()
        width, kernels = (32, [3, 2]) if small else (512, [3, 3, 3, 3, 2, 2])
        layers = [nn.Conv1d(1, width, 10, 5, bias=False), nn.GroupNorm(width, width), nn.GELU()]
        for kernel in kernels:
            layers += [nn.Conv1d(width, width, kernel, 2, bias=False), nn.GELU()]
        self.features = nn.Sequential(*layers)
        self.positions = nn.Parameter(0.05 * torch.randn(width, 16, 9))

    def forward(self, waveform: Tensor) -> Tensor:
        x = self.features(waveform[:, None])
        x = x + functional.silu(
            functional.conv1d(x, self.positions, None, 1, 4, 1, x.shape[1] // 16)
        )
        return functional.avg_pool1d(x, 2).transpose(1, 2)


class VisionTransformer(nn.Module):
    def __init__(self, small: bool = False) -> None:
        super().__init__()
        width, depth = (48, 1) if small else (192, 12)
        self.patches, self.head = nn.Conv2d(3, width, 16, 16), nn.Linear(width, 1000)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        blocks = (nn.TransformerEncoderLayer(width, 3, 4 * width, **options) for _ in range(depth))
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).transpose(1, 2)).mean(1))


# Each with the shape of one input.
ARCHITECTURES = {
    "inverted-residual": (inverted_residual, (3, 224, 224)),
    "ConvNeXt": (convnext, (3, 224, 224)),
    "RegNet": (regnet, (3, 224, 224)),
    "U-Net": (unet, (3, 128, 128)),
    "ResNet-18": (resnet18, (3, 224, 224)),
    "audio front end": (AudioFrontEnd, (16000,)),
    "vision transformer": (VisionTransformer, (3, 224, 224)),
}
