"""Each of ONNX's operators as the graph's. An attribute that its rule does not read is refused."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np

from numbaconv.core.sampling import COORDINATES, ROUNDINGS
from numbaconv.graph.nodes import Name, numbered
from numbaconv.graph.operators.elementwise import add_batch_norm
from numbaconv.onnx.reading import GROUP_NORM_OPSET
from numbaconv.onnx.source import Source, Unsupported

PAD_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
EPSILON = float(np.float32(1e-5))


def _same_as(operator: str, *roles: str) -> Callable[[Source], Name]:
    return lambda node: node.add(operator, *roles)


def _window(node: Source, rank: int, kernel_size: Collection[int] | None) -> dict[str, Any]:
    if not 1 <= rank <= 3:
        raise Unsupported(f"over {rank} spatial axes")
    strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
    pads = node.get("pads", [0] * 2 * rank)
    padding: Any = [*zip(pads[:rank], pads[rank:], strict=True)]
    auto_pad = node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad == "SAME_UPPER":
        padding = "same"
    elif auto_pad == "SAME_LOWER":  # with a longer stride, it would depend on the input's size
        if set(strides) != {1} or kernel_size is None:
            raise Unsupported("with auto_pad='SAME_LOWER' and strides")
        totals = [(size - 1) * step for size, step in zip(kernel_size, dilations, strict=True)]
        padding = [(total - total // 2, total // 2) for total in totals]
    return {"stride": strides, "padding": padding, "dilation": dilations}


def _conv(node: Source) -> Name:
    window = _window(node, node.ndim(1) - 2, node.get("kernel_shape"))
    return node.add("conv", "x", "weight", "bias", **window, groups=node.get("group", 1))


def _conv_transpose(node: Source) -> Name:
    node.choice("auto_pad", "NOTSET", "VALID")
    options = _window(node, node.ndim(1) - 2, node.get("kernel_shape"))
    options |= {"groups": node.get("group", 1), "output_padding": node.get("output_padding", 0)}
    return node.add("conv_transpose", "x", "weight", "bias", **options)


def _pool(operator: str, node: Source) -> Name:
    size = node.get("kernel_shape")
    options = _window(node, len(size), size)
    options["ceil_mode"] = bool(node.get("ceil_mode", 0))
    if operator == "avg_pool":
        options["count_include_pad"] = bool(node.get("count_include_pad", 0))
        if options["count_include_pad"] and options["ceil_mode"] and max(options["dilation"]) > 1:
            raise Unsupported("with dilations, ceil_mode and count_include_pad")  # another divisor
    node.get("storage_order")  # of the indices, which are refused
    return node.add(operator, "x", kernel_size=size, **options)


def _global_pool(operator: str, node: Source) -> Name:
    return node.add(operator, "x", output_size=1)


def _mean(node: Source) -> Name:
    axes, ndim = node.get("axes") or node.fixed(1, "axes"), node.ndim(0)
    node.get("noop_with_empty_axes")
    if not 3 <= ndim <= 5 or sorted(axis % ndim for axis in axes or ()) != [*range(2, ndim)]:
        raise Unsupported("over other axes than all the spatial ones")
    if node.get("keepdims", 1):
        return node.add("adaptive_avg_pool", "x", output_size=1)
    return node.add("global_avg_pool", "x")


def _gemm(node: Source) -> Name:
    """`alpha * A @ B + beta * C`, where `A` and `B` may come transposed."""
    graph, (a, b), c = node.graph, map(node.value, (0, 1)), node.value(2)
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    x = a
    if node.get("transA", 0) and node.ndim(0) > 1:
        x = graph.add("transpose", {"x": a}, order=[*range(node.ndim(0) - 2), -1, -2])
    is_transposed = node.get("transB", 0)
    weight = b if is_transposed else graph.add("transpose", {"x": b})
    matrix, row = node.constant(1), node.constant(2)
    is_bias = (
        matrix is not None and row is not None and row.shape == (matrix.shape[not is_transposed],)
    )
    if alpha == beta == 1 and (is_bias or not c):
        return graph.add("linear", {"x": x, "weight": weight, "bias": c})
    y = graph.add("times", {"x": graph.add("linear", {"x": x, "weight": weight})}, settings=[alpha])
    if not c or beta == 0:
        return y
    return graph.add("add", {"x": y, "y": graph.add("times", {"x": c}, settings=[beta])})


def _mat_mul(node: Source) -> Name:
    if node.ndim(1) != 2:
        raise Unsupported("by anything but one matrix")
    weight = node.graph.add("transpose", {"x": node.value(1)})
    return node.graph.add("linear", {"x": node.value(0), "weight": weight})


def _batch_norm(node: Source) -> Name:
    node.choice("training_mode", 0), node.get("momentum")
    x, *stored = map(node.value, range(5))
    return add_batch_norm(node.graph, x, stored, node.get("epsilon", EPSILON))


def _group_norm(node: Source) -> Name:
    if node.opset < GROUP_NORM_OPSET:
        raise Unsupported(f"before opset {GROUP_NORM_OPSET}")
    node.choice("stash_type", 1)
    return _instance_norm(node, groups=node.get("num_groups"))


def _instance_norm(node: Source, **options: int) -> Name:
    eps = node.get("epsilon", EPSILON)
    return node.add("group_norm", "x", "weight", "bias", eps=eps, **options)


def _clip(node: Source) -> Name:
    bounds = node.fixed(1, "min", -np.inf), node.fixed(2, "max", np.inf)
    return node.add("clip", "x", settings=[float(np.squeeze(each)) for each in bounds])


def _gelu(node: Source) -> Name:
    is_exact = node.choice("approximate", "none", "tanh") == "none"
    return node.add("gelu" if is_exact else "tanh_gelu", "x")


def _dropout(node: Source) -> Name:
    if node.fixed(2, "training_mode"):
        raise Unsupported("in training mode")
    node.get("seed")
    return node.value(0)


def _pad(node: Source) -> Name:
    mode = PAD_MODES[node.choice("mode", *PAD_MODES)]
    value = float(np.squeeze(node.fixed(2, "constant_value", 0)))
    return node.add("pad", "x", "pads", None, "axes", mode=mode, value=value)


def _resize(node: Source) -> Name:
    is_nearest = node.choice("mode", "nearest", "linear") == "nearest"
    rounding = node.choice("nearest_mode", "round_prefer_floor", *ROUNDINGS)
    coordinates = node.choice("coordinate_transformation_mode", "half_pixel", *COORDINATES)
    node.choice("antialias", 0), node.choice("exclude_outside", 0)
    node.choice("keep_aspect_ratio_policy", "stretch")
    node.get("cubic_coeff_a"), node.get("extrapolation_value")  # of modes that are refused
    roles = (None, None, "sizes") if node.has(3) else (None, "scales")
    options = {"coordinates": coordinates, "rounding": rounding if is_nearest else None}
    return node.add("resize", "x", *roles, **options, axes=node.get("axes"))


def _concat(node: Source) -> Name:
    parts = [*map(node.value, range(node.input_count))]
    return node.graph.add("concat", numbered(parts), axis=node.get("axis"))


RULES: dict[str, Callable[[Source], Name]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "MatMul": _mat_mul,
    "MaxPool": partial(_pool, "max_pool"),
    "AveragePool": partial(_pool, "avg_pool"),
    "GlobalMaxPool": partial(_global_pool, "adaptive_max_pool"),
    "GlobalAveragePool": partial(_global_pool, "adaptive_avg_pool"),
    "ReduceMean": _mean,
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "Relu": _same_as("relu", "x"),
    "Sigmoid": _same_as("sigmoid", "x"),
    "Tanh": _same_as("tanh", "x"),
    "HardSwish": _same_as("hardswish", "x"),
    "Clip": _clip,
    "Gelu": _gelu,
    "LeakyRelu": lambda node: node.add("leaky_relu", "x", settings=[node.get("alpha", 0.01)]),
    "HardSigmoid": lambda node: node.add(
        "hardsigmoid", "x", settings=[node.get("alpha", 0.2), node.get("beta", 0.5)]
    ),
    "Softmax": lambda node: node.add("softmax", "x", axis=node.get("axis", -1)),
    "Add": _same_as("add", "x", "y"),
    "Sub": _same_as("subtract", "x", "y"),
    "Mul": _same_as("multiply", "x", "y"),
    "Div": _same_as("divide", "x", "y"),
    "Concat": _concat,
    "Slice": _same_as("slice", "x", "starts", "ends", "axes", "steps"),
    "Pad": _pad,
    "Resize": _resize,
    "Reshape": lambda node: node.add("reshape", "x", "shape", allow_zero=node.get("allowzero", 0)),
    "Flatten": lambda node: node.add("as_matrix", "x", axis=node.get("axis", 1)),
    "Squeeze": _same_as("squeeze", "x", "axes"),
    "Unsqueeze": _same_as("unsqueeze", "x", "axes"),
    "Transpose": lambda node: node.add("transpose", "x", order=node.get("perm")),
    "Shape": lambda node: node.add("shape", "x", start=node.get("start", 0), end=node.get("end")),
    "Identity": lambda node: node.value(0),
    "Dropout": _dropout,
}
