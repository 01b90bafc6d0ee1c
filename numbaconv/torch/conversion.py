"""Move a model's modules onto the kernels, by giving each a `forward` of its own."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from numbaconv.torch import internals, modules
from numbaconv.torch.modules import Forward
from numbaconv.torch.tensors import unsupported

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
    return model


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
    for method in ("forward", internals.CONV_FORWARD):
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
    vars(module)["forward"] = forward
    vars(module).update({name: partial(method, forward) for name, method in REPLACED.items()})
    return module


def _remove_additions(state: dict[str, Any]) -> dict[str, Any]:
    if isinstance(state.get("forward"), Forward):
        del state["forward"]
    for name in REPLACED:
        state.pop(name, None)
    return state


def _name(forward: Forward) -> str:
    return f"numbaconv.{type(forward.module).__name__}"


def _reduce(forward: Forward, protocol: int) -> tuple:
    module = forward.module
    return _blank, (type(module),), _remove_additions(dict(module.__getstate__()))


def _replicate(forward: Forward) -> nn.Module:
    replicate = getattr(type(forward.module), internals.REPLICATE)
    return _install(replicate(forward.module))


REPLACED: dict[str, Callable] = {
    "__reduce_ex__": _reduce,
    internals.GET_NAME: _name,
    internals.REPLICATE: _replicate,
}


def _blank(cls: type) -> nn.Module:
    """Saved models name this function, so it must keep its name and its place."""
    return _install(object.__new__(cls))
