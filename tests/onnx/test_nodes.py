"""ONNX's own cases for single nodes: each either passes, or is refused by name on loading."""

import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import numbaconv as nc
from numbaconv.onnx.rules import RULES

# A model stores these inputs of an operator, where the cases pass them in.
FIRST_STORED = dict.fromkeys(("Reshape", "Slice", "Pad", "Resize", "Squeeze", "Unsqueeze"), 1)
FIRST_STORED |= {"Clip": 1, "Dropout": 1, "ReduceMean": 1}
# What may be refused, apart from arrays of integers.
REFUSALS = {
    "AveragePool": ["auto_pad='SAME_LOWER'", "dilations, ceil_mode and count_include_pad"],
    "BatchNormalization": ["more than one output"],
    "Conv": ["auto_pad='SAME_LOWER'"],
    "ConvTranspose": ["auto_pad", "output_shape"],
    "Dropout": ["training mode", "more than one output"],
    "MatMul": ["anything but one matrix"],
    "MaxPool": ["auto_pad='SAME_LOWER'", "more than one output"],
    "ReduceMean": ["other axes"],
    "Resize": ["'cubic'", "antialias", "keep_aspect_ratio_policy", "transformation_mode"],
}


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def with_stored_inputs(case, operator):
    model, ((inputs, outputs),) = onnx.ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    first = FIRST_STORED.get(operator, len(inputs))
    for value, array in zip(model.graph.input[first:], inputs[first:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), value.name))
    return model, inputs[:first], outputs


@pytest.mark.parametrize("operator", RULES)
def test_onnxs_own_cases(operator, tmp_path):
    passed = 0
    for case in (each for each in cases() if each.model.graph.node[0].op_type == operator):
        model, inputs, outputs = with_stored_inputs(case, operator)
        onnx.save(model, path := tmp_path / f"{case.name}.onnx")
        refusal = None
        try:
            frozen = nc.load_onnx(path)
        except ValueError as error:
            refusal = str(error).partition("lacks: ")[2] or str(error)
        if refusal:
            reasons = ["no array of floats", *REFUSALS.get(operator, ())]
            assert any(reason in refusal for reason in reasons), (case.name, refusal)
            continue
        for _ in range(3):  # the third call is replayed
            y, (expected,) = frozen(*inputs), outputs
            assert (y.shape, y.dtype) == (expected.shape, expected.dtype), case.name
            tolerance = 2e-3 if y.dtype == np.float16 else 1e-6
            np.testing.assert_allclose(y, expected, case.rtol, tolerance, err_msg=case.name)
        passed += 1
    assert passed or operator == "ReduceMean"  # none of its cases has the spatial axes
