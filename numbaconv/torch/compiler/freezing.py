"""With Inductor's freezing, weights are constants, which a segment folds and packs only once.

bind_weights      before tracing: the model's weights are no longer inputs
freeze_segments   after Inductor has folded its constants: each segment takes its own
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx import GraphModule

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.functional import repeats
from numbaconv.graph import Executor, Graph, optimise
from numbaconv.torch import internals
from numbaconv.torch.calls import Outputs, Tensors
from numbaconv.torch.compiler import segments
from numbaconv.torch.compiler.replacement import add_call
from numbaconv.torch.operators import LIBRARY
from numbaconv.torch.tensors import CPU, as_array, as_dense, run_on


class Frozen:
    """A segment that has its weights, and so its own recordings. The compiled function owns it."""

    def __init__(self, graph: Graph) -> None:
        self.executor, self.histories = Executor(optimise(graph)), repeats.new_histories()
        # This one only gives shapes, so it lets go of the weights that have been folded.
        outlines = {
            name: np.broadcast_to(x.flat[0], x.shape) for name, x in graph.constants.items()
        }
        self.graph = replace(graph, constants=outlines)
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


def freeze_segments(graph: fx.Graph) -> list[Frozen]:
    made = []
    for node in graph.find_nodes(op="call_function", target=segments.SEGMENT):
        segment = segments.decode(node.args[0])
        inputs = dict(zip(segment.inputs, node.args[1], strict=True))
        others = {name: each for name, each in inputs.items() if each.op != "get_attr"}
        with internals.without_modes():
            constants = {
                name: _copy_of(attrgetter(each.target)(graph.owning_module))
                for name, each in inputs.items()
                if name not in others
            }
            frozen = run_on(CPU, Frozen, replace(segment, inputs=[*others], constants=constants))
        made.append(frozen)
        with internals.fake_mode_of(graph):
            call = add_call(node, FROZEN_SEGMENT, frozen.number, [*others.values()])
        node.replace_all_uses_with(call)
        graph.erase_node(node)
    graph.eliminate_dead_code()
    return made


def _copy_of(tensor: Tensor) -> Array:
    dense = as_dense(tensor.detach())
    return arrays.copy_of(as_array(dense))


class FrozenCall(segments.SegmentCall):
    @staticmethod
    def find_segment(number: int) -> tuple[Graph, Executor]:
        return _by_number[number].graph, _by_number[number].executor


def _run(number: int, inputs: Tensors) -> Outputs:
    return FrozenCall.run(number, inputs, _by_number[number].histories)


def _fake(number: int, inputs: Tensors) -> list[Tensor]:
    return segments.allocate(_by_number[number].graph, inputs)


LIBRARY.define("frozen_segment(int number, Tensor[] inputs) -> Tensor[]")
LIBRARY.impl("frozen_segment", _run, "CPU")
torch.library.register_fake("numbaconv::frozen_segment", _fake, lib=LIBRARY)
FROZEN_SEGMENT = torch.ops.numbaconv.frozen_segment.default
