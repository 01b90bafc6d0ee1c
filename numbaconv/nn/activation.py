"""Element-wise layers."""

from typing import Any

import numpy as np

from numbaconv.nn.layer import Activation, Description, Leaf


class ReLU(Leaf):
    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.maximum(x, 0)

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        y = self(x)
        return y, y != 0

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        return np.where(saved, dy, 0) if needs_input else None

    def describe(self, x: Activation) -> Description:
        return Description("relu", x, flops=x.size, backward_flops=x.size, saved_bytes=x.size)
