"""Layers with no weights that treat each element on its own."""

import numpy as np

from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import activations, arithmetic
from numbaconv.core.options import Seed
from numbaconv.core.task import RELU, Epilogue
from numbaconv.graph.nodes import Graph, Name
from numbaconv.graph.operators.movement import flattened
from numbaconv.nn.fusible import FusibleLayer
from numbaconv.nn.layer import Kept


class Identity(FusibleLayer):
    """Passes its input on."""

    kind = "identity"

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        return self.kernels.finish(x, then), None

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(dy, then)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        return x


class Activation(FusibleLayer):
    """The formula that its `kind` names, and that formula's gradient."""

    @property
    def _formula(self) -> str:
        return self.kind

    @property
    def _settings(self) -> tuple[float, ...]:
        """The formula's arguments after `x`."""
        return ()

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        name, settings = self._formula, self._settings
        y = self.kernels.apply_with(getattr(activations, name), [x], settings)
        return self.kernels.finish(y, then, in_place=True), (x, name, settings)

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        x, name, settings = kept
        dx = self.kernels.apply_with(getattr(activations, f"{name}_gradient"), [dy, x], settings)
        return self.kernels.finish(dx, then, in_place=True)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        settings = {"settings": self._settings} if self._settings else {}
        return graph.add(self._formula, {"x": x}, **settings)


class WithInplace(Activation):
    """`inplace` is accepted and has no effect: inputs are never written."""

    def __init__(self, inplace: bool = False) -> None:
        pass


class ReLU(WithInplace):
    """`max(x, 0)`. It saves its result, which the next layer mostly saves too."""

    kind = "relu"

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        y = self.kernels.finish(x, RELU)
        return self.kernels.finish(y, then), y

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(self.kernels.finish(dy, Epilogue(gate=kept)), then)


class Tanh(Activation):
    """The hyperbolic tangent."""

    kind = "tanh"

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        y = self.kernels.apply(activations.tanh, [x])
        return self.kernels.finish(y, then), (y, self.kind, ())  # its gradient takes the result


class ReLU6(WithInplace):
    """`min(max(x, 0), 6)`"""

    kind = "relu6"


class LeakyReLU(Activation):
    """`x` where that is positive, and elsewhere `x * negative_slope`."""

    kind = "leaky_relu"

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = options.real("negative_slope", negative_slope)

    @property
    def _settings(self) -> tuple[float, ...]:
        return (self.negative_slope,)


class Sigmoid(Activation):
    """`1 / (1 + exp(-x))`"""

    kind = "sigmoid"


class Hardsigmoid(WithInplace):
    """A ramp from 0 at `x = -3` to 1 at `x = 3`."""

    kind, _settings = "hardsigmoid", (1 / 6, 0.5)


class Hardswish(WithInplace):
    """`x * hardsigmoid(x)`"""

    kind = "hardswish"


class SiLU(WithInplace):
    """`x * sigmoid(x)`"""

    kind = "silu"


class GELU(Activation):
    """`x` times the share of the normal distribution below it, or an approximation by `"tanh"`."""

    kind = "gelu"

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = options.choice("approximate", approximate, ("none", "tanh"))

    @property
    def _formula(self) -> str:
        return {"none": "gelu", "tanh": "tanh_gelu"}[self.approximate]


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

    def _add_to(self, graph: Graph, x: Name) -> Name:
        return x


class Flatten(FusibleLayer):
    """Joins the axes from `start_dim` to `end_dim`, in C order whatever the memory order."""

    kind = "flatten"

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = options.integer("start_dim", start_dim, -options.LARGEST)
        self.end_dim = options.integer("end_dim", end_dim, -options.LARGEST)

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        shape = flattened(x.shape, self.start_dim, self.end_dim)
        return self.kernels.finish(x.reshape(shape), then), x.shape

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return self.kernels.finish(dy.reshape(kept), then)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        return graph.add("flatten", {"x": x}, start_dim=self.start_dim, end_dim=self.end_dim)
