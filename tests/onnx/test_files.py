"""What `load_onnx` takes and refuses, and how its result is called."""

import pickle
from itertools import combinations, starmap

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import numbaconv as nc
from tests.helpers import assert_close, needs, run_python

GATED = """
    model (float[n, 4, h, w] input, float[n, 1, h, w] mask)
        => (float[n, 8, h, w] y, float[n, 4] mean) {
        filtered = Conv <pads = [1, 1, 1, 1]> (input, weight)
        gate = Sigmoid (filtered)
        silu = Mul (filtered, gate)
        masked = Mul (silu, mask)
        y = Concat <axis = 1> (masked, input)
        mean = ReduceMean <axes = [2, 3], keepdims = 0> (masked)
    }
"""


@pytest.fixture
def write(tmp_path, random):
    def write(text=GATED, opset=17, **options):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')
        if "weight" in text:
            weight = random.standard_normal((4, 4, 3, 3), np.float32)
            model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
        (tmp_path / "models").mkdir(exist_ok=True)
        onnx.save(model, path := tmp_path / "models" / "model.onnx", **options)
        return path

    return write


@pytest.fixture
def inputs(random):
    return [random.standard_normal((2, channels, 5, 6), np.float32) for channels in (4, 1)]


def assert_as_reference(frozen, path, inputs):
    evaluator = ReferenceEvaluator(onnx.load(path))
    expected = evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))
    for _ in range(3):
        results = frozen(*inputs)
        for pair in zip(results if len(expected) > 1 else [results], expected, strict=True):
            assert_close(*pair)


def test_several_inputs_and_outputs(write, inputs):
    frozen, (x, mask) = nc.load_onnx(path := write()), inputs
    assert_as_reference(frozen, path, inputs)
    assert_as_reference(frozen, path, [x[:1, :, 1:], mask[:1, :, 1:]])
    expected = frozen(x, mask)
    assert type(expected) is tuple
    np.testing.assert_equal(frozen(x, mask=mask), expected)
    np.testing.assert_equal(frozen(mask=mask, input=x), expected)
    np.testing.assert_equal(frozen(np.float64(x), mask.tolist()), expected)
    np.testing.assert_equal(pickle.loads(pickle.dumps(frozen))(x, mask), expected)


def test_a_wrong_call(write, inputs):
    frozen, (x, mask) = nc.load_onnx(write()), inputs
    for given, named in ([x], {}), ([x, mask, x], {}), ([x], {"input": x}), ([x, mask], {"z": x}):
        with pytest.raises(TypeError, match=r"inputs are \['input', 'mask'\]"):
            frozen(*given, **named)
    for wrong in x[0], x[:, :3]:
        with pytest.raises(ValueError, match=r"input must have shape \(any, 4, any, any\)"):
            frozen(wrong, mask)


@needs("emulator")
def test_on_cuda(write, inputs):
    assert_as_reference(nc.load_onnx(path := write(), device="emulator"), path, inputs)
    softmax = write("model (float[n, 4] x) => (float[n, 4] y) { y = Softmax (x) }")
    with pytest.raises(ValueError, match="softmax runs only on the CPU"):
        nc.load_onnx(softmax, device="emulator")(np.ones((1, 4)))


def test_sizes_that_follow_the_input(write, random):
    path = write("""
        model (float[n, 4, h, w] x) => (float[n, m] y) <int64[1] rest = {-1}> {
            small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (x)
            sizes = Shape (x)
            large = Resize <mode = "linear"> (small, , , sizes)
            batch = Shape <end = 1> (x)
            shape = Concat <axis = 0> (batch, rest)
            y = Reshape (large, shape)
        }
    """)
    frozen = pickle.loads(pickle.dumps(nc.load_onnx(path)))
    for shape in (2, 4, 5, 6), (1, 4, 8, 3):
        assert_as_reference(frozen, path, [random.standard_normal(shape, np.float32)])


def test_an_old_opset_is_converted(write, inputs):
    text = """
        model (float[n, 4, h, w] x) => (float[n, 4, a, b] y) {
            padded = Pad <mode = "reflect", pads = [0, 0, 1, 2, 0, 0, 0, 1]> (x)
            y = Clip <min = 0.0, max = 0.5> (padded)
        }
    """
    expected = np.pad(inputs[0], [(0, 0), (0, 0), (1, 0), (2, 1)], "reflect").clip(0, 0.5)
    np.testing.assert_array_equal(nc.load_onnx(write(text, opset=9))(inputs[0]), expected)


def test_one_error_names_all_that_is_lacking(write):
    path = write("""
        model (float[n, 4, h, w] x, int64[2] shape) => (float[a, b] y) <float[4] s = {1, 1, 2, 2}> {
            a = Cos (x)
            b = Resize <mode = "cubic"> (a, , s)
            c = Cos (b)
            d = LRN <size = 3> (c)
            y = Reshape (d, shape)
        }
    """)
    lacking = "the input 'shape', .*; Cos; Resize with mode='cubic'; LRN; Reshape whose shape"
    with pytest.raises(ValueError, match=lacking):
        nc.load_onnx(path)


def test_a_damaged_file(write, tmp_path):
    content = (path := write()).read_bytes()
    for damaged in b"", content[:-300], content[5:], b"PK\x03\x04" + content, b"{}":
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"model\.onnx is damaged"):
            nc.load_onnx(path)
    with pytest.raises(FileNotFoundError):
        nc.load_onnx(tmp_path / "missing.onnx")


def test_side_files_come_only_from_the_models_folder(write, inputs, tmp_path):
    path = write(save_as_external_data=True, location="weights", size_threshold=0)
    assert_as_reference(nc.load_onnx(path), path, inputs)
    side, outside = path.with_name("weights"), tmp_path / "outside"
    outside.write_bytes(side.read_bytes())
    side.write_bytes(side.read_bytes()[:-4])
    path.with_name("link").symlink_to(outside)
    for location in "weights", "missing", "../outside", str(outside), "link":
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(ValueError, match=r"model\.onnx is damaged"):
            nc.load_onnx(path)


def test_onnx_is_imported_only_when_it_is_needed():
    code = """
        import sys, numbaconv
        assert "onnx" not in sys.modules
        sys.modules["onnx"] = None
        try:
            numbaconv.load_onnx("model.onnx")
        except ImportError as error:
            print(error)
    """
    assert "extra `onnx`" in run_python(code)


def test_no_output_shares_memory_with_an_input_or_another(write, inputs):
    path = write("""
        model (float[n, 4, h, w] x) => (
            float[n, 8, h, w] joined, float[n, 4, h, w] a, float[n, 4, h, w] again,
            float[n, 4, w, h] turned, float[n, m] flat, float[n, 4, h, w] same
        ) {
            a = Conv <pads = [1, 1, 1, 1]> (x, weight)
            b = Conv <pads = [1, 1, 1, 1]> (a, weight)
            joined = Concat <axis = 1> (a, b)
            again = Identity (a)
            turned = Transpose <perm = [0, 1, 3, 2]> (b)
            flat = Flatten (x)
            same = Identity (x)
        }
    """)
    frozen, x = nc.load_onnx(path), inputs[0]
    for _ in range(3):
        assert not any(starmap(np.shares_memory, combinations((x, *frozen(x)), 2)))
    assert_as_reference(frozen, path, [x])


def test_a_model_in_memory_is_no_path(write):
    for given in onnx.load(path := write()), path.read_bytes():
        with pytest.raises(TypeError, match=r"^.{,200}PathLike.{,200}$"):
            nc.load_onnx(given)


def test_an_error_names_its_node(write, inputs):
    x, mask = inputs
    with pytest.raises(ValueError, match=r"in the node multiply\w* = "):
        nc.load_onnx(write())(x, mask[:, :, 1:])
