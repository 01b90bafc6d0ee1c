"""Networks that are one chain of layers."""

import numpy as np

from numbaconv import nn
from numbaconv.core.options import Seed
from numbaconv.models import pretrained as published


def simple_cnn(in_channels: int = 3, num_classes: int = 10, seed: Seed = 0) -> nn.Sequential:
    """Three stages of two 3x3 convolutions and a pool, for images of 8x8 or more."""
    random = np.random.default_rng(seed)
    features = _stages(in_channels, [(32, 2), (64, 2), (128, 2)], random)
    return nn.Sequential(*features, nn.GlobalAvgPool2d(), nn.Linear(128, num_classes, seed=random))


def lenet5(in_channels: int = 1, num_classes: int = 10, seed: Seed = 0) -> nn.Sequential:
    """LeNet-5 (LeCun et al., 1998) with all maps connected, for 32x32 images."""
    random = np.random.default_rng(seed)
    return nn.Sequential(
        *(nn.Conv2d(in_channels, 6, 5, seed=random), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5, seed=random), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5, seed=random), nn.Tanh(), nn.Flatten()),
        *(nn.Linear(120, 84, seed=random), nn.Tanh()),
        nn.Linear(84, num_classes, seed=random),
    )


def alexnet(in_channels: int = 3, num_classes: int = 1000, seed: Seed = 0) -> nn.Sequential:
    """AlexNet (Krizhevsky et al., 2012) as torchvision has it, for images of 63x63 or more."""
    random = np.random.default_rng(seed)
    features = [
        *(nn.Conv2d(in_channels, 64, 11, 4, 2, seed=random), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, padding=2, seed=random), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, padding=1, seed=random), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1, seed=random), nn.ReLU()),
        *(nn.Conv2d(256, 256, 3, padding=1, seed=random), nn.ReLU(), nn.MaxPool2d(3, 2)),
    ]
    classifier = [
        *(nn.Dropout(seed=random), nn.Linear(256 * 6 * 6, 4096, seed=random), nn.ReLU()),
        *(nn.Dropout(seed=random), nn.Linear(4096, 4096, seed=random), nn.ReLU()),
        nn.Linear(4096, num_classes, seed=random),
    ]
    return _with_classifier(features, 6, classifier)


def vgg16(
    in_channels: int = 3, num_classes: int = 1000, seed: Seed = 0, *, pretrained: bool = False
) -> nn.Sequential:
    """VGG-16 (Simonyan and Zisserman, 2014), for images of 32x32 or more."""
    random = np.random.default_rng(seed)
    features = _stages(in_channels, [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], random)
    classifier = [
        *(nn.Linear(512 * 7 * 7, 4096, seed=random), nn.ReLU(), nn.Dropout(seed=random)),
        *(nn.Linear(4096, 4096, seed=random), nn.ReLU(), nn.Dropout(seed=random)),
        nn.Linear(4096, num_classes, seed=random),
    ]
    model = _with_classifier(features, 7, classifier)
    if pretrained:
        published.load(model, "vgg16", in_channels, num_classes)
    return model


def _stages(channels: int, stages: list[tuple[int, int]], random: Seed) -> list[nn.Layer]:
    """Each stage is so many 3x3 convolutions of one width, then a pool."""
    layers: list[nn.Layer] = []
    for width, convolutions in stages:
        for _ in range(convolutions):
            layers += [nn.Conv2d(channels, width, 3, padding=1, seed=random), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return layers


def _with_classifier(features: list, side: int, classifier: list) -> nn.Sequential:
    return nn.Sequential(
        {
            "features": nn.Sequential(*features),
            "avgpool": nn.AdaptiveAvgPool2d(side),
            "flatten": nn.Flatten(),
            "classifier": nn.Sequential(*classifier),
        }
    )
