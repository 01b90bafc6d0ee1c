"""The operator that runs a segment: an inference graph, as one list of launches.

Its first argument is the graph as text, so a compiled model needs nothing else to run, and Inductor
can cache it. Weights are inputs like any other, and are read and packed on every call.
"""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from numbaconv.core.arrays import Array
from numbaconv.graph import Executor, Graph, Node, optimise
from numbaconv.torch.calls import Fill, Outputs, TensorCall, Tensors
from numbaconv.torch.operators import LIBRARY, OPERATORS
from numbaconv.torch.tensors import CPU, DTYPES, as_dense, empty_in_order

WEIGHT_ROLES = {"weight", "bias", "mean", "variance", "scale", "shift"}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def encode(graph: Graph) -> str:
    return json.dumps([graph.inputs, graph.nodes, graph.outputs], separators=(",", ":"))


def decode(text: str) -> Graph:
    inputs, nodes, outputs = json.loads(text)
    return Graph(inputs, [Node(*each) for each in nodes], outputs)


def are_images(graph: Graph, inputs: Tensors) -> list[bool]:
    """For each input, whether it should come channels-last."""
    roles = (pair for node in graph.nodes for pair in node.inputs.items())
    images = {name for role, name in roles if role not in WEIGHT_ROLES}
    return [name in images and x.dim() > 2 for name, x in zip(graph.inputs, inputs, strict=True)]


def allocate(graph: Graph, inputs: Tensors) -> list[Tensor]:
    """The outputs of a graph that has had no pass. PyTorch's sizes may be symbols."""
    tensors = dict(zip(graph.inputs, inputs, strict=True))
    for name, array in graph.constants.items():  # only its shape and its dtype are read
        tensors[name] = inputs[0].new_empty(array.shape, dtype=TORCH_DTYPES[array.dtype])
    for node in graph.nodes:
        tensors[node.name] = _result_of(node, [tensors[name] for name in node.inputs.values()])
    outputs = (tensors[name] for name in graph.outputs)
    return [empty_in_order(y, y.shape, channels_last=True) for y in outputs]


def _result_of(node: Node, inputs: Tensors) -> Any:
    if node.operator in OPERATORS:
        padding = [*chain(*node.options.get("padding", ()))]
        options = {**node.options, "padding": padding, "channels_last": True}
        return OPERATORS[node.operator].allocate(*inputs, **options)[0]
    if node.operator == "concat":
        shape, axis = [*inputs[0].shape], node.options["axis"]
        shape[axis] = sum(part.shape[axis] for part in inputs)
        return inputs[0].new_empty(shape)
    if node.operator == "flatten":
        return inputs[0].new_empty(inputs[0].shape).flatten(1)
    if node.operator == "linear":
        return inputs[0].new_empty((inputs[0].shape[0], inputs[1].shape[0]))
    if "y" in node.inputs:
        return torch.broadcast_tensors(*inputs)[0]
    return inputs[0]


class SegmentCall(TensorCall):
    def __init__(self, options: Any, inputs: Tensors) -> None:
        super().__init__(options, inputs)
        self.graph, self.executor = self.find_segment(options)

    @staticmethod
    def find_segment(text: Any) -> tuple[Graph, Executor]:
        """The graph as it was translated, and what runs it."""
        graph = decode(text)
        return graph, Executor(optimise(graph))

    def dense(self) -> Tensors:
        pairs = zip(self.inputs, are_images(self.graph, self.inputs), strict=True)
        return [as_dense(x, True) if is_image else as_dense(x) for x, is_image in pairs]

    def allocate(self) -> Outputs:
        outputs = allocate(self.graph, [x.to("meta") for x in self.inputs])
        return [
            torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device=CPU) for y in outputs
        ]

    def prepare(self, dense: Sequence[Array]) -> Fill:
        return partial(self._fill, dense)

    def _fill(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        self.executor.run(inputs, outputs)


def _fake_segment(text: str, inputs: Tensors) -> list[Tensor]:
    return allocate(decode(text), inputs)


LIBRARY.define("segment(str segment, Tensor[] inputs) -> Tensor[]")
LIBRARY.impl("segment", SegmentCall.run, "CPU")
torch.library.register_fake("numbaconv::segment", _fake_segment, lib=LIBRARY)
SEGMENT = torch.ops.numbaconv.segment.default
