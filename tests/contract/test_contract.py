"""The results that every algorithm of every device must give. A new one is tested here too."""

from itertools import product

import numba
import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core.formulas import activations, batch_norm
from numbaconv.core.task import Pass
from numbaconv.cpu import simd
from numbaconv.cpu.common.microkernel import KC
from numbaconv.functional import losses
from numbaconv.nn.kernels import Kernels
from numbaconv.profiling.checking import ReferenceKernels
from tests.helpers import MODES, ORDERS, TOLERANCES, assert_close, dtype_named, on_device

LANES = simd.lanes(4)
CPU_ONLY = {Pass.RESIZE, Pass.SOFTMAX}
# No public function has these.
PRIVATE_PASSES = {Pass.APPLY, Pass.FORMULA_SUM, Pass.CROSS_ENTROPY, *CPU_ONLY}
WIDTHS = range(1, simd.MAX_VECTORS + 1)


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


# The function's stem, the shapes of x and of the weight, and the options.
CPU_EDGES = [
    # Columns and rows at the edges of each tile. In turn, each pass has these as its columns.
    *(
        ("conv", (1, channels, 3, 4), (channels, channels, 2, 2), {"padding": 1})
        for channels in around(*(vectors * LANES for vectors in WIDTHS))
    ),
    *(
        ("conv", (1, rows, rows), (vectors * LANES, rows, 1), {})
        for vectors in WIDTHS
        for rows in around(simd.tile_height(vectors))
    ),
    *(("conv", (1, depth, 3), (5, depth, 1), {}) for depth in around(KC)),
    *(("conv", (1, 2, depth), (3, 2, 1), {}) for depth in around(KC)),
    # Here each tap is a tap group of its own.
    ("conv", (3, 160, 4, 3), (96, 160, 3, 3), {"padding": 1}),
    ("conv", (2, 96, 5, 5), (96, 96, 3, 3), {"padding": 2, "stride": 2, "dilation": (1, 2)}),
    ("conv", (4, 20, 5, 5), (40, 20, 5, 5), {}),
    # Winograd: whole and ragged tiles, blocks of K, chunks, a filter for each item, and layers.
    *(("conv", (2, 17, size, 8), (LANES, 17, 3, 3), {"padding": 1}) for size in around(8)),
    ("conv", (1, 161, 7, 7), (128, 161, 3, 3), {"padding": 1}),
    ("conv", (2, 33, 21, 18), (20, 33, 3, 3), {"padding": (4, 0), "dilation": (2, 3)}),
    (
        "conv",
        (1, 18, 4, 8, 12),
        (LANES, 18, 2, 3, 3),
        {"padding": (0, 1, 1), "dilation": (2, 1, 1)},
    ),
    ("conv", (1, 18, 8, 8), (17, 18, 3, 3), {"padding": 1, "padding_mode": "circular"}),
    # Depthwise tiles, and channel blocks that run on into the next image.
    *(
        ("conv", (3, channels, 5, width), (channels, 1, 3, 3), {"groups": channels, **options})
        for channels, width in zip(around(LANES), (7, 16, 25), strict=True)
        for options in ({"padding": 1}, {"padding": [(1, 1), (5, 2)], "stride": 2})
    ),
    (
        "conv",
        (2, 5, 3, 4, 19),
        (5, 1, 2, 2, 3),
        {"groups": 5, "padding": 2, "padding_mode": "reflect"},
    ),
    ("conv_transpose", (2, 5, 9), (5, 1, 3), {"groups": 5, "stride": 2, "output_padding": 1}),
    # Narrow groups: ragged vectors, groups that straddle two, and several filters for each channel.
    *(
        (
            "conv",
            (2, groups * channels, 5, 9),
            (groups * filters, channels, 3, 3),
            {"groups": groups, "padding": 1},
        )
        for groups, channels, filters in [
            (19, 4, 4),
            (7, 3, 5),
            (37, 1, 2),
            (5, 6, 1),
            (2, LANES // 2, LANES + 1),
        ]
    ),
    # Matrix-vector products.
    *(("conv", (rows, 4 * LANES + 3, 1), (LANES + 11, 4 * LANES + 3, 1), {}) for rows in (1, 8)),
    # A stencil's tile.
    *(("conv", (1, 1, size), (1, 1, 1), {}) for size in around(8 * LANES)),
]
CUDA_EDGES = [
    # The rows and columns of each tile, in turn for each pass; a block of K; a halo's tile.
    *(("conv", (1, 4, size), (size, 4, 1), {}) for size in around(32, 64, 128)),
    *(("conv", (1, size, 3), (4, size, 1), {}) for size in around(8, 64, 128)),
    *(("conv", (1, 1, size, size), (1, 1, 3, 3), {"padding": 1}) for size in around(32)),
    *(("conv", (1, 2, size), (2, 1, 5), {"padding": 2, "groups": 2}) for size in around(1024)),
    *(
        ("conv", (2, size, 5, 6), (size, 1, 3, 2), {"groups": size, "stride": (2, 1), "padding": 1})
        for size in around(8)
    ),
    # A stencil's patches: each count of filters, a ragged four, and groups.
    *(("conv", (2, 2, 9, 5), (filters, 2, 3, 2), {"padding": 1}) for filters in (1, 3, 6)),
    ("conv", (2, 4, 17, 35), (4, 2, 3, 3), {"groups": 2, "stride": 2, "padding": (1, 2)}),
    # Depthwise patches, whole and ragged.
    ("conv", (2, 5, 9, 4), (5, 1, 3, 3), {"groups": 5, "padding": [(1, 1), (4, 0)]}),
    ("conv", (2, 48, 8, 5), (48, 1, 3, 3), {"groups": 48, "stride": 2, "padding": (1, 2)}),
    (
        "conv",
        (2, 4, 4, 5, 3),
        (4, 1, 2, 3, 2),
        {"groups": 4, "dilation": (2, 1, 1), "padding": 1, "padding_mode": "circular"},
    ),
]
CONVOLUTIONS = [
    *(("conv", (2, 3, 9, 8), (5, 3, 4, 3), {"padding": 2, "padding_mode": m}) for m in MODES),
    *(("conv", (3, 2, 3), (4, 2, 2), {"padding": [(9, 7)], "padding_mode": m}) for m in MODES),
    ("conv", (2, 1, 1, 1), (1, 1, 1, 1), {}),
    ("conv", (2, 20, 11, 9), (18, 20, 3, 2), {"stride": (2, 3), "padding": [(0, 2), (1, 0)]}),
    ("conv", (2, 3, 19, 17), (8, 3, 7, 5), {"stride": (2, 4), "padding": (3, 2)}),
    ("conv", (2, 2, 13, 14), (6, 2, 2, 3), {"stride": (4, 2), "dilation": (1, 2)}),
    ("conv", (2, 16, 7, 8), (32, 16, 1, 1), {"stride": 2}),
    ("conv", (2, 16, 7, 8), (16, 16, 1, 1), {"stride": 3, "padding": 1}),
    ("conv", (1, 18, 6, 7), (17, 18, 3, 3), {"dilation": (12, 9), "padding": "same"}),
    ("conv", (2, 4, 90), (5, 4, 2), {"dilation": 40, "padding": "causal"}),
    ("conv", (2, 12, 6, 5), (18, 4, 3, 3), {"groups": 3, "padding": "same", "stride": 2}),
    ("conv", (2, 32, 5, 5), (64, 16, 3, 3), {"groups": 2}),
    ("conv", (2, 7, 6, 6), (14, 1, 3, 3), {"groups": 7, "padding": 1, "padding_mode": "reflect"}),
    (
        "conv",
        (2, 4, 5, 6, 7),
        (6, 2, 2, 3, 2),
        {
            "stride": (1, 2, 3),
            "padding": [(1, 0), (2, 1), (0, 3)],
            "dilation": (2, 1, 3),
            "groups": 2,
            "padding_mode": ("circular", "zeros", "symmetric"),
        },
    ),
    ("conv", (2, 2, 5, 6, 7), (6, 2, 2, 3, 2), {"stride": (2, 1, 3), "padding": (1, 0, 1)}),
    ("conv_transpose", (2, 20, 4, 5), (20, 16, 2, 2), {"stride": 2}),
    ("conv_transpose", (2, 6, 4, 5), (6, 2, 2, 3), {"stride": (3, 2), "output_padding": (2, 1)}),
    ("conv_transpose", (2, 6, 5), (6, 16, 3), {"dilation": 3, "output_padding": 2, "padding": 1}),
    (
        "conv_transpose",
        (1, 4, 3, 3, 2),
        (4, 3, 3, 1, 4),
        {"stride": 2, "padding": "same", "groups": 2},
    ),
    *(
        (
            "conv_transpose",
            (2, 3, 4, 5),
            (3, 4, 3, 4),
            {"stride": 2, "padding": 2, "padding_mode": m},
        )
        for m in MODES
    ),
]

POOLS = [
    *(
        (f"{kind}_pool", shape, options)
        for kind in ("max", "avg")
        for shape, options in [
            *(((2, channels, 4, 6), {"kernel_size": 2}) for channels in (1, *around(LANES))),
            ((3, 2 * LANES + 1, 5, 6), {"kernel_size": 3, "stride": 2, "padding": 1}),
            ((2, 3, 9, 5), {"kernel_size": 3, "stride": 1, "padding": (1, 0)}),
            ((2, 3, 9, 8), {"kernel_size": (3, 2), "stride": (2, 1), "padding": [(1, 2), (0, 1)]}),
            ((2, 3, 10, 7), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
            ((2, 2, 50), {"kernel_size": 3, "stride": 7, "dilation": 4, "padding": "same"}),
            ((1, 3, 5, 6, 7), {"kernel_size": (2, 3, 2), "stride": 1, "dilation": (2, 1, 3)}),
        ]
    ),
    ("avg_pool", (2, 3, 7, 7), {"kernel_size": 4, "padding": 3, "count_include_pad": False}),
    ("avg_pool", (2, 3, 7, 7), {"kernel_size": 2, "ceil_mode": True, "divisor_override": 3}),
    *(
        case
        for kind in ("max", "avg")
        for case in [
            (f"adaptive_{kind}_pool", (2, 3, 11, 4), {"output_size": (4, 7)}),
            (f"adaptive_{kind}_pool", (3, 3, 11, 14), {"output_size": (4, 3)}),
            (f"adaptive_{kind}_pool", (2, 3, 5, 6, 4), {"output_size": (3, None, 1)}),
            (f"adaptive_{kind}_pool", (2, 3, 45, 31), {"output_size": (4, 2)}),
            (f"adaptive_{kind}_pool", (1, 3, 41, 5), {"output_size": (38, 4)}),
            (f"global_{kind}_pool", (2, 5, 9, 8), {}),
            (f"global_{kind}_pool", (2, 3, 33, 32), {}),
            (
                f"{kind}_pool",
                (1, 2, 9, 14, 30),
                {"kernel_size": (8, 12, 11), "dilation": (1, 1, 2), "padding": 1, "stride": 3},
            ),
        ]
    ),
]


def calls(device, dtype, random):
    """Every case and pass as (function name, arrays, options)."""

    def noise(shape):
        return random.standard_normal(shape).astype(dtype)

    edges = CPU_EDGES if device == "cpu" else CUDA_EDGES
    for stem, x_shape, weight_shape, options in CONVOLUTIONS + edges:
        name, x, weight = f"{stem}{len(x_shape) - 2}d", noise(x_shape), noise(weight_shape)
        dy = noise(getattr(nc.reference, name)(x, weight, **options).shape)
        yield name, (x, weight, noise(dy.shape[1])), options
        for needed in (["input"], ["weight"], ["bias"], ["weight", "bias"])[
            : 3 + (device == "cpu")
        ]:
            yield f"{name}_backward", (dy, x, weight), options | {"needs": needed}
    for stem, x_shape, options in POOLS:
        name, x = f"{stem}{len(x_shape) - 2}d", noise(x_shape)
        dy = noise(getattr(nc.reference, name)(x, **options).shape)
        yield name, (x,), options
        yield f"{name}_backward", (dy, x), options
        if stem in ("max_pool", "adaptive_max_pool"):
            yield name, (x,), options | {"return_indices": True}
            _, indices = getattr(nc.reference, name)(x, **options, return_indices=True)
            yield f"{name}_backward", (dy, x), options | {"indices": indices}


def results_of(function, *arrays, **options):
    results = function(*arrays, **options)
    results = results if isinstance(results, tuple) else [results]
    return [result for result in results if result is not None]


def is_spared(task, dtype):
    """`depthwise` compiles anew for each width of filter. Only the usual build gets them all."""
    is_usual_build = dtype == np.float32 and not numba.config.CPU_NAME
    width = task.problem.windows[-1]
    return not is_usual_build and (width.size, width.dilation, width.stride > 2) != (3, 1, False)


RUNS = [("float32", "this one"), ("float32", "another"), ("float64", "another")]
TENSOR_CORE_RUNS = [("float16", "this one"), ("bfloat16", "another"), ("tf32", "another")]


@pytest.mark.parametrize(
    ("device", "algorithm", "dtype", "machine"),
    [
        on_device(
            device.name,
            device.name,
            algorithm,
            *run,
            id="-".join([device.name, algorithm.name, *run]),
        )
        for device in nc.devices()
        for algorithm in device.algorithms
        for run in (TENSOR_CORE_RUNS if algorithm.name == "tensor_core" else RUNS)
    ],
)
def test_contract(device, algorithm, dtype, machine, random, guarded, replan):
    precision, tolerance = ({"precision": "tf32"}, 1e-3) if dtype == "tf32" else ({}, None)
    dtype = dtype_named("float32" if precision else dtype)
    if machine != "this one":
        # Tiny limits bring out the edges of blocks and splits; few multiprocessors, the big tiles.
        tiny = {"SMALLEST_PART": 1, "BLOCK_BYTES": 6000, "BLOCK_ROWS": 7, "SHORTEST_SPLIT": 1}
        replan(5 if device == "cpu" else 1, **tiny)
    served, repeated = set(), set()
    for (name, arrays, options), order in product(calls(device, dtype, random), ORDERS):
        arrays = [ORDERS[order](array) if array.ndim > 2 else array for array in arrays]
        function = getattr(nc, name)
        placement = {"device": device} | (precision if "conv" in name else {})
        step, *_ = function.prepare(*arrays, **options, **placement).steps
        if algorithm.rejection(step.task):
            continue
        if (device, algorithm.name) == ("cpu", "depthwise") and is_spared(step.task, dtype):
            continue
        served.add(step.task.pass_)
        context = f"in {name} {step.task.problem}, {step.task.pass_}, {order}"
        before = [array.copy() for array in arrays]
        expected = results_of(getattr(nc.reference, name), *arrays, **options)
        options = options | placement | {"algorithm": algorithm.name}
        results = results_of(function, *arrays, **options)
        # The emulator is slow, so it repeats only the first call of each pass and memory order.
        if device != "emulator" or (step.task.pass_, order) not in repeated:
            repeated.add((step.task.pass_, order))
            again = results_of(function, *arrays, **options)
            for result, repeat in zip(results, again, strict=True):
                assert result.tobytes() == repeat.tobytes(), context
        guarded()
        for result, right in zip(results, expected, strict=True):
            if right.dtype == np.int64:
                np.testing.assert_array_equal(result, right, context, strict=True)
            else:
                assert result.dtype == dtype, context
                assert_close(result, right, context, tolerance)
        for array, original in zip(arrays, before, strict=True):
            np.testing.assert_array_equal(array, original, context)
    too_wide = {Pass.MAX_INPUT} if (algorithm.name, dtype) == ("separable", "float64") else set()
    assert served == set(algorithm.planners) - PRIVATE_PASSES - too_wide


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_formulas(device, dtype, random, guarded, replan):
    replan(3, SMALLEST_PART=1, SHORTEST_SPLIT=1)
    dtype = dtype_named(dtype)
    kernels, oracle = Kernels(device), ReferenceKernels()
    shapes = [(2, 1, 3), (37, 5), *((3, channels, 9, 7) for channels in around(LANES))]
    for shape, order in product(shapes, ORDERS.values()):
        operands = random.standard_normal((2, *shape)).astype(dtype)
        operands = [order(array) if array.ndim > 2 else array for array in operands]
        means = list(random.random((3, shape[1])).astype(np.promote_types(dtype, "f4")))
        for method, arguments in [
            ("apply", (activations.add_relu, operands)),
            ("apply", (batch_norm.normalise_add_relu, operands, means)),
            ("channel_sums", (batch_norm.normalise_sums, 2, operands, means[:1])),
        ]:
            results, expected = (getattr(each, method)(*arguments) for each in (kernels, oracle))
            guarded()
            assert_close(np.array(results), np.array(expected), f"in {method} of {shape}")


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_cross_entropy(device, dtype, random, guarded):
    for shape, order in product([(3, 1), (5, 37), (2, 1001), (2, 19, 5, 7)], ORDERS.values()):
        logits = (1000 + 4 * random.standard_normal(shape)).astype(dtype_named(dtype))
        labels = random.integers(0, shape[1], shape[:1] + shape[2:])
        given = order(logits) if logits.ndim > 2 else logits
        dlogits, each = losses.cross_entropy(given, labels, device)
        guarded()
        weights = np.exp(logits.astype(np.float64) - 1000)
        probabilities = weights / weights.sum(axis=1, keepdims=True)
        is_label = np.moveaxis(np.eye(shape[1])[labels], -1, 1)
        assert_close(dlogits, (probabilities - is_label) / labels.size)
        assert_close(each, -np.log((probabilities * is_label).sum(axis=1, keepdims=True)))


def test_cross_entropy_of_values_that_are_not_finite(device):
    logits = np.float32([[0, 0, -np.inf], [0, 0, -np.inf], [0, np.nan, 1], [0, np.inf, 1]])
    dlogits, each = losses.cross_entropy(logits, np.array([0, 2, 0, 0]), device)
    np.testing.assert_allclose(each[:, 0], [np.log(2), np.inf, np.nan, np.nan], rtol=1e-6)
    np.testing.assert_array_equal(8 * dlogits, [[-1, 1, 0], [1, 1, -2], *[[np.nan] * 3] * 2])


def test_every_device_serves_every_pass():
    for device in filter(lambda device: device.available, nc.devices()):
        served = {pass_ for each in device.algorithms for pass_ in each.planners}
        assert served == set(Pass) - (set() if device.name == "cpu" else CPU_ONLY)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 1.001])
def test_the_comparison_can_fail(wrong):
    with pytest.raises(AssertionError):
        assert_close(np.float32([1, wrong]), np.ones(2))
