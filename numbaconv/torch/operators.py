"""Make a kernel into a PyTorch operator, whose rank follows from its first tensor."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.autograd import Function, forward_ad

from numbaconv import functional
from numbaconv.core.arguments import GRADIENTS
from numbaconv.core.arrays import Array
from numbaconv.core.options import per_axis
from numbaconv.core.window import Window
from numbaconv.functional.call import Call
from numbaconv.torch.repeats import Fill, Outputs, TensorCall, Tensors, key_of
from numbaconv.torch.tensors import DTYPES, as_dense, prefers_channels_last

Context: TypeAlias = Any  # autograd's `ctx`, which takes any attribute
Results: TypeAlias = Any  # of an operator: a tensor, or a tuple of them
Options = dict[str, Any]
PLAIN_TYPES = Tensor, torch.nn.Parameter
DEVICES = "cpu", "cuda"
LIBRARY = torch.library.Library("numbaconv", "FRAGMENT")
MOST_REMEMBERED = 2048
OPERATORS: dict[Any, "Operator"] = {}  # by what they have registered


class Operator:
    """Registers `torch.ops.numbaconv.<name>`. A call of this object gives the same results, but
    goes round PyTorch's dispatcher where nothing could tell. Its options must be hashable.

    `allocate(*tensors, **options)` makes the empty results. It is also the fake kernel, so
    `torch.compile` cannot be told other strides than the real ones.
    """

    def __init__(
        self,
        name: str,
        tensors: str,
        options: str,
        results: int,
        allocate: Callable[..., Outputs],
        setup_context: Callable[[Context, tuple, Results], None],
        differentiate: Callable[..., tuple],
    ) -> None:
        self.name, self.allocate, self.has_one_result = name, allocate, results == 1
        self.tensor_count = tensors.count("Tensor")
        self.images = 2 if name.endswith("_backward") else 1  # `x`, and `dy` before it
        self.option_names = [*(each.split()[-1] for each in options.split(",")), "channels_last"]
        returns = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
        schema = f"({tensors}, {options}, bool? channels_last=None) -> {returns}"
        definition = torch.library.custom_op(
            f"numbaconv::{name}", self.kernel, mutates_args=(), device_types=DEVICES, schema=schema
        )
        definition.register_fake(self._fake_kernel)
        definition.register_autograd(differentiate, setup_context=setup_context)
        self.registered = getattr(torch.ops.numbaconv, name).default
        # For a graph that has its gradients already. It costs half as much to call.
        LIBRARY.define(f"bare_{name}{schema}")
        for device in DEVICES:
            LIBRARY.impl(f"bare_{name}", self.kernel, device.upper())
        torch.library.register_fake(f"numbaconv::bare_{name}", self._fake_kernel, lib=LIBRARY)
        self.bare = getattr(torch.ops.numbaconv, f"bare_{name}").default
        OPERATORS[self.registered] = OPERATORS[self.bare] = self

        def forward(ctx: Context, *arguments: Any) -> Results:
            results = self.run(*arguments)
            setup_context(ctx, arguments, results)
            return results

        passes = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function = type(f"numbaconv_{name}", (Function,), passes)
        # `Function.apply` itself only adds microseconds of checks for `torch.func`.
        self._run_with_autograd = super(Function, function).apply  # type: ignore[misc]

    def __call__(self, *arguments: Any) -> Results:
        tensors = arguments[: self.tensor_count]
        if torch.compiler.is_compiling() or not are_plain(tensors):
            return self.registered(*arguments)
        if needs_gradient(tensors):
            return self._run_with_autograd(*arguments)
        return self.run(*arguments)

    def split(self, arguments: Sequence[Any]) -> tuple[list[Tensor], Options]:
        """The tensors that are given, and the options by name, with the memory order settled."""
        tensors = [each for each in arguments[: self.tensor_count] if each is not None]
        options = dict(zip(self.option_names, arguments[self.tensor_count :], strict=False))
        if options.get("channels_last") is None:
            options["channels_last"] = prefers_channels_last(*tensors[self.images - 1 :][:2])
        return tensors, options

    def plan(self, arrays: Sequence[Array], options: Options) -> Call:
        """The call of a public kernel, such as `conv2d_backward`, not yet run."""
        rank, options = arrays[0].ndim - 2, dict(options)
        del options["channels_last"]  # a kernel's result has the order of its input
        if "padding" in options:
            options["padding"] = sides(options["padding"], rank)
        if "needs" in options:
            options["needs"] = [*compress(GRADIENTS, options["needs"])]
        stem, suffix, _ = self.name.partition("_backward")
        return getattr(functional, f"{stem}{rank}d{suffix}").prepare(*arrays, **options)

    def run(self, *arguments: Any) -> Results:
        """With no autograd. A result that was not asked for is `None`."""
        tensors, options = arguments[: self.tensor_count], arguments[self.tensor_count :]
        return _remembered_call(self, options, key_of(tensors)).results(tensors)

    def kernel(self, *arguments: Any) -> Results:
        if in_forward_mode():
            raise NotImplementedError(f"{self.name} has no forward-mode derivative")
        results = self.run(*hashable(arguments))
        return results if self.has_one_result else self._all_present(results, arguments[0])

    def _fake_kernel(self, *arguments: Any) -> Results:
        tensors, options = self.split(arguments)
        outputs = self.allocate(*tensors, **options)
        return outputs[0] if self.has_one_result else self._all_present(outputs, arguments[0])

    def _all_present(self, outputs: Outputs, like: Tensor) -> tuple[Tensor, ...]:
        """A registered operator has a fixed number of results, so those not asked for are empty."""
        dtype = torch.int64 if "return_indices" in self.option_names else like.dtype
        return tuple(like.new_empty(0, dtype=dtype) if each is None else each for each in outputs)


class OperatorCall(TensorCall):
    def __init__(self, operator: Operator, options: tuple) -> None:
        self._operator, self._given_options = operator, options
        self._options: Options = {}

    def results(self, tensors: Sequence[Tensor | None]) -> Results:
        outputs = self(tensors if tensors[-1] is not None else tensors[:-1])  # only a bias may lack
        return outputs[0] if self._operator.has_one_result else tuple(outputs)

    def dense(self, inputs: Tensors) -> Tensors:
        operator = self._operator
        _check(operator.name, inputs)
        if not self._options:
            tensors = [*inputs, None][: operator.tensor_count]
            self._options = operator.split([*tensors, *self._given_options])[1]
        order, images = self._options["channels_last"], operator.images
        return [*(as_dense(x, order) for x in inputs[:images]), *map(as_dense, inputs[images:])]

    def prepare(self, inputs: Sequence[Array]) -> Fill:
        return partial(fill_results, self._operator.plan(inputs, self._options))

    def allocate(self, inputs: Tensors) -> Outputs:
        return self._operator.allocate(*inputs, **self._options)


@lru_cache(MOST_REMEMBERED)
def _remembered_call(operator: Operator, options: tuple, _: Hashable) -> OperatorCall:
    return OperatorCall(operator, options)


def fill_results(call: Call, targets: Sequence[Array]) -> None:
    """Run `call` into these arrays. Its steps come in the order of the results."""
    remaining = iter(targets)
    for step in call.steps:
        step.out = [next(remaining) for _ in step.task.results]
    returned = call.run()
    # A bias gradient that comes free with the weight's has no step of its own.
    for target in remaining:
        target[...] = returned.bias


def hashable(options: Sequence[Any]) -> tuple:
    return tuple([tuple(each) if isinstance(each, list) else each for each in options])


def sides(padding: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """A schema has no nested lists, so uneven padding comes as before, after, before, ..."""
    if len(padding) == 2 * rank:
        return [*zip(padding[::2], padding[1::2], strict=True)]
    return [(each, each) for each in per_axis("padding", padding, rank)]


def windows(rank: int, kernel_size: Sequence[int], options: Options) -> list[Window]:
    """The window of each spatial axis. Its arithmetic also works on symbolic lengths."""
    axes = zip(
        per_axis("kernel_size", kernel_size, rank),
        per_axis("stride", options["stride"], rank),
        per_axis("dilation", options.get("dilation", 1), rank),
        sides(options["padding"], rank),
        strict=True,
    )
    ceil_mode = options.get("ceil_mode", False)
    return [
        Window(size, stride, dilation, before, after, ceil_mode=ceil_mode)
        for size, stride, dilation, (before, after) in axes
    ]


def in_forward_mode() -> bool:
    """PyTorch has no such rule for custom operators, and would take their tangents for zero."""
    return forward_ad._current_level >= 0


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors on the CPU, and no mode or tracer is watching."""
    for each in tensors:
        if each is not None and not (
            type(each) in PLAIN_TYPES and each.is_cpu and _has_storage(each) and not each.is_nested
        ):
            return False
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or in_forward_mode()
    )


def _check(name: str, tensors: Tensors) -> None:
    first = tensors[0]
    if first.dim() not in (3, 4, 5):
        raise ValueError(
            f"{name} takes (batch, channels) and 1 to 3 spatial axes, got {tuple(first.shape)}"
        )
    if first.dtype not in DTYPES or any(each.dtype != first.dtype for each in tensors):
        given = ", ".join(str(each.dtype) for each in tensors)
        raise TypeError(f"{name} takes floats of one dtype, of 16 to 64 bits, got {given}")
    if any(each.device != first.device for each in tensors):
        given = ", ".join(str(each.device) for each in tensors)
        raise ValueError(f"{name} takes tensors on one device, got {given}")
