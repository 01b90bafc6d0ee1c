"""Well-known networks, built from `numbaconv.nn`."""

from collections.abc import Callable
from typing import NamedTuple

from numbaconv import nn
from numbaconv.core.options import LARGEST
from numbaconv.models.plain import alexnet, lenet5, simple_cnn, vgg16
from numbaconv.models.resnet import resnet18, resnet50
from numbaconv.models.segmentation import unet

__all__ = ["alexnet", "lenet5", "resnet18", "resnet50", "simple_cnn", "unet", "vgg16"]


class Entry(NamedTuple):
    """A network, the square input that it was designed for, and the sides that it can take."""

    build: Callable[..., nn.Layer]
    channels: int
    size: int
    sizes: range


CATALOGUE = {
    "simple_cnn": Entry(simple_cnn, 3, 32, range(8, LARGEST)),
    "lenet5": Entry(lenet5, 1, 32, range(32, 36)),
    "alexnet": Entry(alexnet, 3, 224, range(63, LARGEST)),
    "vgg16": Entry(vgg16, 3, 224, range(32, LARGEST)),
    "resnet18": Entry(resnet18, 3, 224, range(1, LARGEST)),
    "resnet50": Entry(resnet50, 3, 224, range(1, LARGEST)),
    "unet": Entry(unet, 1, 572, range(188, LARGEST)),
}
