"""What takes the place of a module's `forward`: it reads the options, and calls an operator."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from numbaconv.torch import choice
from numbaconv.torch.convolution import conv, conv_transpose
from numbaconv.torch.operators import (
    MOST_REMEMBERED,
    PLAIN_TYPES,
    Operator,
    OperatorCall,
    Results,
    are_plain,
    hashable,
    in_forward_mode,
    needs_gradient,
    sides,
)
from numbaconv.torch.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from numbaconv.torch.repeats import key_of
from numbaconv.torch.tensors import unsupported

KNOWN_TYPES = *PLAIN_TYPES, FakeTensor, FunctionalTensor


class Route(NamedTuple):
    """What becomes of the calls that have some layouts and settings."""

    call: OperatorCall | None  # for plain tensors that need no gradient
    options: tuple  # the operator's arguments after its tensors
    saves_a_copy: bool


TO_PYTORCH = Route(None, (), False)
_routes: dict[Hashable, Route] = {}


class Forward(ABC):
    """It is an attribute of the module, whose class can therefore stay the same."""

    operator: ClassVar[Operator]

    def __init__(self, module: nn.Module, rank: int) -> None:
        # In a cycle, the weights would outlive `del model` until the next full collection.
        self._module, self.rank = weakref.ref(module), rank
        self._left_to_pytorch: tuple = ()  # the layout of the last such input

    def __reduce__(self) -> tuple:
        return type(self), (self.module, self.rank)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("keep the accelerated module itself, not just its `forward`")
        return module

    @abstractmethod
    def options(self, settings: tuple, *tensors: Any) -> tuple:
        """The module's settings as the operator takes them, but for the memory order."""

    def was_left_to_pytorch(self, x: Tensor) -> bool:
        """Such calls may take five microseconds, which a lookup of their route would double."""
        if torch.compiler.is_compiling() or not self._left_to_pytorch or type(x) is not Tensor:
            return False
        return not x.is_nested and _layout(x) == self._left_to_pytorch

    def cast(self, tensors: tuple) -> tuple:
        """As PyTorch does under autocast."""
        return tuple(
            each.to(torch.get_autocast_dtype(each.device.type)) if _is_autocast(each) else each
            for each in tensors
        )

    def saves_a_copy(self, options: tuple) -> bool:
        """Whether PyTorch saves a copy of the input, so that the caller may overwrite it."""
        return False

    def on_kernels(self, tensors: tuple, settings: tuple) -> Results | None:
        """The operator's results, or `None` if the call is left to PyTorch."""
        is_plain = not torch.compiler.is_compiling() and are_plain(tensors)
        if is_plain and not torch._C._is_any_autocast_enabled():
            route = _routes.get(self._key(tensors, settings))  # only checked calls are there
            if route is TO_PYTORCH:
                self._left_to_pytorch = _layout(tensors[0])
                return None
            if route is not None:
                if route.call is None or needs_gradient(tensors):
                    return self._follow(route, tensors)
                return route.call.results(tensors)
        return self._on_batch(self.cast(tensors), settings) if self._can_take(tensors) else None

    def _on_batch(self, tensors: tuple, settings: tuple) -> Results | None:
        x = tensors[0]
        if x.dim() == self.rank + 2:
            return self._follow(self._route(tensors, settings), tensors)
        if x.dim() != self.rank + 1:
            raise ValueError(
                f"{type(self.module).__name__} takes {self.rank + 2} axes, or {self.rank + 1} "
                f"with no batch, got shape {tuple(x.shape)}"
            )
        results = self._on_batch((x.unsqueeze(0), *tensors[1:]), settings)
        if isinstance(results, tuple):
            return tuple(each if each is None else each.squeeze(0) for each in results)
        return None if results is None else results.squeeze(0)

    def _route(self, tensors: tuple, settings: tuple) -> Route:
        if torch.compiler.is_compiling() or tensors[0]._has_symbolic_sizes_strides:
            options = self.options(settings, *tensors)  # a choice would fix the sizes
            return Route(None, (*options, None), self.saves_a_copy(options))
        key = self._key(tensors, settings)
        if (route := _routes.get(key)) is None:
            if len(_routes) >= MOST_REMEMBERED:
                _routes.clear()
            options, route = self.options(settings, *tensors), TO_PYTORCH
            if (order := choice.order_or_none(self.operator, (*tensors, *options))) is not None:
                call = OperatorCall(self.operator, (*options, order))
                route = Route(call, (*options, order), self.saves_a_copy(options))
            _routes[key] = route
        return route

    def _follow(self, route: Route, tensors: tuple) -> Results | None:
        if not route.options:
            return None
        x, *weights = tensors
        if route.saves_a_copy and torch.is_grad_enabled():
            x = x.clone()
        return self.operator(x, *weights, *route.options)

    def _key(self, tensors: tuple, settings: tuple) -> Hashable:
        return type(self), hashable(settings), tensors[0].requires_grad, key_of(tensors)

    def _can_take(self, tensors: tuple) -> bool:
        """If not, the caller is told that PyTorch takes the call."""
        if reason := _obstacle(*tensors):
            name = type(self.module).__name__
            warnings.warn(f"numbaconv cannot take {reason}: {name} runs on PyTorch", stacklevel=2)
        return not reason and not torch._C._get_tracing_state()  # as for TorchScript and ONNX

    def _each_axis(self, *options: Any) -> list[tuple]:
        tuples = [tuple(each) if isinstance(each, (tuple, list)) else (each,) for each in options]
        return [each * self.rank if len(each) == 1 else each for each in tuples]


class ConvForward(Forward):
    operator = conv.forward

    def __call__(self, input: Tensor) -> Tensor:
        module = self.module
        if self.was_left_to_pytorch(input):
            return type(module).forward(module, input)
        tensors = input, module.weight, module.bias  # read once, since reading may compute them
        mode = module.padding_mode
        # For the other modes PyTorch reads this list, which has the last axis first.
        padding = module.padding if mode == "zeros" else module._reversed_padding_repeated_twice
        y = self.on_kernels(tensors, (module.stride, padding, module.dilation, module.groups, mode))
        return module._conv_forward(*tensors) if y is None else y

    def options(self, settings: tuple, *tensors: Any) -> tuple:
        stride, padding, dilation, groups, mode = settings
        if mode != "zeros":
            starts = reversed(range(0, len(padding), 2))
            padding = [side for start in starts for side in padding[start : start + 2]]
        elif padding == "same":
            taps = zip(tensors[1].shape[2:], self._each_axis(dilation)[0], strict=True)
            totals = [(size - 1) * spacing for size, spacing in taps]
            padding = [side for total in totals for side in (total // 2, total - total // 2)]
        return (
            *self._each_axis(stride, 0 if padding == "valid" else padding, dilation),
            groups,
            mode,
        )

    def saves_a_copy(self, options: tuple) -> bool:
        """PyTorch pads a copy for the other modes, and where "same" is uneven."""
        _, padding, _, _, mode = options
        return mode != "zeros" or any(
            before != after for before, after in sides(padding, self.rank)
        )


class ConvTransposeForward(Forward):
    operator = conv_transpose.forward

    def __call__(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        module = self.module
        stride, padding, dilation = self._each_axis(module.stride, module.padding, module.dilation)
        extra = module._output_padding(
            input, output_size, stride, padding, module.kernel_size, self.rank, dilation
        )
        tensors = input, module.weight, module.bias
        settings = stride, padding, *self._each_axis(extra), module.groups, dilation
        if (y := self.on_kernels(tensors, (*settings, module.padding_mode))) is not None:
            return y
        return getattr(nn.functional, f"conv_transpose{self.rank}d")(*tensors, *settings)

    def options(self, settings: tuple, *_: Any) -> tuple:
        return settings


class PoolForward(Forward):
    def __call__(self, input: Tensor) -> Results:
        module = self.module
        is_left = self.was_left_to_pytorch(input)
        results = None if is_left else self.on_kernels((input,), self.settings(module))
        if results is None:
            return type(module).forward(module, input)
        return results[0] if isinstance(results, tuple) and not module.return_indices else results

    def cast(self, tensors: tuple) -> tuple:
        """Of all the pools, PyTorch autocasts only the CPU's 3-D ones, and those to float32."""
        (x,) = tensors
        return (x.float(),) if self.rank == 3 and x.is_cpu and _is_autocast(x) else tensors

    @abstractmethod
    def settings(self, module: nn.Module) -> tuple: ...


class SlidingPoolForward(PoolForward):
    def options(self, settings: tuple, *_: Any) -> tuple:
        size, stride, padding, *others = settings
        return *self._each_axis(size, stride or size, padding), *others


class MaxPoolForward(SlidingPoolForward):
    operator = max_pool.forward

    def settings(self, module: nn.Module) -> tuple:
        window = module.kernel_size, module.stride, module.padding
        return *window, *self._each_axis(module.dilation), module.ceil_mode, module.return_indices


class AvgPoolForward(SlidingPoolForward):
    operator = avg_pool.forward

    def settings(self, module: nn.Module) -> tuple:
        window = module.kernel_size, module.stride, module.padding
        divisor = module.divisor_override if self.rank > 1 else None
        return *window, module.ceil_mode, module.count_include_pad, divisor


class AdaptivePoolForward(PoolForward):
    def options(self, settings: tuple, x: Tensor, *_: Any) -> tuple:
        (sizes,) = self._each_axis(settings[0])
        axes = enumerate(sizes, -len(sizes))
        return tuple(x.shape[axis] if size is None else size for axis, size in axes), *settings[1:]


class AdaptiveMaxPoolForward(AdaptivePoolForward):
    operator = adaptive_max_pool.forward

    def settings(self, module: nn.Module) -> tuple:
        return module.output_size, module.return_indices


class AdaptiveAvgPoolForward(AdaptivePoolForward):
    operator = adaptive_avg_pool.forward

    def settings(self, module: nn.Module) -> tuple:
        return (module.output_size,)


def _layout(x: Tensor) -> tuple:
    return x.layout is torch.strided and x.stride(), x.shape, x.dtype, x.is_cpu, x.requires_grad


def _obstacle(x: Any, *weights: Any) -> str | None:
    if torch._C._are_functorch_transforms_active() or in_forward_mode():
        return "torch.func or forward-mode derivatives"
    # Such subclasses have rules for PyTorch's operators, and none for these.
    for each in weights:
        if each is not None and type(each) not in KNOWN_TYPES:
            return f"a {type(each).__name__} as a weight"
    is_subclass = isinstance(x, Tensor) and type(x) not in KNOWN_TYPES
    if is_subclass and type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"a {type(x).__name__}"
    return unsupported(x)


def _is_autocast(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.is_meta or tensor.dtype == torch.float64:
        return False
    return tensor.is_floating_point() and torch.is_autocast_enabled(tensor.device.type)
