"""Layers with no weights that treat each element on its own."""

from math import prod

import numpy as np

from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import activations, arithmetic
from numbaconv.core.options import Seed
from numbaconv.core.task import RELU, Epilogue
from numbaconv.nn.fusible import FusibleLayer
from numbaconv.nn.layer import Kept


class Identity(FusibleLayer):
    """Passes its input on."""

    kind = "identity"

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        return self.kernels.finish(x, then), None

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(dy, then)


class ReLU(FusibleLayer):
    """`max(x, 0)`. `inplace` is accepted and has no effect: inputs are never written."""

    kind = "relu"

    def __init__(self, inplace: bool = False) -> None:
        pass

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        y = self.kernels.finish(x, RELU)
        return self.kernels.finish(y, then), y

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(self.kernels.finish(dy, Epilogue(gate=kept)), then)


class Tanh(FusibleLayer):
    """The hyperbolic tangent."""

    kind = "tanh"

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        y = arrays.empty_like(x, arrays.result_dtype(x.dtype))
        np.tanh(x, out=y, dtype=y.dtype)
        return self.kernels.finish(y, then), y

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(self.kernels.apply(activations.tanh_gradient, [dy, kept]), then)


class Dropout(FusibleLayer):
    """In training, zeroes each element with probability `p`, and scales the rest to match."""

    kind = "dropout"

    def __init__(self, p: float = 0.5, inplace: bool = False, *, seed: Seed = None) -> None:
        self.p = options.number("p", p, 1)
        start = np.random.default_rng(seed).spawn(1)[0].integers(2**64, size=1, dtype=np.uint64)
        self._counter: Array = start  # it follows the inputs to their device

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        if not self.is_training or self.p == 0:
            return self.kernels.finish(x, then), None
        factors = arrays.empty_like(x, arrays.result_dtype(x.dtype))
        factors[...] = (self._draw(x) >= np.uint64(round(self.p * 2**32))).reshape(x.shape)
        factors *= factors.dtype.type(1 / (1 - self.p) if self.p < 1 else 0)
        y = self.kernels.apply(arithmetic.multiply, [x, factors])
        return self.kernels.finish(y, then), factors

    def _draw(self, x: Array) -> Array:
        """32 random bits for each element, by SplitMix64, which gives the same on every device."""
        self._counter = arrays.beside(x, self._counter)
        bits = arrays.arange_beside(x, x.size, np.uint64)
        bits += self._counter
        self._counter += np.uint64(x.size)
        bits *= np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            bits ^= bits >> np.uint64(shift)
            bits *= np.uint64(factor)
        bits >>= np.uint64(32)
        return bits

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        dx = dy if kept is None else self.kernels.apply(arithmetic.multiply, [dy, kept])
        return self.kernels.finish(dx, then)


class Flatten(FusibleLayer):
    """Joins the axes from `start_dim` to `end_dim`, in C order whatever the memory order."""

    kind = "flatten"

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = options.integer("start_dim", start_dim, -options.LARGEST)
        self.end_dim = options.integer("end_dim", end_dim, -options.LARGEST)

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        start, end = (axis + x.ndim * (axis < 0) for axis in (self.start_dim, self.end_dim))
        if not 0 <= start <= end < x.ndim:
            raise ValueError(
                f"x of shape {x.shape} has no axes {self.start_dim} to {self.end_dim} to flatten"
            )
        shape = (*x.shape[:start], prod(x.shape[start : end + 1]), *x.shape[end + 1 :])
        return self.kernels.finish(x.reshape(shape), then), x.shape

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(dy.reshape(kept), then)
