"""Turn a case into the same calls for numbaconv and for PyTorch, on the same memory."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike

import numbaconv as nc
from common.cases import Conv, Pool
from numbaconv.core.arrays import Array, Format, empty_beside, flat
from numbaconv.profiling.checking import relative_error

TOLERANCES = {
    "bfloat16": 2e-2,
    "float16": 2e-3,
    "tf32": 2e-3,
    "float32": 1e-5,
    "float64": 1e-12,
    "uint8": 0,
}
ORDERS = {"C-contiguous": False, "channels-last": True}


class Trial(NamedTuple):
    pass_: str
    ours: Callable[[], Array]
    peer: Callable[[], object]
    flops: int = 0  # those that we execute

    @property
    def facts(self) -> dict[str, Any]:
        return {"pass": self.pass_, "peer": "PyTorch", "flops": self.flops}


def function_of(
    case: Conv | Pool, library: ModuleType = nc, suffix: str = ""
) -> Callable[..., Array]:
    """The case's function with its options filled in. It takes the arrays."""
    precision = {"precision": case.precision} if library is nc and isinstance(case, Conv) else {}
    return partial(getattr(library, case.function + suffix), **case.options, **precision)


def dtype_of(case: Conv | Pool) -> DTypeLike:
    return import_module("ml_dtypes").bfloat16 if case.dtype == "bfloat16" else case.dtype


def operands(case: Conv | Pool, random: Any) -> list[Array]:
    """Random `dy` and `x` and, for a convolution, a weight and a bias; from NumPy or CuPy."""

    def noise(shape: int | tuple[int, ...]) -> Array:
        if case.dtype == "uint8":
            return random.integers(0, 256, shape, np.uint8)
        drawn = "float64" if case.dtype == "float64" else "float32"
        return random.standard_normal(shape, drawn).astype(dtype_of(case), copy=False)

    shapes = [case.x_shape, case.weight_shape] if isinstance(case, Conv) else [case.x_shape]
    inputs = [noise(shape) for shape in shapes]
    (step,) = getattr(nc, case.function).prepare(*inputs, **case.options).steps
    bias = [noise(step.shape[1])] if isinstance(case, Conv) else []
    return [noise(step.shape), *inputs, *bias]


def arranged(arrays: list[Array], order: str) -> list[Array]:
    """Copies that start on a cache line, as either library's previous layer would leave them."""
    copies = []
    for array in arrays:
        form = Format(array.dtype, ORDERS[order] and array.ndim > 1)
        copies.append(empty_beside(array, array.shape, form))
        copies[-1][...] = array
    return copies


def expected(case: Conv | Pool, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The reference's result for each trial."""
    dy, *inputs = arrays
    y = function_of(case, nc.reference)(*inputs)
    gradients = function_of(case, nc.reference, "_backward")(dy, *inputs[:2])
    return [y, *gradients[:2]] if isinstance(case, Conv) else [y, gradients]


def checked_error(
    result: np.ndarray, right: np.ndarray, label: str, precision: str = "full"
) -> float:
    error = relative_error(result, right)
    if error > TOLERANCES["tf32" if precision == "tf32" else result.dtype.name]:
        raise ArithmeticError(f"{label}: the error is {error:.1e}")
    return float(f"{error:.1e}")


def facts(case: Conv | Pool, arrays: list[Array]) -> dict[str, Any]:
    """What a row says of its case. `bytes` is the least possible: each array once."""
    return {
        "network": case.network,
        "problem": nc.explain(getattr(nc, case.function), *arrays[1:], **case.options).problem,
        "dtype": "tf32" if case.precision == "tf32" else case.dtype,
        "bytes": sum(array.nbytes for array in arrays[:3]),
    }


def trials(case: Conv | Pool, arrays: list[Array], device: str) -> Iterator[Trial]:
    forward = partial(function_of(case), *arrays[1:], device=device)
    backward = partial(function_of(case, nc, "_backward"), *arrays[:3], device=device)
    tensors = [*map(_tensor, arrays)]
    return (_conv_trials if isinstance(case, Conv) else _pool_trials)(
        case, forward, backward, tensors
    )


def _tensor(array: Array) -> torch.Tensor:
    """PyTorch has no 1-D channels-last order, so it gets signals as one-row images."""
    shape, steps = [*array.shape], [stride // array.itemsize for stride in array.strides]
    if array.ndim == 3:
        steps.insert(2, shape[2] * steps[2])
        shape.insert(2, 1)
    memory = torch.from_dlpack(flat(array).view(f"i{array.itemsize}"))
    return memory.view(getattr(torch, array.dtype.name)).as_strided(shape, steps)


def _executed_flops(call: partial, **more: Any) -> int:
    (step,) = call.func.prepare(*call.args, **call.keywords, **more).steps
    return 2 * step.macs


def _conv_trials(
    case: Conv, forward: Callable, backward: Callable, tensors: list
) -> Iterator[Trial]:
    rank = len(case.x_shape) - 2

    def per_axis(option: str, unit: int) -> list[int]:
        return [unit] * (rank == 1) + np.broadcast_to(case.options[option], rank).tolist()

    def gradient(needed: str) -> Array:
        return getattr(backward(needs=(needed,)), needed)

    geometry = per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1)
    geometry += case.transposed, [0] * max(rank, 2), case.groups
    peer = partial(torch.ops.aten.convolution, *tensors[1:], *geometry)
    yield Trial("forward", forward, peer, _executed_flops(forward))
    for needed in ("input", "weight"):
        mask = [needed == "input", needed == "weight", False]
        peer = partial(torch.ops.aten.convolution_backward, *tensors[:3], None, *geometry, mask)
        yield Trial(
            f"{needed} gradient",
            partial(gradient, needed),
            peer,
            _executed_flops(backward, needs=[needed]),
        )


def _pool_trials(
    case: Pool, forward: Callable, backward: Callable, tensors: list
) -> Iterator[Trial]:
    (dy, x), peer = tensors, function_of(case, torch.nn.functional)
    yield Trial("forward", forward, partial(peer, x))
    # Both sides keep the indices of their forward pass.
    if case.function == "max_pool2d":
        backward = partial(backward, indices=forward(return_indices=True)[1])
    leaf = x.detach().requires_grad_()
    yield Trial(
        "input gradient",
        backward,
        partial(torch.autograd.grad, peer(leaf), leaf, dy, retain_graph=True),
    )
