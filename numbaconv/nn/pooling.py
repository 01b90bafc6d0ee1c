"""Pooling layers."""

from typing import Any, cast

import numpy as np

from numbaconv import arrays, functional
from numbaconv.arguments import pool_problem
from numbaconv.functional.explain import explain
from numbaconv.nn.layer import Activation, Description, Leaf
from numbaconv.options import Ints, Padding
from numbaconv.window import Window


class MaxPool2d(Leaf):
    """`numbaconv.max_pool2d`."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if return_indices:
            raise ValueError("a layer has one result; for indices, call numbaconv.max_pool2d")
        self.geometry = kernel_size, stride, padding, dilation, ceil_mode

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.kernels.max_pool2d(x, *self.geometry, **self.placement)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        y, indices = self.kernels.max_pool2d(
            x, *self.geometry, return_indices=True, **self.placement
        )
        return y, (x, indices)

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        x, indices = saved
        if not needs_input:
            return None
        return self.kernels.max_pool2d_backward(
            dy, x, *self.geometry, indices=indices, **self.placement
        )

    def describe(self, x: Activation) -> Description:
        explanation = explain(
            functional.max_pool2d, x.as_images(), *self.geometry, **self.placement
        )
        problem = pool_problem(x.shape, *self.geometry)
        y = x.through(cast(tuple[Window, ...], problem.windows), problem.output_shape, x.dtype)
        return Description(
            "max_pool",
            y,
            flops=problem.reads,
            backward_flops=y.size,
            saved_bytes=x.nbytes + 8 * y.size,
            workspace_bytes=explanation.workspace_bytes,
            algorithm=explanation.algorithm,
        )


class GlobalAvgPool2d(Leaf):
    """`numbaconv.global_avg_pool2d`: the result is `(batch, channels)`."""

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        return self.kernels.global_avg_pool2d(x, **self.placement), x

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        return (
            self.kernels.global_avg_pool2d_backward(dy, saved, **self.placement)
            if needs_input
            else None
        )

    def describe(self, x: Activation) -> Description:
        explanation = explain(functional.global_avg_pool2d, x.as_images(), **self.placement)
        return Description(
            "avg_pool",
            Activation(x.shape[:-2], arrays.result_dtype(x.dtype), None),
            flops=x.size,
            backward_flops=x.size,
            saved_bytes=x.nbytes,
            workspace_bytes=explanation.workspace_bytes,
            algorithm=explanation.algorithm,
        )
