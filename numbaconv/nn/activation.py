"""Element-wise layers."""

from typing import Any

import numpy as np

from numbaconv.arguments import FULL
from numbaconv.arrays import as_array
from numbaconv.nn.layer import Activation, Description, Leaf


class ReLU(Leaf):
    """`max(x, 0)`. `inplace` is accepted and has no effect: inputs are never written."""

    def __init__(self, inplace: bool = False) -> None:
        pass

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(as_array("x", x), 0)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        y = self(x)
        return y, y != 0

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        return np.where(saved, FULL.read("dy", dy, saved.shape), 0) if needs_input else None

    def describe(self, x: Activation) -> Description:
        return Description("relu", x, flops=x.size, backward_flops=x.size, saved_bytes=x.size)
