"""Count, time and check a model layer by layer."""

import sys
from typing import Any

import numpy as np

from numbaconv import dispatch
from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format, Layout
from numbaconv.nn import Layer
from numbaconv.profiling.checking import Checker
from numbaconv.profiling.counting import DryRun, WorkCounter
from numbaconv.profiling.hooks import runnable_clone
from numbaconv.profiling.inputs import as_shape
from numbaconv.profiling.report import Report
from numbaconv.profiling.roofline import roof_of
from numbaconv.profiling.timing import Timer

FLOAT32 = np.dtype(np.float32)
KINDS_OF_MODEL = "a numbaconv.nn layer or a torch.nn.Module"


def profile(
    model: Any,
    x_or_shape: Any,
    measure: bool = True,
    *,
    check: bool = False,
    device: str | None = None,
) -> Report:
    """Report on each layer of `model`, for a batch or for random float32 data of a given shape.

    `model` is a `numbaconv.nn` layer or a `torch.nn.Module`, which may take a tuple of inputs.
    `measure` times each layer forward and backward; `check` compares both passes with
    `numbaconv.reference`. With neither, nothing is computed or compiled. `device` is by default
    the model's own. The model is not changed.
    """
    if is_module(model):
        from numbaconv.profiling.pytorch import profile_module

        return profile_module(model, x_or_shape, measure, check, device)
    if not isinstance(model, Layer):
        raise TypeError(f"model must be {KINDS_OF_MODEL}, got {type(model).__name__}")
    layout, x = _read_input(x_or_shape)
    device = dispatch.find_device(model.kernels.device if device is None else device).name
    counter = WorkCounter(DryRun(model, layout, device), check)
    totals = _totals(model, layout, device, counter)
    report = Report(list(counter.rows.values()), totals, is_checked=check)
    # The emulator's times say nothing about a GPU, so none are taken.
    measure = measure and device != "emulator"
    if x is None and (measure or check):
        x = arrays.empty(layout[0], Format(FLOAT32))
        np.random.default_rng(0).standard_normal(dtype=FLOAT32, out=x)
    if measure:
        clone = runnable_clone(model, device)
        timer = Timer(clone, clone.kernels.move(x))
        dtypes = (parameter.data.dtype for parameter in model.parameters())
        report.roof = roof_of(device, arrays.result_dtype(x.dtype, *dtypes))
        for visit, row in counter.rows.items():
            row.forward_seconds = timer.forward_seconds[visit]
            row.backward_seconds = timer.backward_seconds.get(visit, 0.0)
    if check:  # after all timing, because the reference leaves BLAS threads spinning
        clone = runnable_clone(model, device)
        checker = Checker(clone, clone.kernels.move(x), counter.rows)
        for visit, row in counter.rows.items():
            row.error = checker.errors.get(visit)
    return report


def is_module(model: Any) -> bool:
    """If PyTorch was never imported, it cannot be one."""
    return isinstance(model, getattr(sys.modules.get("torch.nn"), "Module", ()))


def _totals(model: Layer, layout: Layout, device: str, counter: WorkCounter) -> dict[str, int]:
    weights = [parameter.data for parameter in model.parameters()]
    inference, training = DryRun(model, layout, device).peaks()
    return {
        "parameters": sum(array.size for array in weights),
        "parameter_bytes": sum(array.nbytes for array in weights),
        "saved_bytes": sum(memory.nbytes for memory in counter.saved),
        "inference_peak_bytes": inference,
        "training_peak_bytes": training,
    }


def _read_input(x_or_shape: Any) -> tuple[Layout, Array]:
    if (shape := as_shape(x_or_shape)) is not None:
        x, form = None, Format(FLOAT32)
    else:
        x = arrays.as_array("x_or_shape", x_or_shape)
        shape, form = x.shape, arrays.format_of(x)
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"x_or_shape must be a batch, (batch, channels, *spatial), got {shape}")
    strides = arrays.dense_steps(shape, form.channels_last, form.dtype.itemsize)
    return (shape, strides, form.dtype), x
