"""The operator that runs a segment: several steps of inference, as one list of launches.

Its first argument is the steps as JSON, so a compiled graph needs nothing else to run, and Inductor
can cache it. Weights are folded and packed on the first call, and again after they have changed.
"""

import json
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import activations
from numbaconv.core.task import Epilogue
from numbaconv.nn.folding import fold, scale_and_shift
from numbaconv.nn.kernels import Kernels
from numbaconv.torch.compiler.watch import Watch
from numbaconv.torch.operators import LIBRARY, OPERATORS, Operator, Options, hashable
from numbaconv.torch.repeats import Fill, Outputs, TensorCall, Tensors, key_of
from numbaconv.torch.tensors import as_array, as_dense

MOST_LAYOUTS = 64  # that one segment remembers


class Step(NamedTuple):
    """`x` and `addend` number the segment's inputs, and after those its steps' results."""

    name: str  # of an operator
    options: tuple
    x: Any
    weights: tuple = ()  # the weight and the bias; then any batch norm's, its mean and its variance
    dtype: str = ""  # that the weights are cast to, as under autocast
    eps: float = 0.0
    addend: Any = None
    activation: str | None = None
    is_output: bool = False

    @property
    def operator(self) -> Operator:
        return OPERATORS[getattr(torch.ops.numbaconv, self.name).default]

    @property
    def named_options(self) -> Options:
        return dict(zip(self.operator.option_names, hashable(self.options), strict=True))


def encode(steps: Sequence[Step]) -> str:
    return json.dumps(steps, separators=(",", ":"))


@lru_cache(maxsize=1024)
def decode(text: str) -> list[Step]:
    return [Step(*each) for each in json.loads(text)]


def allocate(text: str, inputs: Tensors, weights: Sequence[Any]) -> list[Tensor]:
    """Of the weights, only the shapes count."""
    results, steps = [*inputs], decode(text)
    for step in steps:
        filters = [weights[number] for number in step.weights[:1]]
        results.append(step.operator.allocate(results[step.x], *filters, **step.named_options)[0])
    return [y for y, step in zip(results[len(inputs) :], steps, strict=True) if step.is_output]


class FrozenSegment:
    """A segment with its own copy of the weights, and all that has been derived from them."""

    def __init__(self, text: str, weights: Tensors) -> None:
        self.text, self.steps, self.watch = text, decode(text), Watch(weights)
        self.shapes = [torch.empty_like(each, device="meta") for each in weights]
        copies = [each.detach().clone() for each in weights]
        values = [*map(as_array, copies)]
        self.folded = [_fold(step, values) for step in self.steps]
        self.packed: list[dict] = [{} for _ in self.steps]
        self._calls: dict[Hashable, SegmentCall] = {}

    def __call__(self, inputs: Tensors) -> Outputs:
        if (call := self._calls.get(key := key_of(inputs))) is None:
            if len(self._calls) >= MOST_LAYOUTS:
                self._calls.clear()
            call = self._calls[key] = SegmentCall(self.text, self.shapes, self.folded, self.packed)
        return call(inputs)


class SegmentCall(TensorCall):
    def __init__(self, text: str, shapes: Tensors, folded: list[list], packed: list[dict]) -> None:
        self._text, self._shapes, self._folded, self._packed = text, shapes, folded, packed

    def dense(self, inputs: Tensors) -> Tensors:
        return [as_dense(x, channels_last=True) for x in inputs]

    def allocate(self, inputs: Tensors) -> Outputs:
        results = allocate(self._text, [x.to("meta") for x in inputs], self._shapes)
        return [torch.empty_like(y, device="cpu") for y in results]

    def prepare(self, inputs: Sequence[Array]) -> Fill:
        return partial(self._fill, inputs)

    def _fill(self, inputs: Sequence[Array], targets: Sequence[Array]) -> None:
        steps, results, remaining = decode(self._text), [*inputs], iter(targets)
        last_reader = {read: step for step in steps for read in (step.x, step.addend)}
        for step, weights, cache in zip(steps, self._folded, self._packed, strict=True):
            addend = None if step.addend is None else results[step.addend]
            out = [next(remaining)] if step.is_output else []
            results.append(_run_step(step, results[step.x], weights, cache, addend, out))
            for read in step.x, step.addend:
                if read is not None and last_reader[read] is step:
                    results[read] = None


def _run_step(
    step: Step, x: Array, weights: list[Array], cache: dict, addend: Array | None, out: list[Array]
) -> Array:
    (kernel,) = step.operator.plan([arrays.channels_last(x), *weights], step.named_options).steps
    if weights:
        kernel.keep_weights_in(cache)
    activation = getattr(activations, step.activation) if step.activation else None
    then, kernel.out = Epilogue(addend, activation), out
    is_finished = not then or kernel.fuse(then)
    (y,) = kernel.run()
    y = out[0] if out else y
    for part in () if is_finished else (Epilogue(addend), Epilogue(activation=activation)):
        y = Kernels().finish(y, part, in_place=True)
    return y


def _fold(step: Step, values: Sequence[Array]) -> list[Array]:
    """A convolution's weight and any bias, in memory of their own."""
    given: list[Array] = [None if number is None else values[number] for number in step.weights]
    if len(given) > 2:
        weight, bias, *norm = given
        scale, shift = scale_and_shift(norm, step.eps)
        groups, is_transposed = step.named_options["groups"], step.name == "conv_transpose"
        given = [*fold(weight, bias, scale, shift, groups, is_transposed)]
    present = (each for each in given if each is not None)
    return [arrays.copy_of(each.astype(step.dtype, copy=False)) for each in present]


# By the storage of the first weight, since one compiled graph serves every model of its class.
_frozen: WeakKeyDictionary[Any, dict[Hashable, FrozenSegment]] = WeakKeyDictionary()
_only_pools = lru_cache(maxsize=256)(partial(FrozenSegment, weights=()))


def _run(text: str, inputs: Tensors, weights: Tensors) -> Outputs:
    if not weights:
        return _only_pools(text)(inputs)
    first = weights[0]
    known = _frozen.setdefault(first.untyped_storage(), {})
    segment = known.get(key := (text, first.storage_offset(), first.shape))
    if segment is None or segment.watch.sees_change(weights):
        segment = known[key] = FrozenSegment(text, weights)
    return segment(inputs)


LIBRARY.define("segment(str steps, Tensor[] inputs, Tensor[] weights) -> Tensor[]")
LIBRARY.impl("segment", _run, "CPU")
torch.library.register_fake("numbaconv::segment", allocate, lib=LIBRARY)
SEGMENT = torch.ops.numbaconv.segment.default
