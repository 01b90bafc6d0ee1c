"""A copy of a module that the profiler may run and change, with its inputs."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from numbaconv.profiling.inputs import as_shape
from numbaconv.torch import internals
from numbaconv.torch.internals import FakeTensorMode, tree_leaves, tree_map_only


@contextmanager
def state_kept() -> Iterator[None]:
    """Every global generator that a model may draw from, and the caller's gradient mode."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def read_inputs(model: nn.Module, x_or_shape: Any) -> tuple:
    """The model's arguments. A shape gives a tensor on the meta device, to be filled later."""
    floats = (each.dtype for each in model.parameters() if each.is_floating_point())
    dtype = next(floats, torch.get_default_dtype())
    if (shape := as_shape(x_or_shape)) is not None:
        return (torch.empty(shape, dtype=dtype, device="meta"),)

    def as_tensor(array: np.ndarray) -> Tensor:
        """NumPy's floats take the model's type, since they are float64 by default."""
        is_float = array.dtype.kind in "fV"  # bfloat16 is of the second kind
        native = np.float64 if is_float else array.dtype.newbyteorder("=")
        tensor = torch.from_numpy(array.astype(native, order="K"))
        return tensor.to(dtype) if is_float else tensor

    given = tuple(x_or_shape) if isinstance(x_or_shape, tuple | list) else (x_or_shape,)
    inputs = tree_map_only(np.ndarray, as_tensor, given)
    if not tensors_in(inputs):
        raise TypeError(
            "x_or_shape must be a shape, a tensor, an array or a tuple of them, "
            f"got {type(x_or_shape).__name__}"
        )
    return inputs


def tensors_in(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor)]


class ModelCopy:
    """Run `model` on `arguments` inside `mode`. If it `is_fake`, no tensor has any memory."""

    def __init__(self, model: nn.Module, inputs: tuple, device: str | None, is_fake: bool) -> None:
        model = internals.uncompiled(model)
        attributes = [list(vars(module).values()) for module in model.modules()]
        owned = {id(each): each for each in tensors_in(attributes) if not is_lazy(each)}
        if not is_fake and any(each.is_meta for each in owned.values()):
            raise ValueError("a model on the meta device can only be counted; pass measure=False")
        places = (each.device for each in (*owned.values(), *tensors_in(inputs)))
        self.device = torch.device(device or next((d for d in places if d.type != "meta"), "cpu"))
        self.is_fake = is_fake
        self.mode: AbstractContextManager = (
            FakeTensorMode(allow_non_fake_inputs=True) if is_fake else nullcontext()
        )
        with self.mode:
            memo = {key: self._copy_of(each) for key, each in owned.items()}
            self.arguments = tree_map_only(Tensor, self._input_like, inputs)
        try:
            self.model = deepcopy(model, memo)
        except Exception as error:  # a user's attribute can raise anything
            raise ValueError(f"the profiler runs a copy, but `deepcopy` failed: {error}") from error
        for module in self.model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                self._replace_tensors_of(module)
        self.inputs = tensors_in(self.arguments)
        # As in `nc.nn`, unless that would send the backward pass through frozen layers.
        self.inputs_get_gradients = all(each.requires_grad for each in self.model.parameters())
        self.modes = [(module, module.training) for module in self.model.modules()]

    def initialised(self) -> nn.Module:
        """The model after a first run, in which lazy modules take their shapes."""
        with torch.no_grad():
            self.model.eval()(*self.arguments)
        for module, is_training in self.modes:
            module.training = is_training
        return self.model

    def _copy_of(self, tensor: Tensor) -> Tensor:
        if self.is_fake:
            copy = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device
            )
        else:
            copy = tensor.detach().to(self.device, copy=True)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(copy, tensor.requires_grad)
        return copy

    def _replace_tensors_of(self, script: torch.jit.ScriptModule) -> None:
        with self.mode:
            for table in internals.tables_of(script):
                for name, tensor in table.items():
                    if tensor is not None:
                        table[name] = self._copy_of(tensor).requires_grad_(tensor.requires_grad)

    def _input_like(self, tensor: Tensor) -> Tensor:
        if self.is_fake or not tensor.is_meta:
            return self._copy_of(tensor).detach()
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
        return noise.to(self.device, tensor.dtype)
