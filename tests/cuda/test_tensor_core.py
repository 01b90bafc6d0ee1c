"""The tensor cores' instructions on their own, and then the kernels that use them."""

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import dispatch
from numbaconv.emulator import EmulatorError, Program
from numbaconv.emulator.counts import Counts
from tests.cuda.budget import cost_of
from tests.helpers import assert_close, dtype_named, fake_array, needs

pytest.importorskip("numba_cuda")
from numbaconv.cuda import _device
from numbaconv.cuda.common.intrinsics import advance
from numbaconv.cuda.conv import tensor_core
from numbaconv.cuda.conv.tensor_core import TILES, instructions
from numbaconv.cuda.conv.tensor_core.instructions import (
    commit_copies,
    global_address,
    load_matrices,
    load_transposed,
    shared_address,
    start_copy,
)
from numbaconv.cuda.runtime import emulated
from numbaconv.cuda.runtime.compiler import cuda, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch

pytestmark = needs("emulator")
DTYPES = "float16", "bfloat16", "float32"
# On a GPU, the instructions' tests hold the emulator's layouts to the hardware's.
on_cuda = pytest.mark.parametrize(
    "device", [each.name for each in nc.devices() if each.available and each.name != "cpu"]
)


def run_warp(device, function, *arrays):
    """GpuLaunch one warp, and return the last array."""
    if device == "emulator":
        runtime = emulated.Emulated()
    else:
        from numbaconv.cuda.runtime.gpu import Gpu

        runtime = Gpu(int(device[5:]))
    *inputs, result = (array.ravel() for array in arrays)
    with runtime.active():
        target = runtime.empty(result.size, result.dtype)
        runtime.launch(GpuLaunch(function, 1, 32, ()), *map(runtime.upload, inputs), target)
        runtime.download(target, result)
    return arrays[-1]


@on_cuda
@pytest.mark.parametrize("dtype", DTYPES)
def test_mma_is_a_matrix_product(device, dtype, random):
    """Each lane fetches its registers by the manual's formulas, from plain matrices of words."""
    mma = instructions.PRODUCTS[dtype]

    def product(a, b, c, d):
        group, member = cuda.threadIdx.x >> 2, cuda.threadIdx.x & 3
        top, bottom = 8 * group + member, 8 * (group + 8) + member
        left, low = 8 * group + 2 * member, 8 * (group + 8) + 2 * member
        d[left], d[left + 1], d[low], d[low + 1] = mma(
            a[top],
            a[bottom],
            a[top + 4],
            a[bottom + 4],
            b[top],
            b[top + 4],
            c[left],
            c[left + 1],
            c[low],
            c[low + 1],
        )

    product.__qualname__ = f"product_of_{dtype}"
    k = 8 if dtype == "float32" else 16
    a, b, c = (random.integers(-9, 9, shape) for shape in ((16, k), (8, k), (16, 8)))
    words = [each.astype(dtype_named(dtype)).view(np.uint32) for each in (a, b)]
    d = run_warp(device, kernel(product), *words, np.float32(c), np.empty((16, 8), np.float32))
    np.testing.assert_array_equal(d, a @ b.T + c)


def copy_and_load(load, groups_left=0, has_barrier=True, lanes=32):
    wait = instructions.wait_for_copies(groups_left)

    def function(rows, registers):
        lane = cuda.threadIdx.x
        shared = shared_address(cuda.shared.array(512, np.uint8, alignment=16))
        start_copy(shared + 16 * lane, global_address(advance(rows, 8 * lane)), 16 * (lane != 5))
        commit_copies()
        wait()
        if has_barrier:
            cuda.syncthreads()
        if lane < lanes:
            words = load(shared + 16 * (31 - lane))
            for number in range(4):
                registers[32 * number + lane] = words[number]

    function.__qualname__ = f"copy_{load is load_matrices}_{groups_left}_{has_barrier}_{lanes}"
    return kernel(function)


@on_cuda
@pytest.mark.parametrize("load", [load_matrices, load_transposed], ids=["plain", "transposed"])
def test_copies_and_matrix_loads(device, load):
    rows = np.arange(1, 257, dtype=np.uint16).reshape(32, 8)
    registers = run_warp(device, copy_and_load(load), rows, np.empty((4, 32), np.uint32))
    rows[5] = 0
    matrices = rows[::-1].reshape(4, 8, 8)
    np.testing.assert_array_equal(
        registers.view(np.uint16).reshape(4, 8, 8),
        matrices if load is load_matrices else matrices.mT,
    )


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ({"groups_left": 1}, "uninitialised read"),
        ({"has_barrier": False}, "race"),
        ({"lanes": 31}, "divergent warp"),
    ],
)
def test_planted_bugs(bug, message):
    with pytest.raises(EmulatorError, match=message):
        run_warp(
            "emulator",
            copy_and_load(load_matrices, **bug),
            np.ones(256, np.uint16),
            np.empty(128, np.uint32),
        )


@on_cuda
@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_each_tile_is_right_and_wastes_no_memory_traffic(
    device, tile, dtype, random, monkeypatch, replan
):
    counts, run = Counts(), Program.run

    def counted(program, *arguments):
        run(program, *arguments, counts if "tensor_core" in program.kernel.name else None)

    monkeypatch.setattr(Program, "run", counted)
    monkeypatch.setattr(tensor_core, "choose_tile", lambda *_: tile)
    replan(1)
    x, dy = (
        nc.channels_last(random.standard_normal((2, channels, 9, 8)).astype(dtype))
        for channels in (48, 144)
    )
    weight, options = (
        random.standard_normal((144, 48, 3, 3)).astype(dtype),
        {"device": device, "precision": "tf32"},
    )
    results = (
        nc.conv2d(x, weight, padding=1, **options),
        *nc.conv2d_backward(dy, x, weight, padding=1, **options),
    )
    expected = (
        nc.reference.conv2d(x, weight, padding=1),
        *nc.reference.conv2d_backward(dy, x, weight, padding=1),
    )
    for result, right in zip(results, expected, strict=True):
        assert_close(result, right, tolerance=1e-3)
    if device == "emulator":
        assert sum(line.shared_requests > 0 for line in counts.lines.values()) >= 3
        assert counts.total.bank_conflicts == 0
        moving = [line for line in counts.lines.values() if line.sectors]
        assert len(moving) >= 3  # the copies, and each kernel's stores
        assert all(line.used_bytes >= 0.9 * line.moved_bytes for line in moving)


@on_cuda
@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        # A stage spans several taps and several images, so every digit of a cursor carries.
        ((11, 3, 4, 5, 5), (5, 3, 3, 2, 3), {"stride": (1, 2, 2), "padding": (1, 0, 1)}),
        ((2, 80, 3, 3, 35), (6, 40, 2, 2, 1), {"dilation": (1, 2, 1), "padding": 1, "groups": 2}),
    ],
    ids=["short_axes", "long_axes"],
)
def test_cursors_carry(device, tile, x_shape, weight_shape, options, random, monkeypatch, replan):
    monkeypatch.setattr(tensor_core, "choose_tile", lambda *_: tile)
    replan(1)
    x, weight = (np.float16(random.integers(-2, 3, shape)) for shape in (x_shape, weight_shape))
    y = nc.reference.conv3d(x, weight, **options)
    dy = np.float16(random.integers(-1, 2, y.shape))
    expected = y, *nc.reference.conv3d_backward(dy, x, weight, **options)
    options = options | {"device": device, "algorithm": "tensor_core"}
    results = nc.conv3d(x, weight, **options), *nc.conv3d_backward(dy, x, weight, **options)
    for result, right in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, right)


def test_a_weight_gradient_uses_its_sectors_where_pixels_straddle_them():
    x, dy = (nc.channels_last(np.ones((2, channels, 7, 9), "f2")) for channels in (24, 40))
    weight = np.ones((40, 24, 3, 3), "f2")
    traces = nc.trace(nc.conv2d_backward)(dy, x, weight, padding=1, needs=["weight"])
    main = [trace for trace in traces if trace.name.startswith("tensor_core")]
    assert cost_of(main, x, dy, weight).used_share >= 0.9


@pytest.mark.parametrize(("filters", "taps", "stride"), [(64, 7, 2), (32, 3, 1)])
def test_a_first_layer_takes_fewer_instructions_than_with_gemm(filters, taps, stride):
    x = nc.channels_last(np.ones((1, 3, 19 * stride, 23 * stride), "f2"))
    weight, options = np.ones((filters, 3, taps, taps), "f2"), {"stride": stride, "padding": 1}
    chosen, by_gemm = (
        cost_of(nc.trace(nc.conv2d)(x, weight, **options, algorithm=name), x).instructions_per_byte
        for name in ("auto", "gemm")
    )
    assert chosen < 0.75 * by_gemm


@pytest.mark.parametrize(
    ("channels", "filters", "taps", "stride", "algorithms"),
    [
        (3, 64, 7, 2, ("tensor_core", "tiled", "tensor_core")),
        (3, 768, 16, 16, ("tensor_core", "tiled", "tensor_core")),
        (3, 64, 3, 2, ("gemm", "tiled", "gemm")),
        (3, 512, 1, 1, ("gemm", "tiled", "gemm")),
        (64, 12, 3, 2, ("gemm", "tensor_core", "gemm")),
    ],
)
def test_few_channels_are_padded_if_that_pays(channels, filters, taps, stride, algorithms):
    side = (224 - taps) // stride + 1
    x, dy = fake_array(8, channels, 224, 224), fake_array(8, filters, side, side)
    weight = fake_array(filters, channels, taps, taps)
    options = {"stride": stride, "precision": "tf32", "device": "emulator"}
    plans = [nc.explain(nc.conv2d, x, weight, **options)] + [
        nc.explain(nc.conv2d_backward, dy, x, weight, **options, needs=[need])
        for need in ("input", "weight")
    ]
    assert tuple(plan.algorithm for plan in plans) == algorithms


@pytest.mark.parametrize("need", ["forward", "weight"])
def test_the_padded_copy_keeps_the_memory_promise(need):
    """A whole batch's copy would be eight times the size of `x`."""
    x, dy = np.empty((256, 1, 255, 255), "f2"), np.empty((256, 16, 63, 63), "f2")
    weight, options = np.empty((16, 1, 7, 7), "f2"), {"stride": 4, "device": "emulator"}
    arguments = (nc.conv2d, x) if need == "forward" else (nc.conv2d_backward, dy, x)
    options |= {"algorithm": "tensor_core"} | ({} if need == "forward" else {"needs": [need]})
    plan = nc.explain(*arguments, weight, **options)
    assert plan.workspace_bytes <= x.nbytes + dy.nbytes + 64 * 2**20 < 8 * x.nbytes


@on_cuda
def test_tf32_rounds_to_nearest_and_only_when_asked(device):
    x, weight = np.zeros((1, 16, 2), np.float32), np.eye(16, dtype=np.float32)[..., None]
    x[0, 0] = 1 + 2**-12, 1 + 3 * 2**-12
    np.testing.assert_array_equal(nc.conv1d(x, weight, device=device), x)
    assert nc.conv1d(x, weight, device=device, precision="tf32")[0, 0].tolist() == [1, 1 + 2**-10]
    layer = nc.nn.Conv1d(16, 16, 1).to(device).set_precision("tf32")
    assert (
        nc.profile(layer, x.shape, measure=False).to_dict()["layers"][0]["algorithm"]
        == "tensor_core"
    )


@pytest.mark.parametrize(
    ("channels", "groups", "precision", "algorithm"),
    [
        (16, 1, "tf32", "tensor_core"),
        (16, 1, "full", "gemm"),
        (24, 2, "tf32", "gemm"),
        (32, 32, "tf32", "depthwise"),
    ],
)
def test_the_choice(channels, groups, precision, algorithm):
    arrays = fake_array(8, channels, 20, 20), fake_array(channels, channels // groups, 3, 3)
    assert (
        nc.explain(
            nc.conv2d, *arrays, groups=groups, precision=precision, device="emulator"
        ).algorithm
        == algorithm
    )


def test_an_older_gpu_uses_gemm(monkeypatch):
    runtime = emulated.Emulated()
    runtime.capability = 7, 5
    older = _device("emulator", "", runtime)
    monkeypatch.setattr(dispatch, "_emulator", lambda: older)
    x = np.ones((16, 16, 3, 3), np.float16)
    explanation = nc.explain(nc.conv2d, x, x, device="emulator")
    assert explanation.algorithm == "gemm"
    assert "sm_80" in explanation.passed_over["tensor_core"]


@pytest.mark.parametrize("precision", ["full", "tf32"])
def test_a_small_layer_still_fills_the_multiprocessors(precision, monkeypatch):
    blocks = []

    def record(self, launch, *arrays):
        if launch.kernel.py_func.__qualname__.startswith(("gemm", "tensor_core")):
            blocks.append(launch.blocks)

    monkeypatch.setattr(emulated.Emulated, "launch", record)
    x, weight = np.ones((1, 512, 7, 7), "f4"), np.ones((512, 512, 3, 3), "f4")
    nc.conv2d_backward(x, x, weight, padding=1, precision=precision, device="emulator")
    assert len(blocks) == 2
    assert min(blocks) >= 0.9 * emulated.MULTIPROCESSORS
