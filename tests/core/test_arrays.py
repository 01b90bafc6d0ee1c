"""Array forms, memory orders, element types and `out=`."""

import inspect
import pickle
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import numbaconv as nc
from tests.helpers import KERNELS, ORDERS, assert_close, dtype_named, is_channels_last


def read_only(array, _):
    array = array.copy()
    array.flags.writeable = False
    return array


def memory_mapped(array, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def unaligned(array, _):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


DISGUISES = {
    "strided": lambda array, _: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array, _: np.flip(np.flip(array).copy()),
    "fortran": lambda array, _: np.asfortranarray(array),
    "big-endian": lambda array, _: array.astype(array.dtype.newbyteorder(">")),
    "nested lists": lambda array, _: array.tolist(),
    "read-only": read_only,
    "memory-mapped": memory_mapped,
    "unaligned": unaligned,
}


def everything(x, weight, bias, dy, indices, device):
    return [
        nc.conv2d(x, weight, bias, 2, 1, device=device),
        *nc.conv2d_backward(dy, x, weight, 2, 1, device=device),
        nc.conv_transpose2d(dy, weight, bias, 2, 1, device=device),
        *nc.max_pool2d(x, 2, return_indices=True, device=device),
        nc.max_pool2d_backward(dy, x, 2, device=device),
        nc.max_pool2d_backward(dy, x, 2, indices=indices, device=device),
        nc.avg_pool2d(x, 2, device=device),
        nc.avg_pool2d_backward(dy, x, 2, device=device),
    ]


@pytest.fixture
def operands(random):
    x, *rest = map(random.standard_normal, [(2, 3, 6, 8), (3, 3, 3, 3), 3, (2, 3, 3, 4)])
    return x, *rest, nc.reference.max_pool2d(x, 2, return_indices=True)[1]


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_any_storage_gives_the_same_values(disguise, operands, device, tmp_path):
    results = everything(*(disguise(array, tmp_path) for array in operands), device)
    for result, expected in zip(results, everything(*operands, device), strict=True):
        assert type(result) is np.ndarray
        assert result.flags.c_contiguous
        assert_array_equal(result, expected, strict=True)


def test_broadcast_arrays(operands, device):
    views = [np.broadcast_to(array[:1], array.shape) for array in operands]
    copies = [view.copy() for view in views]
    for result, expected in zip(
        everything(*views, device), everything(*copies, device), strict=True
    ):
        assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("shape", [(2, 3, 5, 4), (2, 1, 5, 4), (1, 3, 1, 4), (2, 3, 1, 1)])
def test_results_keep_the_memory_order(shape, device):
    x, weight = np.ones(shape), np.ones((4, shape[1], 1, 1))
    assert nc.conv2d(x, nc.channels_last(weight), padding=1, device=device).flags.c_contiguous
    last = nc.channels_last(x)
    assert last.shape == shape
    assert nc.channels_last(last) is last
    y = nc.conv2d(last, weight, padding=1, device=device)
    assert is_channels_last(y)
    assert is_channels_last(
        nc.conv2d_backward(y.copy("C"), last, weight, padding=1, device=device).input
    )
    assert is_channels_last(nc.adaptive_max_pool2d(last, 3, device=device))


def test_a_crop_of_an_interleaved_image_is_channels_last(random, device):
    image = random.random((9, 8, 3)).transpose(2, 0, 1)[:, 1:-1, 2:]
    y = nc.avg_pool2d(image, 2, device=device)
    assert is_channels_last(y[None])
    assert_close(y, nc.reference.avg_pool2d(image, 2))


@pytest.mark.parametrize(
    "view", [np.s_[::-1], np.s_[:, ::2], np.s_[:, ::-1, :, ::-1], np.s_[::2, :1]]
)
def test_views_keep_the_order_of_their_base(view, device):
    x = np.ones((4, 6, 5, 3))
    weight = np.ones((2, x[view].shape[1], 1, 1))
    assert nc.conv2d(x[view], weight, device=device).flags.c_contiguous
    assert is_channels_last(nc.conv2d(nc.channels_last(x)[view], weight, device=device))


def test_options_may_be_any_kind_of_sequence(device):
    pair = namedtuple("pair", "down across")
    for stride in (pair(1, 2), [1, np.int8(2)], np.arange(1, 3), range(1, 3)):
        assert nc.conv2d(np.ones((5, 5)), np.ones((3, 3)), stride=stride, device=device).shape == (
            3,
            2,
        )


@pytest.mark.parametrize("lib", [nc, nc.reference], ids=["kernels", "reference"])
def test_batch_and_channels_are_optional(lib, random):
    x, weight = random.random((1, 1, 6, 7)), random.random((1, 1, 3, 2))
    y = lib.conv2d(x, weight, [2.0])
    assert_array_equal(lib.conv2d(x[0], weight, [2.0]), y[0], strict=True)
    assert_array_equal(lib.conv2d(x[0, 0], weight[0, 0], 2.0), y[0, 0], strict=True)
    grads = lib.conv2d_backward(y[0, 0], x[0, 0], weight[0, 0])
    assert [grad.shape for grad in grads] == [(6, 7), (3, 2), (1,)]
    for part, shape in ((x, (1, 1)), (x[0], (1,)), (x[0, 0], ())):
        largest = lib.global_max_pool2d(part)
        assert (largest.shape, largest.item()) == (shape, x.max())
        assert_array_equal(lib.global_max_pool2d_backward(np.ones(shape), part), part == x.max())


def test_only_the_gradients_asked_for_are_computed(operands, device):
    x, weight, _, dy, _ = operands
    grads = nc.conv2d_backward(dy, x, weight, 2, 1, needs=("weight",), device=device)
    assert (grads.input, grads.weight.shape, grads.bias) == (None, weight.shape, None)


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("x_type", "weight_type", "expected"),
    [
        ("float16", "float16", "float16"),
        ("float32", "float64", "float64"),
        ("uint8", "float32", "float32"),
        ("int64", "int8", "float64"),
        ("bool", "float16", "float16"),
    ],
)
def test_element_types(x_type, weight_type, expected, order, random, device):
    low = 0 if x_type in ("uint8", "bool") else -100
    x = order(random.integers(low, 2 if x_type == "bool" else 250, (2, 18, 5, 19)).astype(x_type))
    weight = random.uniform(-2, 2, (20, 18, 3, 3)).astype(weight_type)
    y = nc.conv2d(x, weight, padding=1, device=device)
    assert y.dtype == expected
    assert_close(y, nc.reference.conv2d(x, weight, padding=1))
    dy = random.standard_normal(y.shape).astype(expected)
    options = {"padding": 1, "padding_mode": "reflect"}
    right = nc.reference.conv2d_backward(dy, x, weight, **options)
    for grad, reference in zip(
        nc.conv2d_backward(dy, x, weight, **options, device=device), right, strict=True
    ):
        assert grad.dtype == expected
        assert_close(grad, reference)


def test_bias_takes_part_in_promotion_unless_it_is_a_python_number(device):
    x = np.ones(3, np.float32)
    assert nc.conv1d(x, x, 0.5, device=device).dtype == np.float32
    assert nc.conv1d(x, x, np.array([0.5]), device=device).dtype == np.float64


def test_float16_accumulates_in_float32(device):
    ones = np.ones(4096, np.float16)  # a float16 sum would stop at 2048
    assert nc.conv1d(ones, ones, device=device) == 4096
    assert nc.global_avg_pool1d(ones, device=device) == 1
    edge = {"padding": [(4095, 0)], "padding_mode": "replicate", "needs": ("input",)}
    assert nc.conv1d_backward(ones, ones[:1], ones[:1], **edge, device=device).input == 4096
    peak = np.insert(np.zeros(4095, np.float16), 2000, 1)
    dy = np.ones(2 * 4096 - 1, np.float16)
    assert nc.max_pool1d_backward(dy, peak, 4096, 1, 4095, device=device)[2000] == 4096


def test_float16_conversions_match_numpy_for_every_value(device):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_array_equal(nc.max_pool1d(every, 1, device=device), every, strict=True)
    for factor in np.float16([1, 0.333, 1.5, 3e-5]):
        with np.errstate(all="ignore"):
            expected = (every.astype(np.float32) * factor).astype(np.float16)
        assert_array_equal(nc.conv1d(every, factor[None], device=device), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("bool", 0, 1), ("uint8", 100, 200), ("int64", 2**62, 2**62 + 1), ("uint64", 1, 2**64 - 1)],
)
def test_pools_of_integers(dtype, low, high, device):
    x = np.array([low, high, high, low, low, low], dtype)
    assert_array_equal(nc.max_pool1d(x, 2, device=device), x[[1, 1, 0]], strict=True)
    middle = (low + high) / 2
    assert_array_equal(
        nc.avg_pool1d(x, 2, device=device), [middle, middle, float(low)], strict=True
    )


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    "make_out",
    [
        lambda shape: np.zeros(shape),
        lambda shape: np.zeros(shape, ">f8"),
        lambda shape: np.zeros(shape[::-1]).T,
        lambda shape: np.zeros((*shape, 2))[..., 0],
    ],
)
def test_out(make_out, order, operands, device):
    x, weight = order(operands[0]), operands[1]
    for function, arguments in [
        (nc.conv2d, (x, weight)),
        (nc.conv_transpose2d, (x[0], weight)),
        (nc.max_pool2d, (x, 2)),
        (nc.global_avg_pool2d, (x,)),
    ]:
        expected = function(*arguments, device=device)
        out = make_out(expected.shape)
        assert function(*arguments, out=out, device=device) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize("name", KERNELS)
def test_public_functions_describe_themselves(name):
    function, reference = getattr(nc, name), getattr(nc.reference, name)
    assert function.__name__ == name
    assert function.__doc__
    assert "{N}" not in function.__doc__
    assert pickle.loads(pickle.dumps(function)) is function
    own = {"device", "algorithm", "out", "precision"}
    parameters = inspect.signature(function).parameters
    assert {"device", "algorithm"} <= set(parameters)
    shared = [parameter for key, parameter in parameters.items() if key not in own]
    assert shared == list(inspect.signature(reference).parameters.values())


def test_bfloat16(device, random):
    bfloat16 = dtype_named("bfloat16")
    x, weight = random.standard_normal((2, 5, 5, 3, 3)).astype(bfloat16)
    for name, arrays in (("conv2d", (x, weight)), ("max_pool2d", (x, 2)), ("avg_pool2d", (x, 2))):
        result = getattr(nc, name)(*arrays, device=device)
        assert result.dtype == bfloat16
        assert_close(result, getattr(nc.reference, name)(*arrays))
    assert nc.conv2d(x, np.float16(weight), device=device).dtype == np.float32
    # Sums that lie halfway between two values, and what is not finite.
    pairs = np.float32([1, 2**-8, 1 + 2**-7, 2**-8, np.nan, 1, -np.inf, 1]).astype(bfloat16)
    sums = nc.conv1d(pairs, np.ones(2, bfloat16), stride=2, device=device)
    np.testing.assert_array_equal(np.float32(sums), [1, 1 + 2**-6, np.nan, -np.inf])


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_integers_beyond_32_bits_among_small_ones(order):
    x = np.arange(-144, 144).reshape(1, 16, 3, 6)
    x[0, 5, 1, 2], x[0, 9, 2, 0], x[0, 0, 0, 0] = 2**40 + 1, 2**31, -(2**31) - 1
    y = nc.conv2d(order(x), np.eye(16)[..., None, None], algorithm="gemm")
    assert_array_equal(y, x)


@pytest.mark.parametrize("empty", [(), []])
def test_an_empty_stride_is_a_pools_default(empty, random):
    x = random.random((1, 2, 6, 6), np.float32)
    for name in ("avg_pool2d", "max_pool2d"):
        pool, backward = getattr(nc, name), getattr(nc, f"{name}_backward")
        y = pool(x, 2, stride=empty)
        assert_array_equal(y, pool(x, 2, stride=2))
        assert_array_equal(backward(y, x, 2, empty), backward(y, x, 2, 2))
    assert_array_equal(nc.nn.MaxPool2d(2, empty)(x), y)


@pytest.fixture
def mapped(tmp_path):
    """Map a file of 4,096 numbers anew, from a given number on."""
    np.arange(4096, dtype=np.float32).tofile(tmp_path / "data")

    def mapped(start=0, mode="r+", name="data"):
        return np.memmap(tmp_path / name, np.float32, mode, offset=4 * start)

    return mapped


@pytest.mark.parametrize("view", [lambda array: array, np.asarray, lambda array: array[::-1]])
@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_out_may_not_map_an_inputs_bytes_again(name, view, mapped, tmp_path):
    (tmp_path / "link").hardlink_to(tmp_path / "data")
    shapes = {"x": (1, 2, 4, 4), "weight": (2, 2, 1, 1), "bias": (2,)}
    given = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
    given[name] = view(mapped(mode="r")[2030:][: given[name].size]).reshape(shapes[name])
    for file in ("data", "link"):
        out = view(mapped(2000, name=file)[:32]).reshape(1, 2, 4, 4)
        with pytest.raises(ValueError, match="same bytes of one file"):
            nc.conv2d(**given, out=out)
        with pytest.raises(ValueError, match="same bytes of one file"):
            nc.max_pool2d(mapped()[2000:2032].reshape(out.shape), 1, out=out)
    assert_array_equal(mapped(), np.arange(4096))


def test_out_may_map_other_bytes_of_an_inputs_file(mapped):
    x = mapped(mode="r")[:64:2].reshape(1, 2, 4, 4)
    expected = np.array(x)
    for out in (mapped(63)[:32], mapped(1)[:64:2], mapped(mode="c")[:32]):
        assert_array_equal(nc.max_pool2d(x, 1, out=out.reshape(x.shape)), expected)
        assert_array_equal(x, expected)
