"""Profile a `torch.nn.Module`, by watching the operators that a copy of it runs.

copies.py       the copy and its inputs: real, or fake tensors that have no data
hooks.py        runs the copy, and tells which call of which module each operator belongs to
counting.py     work, saved activations and peaks of memory
arithmetic.py   each operator's FLOPs
scratch.py      the memory that PyTorch's convolutions take for a moment
fields.py       each operator's effect on receptive fields
timing.py       times, with the convolutions on PyTorch and on numbaconv; their errors
"""

from contextlib import suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from numbaconv.profiling.pytorch import timing
from numbaconv.profiling.pytorch.copies import ModelCopy, read_inputs, state_kept
from numbaconv.profiling.pytorch.counting import OperatorCounter
from numbaconv.profiling.report import Report
from numbaconv.profiling.roofline import roof_of
from numbaconv.torch.tensors import DTYPES, run_on


def profile_module(
    model: torch.nn.Module, x_or_shape: Any, measure: bool, check: bool, device: str | None
) -> Report:
    if device == "emulator":
        raise ValueError("PyTorch cannot run on the emulator; use device='cpu' or 'cuda'")
    with state_kept():
        inputs = read_inputs(model, x_or_shape)
        if any(map(is_lazy, model.parameters())):
            model = ModelCopy(model, inputs, device, is_fake=False).initialised()
        copy = ModelCopy(model, inputs, device, is_fake=not (measure or check))
        with copy.mode:
            counter = _count(copy)
        rows = counter.rows()
        report = Report([*rows.values()], counter.totals, is_checked=check)
        if measure:
            timing.measure(copy, rows)
            dtype = DTYPES.get(copy.inputs[0].dtype, DTYPES[torch.float32])
            report.roof = run_on(copy.device, roof_of, str(copy.device), dtype)
        if check:
            timing.check(copy, rows)
    return report


def _count(copy: ModelCopy) -> OperatorCounter:
    if copy.inputs_get_gradients:
        with suppress(ValueError):  # some models cannot take such inputs, or call `numpy()` on them
            return OperatorCounter(copy)
    copy.inputs_get_gradients = False
    return OperatorCounter(copy)
