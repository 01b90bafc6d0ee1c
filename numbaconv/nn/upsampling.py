"""Nearest and linear resizing, as a layer."""

from collections.abc import Sequence
from typing import Any

from numbaconv.core import options
from numbaconv.core.arrays import Array
from numbaconv.core.options import Ints
from numbaconv.core.task import Epilogue
from numbaconv.functional.resizing import image_samplings
from numbaconv.graph.nodes import Graph, Name
from numbaconv.nn.fusible import FusibleLayer
from numbaconv.nn.layer import Kept

# How each mode samples, and the number of spatial axes that it needs.
MODES = {
    "nearest": ("asymmetric", "floor", None),
    "nearest-exact": ("half_pixel", "round_prefer_ceil", None),
    "linear": ("half_pixel", None, 1),
    "bilinear": ("half_pixel", None, 2),
    "trilinear": ("half_pixel", None, 3),
}


class Upsample(FusibleLayer):
    """Resizes a batch to a `size`, or by a `scale_factor`. It runs only on the CPU."""

    kind = "upsample"

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor
        self._read_options()

    def _read_options(self) -> dict[str, Any]:
        coordinates, rounding, rank = MODES[options.choice("mode", self.mode, tuple(MODES))]
        if (self.size is None) == (self.scale_factor is None):
            raise ValueError("Upsample takes either a size or a scale_factor")
        if self.align_corners is not None and rounding:
            raise ValueError(f"align_corners is for the linear modes, not for {self.mode!r}")
        return {
            "size": self.size,
            "scale_factor": self.scale_factor,
            "coordinates": "align_corners" if self.align_corners else coordinates,
            "rounding": rounding,
            "rank": rank,
            "recomputes_scale": bool(self.recompute_scale_factor),
        }

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        samplings = image_samplings(x.shape, **self._read_options())
        return self.kernels.finish(self.kernels.resize(x, samplings), then), samplings

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(self.kernels.resize(dy, kept, is_backward=True), then)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        return graph.add("upsample", {"x": x}, **self._read_options())
