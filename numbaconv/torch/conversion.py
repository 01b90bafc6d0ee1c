"""Move a model's modules onto the kernels, by giving each a `forward` of its own."""

import sys
import warnings
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from numbaconv.torch import modules
from numbaconv.torch.modules import Forward
from numbaconv.torch.tensors import threads_compete, unsupported

Model = TypeVar("Model", bound=nn.Module)

FORWARDS = {
    getattr(nn, forward.__name__.replace("Forward", f"{rank}d")): (forward, rank)
    for forward in (
        modules.ConvForward,
        modules.ConvTransposeForward,
        modules.MaxPoolForward,
        modules.AvgPoolForward,
        modules.AdaptiveMaxPoolForward,
        modules.AdaptiveAvgPoolForward,
    )
    for rank in (1, 2, 3)
}
WITHOUT_KERNELS = (
    *(nn.LPPool1d, nn.LPPool2d, nn.LPPool3d),
    *(nn.FractionalMaxPool2d, nn.FractionalMaxPool3d),
)
COMPETING_THREADS = (
    "Numba's threads will compete with PyTorch's, which can cancel the gain on the CPU; "
    "install GNU OpenMP (libgomp1) and set NUMBA_THREADING_LAYER=omp"
)
USE_THE_BACKEND = 'torch.compile(model, backend="numbaconv") reaches'
NOTHING_FOUND = (
    "numbaconv found no convolution or pooling modules, so nothing is accelerated; "
    f"{USE_THE_BACKEND} functional calls too"
)


def accelerate(model: Model) -> Model:
    """Make the convolution and pooling modules of `model` run on numbaconv, and return `model`.

    The modules stay the same objects, with their classes, parameters, hooks and `state_dict` keys.
    Those that the kernels cannot serve exactly are left alone, and one warning lists them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    left_alone = []
    for name, module in model.named_modules():
        if is_accelerated(module):
            continue
        if reason := _obstacle(module):
            left_alone.append(f"\n  {name or 'the model'} ({type(module).__name__}): {reason}")
        elif _pytorch_class(type(module)):
            _install(module)
    if left_alone:
        warnings.warn(f"numbaconv left these modules alone:{''.join(left_alone)}", stacklevel=2)
    elif not any(map(is_accelerated, model.modules())):
        warnings.warn(NOTHING_FOUND, stacklevel=2)
    warn_if_threads_compete()
    return model


def warn_if_threads_compete() -> None:
    if sys.platform == "linux" and threads_compete():  # elsewhere, no remedy is known
        warnings.warn(COMPETING_THREADS, stacklevel=3)


def is_accelerated(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), Forward)


def undo_accelerate(model: nn.Module) -> None:
    for module in model.modules():
        _remove_additions(vars(module))


def _pytorch_class(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in FORWARDS), None)


def _obstacle(module: nn.Module) -> str | None:
    """Why a module that convolves or pools must be left alone."""
    if isinstance(module, WITHOUT_KERNELS):
        return "there is no kernel for it"
    if isinstance(module, torch.jit.ScriptModule):
        is_candidate = module.original_name in (each.__name__ for each in FORWARDS)
        return "it is TorchScript; accelerate the original model" if is_candidate else None
    if isinstance(graph := getattr(module, "graph", None), torch.fx.Graph):
        calls = (node.target.__name__ for node in graph.nodes if node.op == "call_function")
        is_candidate = any(name.startswith("conv") or "_pool" in name for name in calls)
        return f"it is a graph of calls, which {USE_THE_BACKEND}" if is_candidate else None
    original = _pytorch_class(type(module))
    return _obstacle_in_layer(module, original) if original else None


def _obstacle_in_layer(module: nn.Module, original: type) -> str | None:
    for method in ("forward", "_conv_forward"):
        is_overridden = getattr(type(module), method, None) is not getattr(original, method, None)
        if is_overridden or method in vars(module):
            return f"it has its own {method}"
    for parameter in module.parameters():
        if reason := unsupported(parameter):
            return f"the kernels cannot take {reason}"
    if min(_numbers(module, "padding"), default=0) < 0:
        return "its padding is negative"
    known = () if isinstance(module, LazyModuleMixin) else ("in_channels",)
    if 0 in _numbers(module, "output_size", "out_channels", *known):
        return "it has no channels or no outputs"
    return None


def _numbers(module: nn.Module, *names: str) -> list[int]:
    values = [getattr(module, name, None) for name in names]
    lists = [value if isinstance(value, tuple | list) else [value] for value in values]
    return [each for entries in lists for each in entries if isinstance(each, int)]


def _install(module: nn.Module) -> nn.Module:
    """A copy must not run the original's `forward`, so the ways of copying are replaced too."""
    kind, rank = FORWARDS[_pytorch_class(type(module))]
    forward = kind(module, rank)
    vars(module).update(
        forward=forward,
        _get_name=partial(_name, forward),
        __reduce_ex__=partial(_reduce, forward),
        _replicate_for_data_parallel=partial(_replicate, forward),
    )
    return module


def _remove_additions(state: dict[str, Any]) -> dict[str, Any]:
    if isinstance(state.get("forward"), Forward):
        del state["forward"]
    for name in "_get_name", "__reduce_ex__", "_replicate_for_data_parallel":
        state.pop(name, None)
    return state


def _name(forward: Forward) -> str:
    return f"numbaconv.{type(forward.module).__name__}"


def _reduce(forward: Forward, protocol: int) -> tuple:
    module = forward.module
    return _blank, (type(module),), _remove_additions(dict(module.__getstate__()))


def _replicate(forward: Forward) -> nn.Module:
    return _install(type(forward.module)._replicate_for_data_parallel(forward.module))


def _blank(cls: type) -> nn.Module:
    """Saved models name this function, so it must keep its name and its place."""
    return _install(object.__new__(cls))
