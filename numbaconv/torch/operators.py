"""Make a kernel into a PyTorch operator, whose rank follows from its first tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import Function

from numbaconv import functional
from numbaconv.core.arguments import GRADIENTS
from numbaconv.core.arrays import Array
from numbaconv.core.options import per_axis
from numbaconv.core.window import Window
from numbaconv.functional.call import Call
from numbaconv.functional.repeats import Repeat
from numbaconv.torch import internals
from numbaconv.torch.calls import Fill, Outputs, TensorCall, Tensors
from numbaconv.torch.tensors import (
    CPU,
    DTYPES,
    PLAIN_TYPES,
    as_dense,
    prefers_channels_last,
    run_on,
    without_subclass,
)

Context: TypeAlias = Any  # autograd's `ctx`, which takes any attribute
Results: TypeAlias = Any  # of an operator: a tensor, or a tuple of them
Options = dict[str, Any]
DEVICES = "cpu", "cuda"
LIBRARY = torch.library.Library("numbaconv", "FRAGMENT")
OPERATORS: dict[Any, "Operator"] = {}  # by their names, and by what they have registered


class Operator:
    """Registers `torch.ops.numbaconv.<name>`. A call of this object gives the same results, but
    goes round PyTorch's dispatcher where nothing could tell.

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
        OPERATORS[name] = OPERATORS[self.registered] = OPERATORS[self.bare] = self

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

    def with_absent_bias(self, tensors: Tensors) -> list[Tensor | None]:
        return [*tensors, None][: self.tensor_count]

    def plan(self, arrays: Sequence[Array], options: Options) -> Call:
        """The call of a public kernel, such as `conv2d_backward`, not yet run."""
        rank, (stem, suffix, _) = arrays[0].ndim - 2, self.name.partition("_backward")
        kernel = getattr(functional, f"{stem}{rank}d{suffix}")
        return kernel.prepare(*arrays, **for_kernel(options, rank))

    def run(self, *arguments: Any) -> Results:
        """With no autograd. A result that was not asked for is `None`."""
        tensors = [each for each in arguments[: self.tensor_count] if each is not None]
        options = self.name, *arguments[self.tensor_count :]
        return self._results_of(OperatorCall.run(options, tensors))

    def record(self, tensors: Tensors, options: tuple) -> Repeat:
        """`run`, for any tensors that have the layouts of these."""
        replay = run_on(CPU, OperatorCall((self.name, *options), tensors).record)

        def repeat(tensors: Tensors) -> Results:
            outputs = run_on(CPU, replay, tensors)
            return outputs if outputs is NotImplemented else self._results_of(outputs)

        return repeat

    def _results_of(self, outputs: Outputs) -> Results:
        return outputs[0] if self.has_one_result else tuple(outputs)

    def kernel(self, *arguments: Any) -> Results:
        if internals.in_forward_mode():
            raise NotImplementedError(f"{self.name} has no forward-mode derivative")
        tensors = map(without_subclass, arguments[: self.tensor_count])
        results = self.run(*tensors, *arguments[self.tensor_count :])
        return results if self.has_one_result else self._all_present(results, arguments[0])

    def _fake_kernel(self, *arguments: Any) -> Results:
        tensors, options = self.split(arguments)
        outputs = self.allocate(*tensors, **options)
        return outputs[0] if self.has_one_result else self._all_present(outputs, arguments[0])

    def _all_present(self, outputs: Outputs, like: Tensor) -> tuple[Tensor, ...]:
        """A registered operator has a fixed number of results, so those not asked for are empty."""
        dtype = torch.int64 if "return_indices" in self.option_names else like.dtype
        empty = partial(torch.empty, 0, dtype=dtype, device=like.device)
        return tuple(empty() if each is None else each for each in outputs)


class OperatorCall(TensorCall):
    def __init__(self, options: tuple, inputs: Tensors) -> None:
        """`options` are an operator's name, and then its arguments after the tensors."""
        super().__init__(options, inputs)
        name, *others = options
        _check(name, inputs)
        self._operator = operator = OPERATORS[name]
        _, self._options = operator.split([*operator.with_absent_bias(inputs), *others])

    def dense(self) -> Tensors:
        order, count = self._options["channels_last"], self._operator.images
        images, weights = self.inputs[:count], self.inputs[count:]
        return [*(as_dense(x, order) for x in images), *map(as_dense, weights)]

    def prepare(self, dense: Sequence[Array]) -> Fill:
        return partial(fill_results, self._operator.plan(dense, self._options))

    def allocate(self) -> Outputs:
        return self._operator.allocate(*self.inputs, **self._options)


def fill_results(call: Call, targets: Sequence[Array]) -> None:
    """Run `call` into these arrays. Its steps come in the order of the results."""
    remaining = iter(targets)
    for step in call.steps:
        step.out = [next(remaining) for _ in step.task.results]
    returned = call.run()
    # A bias gradient that comes free with the weight's has no step of its own.
    for target in remaining:
        target[...] = returned.bias


def for_kernel(options: Options, rank: int) -> Options:
    """An operator's options as the public kernel takes them."""
    options = dict(options)
    del options["channels_last"]  # a kernel's result has the order of its input
    if "padding" in options:
        options["padding"] = sides(options["padding"], rank)
    if "needs" in options:
        options["needs"] = [*compress(GRADIENTS, options["needs"])]
    return options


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


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors on the CPU, and no mode or tracer is watching."""
    for each in tensors:
        if each is None:
            continue
        is_ordinary = type(each) in PLAIN_TYPES and internals.has_storage(each)
        if not is_ordinary or not each.is_cpu or each.is_nested:
            return False
    return not internals.is_watched()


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
