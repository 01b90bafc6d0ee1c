"""A small VGG-style network."""

import numpy as np

from numbaconv import nn


def simple_cnn(in_channels: int = 3, num_classes: int = 10, seed: int | None = 0) -> nn.Sequential:
    """Three stages of two 3x3 convolutions and a pool, for images of 8x8 or more."""
    random = np.random.default_rng(seed)
    layers: list[nn.Layer] = []
    for width in (32, 64, 128):
        for _ in range(2):
            layers += [nn.Conv2d(in_channels, width, 3, padding=1, seed=random), nn.ReLU()]
            in_channels = width
        layers.append(nn.MaxPool2d(2))
    head = nn.Linear(in_channels, num_classes, seed=random)
    return nn.Sequential(*layers, nn.GlobalAvgPool2d(), head)
