"""Count, time and check a model layer by layer."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from numbaconv import arrays, dispatch, options
from numbaconv.nn.layer import Activation, Layer, Leaf
from numbaconv.profiling import measuring
from numbaconv.profiling.report import LayerReport, Report
from numbaconv.window import ReceptiveField


def profile(
    model: Layer, x_or_shape: Any, measure: bool = True, *, check: bool = False, device: str = "cpu"
) -> Report:
    """Report on each layer of `model`, for a batch or for random float32 data of a given shape.

    `measure` times each layer forward and backward; `check` compares both passes with
    `numbaconv.reference`. With neither, nothing is computed or compiled. The model is not changed.
    """
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a numbaconv.nn layer, got {type(model).__name__}")
    first, x = _read_input(x_or_shape)
    # The emulator's times say nothing about a GPU, so none are taken.
    measure = dispatch.find_device(device).name != "emulator" and measure
    leaves = [(name, layer.twin(device=device)) for name, layer in model.leaves()]
    layers = list(_count(leaves, first))
    if x is None and (measure or check):
        x = arrays.empty(first.shape, arrays.Format(first.dtype))
        np.random.default_rng(0).standard_normal(dtype=np.float32, out=x)
    if measure:
        for report, run in zip(layers, _walk(leaves, x), strict=True):
            report.seconds = measuring.time_layer(*run)
    if check:  # after all timing, because the reference leaves BLAS threads spinning
        for report, run in zip(layers, _walk(leaves, x), strict=True):
            report.error = measuring.check_layer(*run)
    return Report(first, layers, [parameter.data for parameter in model.parameters()])


def _read_input(x_or_shape: Any) -> tuple[Activation, np.ndarray | None]:
    if isinstance(x_or_shape, tuple | list) and not any(map(np.ndim, x_or_shape)):
        shape = tuple(options.integer("x_or_shape", size, 1) for size in x_or_shape)
        x, dtype = None, np.dtype(np.float32)
    else:
        x = arrays.as_array("x_or_shape", x_or_shape)
        shape, dtype = x.shape, arrays.format_of(x).dtype
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"x_or_shape must be a batch, (batch, channels, *spatial), got {shape}")
    return Activation(shape, dtype, (ReceptiveField(),) * (len(shape) - 2) or None), x


def _count(leaves: list[tuple[str, Leaf]], x: Activation) -> Iterator[LayerReport]:
    for name, layer in leaves:
        try:
            description = layer.describe(x)
        except ValueError as error:
            where = f"layer {name} ({type(layer).__name__})" if name else type(layer).__name__
            raise ValueError(f"{where} cannot take an input of shape {x.shape}: {error}") from None
        yield LayerReport(name, x, description, [each.data for each in layer.parameters()])
        x = description.output


def _walk(leaves: list[tuple[str, Leaf]], x: Any) -> Iterator[tuple[Leaf, np.ndarray, np.ndarray]]:
    """Each layer, its real input, and a random gradient for its output."""
    random = np.random.default_rng(1)
    for _, layer in leaves:
        y = layer(x)
        dy = np.empty_like(y, arrays.result_dtype(y.dtype))
        dy[...] = random.standard_normal(y.shape, np.float32)
        yield layer, x, dy
        x = y
