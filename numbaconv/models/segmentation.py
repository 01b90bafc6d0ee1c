"""U-Net (Ronneberger et al., 2015)."""

import numpy as np

from numbaconv import nn
from numbaconv.core import options
from numbaconv.core.options import Seed


def unet(
    in_channels: int = 1,
    num_classes: int = 2,
    seed: Seed = 0,
    *,
    width: int = 64,
    depth: int = 4,
    padding: int = 0,
) -> nn.Sequential:
    """Logits for each pixel. Unpadded, as in the paper, 572x572 pixels give 388x388.

    `depth` is the number of poolings. With `padding=1`, the result is as large as an input whose
    sides are multiples of `2 ** depth`.
    """
    random = np.random.default_rng(seed)

    def two_convolutions(channels: int, outputs: int) -> list[nn.Layer]:
        return [
            *(nn.Conv2d(channels, outputs, 3, padding=padding, seed=random), nn.ReLU()),
            *(nn.Conv2d(outputs, outputs, 3, padding=padding, seed=random), nn.ReLU()),
        ]

    def level(channels: int, outputs: int, below: int) -> list[nn.Layer]:
        down = two_convolutions(channels, outputs)
        if below == 0:
            return down
        inner = level(outputs, 2 * outputs, below - 1)
        up = nn.ConvTranspose2d(2 * outputs, outputs, 2, 2, seed=random)
        skip = nn.SkipConcat(nn.Sequential(nn.MaxPool2d(2), *inner, up))
        return [*down, skip, *two_convolutions(2 * outputs, outputs)]

    layers = level(in_channels, width, options.integer("depth", depth, 0))
    return nn.Sequential(*layers, nn.Conv2d(width, num_classes, 1, seed=random))
