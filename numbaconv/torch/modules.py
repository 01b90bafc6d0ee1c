"""What takes the place of a module's `forward`: it reads the options, and calls an operator."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from numbaconv.functional import repeats
from numbaconv.torch import choice, internals
from numbaconv.torch.convolution import conv, conv_transpose
from numbaconv.torch.operators import Operator, Results, are_plain, needs_gradient, sides
from numbaconv.torch.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from numbaconv.torch.tensors import DTYPES, PLAIN_TYPES, is_light_subclass, unsupported

KNOWN_TYPES = *PLAIN_TYPES, *internals.TRACING_TENSORS


class Route(NamedTuple):
    """How a call goes to an operator."""

    options: tuple  # the operator's arguments after its tensors
    saves_a_copy: bool


class Forward(ABC):
    """It is an attribute of the module, whose class can therefore stay the same."""

    operator: ClassVar[Operator]

    def __init__(self, module: nn.Module, rank: int) -> None:
        # In a cycle, the weights would outlive `del model` until the next full collection.
        self._module, self.rank = weakref.ref(module), rank

    def __reduce__(self) -> tuple:
        return type(self), (self.module, self.rank)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("keep the accelerated module itself, not just its `forward`")
        return module

    @staticmethod
    @abstractmethod
    def options(settings: tuple, tensors: tuple) -> tuple:
        """The module's settings as the operator takes them, but for the memory order."""

    def cast(self, tensors: tuple) -> tuple:
        """As PyTorch does under autocast."""
        return tuple(
            each.to(torch.get_autocast_dtype(each.device.type)) if _is_autocast(each) else each
            for each in tensors
        )

    @staticmethod
    def saves_a_copy(options: tuple) -> bool:
        """Whether PyTorch saves a copy of the input, so that the caller may overwrite it."""
        return False

    def on_kernels(self, tensors: tuple, settings: tuple) -> Results | None:
        """The operator's results, or `None` if the call is left to PyTorch."""
        is_plain = not torch.compiler.is_compiling() and are_plain(tensors)
        if not is_plain or tensors[0].dtype not in DTYPES or torch.is_autocast_enabled("cpu"):
            if not self._can_take(tensors):
                return None
            tensors = self.cast(tensors)
        return self._on_batch(tensors, settings, is_plain)

    def _on_batch(self, tensors: tuple, settings: tuple, is_plain: bool) -> Results | None:
        x = tensors[0]
        if x.dim() != self.rank + 2:
            return self._without_batch(tensors, settings, is_plain)
        if not is_plain and (torch.compiler.is_compiling() or _has_symbolic_sizes(x)):
            options = self.options(settings, tensors)  # a choice would fix the sizes
            return self._follow(Route((*options, None), self.saves_a_copy(options)), tensors)
        is_bare = is_plain and not needs_gradient(tensors)  # nobody needs to see the operator
        call = is_bare, choice.switches(), settings, *tensors
        return repeats.call(self._choose_and_follow, call, {}, self._make_repeat)

    def _without_batch(self, tensors: tuple, settings: tuple, is_plain: bool) -> Results | None:
        x = tensors[0]
        if x.dim() != self.rank + 1:
            raise ValueError(
                f"{type(self.module).__name__} takes {self.rank + 2} axes, or {self.rank + 1} "
                f"with no batch, got shape {tuple(x.shape)}"
            )
        results = self._on_batch((x.unsqueeze(0), *tensors[1:]), settings, is_plain)
        if isinstance(results, tuple):
            return tuple(each if each is None else each.squeeze(0) for each in results)
        return None if results is None else results.squeeze(0)

    @classmethod
    def _choose(cls, settings: tuple, tensors: tuple) -> Route | None:
        options = cls.options(settings, tensors)
        order = choice.order_or_none(cls.operator, (*tensors, *options))
        return None if order is None else Route((*options, order), cls.saves_a_copy(options))

    @classmethod
    def _follow(cls, route: Route | None, tensors: Sequence) -> Results | None:
        if route is None:
            return None
        x, *weights = tensors
        if route.saves_a_copy and torch.is_grad_enabled():
            x = x.clone()
        return cls.operator(x, *weights, *route.options)

    @classmethod
    def _choose_and_follow(
        cls, is_bare: bool, switches: tuple, settings: tuple, *tensors: Tensor | None
    ) -> Results | None:
        return cls._follow(cls._choose(settings, tensors), tensors)

    @classmethod
    def _make_repeat(cls, _: object, args: tuple, __: dict, given: list[Tensor]) -> repeats.Repeat:
        is_bare, _, settings, *tensors = args
        route = cls._choose(settings, tuple(tensors))
        if route is not None and is_bare:
            return cls.operator.record(given, route.options)
        return lambda given: cls._follow(route, cls.operator.with_absent_bias(given))

    def _can_take(self, tensors: tuple) -> bool:
        """If not, the caller is told that PyTorch takes the call."""
        if reason := _obstacle(*tensors):
            name = type(self.module).__name__
            warnings.warn(f"numbaconv cannot take {reason}: {name} runs on PyTorch", stacklevel=2)
        return not reason and not internals.in_jit_trace()  # as for TorchScript and ONNX


class ConvForward(Forward):
    operator = conv.forward

    def __call__(self, input: Tensor) -> Tensor:
        module = self.module
        tensors = input, module.weight, module.bias  # read once, since reading may compute them
        mode = module.padding_mode
        padding = module.padding if mode == "zeros" else internals.padding_for_modes(module)
        y = self.on_kernels(tensors, (module.stride, padding, module.dilation, module.groups, mode))
        return getattr(module, internals.CONV_FORWARD)(*tensors) if y is None else y

    @staticmethod
    def options(settings: tuple, tensors: tuple) -> tuple:
        stride, padding, dilation, groups, mode = settings
        x, weight, _ = tensors
        stride, dilation = _each_axis(x.dim() - 2, stride, dilation)
        if mode != "zeros":
            starts = reversed(range(0, len(padding), 2))
            padding = [side for start in starts for side in padding[start : start + 2]]
        elif padding == "same":
            taps = zip(weight.shape[2:], dilation, strict=True)
            totals = [(size - 1) * spacing for size, spacing in taps]
            padding = [side for total in totals for side in (total // 2, total - total // 2)]
        (padding,) = _each_axis(x.dim() - 2, 0 if padding == "valid" else padding)
        return stride, padding, dilation, groups, mode

    @staticmethod
    def saves_a_copy(options: tuple) -> bool:
        """PyTorch pads a copy for the other modes, and where "same" is uneven."""
        stride, padding, _, _, mode = options
        is_uneven = any(before != after for before, after in sides(padding, len(stride)))
        return mode != "zeros" or is_uneven


class ConvTransposeForward(Forward):
    operator = conv_transpose.forward

    def __call__(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        module, rank = self.module, self.rank
        stride, padding, dilation = _each_axis(rank, module.stride, module.padding, module.dilation)
        extra = internals.output_padding(module, input, output_size, stride, padding, dilation)
        tensors = input, module.weight, module.bias
        settings = stride, padding, *_each_axis(rank, extra), module.groups, dilation
        if (y := self.on_kernels(tensors, (*settings, module.padding_mode))) is not None:
            return y
        return getattr(nn.functional, f"conv_transpose{rank}d")(*tensors, *settings)

    @staticmethod
    def options(settings: tuple, tensors: tuple) -> tuple:
        return settings


class PoolForward(Forward):
    def __call__(self, input: Tensor) -> Results:
        module = self.module
        results = self.on_kernels((input,), self.settings(module))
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
    @staticmethod
    def options(settings: tuple, tensors: tuple) -> tuple:
        size, stride, padding, *others = settings
        return *_each_axis(tensors[0].dim() - 2, size, stride or size, padding), *others


class MaxPoolForward(SlidingPoolForward):
    operator = max_pool.forward

    def settings(self, module: nn.Module) -> tuple:
        window = module.kernel_size, module.stride, module.padding
        (dilation,) = _each_axis(self.rank, module.dilation)
        return *window, dilation, module.ceil_mode, module.return_indices


class AvgPoolForward(SlidingPoolForward):
    operator = avg_pool.forward

    def settings(self, module: nn.Module) -> tuple:
        window = module.kernel_size, module.stride, module.padding
        divisor = module.divisor_override if self.rank > 1 else None
        return *window, module.ceil_mode, module.count_include_pad, divisor


class AdaptivePoolForward(PoolForward):
    @staticmethod
    def options(settings: tuple, tensors: tuple) -> tuple:
        (x,) = tensors
        (sizes,) = _each_axis(x.dim() - 2, settings[0])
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


def _each_axis(rank: int, *options: Any) -> list[tuple]:
    tuples = [tuple(each) if isinstance(each, (tuple, list)) else (each,) for each in options]
    return [each * rank if len(each) == 1 else each for each in tuples]


def _has_symbolic_sizes(x: Tensor) -> bool:
    return type(x) not in PLAIN_TYPES and any(isinstance(size, torch.SymInt) for size in x.shape)


def _obstacle(x: Any, *weights: Any) -> str | None:
    if internals.in_torch_func() or internals.in_forward_mode():
        return "torch.func or forward-mode derivatives"
    # Such subclasses have rules for PyTorch's operators, and none for these.
    for each in weights:
        if each is not None and type(each) not in KNOWN_TYPES:
            return f"a {type(each).__name__} as a weight"
    if isinstance(x, Tensor) and type(x) not in KNOWN_TYPES and not is_light_subclass(x):
        return f"a {type(x).__name__}"
    return unsupported(x)


def _is_autocast(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.is_meta or tensor.dtype == torch.float64:
        return False
    return tensor.is_floating_point() and torch.is_autocast_enabled(tensor.device.type)
