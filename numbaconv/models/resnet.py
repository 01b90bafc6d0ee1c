"""Residual networks (He et al., 2015), with torchvision's names for their weights."""

from collections.abc import Iterator

import numpy as np

from numbaconv import nn
from numbaconv.core.options import Seed
from numbaconv.models import pretrained as published


def resnet18(
    in_channels: int = 3, num_classes: int = 1000, seed: Seed = 0, *, pretrained: bool = False
) -> nn.Sequential:
    """ResNet-18: eight blocks of two 3x3 convolutions."""
    model = resnet(in_channels, num_classes, (2, 2, 2, 2), False, seed)
    if pretrained:
        published.load(model, "resnet18", in_channels, num_classes)
    return model


def resnet50(
    in_channels: int = 3, num_classes: int = 1000, seed: Seed = 0, *, pretrained: bool = False
) -> nn.Sequential:
    """ResNet-50: sixteen bottleneck blocks, with the stride on the 3x3 convolution."""
    model = resnet(in_channels, num_classes, (3, 4, 6, 3), True, seed)
    if pretrained:
        published.load(model, "resnet50", in_channels, num_classes)
    return model


def resnet(
    in_channels: int,
    num_classes: int,
    depths: tuple[int, ...],
    bottleneck: bool,
    seed: Seed,
    width: int = 64,
) -> nn.Sequential:
    random, channels = np.random.default_rng(seed), width
    layers: dict[str, nn.Layer] = {
        "conv1": nn.Conv2d(in_channels, width, 7, 2, 3, bias=False, seed=random),
        "bn1": nn.BatchNorm2d(width),
        "relu": nn.ReLU(),
        "maxpool": nn.MaxPool2d(3, 2, 1),
    }
    for stage, depth in enumerate(depths):
        blocks = []
        for block in range(depth):
            stride = 2 if stage > 0 and block == 0 else 1
            if bottleneck:
                convolutions = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convolutions = [(width, 3, stride), (width, 3, 1)]
            blocks.append(_block(channels, convolutions, stride, random))
            channels = convolutions[-1][0]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
        width *= 2
    head = {"avgpool": nn.GlobalAvgPool2d(), "fc": nn.Linear(channels, num_classes, seed=random)}
    return nn.Sequential(layers | head)


def _block(
    in_channels: int, convolutions: list[tuple[int, int, int]], stride: int, random: Seed
) -> nn.Layer:
    """Each convolution is its width, kernel size and stride."""
    body: dict[str, nn.Layer] = {}
    channels, shortcut = in_channels, None
    for number, (width, size, step) in enumerate(convolutions, 1):
        if number > 1:
            body[f"relu{number - 1}"] = nn.ReLU()
        conv = nn.Conv2d(channels, width, size, step, size // 2, bias=False, seed=random)
        body |= {f"conv{number}": conv, f"bn{number}": nn.BatchNorm2d(width)}
        channels = width
    if stride > 1 or channels != in_channels:
        projection = nn.Conv2d(in_channels, channels, 1, stride, bias=False, seed=random)
        shortcut = nn.Sequential(projection, nn.BatchNorm2d(channels))
    return _Block({"residual": _Residual(nn.Sequential(body), shortcut), "relu": nn.ReLU()})


class _Block(nn.Sequential):
    _appends = True

    def children(self) -> Iterator[tuple[str, nn.Layer]]:
        return _renamed(super().children(), residual="")


class _Residual(nn.Residual):
    def children(self) -> Iterator[tuple[str, nn.Layer]]:
        return _renamed(super().children(), body="", shortcut="downsample")


def _renamed(
    children: Iterator[tuple[str, nn.Layer]], **names: str
) -> Iterator[tuple[str, nn.Layer]]:
    return ((names.get(name, name), child) for name, child in children)
