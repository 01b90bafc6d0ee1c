"""Formulas on one device. Layers and graphs compute through this, so a check can swap it."""

from collections.abc import Sequence
from typing import Any

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import Formula
from numbaconv.functional import elementwise
from numbaconv.functional.elementwise import Arrays


class Formulas:
    """They run on one device or, by default, wherever the arrays are."""

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        self.gpu = int(device.removeprefix("cuda:")) if device and "cuda:" in device else None

    def read(self, name: str, value: Any) -> Array:
        """`value` as an array. For a GPU, a NumPy array is copied there."""
        array = arrays.as_array(name, value)
        return array if self.gpu is None or arrays.on_gpu(array) else arrays.to_gpu(array, self.gpu)

    def move(self, array: Array) -> Array:
        return arrays.to_host(array) if self.gpu is None else arrays.to_gpu(array, self.gpu)

    def apply(
        self, formula: Formula, operands: Arrays, coefficients: Arrays = (), out: Arrays = ()
    ) -> Array:
        return elementwise.apply(formula, operands, coefficients, self.device, out)

    def apply_with(self, formula: Formula, operands: Arrays, settings: Sequence[float]) -> Array:
        if not settings:
            return self.apply(formula, operands)
        return elementwise.apply_with(formula, operands, settings, self.device)

    def channel_sums(
        self, formula: Formula, count: int, operands: Arrays, coefficients: Arrays = ()
    ) -> list[Array]:
        return elementwise.channel_sums(formula, count, operands, coefficients, self.device)
