"""Pooling layers. Each is the kernel of the same name, with PyTorch's constructor arguments."""

from numbaconv.core import options
from numbaconv.core.arrays import Array
from numbaconv.core.options import Ints, OutputSize, Padding
from numbaconv.core.task import Epilogue
from numbaconv.graph.nodes import Graph, Name
from numbaconv.nn.fusible import FusibleLayer
from numbaconv.nn.layer import Kept, inferring
from numbaconv.nn.saved import copy_of_options


class Pool(FusibleLayer):
    """It saves its input. A max pool searches that again, which costs less than keeping indices."""

    rank: int
    family = ""  # what the kernel's name starts with

    @property
    def _function(self) -> str:
        return f"{self.family}{self.kind}{self.rank}d"

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        y = self.kernels.call_then(then, self._function, x, **self.geometry)
        return y, None if inferring.get() else (x, copy_of_options(self.geometry))

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        x, geometry = kept
        return self.kernels.call_then(then, f"{self._function}_backward", dy, x, **geometry)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        return graph.add(self.family + self.kind, {"x": x}, rank=self.rank, **self.geometry)

    def _set_window(
        self, kernel_size: Ints, stride: Ints | None, padding: Padding, **more: object
    ) -> None:
        options.pool_strides(stride, options.integers("kernel_size", kernel_size, self.rank))
        options.padding(padding, self.rank)
        self._set_geometry(kernel_size=kernel_size, stride=stride, padding=padding, **more)


def _refuse_indices(return_indices: bool) -> None:
    if return_indices:
        raise ValueError("a layer has one result; for indices, call a kernel such as max_pool2d")


class MaxPool(Pool):
    kind = "max_pool"

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        _refuse_indices(return_indices)
        self._set_window(kernel_size, stride, padding, dilation=dilation, ceil_mode=ceil_mode)


class AvgPool(Pool):
    kind = "avg_pool"

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        counting = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        self._set_window(kernel_size, stride, padding, ceil_mode=ceil_mode, **counting)


class AdaptiveMaxPool(Pool):
    family, kind = "adaptive_", "max_pool"

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        _refuse_indices(return_indices)
        self._set_geometry(output_size=output_size)


class AdaptiveAvgPool(Pool):
    family, kind = "adaptive_", "avg_pool"

    def __init__(self, output_size: OutputSize) -> None:
        self._set_geometry(output_size=output_size)


class GlobalMaxPool(Pool):
    family, kind = "global_", "max_pool"


class GlobalAvgPool(Pool):
    family, kind = "global_", "avg_pool"


class MaxPool1d(MaxPool):
    rank = 1


class MaxPool2d(MaxPool):
    rank = 2


class MaxPool3d(MaxPool):
    rank = 3


class AvgPool1d(AvgPool):
    rank = 1


class AvgPool2d(AvgPool):
    rank = 2


class AvgPool3d(AvgPool):
    rank = 3


class AdaptiveMaxPool1d(AdaptiveMaxPool):
    rank = 1


class AdaptiveMaxPool2d(AdaptiveMaxPool):
    rank = 2


class AdaptiveMaxPool3d(AdaptiveMaxPool):
    rank = 3


class AdaptiveAvgPool1d(AdaptiveAvgPool):
    rank = 1


class AdaptiveAvgPool2d(AdaptiveAvgPool):
    rank = 2


class AdaptiveAvgPool3d(AdaptiveAvgPool):
    rank = 3


class GlobalMaxPool1d(GlobalMaxPool):
    rank = 1


class GlobalMaxPool2d(GlobalMaxPool):
    rank = 2


class GlobalMaxPool3d(GlobalMaxPool):
    rank = 3


class GlobalAvgPool1d(GlobalAvgPool):
    rank = 1


class GlobalAvgPool2d(GlobalAvgPool):
    rank = 2


class GlobalAvgPool3d(GlobalAvgPool):
    rank = 3
