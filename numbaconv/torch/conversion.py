"""Move a model's modules onto the kernels, by giving each a subclass of its own class."""

import sys
import warnings
from functools import cache
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from numbaconv.torch import modules
from numbaconv.torch.tensors import threads_compete

Model = TypeVar("Model", bound=nn.Module)

MIXINS = {
    getattr(nn, mixin.__name__.replace("Mixin", f"{rank}d")): (mixin, rank)
    for mixin in (
        modules.ConvMixin,
        modules.ConvTransposeMixin,
        modules.MaxPoolMixin,
        modules.AvgPoolMixin,
        modules.AdaptiveMaxPoolMixin,
        modules.AdaptiveAvgPoolMixin,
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


def accelerate(model: Model) -> Model:
    """Make the convolution and pooling modules of `model` run on numbaconv, and return `model`.

    The modules stay the same objects, with their parameters, hooks and `state_dict` keys.
    Those that the kernels cannot serve exactly are left alone, and one warning lists them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    left_alone = []
    for name, module in model.named_modules():
        is_candidate = isinstance(module, (*MIXINS, *WITHOUT_KERNELS))
        if not is_candidate or isinstance(module, modules.Accelerated):
            continue
        if reason := _obstacle(module):
            left_alone.append(f"\n  {name or 'the model'} ({type(module).__name__}): {reason}")
        else:
            module.__class__ = _new_class(module)
    if left_alone:
        warnings.warn(f"numbaconv left these modules alone:{''.join(left_alone)}", stacklevel=2)
    if sys.platform == "linux" and threads_compete():  # elsewhere, no remedy is known
        warnings.warn(COMPETING_THREADS, stacklevel=2)
    return model


def _pytorch_class(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in MIXINS), None)


def _obstacle(module: nn.Module) -> str | None:
    original = _pytorch_class(type(module))
    if original is None:
        return "there is no kernel for it"
    for method in ("forward", "_conv_forward"):
        is_overridden = getattr(type(module), method, None) is not getattr(original, method, None)
        if is_overridden or method in vars(module):
            return f"it has its own {method}"
    for parameter in module.parameters():
        if reason := modules.unsupported(parameter):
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


def _new_class(module: nn.Module) -> type:
    cls: Any = type(module)
    if not parametrize.is_parametrized(module):
        return _accelerated(cls)
    # PyTorch's class must stay outermost: removing a parametrization goes back to its first base.
    return type(cls.__name__, (_accelerated(cls.__bases__[0]),), dict(vars(cls)))


@cache
def _accelerated(cls: Any) -> type:
    mixin, rank = MIXINS[_pytorch_class(cls)]

    def reduce(module: nn.Module, protocol: int) -> tuple:
        """Pickle cannot look this class up by its name, so tell it how to make the class again."""
        return _blank, (cls,), module.__getstate__()

    members = {"numbaconv_rank": rank, "__reduce_ex__": reduce}
    if _pytorch_class(final := getattr(cls, "cls_to_become", None) or object):
        members["cls_to_become"] = _accelerated(final)  # a lazy module changes class when first run
    return type(cls.__name__, (mixin, cls), members)


def _blank(cls: type) -> nn.Module:
    """Saved models name this function, so it must keep its name and its place."""
    return object.__new__(_accelerated(cls))
