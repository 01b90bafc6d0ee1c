"""What PyTorch would do with a module's call: in which memory order, and whether faster.

Both follow from the arguments' layouts and a few switches, so that results stay repeatable. The
rules of speed are for the CPU, and `perf/modules.py` checks them on random layers.
"""

from math import prod
from typing import Any

import torch
from torch import Tensor

from numbaconv.cpu.runtime.numba_internals import target_features
from numbaconv.torch import internals
from numbaconv.torch.internals import ConvBackend
from numbaconv.torch.operators import Operator, Options, sides, windows
from numbaconv.torch.tensors import prefers_channels_last

# With less work than this, a call's Python costs more than the kernel can save.
FEW_MACS, FEW_ELEMENTS = 2**17, 2**16
ONE_VECTOR = 16  # filters
HAS_MATRIX_UNITS = "+amx-bf16" in target_features()  # which only PyTorch can use


def switches() -> tuple:
    """The settings of PyTorch that the choice depends on."""
    return torch.get_num_threads(), *internals.conv_switches()


def order_or_none(operator: Operator, arguments: tuple[Any, ...]) -> bool | None:
    """Whether PyTorch's result would be channels-last. `None` if it is to run the call itself."""
    (x, *weights), options = operator.split(arguments)
    if weights:
        if any((each.dtype, each.device) != (x.dtype, x.device) for each in weights):
            return False  # bad arguments go to the operator, for its messages
        try:
            backend, order = pytorchs_convolution(x, weights[0], options)
        except RuntimeError:
            return False
        return None if x.is_cpu and convolves_faster(x, weights[0], options, backend) else order
    if "kernel_size" in options and pytorch_refuses_window(x, options):
        return prefers_channels_last(x)
    if x.dim() == 3 and x.stride(1) < x.stride(2):
        return None  # its order then depends on the kind of pool, and on autograd
    if x.is_cpu and pools_faster(operator.name, x, options):
        return None
    return prefers_channels_last(x) and (x.dim() == 4 or operator.name == "max_pool")


def pytorchs_convolution(x: Tensor, weight: Tensor, options: Options) -> tuple[ConvBackend, bool]:
    """The backend that PyTorch would take, and whether that gives a channels-last result."""
    mode, shape, padding = options["padding_mode"], [*x.shape], []
    for axis, (before, after) in enumerate(sides(options["padding"], x.dim() - 2), 2):
        padding.append(before if mode == "zeros" else 0)
        shape[axis] += before + after - 2 * padding[-1]  # what PyTorch pads beforehand
    is_transposed = "output_padding" in options
    extra = options.get("output_padding", [0] * len(padding))
    geometry = options["stride"], padding, options["dilation"], is_transposed, extra
    with internals.without_modes():
        value = torch.empty((), dtype=x.dtype, device=x.device if x.is_cuda else "cpu")
        padded, filters = value.expand(shape), value.expand(weight.shape)
        backend = internals.conv_backend(padded, filters, None, *geometry, options["groups"])
        ordered = padded if mode == "circular" else x  # that padding drops the order
        if x.dim() == 3:  # a signal is made contiguous, and goes as an image of one row
            ordered = (ordered if x.is_contiguous() else padded).detach().unsqueeze(2)
            weight = weight.detach().unsqueeze(2)
        return backend, internals.convolves_channels_last(backend, ordered, weight)


def convolves_faster(x: Tensor, weight: Tensor, options: Options, backend: ConvBackend) -> bool:
    axes = windows(x.dim() - 2, weight.shape[2:], options)
    groups, taps, is_transposed = (
        options["groups"],
        prod(weight.shape[2:]),
        "output_padding" in options,
    )
    outputs = (window.output_size(size) for window, size in zip(axes, x.shape[2:], strict=True))
    pixels = len(x) * prod(x.shape[2:] if is_transposed else outputs)
    macs, filters, channels = pixels * weight.numel(), len(weight) // groups, weight.shape[1]
    if any(each.before != each.after for each in axes) or options["padding_mode"] != "zeros":
        return False  # it would pad a copy first
    if pixels <= 4 and taps > 1 and weight.numel() > 10_000:  # packing is most of the work
        return True
    if backend.name not in ("Mkldnn", "MkldnnTranspose"):  # oneDNN's own calls cost more than ours
        return groups == 1 and macs < FEW_MACS
    if HAS_MATRIX_UNITS and x.dtype == torch.bfloat16:
        return True
    is_strided = any(window.stride > 1 for window in axes)
    if is_transposed or macs < 8 * FEW_MACS or (taps == 1 and is_strided):
        return False
    # With few filters, the microkernel's tile is limited by its loads, or is partly empty.
    if groups == 1 and filters < ONE_VECTOR // 2:
        return is_strided or (taps == 1 and options["channels_last"])
    if groups == 1 and channels <= 3:
        return filters <= ONE_VECTOR
    gets_winograd = groups == 1 and not is_strided and max(weight.shape[2:]) <= 5
    is_narrow = ONE_VECTOR // 2 <= filters <= ONE_VECTOR <= channels
    return is_narrow and options["channels_last"] and taps > 1 and not gets_winograd


def pytorch_refuses_window(x: Tensor, options: Options) -> bool:
    axes = zip(windows(x.dim() - 2, options["kernel_size"], options), x.shape[2:], strict=True)
    return any(
        each.stride < 1 or each.before > each.size // 2 or each.span > length
        for each, length in axes
    )


def pools_faster(name: str, x: Tensor, options: Options) -> bool:
    if x.numel() < FEW_ELEMENTS:
        return True
    if "output_size" not in options:
        return name == "max_pool" and tuple(options["stride"]) == (1,) and not x.requires_grad
    # PyTorch's global average is a plain mean, and it keeps the indices of its maxima.
    outputs = prod(options["output_size"])
    is_searched_again = name == "adaptive_max_pool" and x.requires_grad
    return outputs == 1 or prod(x.shape[2:]) > 256 * outputs or is_searched_again
