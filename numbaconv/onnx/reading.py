"""Read a model with the `onnx` package, which also checks it, converts it and infers its shapes."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, numpy_helper

OLDEST_OPSET = 13  # since this version, the operators that are accepted have only gained options
GROUP_NORM_OPSET = 21  # before it, that operator had one weight for each group
STANDARD = "", "ai.onnx"
FAULTS = (
    DecodeError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
    RuntimeError,  # from the converter's assertions
    TypeError,
    ValueError,
)


class Model(NamedTuple):
    graph: onnx.GraphProto  # with the type of each value, and its rank where that is known
    weights: dict[str, np.ndarray]
    opset: int


def read(path: str | os.PathLike) -> Model:
    file = Path(path)  # its `TypeError` is no fault of a file
    try:
        return _read(file)
    except FAULTS as error:
        raise ValueError(f"{path} is damaged, or is no ONNX model: {error}") from None


def _read(path: Path) -> Model:
    model = onnx.load(path, "protobuf", load_external_data=False)
    onnx.checker.check_model(path)  # this refuses a side file outside the model's own folder
    if _opset_of(model) < OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    # Shapes are inferred before the side files are read: a message may hold only 2 GB.
    model = onnx.shape_inference.infer_shapes(model, check_type=True)
    weights = {
        tensor.name: numpy_helper.to_array(tensor, os.fspath(path.parent))
        for tensor in model.graph.initializer
    }
    graph = onnx.GraphProto()
    model.graph.ClearField("initializer")
    external_data_helper.load_external_data_for_model(model, os.fspath(path.parent))  # attributes
    graph.CopyFrom(model.graph)  # a part would keep the whole message's memory
    return Model(graph, weights, _opset_of(model))


def _opset_of(model: onnx.ModelProto) -> int:
    versions = (each.version for each in model.opset_import if each.domain in STANDARD)
    return next(versions, OLDEST_OPSET)
