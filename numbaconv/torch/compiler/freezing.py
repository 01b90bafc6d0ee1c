"""With Inductor's freezing, weights are constants, which a segment folds and packs only once.

bind_weights      before tracing: the model's weights are no longer inputs
freeze_segments   after Inductor has folded its constants: each segment takes its own
"""

from collections.abc import Callable, Sequence
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.functional import repeats
from numbaconv.nn.folding import fold
from numbaconv.torch import internals
from numbaconv.torch.calls import Outputs, Tensors
from numbaconv.torch.compiler.replacement import add_call
from numbaconv.torch.compiler.segments import SEGMENT, Segment, SegmentCall, Step
from numbaconv.torch.operators import LIBRARY
from numbaconv.torch.tensors import as_array, as_dense


class Frozen:
    """A segment that has its weights, and so its own recordings. The compiled function owns it."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self.histories = segment, repeats.new_histories()
        self.number = next(_numbers)
        _by_number[self.number] = self


_numbers = count()
# A graph can hold only a number.
_by_number: WeakValueDictionary[int, Frozen] = WeakValueDictionary()


def compile_frozen(
    module: GraphModule, inputs: Sequence, compile_: Callable[..., Callable], settings: dict
) -> Callable[..., Any]:
    """`compile_(module, inputs, settings)` is Inductor."""
    owned: list[Frozen] = []
    last_pass = {"post_grad_custom_pre_pass": lambda graph: owned.extend(freeze_segments(graph))}
    compiled = compile_(module, bind_weights(module, inputs), settings | last_pass)

    def run(*given: Any, owned: list[Frozen] = owned) -> Any:  # this keeps them alive
        return compiled(*given)

    return run


def bind_weights(module: GraphModule, inputs: Sequence) -> list:
    """Dynamo does this for the global switch, but not for `options`. Return the other inputs."""
    graph, others = module.graph, []
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        if not internals.is_weight(node):
            others.append(value)
            continue
        internals.bind_weight(module, node, value)
        with graph.inserting_before(first_call):
            node.replace_all_uses_with(graph.get_attr(node.name), propagate_meta=True)
        graph.erase_node(node)  # Dynamo then no longer passes it
    module.recompile()
    return others


def freeze_segments(graph: Graph) -> list[Frozen]:
    made = []
    for node in graph.find_nodes(op="call_function", target=SEGMENT):
        segment = Segment.decode(node.args[0])
        inputs = dict(zip(segment.inputs, node.args[1], strict=True))
        constants = {
            name: attrgetter(each.target)(graph.owning_module)
            for name, each in inputs.items()
            if each.op == "get_attr"
        }
        with internals.without_modes():
            made.append(frozen := Frozen(_with_constants(segment, constants)))
        with internals.fake_mode_of(graph):
            remaining = [inputs[name] for name in frozen.segment.inputs]
            node.replace_all_uses_with(add_call(node, FROZEN_SEGMENT, frozen.number, remaining))
        graph.erase_node(node)
    graph.eliminate_dead_code()
    return made


def _with_constants(segment: Segment, known: dict[str, Tensor]) -> Segment:
    steps: list[Step] = []
    constants: dict[str, Array] = {}
    packed: dict[str, dict] = {}
    for step in segment.steps:
        if step.weights and known.keys() >= {*step.weights, *step.norm}:
            weights = _folded(step, known)
            names = [f"{step.result}.{kind}" for kind in ("weight", "bias")][: len(weights)]
            constants.update(zip(names, weights, strict=True))
            packed[step.result] = {}
            step = step._replace(weights=names, norm=())
        steps.append(step)
    needed = {name for step in steps for name in step.operands}
    inputs = [name for name in segment.inputs if name in needed]
    return Segment(inputs, steps, segment.outputs, constants, packed)


def _folded(step: Step, known: dict[str, Tensor]) -> list[Array]:
    """The weight and any bias, with the norm in them, in memory of their own."""
    weights = [_copy_of(known[name]) for name in step.weights]
    if not step.norm:
        return weights
    weight, bias = weights[0], weights[1] if len(weights) > 1 else None
    scale, shift = (_copy_of(known[name]) for name in step.norm)
    groups, is_transposed = step.named_options["groups"], step.name == "conv_transpose"
    return [*map(arrays.copy_of, fold(weight, bias, scale, shift, groups, is_transposed))]


def _copy_of(tensor: Tensor) -> Array:
    dense = as_dense(tensor.detach())
    return arrays.copy_of(as_array(dense))


class FrozenCall(SegmentCall):
    @staticmethod
    def find_segment(number: int) -> Segment:
        return _by_number[number].segment


def _run(number: int, inputs: Tensors) -> Outputs:
    return FrozenCall.run(number, inputs, _by_number[number].histories)


def _fake(number: int, inputs: Tensors) -> list[Tensor]:
    return _by_number[number].segment.allocate(inputs)


LIBRARY.define("frozen_segment(int number, Tensor[] inputs) -> Tensor[]")
LIBRARY.impl("frozen_segment", _run, "CPU")
torch.library.register_fake("numbaconv::frozen_segment", _fake, lib=LIBRARY)
FROZEN_SEGMENT = torch.ops.numbaconv.frozen_segment.default
