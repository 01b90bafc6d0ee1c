"""The operator that runs a segment: several steps of inference, as one list of launches.

Its first argument is the segment as JSON, so a compiled graph needs nothing else to run, and
Inductor can cache it. Weights are inputs like any other, and are read and packed on every call.
"""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import activations, batch_norm
from numbaconv.core.task import Epilogue
from numbaconv.nn.kernels import Kernels
from numbaconv.torch.calls import Fill, Outputs, TensorCall, Tensors
from numbaconv.torch.operators import LIBRARY, OPERATORS, Operator, Options
from numbaconv.torch.tensors import CPU, as_dense


class Step(NamedTuple):
    """Its tensors are nodes while a graph is being matched, and after that those nodes' names."""

    name: str  # of an operator
    options: Sequence
    x: Any
    weights: Sequence = ()  # a convolution's weight, and any bias
    norm: Sequence = ()  # a scale and a shift for each channel
    addend: Any = None
    activation: str | None = None
    result: Any = None

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.name]

    @property
    def named_options(self) -> Options:
        return dict(zip(self.operator.option_names, self.options, strict=True))

    @property
    def images(self) -> list:
        return [self.x] if self.addend is None else [self.x, self.addend]

    @property
    def operands(self) -> list:
        return [*self.images, *self.weights, *self.norm]


class Segment(NamedTuple):
    inputs: Sequence[str]
    steps: Sequence[Step]
    outputs: Sequence[str]
    constants: Mapping[str, Array] = {}  # only a frozen segment has these
    packed: Mapping[str, dict] = {}  # likewise: a cache for each step's weights, by its result

    def encode(self) -> str:
        return json.dumps([self.inputs, self.steps, self.outputs], separators=(",", ":"))

    @classmethod
    def decode(cls, text: str) -> "Segment":
        inputs, steps, outputs = json.loads(text)
        return cls(inputs, [Step(*each) for each in steps], outputs)

    @property
    def are_images(self) -> list[bool]:
        """For each input, whether it should come channels-last."""
        images = {name for step in self.steps for name in step.images}
        return [name in images for name in self.inputs]

    def allocate(self, inputs: Tensors) -> list[Tensor]:
        tensors = self._by_name(inputs)
        for step in self.steps:
            given = [tensors[name] for name in (step.x, *step.weights)]
            tensors[step.result] = step.operator.allocate(*given, **step.named_options)[0]
        return [tensors[name] for name in self.outputs]

    def fill(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        values, targets = self._by_name(inputs), dict(zip(self.outputs, outputs, strict=True))
        last_reader = {name: step for step in self.steps for name in step.operands}
        for step in self.steps:
            out, cache = targets.get(step.result), self.packed.get(step.result)
            values[step.result] = _run_step(step, values, out, cache)
            for name in set(step.operands):
                if last_reader[name] is step:
                    del values[name]

    def _by_name(self, inputs: Sequence) -> dict[str, Any]:
        return {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}


def _run_step(step: Step, values: dict[str, Array], out: Array, cache: dict | None) -> Array:
    operands = [arrays.channels_last(values[step.x]), *map(values.get, step.weights)]
    (kernel,) = step.operator.plan(operands, step.named_options).steps
    kernel.out = [] if out is None else [out]
    if cache is not None:
        kernel.keep_weights_in(cache)
    norm: Any = tuple(map(values.get, step.norm)) or None
    addend = None if step.addend is None else values[step.addend]
    activation = getattr(activations, step.activation) if step.activation else None
    epilogue = Epilogue(addend, activation, norm=norm)
    is_fused = kernel.fuse(epilogue)
    (y,) = kernel.run()
    y = y if out is None else out
    if is_fused:
        return y
    if norm:
        Kernels().apply(batch_norm.scale_and_shift, [y], norm, out=[y])
    for part in Epilogue(addend), Epilogue(activation=activation):
        Kernels().finish(y, part, in_place=True)
    return y


class SegmentCall(TensorCall):
    def __init__(self, options: Any, inputs: Tensors) -> None:
        super().__init__(options, inputs)
        self.segment = self.find_segment(options)

    @staticmethod
    def find_segment(text: Any) -> Segment:
        return Segment.decode(text)

    def dense(self) -> Tensors:
        pairs = zip(self.inputs, self.segment.are_images, strict=True)
        return [as_dense(x, True) if is_image else as_dense(x) for x, is_image in pairs]

    def allocate(self) -> Outputs:
        outputs = self.segment.allocate([x.to("meta") for x in self.inputs])
        return [
            torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device=CPU) for y in outputs
        ]

    def prepare(self, dense: Sequence[Array]) -> Fill:
        return partial(self.segment.fill, dense)


def _fake_segment(text: str, inputs: Tensors) -> list[Tensor]:
    return Segment.decode(text).allocate(inputs)


LIBRARY.define("segment(str segment, Tensor[] inputs) -> Tensor[]")
LIBRARY.impl("segment", SegmentCall.run, "CPU")
torch.library.register_fake("numbaconv::segment", _fake_segment, lib=LIBRARY)
SEGMENT = torch.ops.numbaconv.segment.default
