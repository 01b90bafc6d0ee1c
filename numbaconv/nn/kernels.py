"""How a layer calls the kernels: on its own device, and with an epilogue."""

from typing import Any

from numbaconv import functional
from numbaconv.core import arrays
from numbaconv.core.arguments import ConvGradients
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import Formula
from numbaconv.core.task import NO_EPILOGUE, Epilogue
from numbaconv.functional import elementwise, repeats
from numbaconv.functional.call import Step
from numbaconv.functional.elementwise import Arrays


class Kernels:
    """Runs kernels on one device or, by default, wherever the arrays are."""

    def __init__(self, device: str | None = None) -> None:
        self.device = device
        self.gpu = int(device.removeprefix("cuda:")) if device and "cuda:" in device else None

    def read(self, name: str, value: Any) -> Array:
        """`value` as an array. For a GPU, a NumPy array is copied there."""
        array = arrays.as_array(name, value)
        return array if self.gpu is None or arrays.on_gpu(array) else arrays.to_gpu(array, self.gpu)

    def move(self, array: Array) -> Array:
        return arrays.to_host(array) if self.gpu is None else arrays.to_gpu(array, self.gpu)

    def call(self, name: str, *args: Any, **options: Any) -> Any:
        return getattr(functional, name)(*args, **options, device=self.device)

    def call_then(self, then: Epilogue, name: str, *args: Any, **options: Any) -> Array:
        """A kernel's one result, after an epilogue: inside the kernel, if it can do that."""
        if not then:
            return only_result(self.call(name, *args, **options))
        return _call_then(self.device, then, name, *args, **options)

    def apply(
        self, formula: Formula, operands: Arrays, coefficients: Arrays = (), out: Arrays = ()
    ) -> Array:
        return elementwise.apply(formula, operands, coefficients, self.device, out)

    def channel_sums(
        self, formula: Formula, count: int, operands: Arrays, coefficients: Arrays = ()
    ) -> list[Array]:
        return elementwise.channel_sums(formula, count, operands, coefficients, self.device)

    def finish(self, y: Array, then: Epilogue, in_place: bool = False) -> Array:
        """Apply an epilogue in a pass of its own."""
        if not then:
            return y
        formula, others = elementwise.formula_of(then)
        fits = in_place and y.dtype == arrays.result_dtype(y.dtype, *(a.dtype for a in others))
        return self.apply(formula, [y, *others], out=[y] if fits else [])


@repeats.recorded
def _call_then(device: str | None, then: Epilogue, name: str, *args: Any, **options: Any) -> Array:
    call = getattr(functional, name).prepare(*args, **options, device=device)
    if call.steps[0].fuse(then):
        then = NO_EPILOGUE
    return Kernels(device).finish(only_result(call.run()), then, in_place=True)


class FrozenKernels(Kernels):
    """For one convolution whose weights and options never change, so that it packs them once."""

    def __init__(self, device: str | None) -> None:
        super().__init__(device)
        self._packed: dict = {}
        self._histories = repeats.new_histories()

    def __reduce__(self) -> tuple[type, tuple[str | None]]:
        """Plans and packed weights suit only this process. A copy makes its own."""
        return FrozenKernels, (self.device,)

    def call_then(self, then: Epilogue, name: str, *args: Any, **options: Any) -> Array:
        def convolve(then: Epilogue, x: Array) -> Array:
            return self._convolve(then, name, x, *args[1:], **options)

        return repeats.call(convolve, (then, args[0]), {}, repeats.by_recording, self._histories)

    def _convolve(self, then: Epilogue, name: str, *operands: Array, **options: Any) -> Array:
        options["device"] = self.device
        step = repeats.call(_plan, (name, *operands), options, repeats.by_keeping_result)
        x, *weights = (each for each in operands if each is not None)
        missing = len(step.shape) - x.ndim  # an input may lack its batch axis
        step = step.with_operands([x[(None,) * missing] if missing else x, *weights])
        step.keep_weights_in(self._packed)
        if then and step.fuse(then):
            then = NO_EPILOGUE
        (y,) = step.run()
        return self.finish(y[(0,) * missing] if missing else y, then, in_place=True)


def _plan(name: str, *operands: Array, **options: Any) -> Step:
    (step,) = getattr(functional, name).prepare(*operands, **options).steps
    step.keep_weights_in({})
    return step.without_operands()


def only_result(result: Array | ConvGradients) -> Array:
    return result.input if isinstance(result, ConvGradients) else result
