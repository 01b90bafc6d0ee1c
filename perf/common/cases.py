"""The shapes that are measured, by family."""

from typing import NamedTuple


class Conv(NamedTuple):
    """A convolution with the same options on every axis, unless its kernel is a tuple."""

    network: str
    x_shape: tuple[int, ...]
    out_channels: int
    kernel: int | tuple[int, ...] = 3
    stride: int = 1
    padding: int | None = None  # by default, what keeps the size at stride 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    dtype: str = "float32"
    precision: str = "full"

    @property
    def function(self) -> str:
        return f"conv{'_transpose' * self.transposed}{len(self.x_shape) - 2}d"

    @property
    def weight_shape(self) -> tuple[int, ...]:
        outer, inner = self.out_channels, self.x_shape[1]
        if self.transposed:
            outer, inner = inner, outer
        taps = (
            self.kernel
            if isinstance(self.kernel, tuple)
            else [self.kernel] * (len(self.x_shape) - 2)
        )
        return (outer, inner // self.groups, *taps)

    @property
    def options(self) -> dict[str, int | tuple[int, ...]]:
        same = tuple(size // 2 * self.dilation for size in self.weight_shape[2:])
        return {
            "stride": self.stride,
            "padding": same if self.padding is None else self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }


class Pool(NamedTuple):
    network: str
    x_shape: tuple[int, ...]
    function: str
    options: dict[str, int]
    dtype: str = "float32"
    precision: str = "full"


class Network(NamedTuple):
    name: str
    batch: int
    trains: bool = False


def layers(network: str, batch: int, *rows: tuple[int, ...]) -> list[Conv]:
    """Each row is the input's size and channels, then the fields of `Conv` from `out_channels`."""
    return [Conv(network, (batch, channels, size, size), *rest) for size, channels, *rest in rows]


# fmt: off
SIMPLE_CNN = layers(
    "simple_cnn", 64,
    (32, 3, 32), (32, 32, 32), (16, 32, 64), (16, 64, 64), (8, 64, 128), (8, 128, 128),
)
VGG16 = layers(
    "VGG-16", 4,
    (224, 3, 64), (224, 64, 64), (112, 64, 128), (112, 128, 128), (56, 128, 256), (56, 256, 256),
    (28, 256, 512), (28, 512, 512), (14, 512, 512),
)
RESNET18_3X3 = layers("ResNet-18", 8, (56, 64, 64), (28, 128, 128), (14, 256, 256), (7, 512, 512))
RESNET18_STRIDED = layers(
    "ResNet-18", 8,
    (224, 3, 64, 7, 2), (56, 64, 128, 3, 2), (56, 64, 128, 1, 2), (28, 128, 256, 3, 2),
    (28, 128, 256, 1, 2), (14, 256, 512, 3, 2), (14, 256, 512, 1, 2),
)
# Its stem and its stride-1 3x3 layers are those of ResNet-18.
RESNET50 = layers(
    "ResNet-50", 8,
    (56, 64, 64, 1), (56, 64, 256, 1), (56, 256, 64, 1),
    (56, 256, 128, 1), (56, 128, 128, 3, 2), (56, 256, 512, 1, 2), (28, 128, 512, 1),
    (28, 512, 128, 1),
    (28, 512, 256, 1), (28, 256, 256, 3, 2), (28, 512, 1024, 1, 2), (14, 256, 1024, 1),
    (14, 1024, 256, 1),
    (14, 1024, 512, 1), (14, 512, 512, 3, 2), (14, 1024, 2048, 1, 2), (7, 512, 2048, 1),
    (7, 2048, 512, 1),
)
ALEXNET = layers(
    "AlexNet", 8,
    (224, 3, 64, 11, 4, 2), (27, 64, 192, 5), (13, 192, 384), (13, 384, 256), (13, 256, 256),
)
LENET5 = layers("LeNet-5", 64, (32, 1, 6, 5, 1, 0), (14, 6, 16, 5, 1, 0), (5, 16, 120, 5, 1, 0))
UNET = [
    Conv("U-Net", (1, channels, size, size), channels // 2, 2, 2, 0, transposed=True)
    for size, channels in ((28, 1024), (52, 512), (100, 256), (196, 128))
]

FAMILIES: dict[str, list[Conv] | list[Pool] | list[Network]] = {
    "3x3": [*SIMPLE_CNN[1:], *VGG16[1:], *RESNET18_3X3],
    "other dense": [
        SIMPLE_CNN[0], VGG16[0], *RESNET18_STRIDED, *RESNET50, *ALEXNET, *LENET5, *UNET,
        Conv("dilated", (8, 256, 28, 28), 256, dilation=2),
        Conv("grouped", (8, 256, 28, 28), 256, groups=32),
        Conv("1-D", (8, 64, 4096), 64),
        Conv("3-D", (2, 32, 32, 32, 32), 32),
        *layers("batch 1", 1, (56, 64, 64), (14, 256, 256)),
    ],
    "depthwise": [
        Conv("depthwise", (8, channels, size, size), channels, kernel, stride, groups=channels)
        for size, channels, kernel, stride in (
            (112, 96, 3, 2), (56, 144, 3, 1), (28, 192, 3, 1), (14, 576, 3, 1), (56, 96, 7, 1),
            (14, 384, 7, 1),
        )
    ],
    "few channels": [
        *(Conv("gray image", (1, 1, 1024, 1024), 1, kernel) for kernel in (3, 7, 15)),
        Conv("RGB 1080p", (1, 3, 1080, 1920), 3, 5),
        Conv("signal", (1, 1, 1_000_000), 1, 65),
    ],
    "pooling": [
        Pool("VGG-16", (4, 64, 224, 224), "max_pool2d", {"kernel_size": 2}),
        Pool("VGG-16", (4, 512, 28, 28), "max_pool2d", {"kernel_size": 2}),
        Pool(
            "ResNet", (8, 64, 112, 112), "max_pool2d", {"kernel_size": 3, "stride": 2, "padding": 1}
        ),
        Pool("VGG-16", (4, 256, 56, 56), "avg_pool2d", {"kernel_size": 2}),
        Pool("ResNet", (8, 2048, 7, 7), "adaptive_avg_pool2d", {"output_size": 1}),
    ],
    "float64": [layer._replace(dtype="float64") for layer in SIMPLE_CNN],
    "networks": [
        Network("simple_cnn", 64, trains=True),
        Network("resnet18", 16, trains=True),
        *(Network(name, batch) for name in ("vgg16", "resnet18", "resnet50") for batch in (1, 8)),
    ],
}

# Just outside the common shapes.
EDGE_FAMILIES: dict[str, list[Conv] | list[Pool]] = {
    "small": [
        *layers(
            "small", 1,
            (14, 96, 576, 1), (14, 384, 64, 1), (7, 960, 160, 1), (7, 160, 960, 1), (8, 32, 32, 3),
            (1, 576, 144, 1), (1, 24, 96, 1), (1, 960, 1280, 1),
        ),
        Conv("small", (1, 576, 14, 14), 576, groups=576),
        Conv("small", (1, 240, 14, 14), 240, 5, 2, groups=240),
        Conv("small", (1, 960, 7, 7), 960, 5, groups=960),
    ],
    "narrow groups": [
        Conv("ResNeXt", (8, 128, 56, 56), 128, groups=32),
        Conv("RegNet", (8, 208, 14, 14), 208, groups=26),
        Conv("RegNet", (8, 104, 56, 56), 104, 3, 2, groups=13),
        Conv("ResNeXt", (8, 512, 14, 14), 512, groups=32),
        Conv("two filters a channel", (8, 64, 56, 56), 128, groups=64),
    ],
    "other layers": [
        Conv("patch embedding", (8, 3, 224, 224), 384, 16, 16, 0),
        Conv("ConvNeXt stem", (8, 3, 224, 224), 96, 4, 4, 0),
        Conv("Inception", (8, 128, 17, 17), 192, (1, 7)),
        Conv("upsampling", (8, 256, 16, 16), 128, 4, 2, 1, transposed=True),
        Conv("audio front end", (2, 1, 64000), 512, 10, 5, 0),
        Conv("vocoder", (2, 256, 400), 128, 16, 8, 4, transposed=True),
        Conv("vocoder", (2, 64, 6400), 64, 7, dilation=3),
    ],
}
BFLOAT16 = [
    layer._replace(dtype="bfloat16")
    for layer in (*RESNET18_3X3[::2], *RESNET50[1:3], RESNET50[4], *RESNET50[11:13])
]


def image_pool(kind: str, channels: int, size: int, stride: int, dtype: str = "float32") -> Pool:
    shape = (1, 1, 1024, 1024) if channels == 1 else (1, channels, 1080, 1920)
    options = {"kernel_size": size, "stride": stride, "padding": size // 2 * (stride == 1)}
    return Pool("image", shape, f"{kind}_pool2d", options, dtype)


# On the CPU, these run against OpenCV and SciPy alone. A GPU gets the first two of each.
IMAGE_FAMILIES: dict[str, list[Conv] | list[Pool]] = {
    "long kernels": [
        Conv("gray image", (1, 1, 512, 512), 1, 25),
        Conv("signal", (1, 1, 100_000), 1, 501),
        *(Conv("gray image", (1, 1, 1024, 1024), 1, kernel) for kernel in (41, 127)),
        Conv("RGB 1080p", (1, 3, 1080, 1920), 3, 65),
        *(Conv("signal", (1, 1, 1_000_000), 1, kernel) for kernel in (2001, 9001, 50_001)),
    ],
    "pools of planes": [
        image_pool("avg", 3, 2, 2), image_pool("max", 1, 13, 1), image_pool("max", 1, 2, 2),
        image_pool("max", 1, 3, 1), image_pool("max", 3, 31, 1), image_pool("avg", 1, 5, 1),
        image_pool("avg", 3, 31, 1), image_pool("avg", 1, 8, 8),
        image_pool("max", 1, 3, 1, "uint8"), image_pool("max", 3, 15, 1, "uint8"),
        image_pool("max", 3, 2, 2, "uint8"), image_pool("avg", 1, 9, 1, "uint8"),
        image_pool("avg", 3, 4, 4, "uint8"),
    ],
}
# fmt: on
