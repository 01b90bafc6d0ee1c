"""Turn a model's nodes into a graph's.

Exporters also compute *sizes*: small arrays that depend only on constants and on shapes, such as
the argument of a reshape. The `onnx` package evaluates those: on loading or, if they depend on the
shape of an input, whenever that is new.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto, helper

from numbaconv.functional.formulas import Formulas
from numbaconv.graph.nodes import Graph, Name, numbered
from numbaconv.onnx.reading import STANDARD, Model
from numbaconv.onnx.rules import RULES
from numbaconv.onnx.source import SIZE_ROLES, Scope, Source, Unsupported

FLOATS = TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16
ON_SIZES = {
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Sqrt", "Floor", "Ceil", "Max", "Min"),
    *("Equal", "Greater", "Less", "Not", "Where", "Cast", "CastLike", "Identity", "ReduceProd"),
    *("Constant", "ConstantOfShape", "Expand", "Range", "Shape"),
    *("Concat", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
}


class SizeFunction:
    """One node, evaluated by the `onnx` package."""

    def __init__(self, node: onnx.NodeProto, opset: int) -> None:
        self.node, self.opset = onnx.NodeProto.FromString(node.SerializeToString()), opset

    def __reduce__(self) -> tuple:
        return SizeFunction, (self.node, self.opset)

    def __repr__(self) -> str:
        return self.node.op_type

    def __call__(self, *inputs: np.ndarray) -> np.ndarray:
        named = dict(zip(filter(None, self.node.input), inputs, strict=True))
        (result,) = self._evaluator.run(None, named)
        return np.asarray(result)

    @cached_property
    def _evaluator(self) -> "onnx.reference.ReferenceEvaluator":
        from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

        return ReferenceEvaluator(self.node, opsets={"": self.opset})


def translate(model: Model, device: str | None, source: str) -> Graph:
    """It goes on past what is lacking, so that one error can name it all."""
    inputs = [each for each in model.graph.input if each.name not in model.weights]
    graph = Graph([each.name for each in inputs], device=device)
    names = {name: graph.add_constant(name, array) for name, array in model.weights.items()}
    scope = Scope(graph, model.opset, _ndims_in(model.graph), names, set(names.values()))
    outputs = [each.name for each in model.graph.output]
    read = {*outputs, *(name for node in model.graph.node for name in node.input)}
    lacking = [] if inputs else ["a model with no input"]
    for each in inputs:
        is_float = each.type.tensor_type.elem_type in FLOATS
        names[each.name] = _add_input(each, graph) if is_float else each.name
        lacking += [] if is_float else [f"the input {each.name!r}, which is no array of floats"]
    for node in model.graph.node:
        try:
            names[node.output[0]] = _add_node(node, scope, read)
        except Unsupported as error:
            name = node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"
            lacking.append(f"{name} {error}".strip())
            names.update({each: graph.new_name("lacking") for each in node.output})
    if lacking:
        raise ValueError(
            f"{source} needs what numbaconv lacks: {'; '.join(dict.fromkeys(lacking))}"
        )
    graph.outputs = [names[name] for name in outputs]
    return graph


def on_device(graph: Graph) -> Graph:
    """Move the weights to the graph's device. Sizes stay on the host."""
    weights = {
        name
        for node in graph.nodes
        for role, name in node.inputs.items()
        if node.operator != "on_sizes" and role not in SIZE_ROLES
    }
    move = Formulas(graph.device).move
    moved = {name: move(array) for name, array in graph.constants.items() if name in weights}
    return replace(graph, constants=graph.constants | moved)


def _ndims_in(graph: onnx.GraphProto) -> dict[str, int]:
    kinds = {
        each.name: each.type.tensor_type
        for each in (*graph.value_info, *graph.output, *graph.input)
    }
    return {name: len(kind.shape.dim) for name, kind in kinds.items() if kind.HasField("shape")}


def _add_input(value: onnx.ValueInfoProto, graph: Graph) -> Name:
    kind = value.type.tensor_type
    shape = [axis.dim_value if axis.dim_value > 0 else None for axis in kind.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name
    return graph.add("expect", {"x": value.name}, name=value.name, shape=shape, dtype=dtype)


def _add_node(node: onnx.NodeProto, scope: Scope, read: set[str]) -> Name:
    if node.domain not in STANDARD:
        raise Unsupported
    inputs = [scope.names[name] for name in node.input if name]
    if node.op_type in ON_SIZES and scope.sizes.issuperset(inputs):
        scope.sizes.add(result := _add_size(node, inputs, scope))
        return result
    if node.op_type not in RULES:
        raise Unsupported
    if read.intersection(filter(None, node.output[1:])):
        raise Unsupported("with more than one output")
    source = Source(node, scope)
    result = RULES[node.op_type](source)
    source.check_that_all_was_read()
    if node.op_type == "Shape":
        scope.sizes.add(result)
    return result


def _add_size(node: onnx.NodeProto, inputs: list[Name], scope: Scope) -> Name:
    graph, function = scope.graph, SizeFunction(node, scope.opset)
    if node.op_type == "Identity":
        return inputs[0]
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return graph.add_constant("constant", onnx.numpy_helper.to_array(node.attribute[0].t))
    if graph.constants.keys() >= set(inputs):
        return graph.add_constant("constant", function(*(graph.constants[x] for x in inputs)))
    return graph.add("on_sizes", numbered(inputs), function=function)
