"""How a layer calls the kernels: on its own device, and with an epilogue."""

from collections.abc import Sequence
from typing import Any

from numbaconv import functional
from numbaconv.core import arrays
from numbaconv.core.arguments import ConvGradients
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import Formula, activations, arithmetic
from numbaconv.core.sampling import Sampling
from numbaconv.core.task import NO_EPILOGUE, Epilogue
from numbaconv.functional import repeats
from numbaconv.functional.formulas import Formulas
from numbaconv.functional.resizing import resize


class Kernels(Formulas):
    """Adds the public kernels, by name, and epilogues."""

    def call(self, name: str, *args: Any, **options: Any) -> Any:
        return getattr(functional, name)(*args, **options, device=self.device)

    def call_then(self, then: Epilogue, name: str, *args: Any, **options: Any) -> Array:
        """A kernel's one result, after an epilogue: inside the kernel, if it can do that."""
        if not then:
            return only_result(self.call(name, *args, **options))
        return _call_then(self.device, then, name, *args, **options)

    def resize(self, x: Array, samplings: Sequence[Sampling], is_backward: bool = False) -> Array:
        return resize(x, samplings, is_backward, self.device)

    def finish(self, y: Array, then: Epilogue, in_place: bool = False) -> Array:
        """Apply an epilogue in a pass of its own."""
        if not then:
            return y
        formula, others = _formula_of(then)
        fits = in_place and y.dtype == arrays.result_dtype(y.dtype, *(a.dtype for a in others))
        return self.apply(formula, [y, *others], out=[y] if fits else [])


@repeats.recorded
def _call_then(device: str | None, then: Epilogue, name: str, *args: Any, **options: Any) -> Array:
    call = getattr(functional, name).prepare(*args, **options, device=device)
    if call.steps[0].fuse(then):
        then = NO_EPILOGUE
    return Kernels(device).finish(only_result(call.run()), then, in_place=True)


def _formula_of(epilogue: Epilogue) -> tuple[Formula, list[Array]]:
    """A layer's epilogue as a pass of its own: a formula, and its operands after the first."""
    addends = [] if epilogue.addend is None else [epilogue.addend]
    if epilogue.gate is not None:
        formula = activations.add_relu_gradient if addends else activations.relu_gradient
        return formula, [*addends, epilogue.gate]
    if epilogue.activation is None:
        return arithmetic.add, addends
    return activations.add_relu if addends else activations.relu, addends


def only_result(result: Array | ConvGradients) -> Array:
    return result.input if isinstance(result, ConvGradients) else result
