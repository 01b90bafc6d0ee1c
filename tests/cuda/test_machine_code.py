"""Every CUDA kernel, compiled to machine code for six generations of GPU. This needs no GPU."""

import gc
import re
import subprocess
from collections import Counter
from contextlib import ExitStack
from functools import cache
from importlib.metadata import PackageNotFoundError, files
from itertools import product
from unittest import mock

import numpy as np
import pytest

import numbaconv as nc
from numbaconv import dispatch
from numbaconv.core.formulas import batch_norm, updates
from numbaconv.functional import elementwise, losses
from tests.helpers import ORDERS, dtype_named, needs

pytestmark = needs("emulator")
CAPABILITIES = (7, 5), (8, 0), (9, 0)
MORE_CAPABILITIES = (8, 6), (10, 0), (12, 0)  # only for the tuned kernels' spills
ALL_CAPABILITIES = sorted(CAPABILITIES + MORE_CAPABILITIES)
TUNED = "gemm", "tiled", "depthwise", "stencil"
MEMORY_BOUND = "normalise", "adam", "sum_", "add_partial_sums", "pack", "finish_splits", "cross"
IN_REGISTERS = *TUNED, *MEMORY_BOUND, "tensor_core", "patch", "adaptive"  # by the start of a name
# An H100 has time for 4 instructions. TF32 must also round each factor that it loads.
MOST_FOR_EACH_HMMA = {"float16": 4, "bfloat16": 4, "float32": 8.5}


@cache
def tool(package, name):
    try:
        return next(path.locate() for path in files(package) if path.stem == name)
    except PackageNotFoundError:
        pytest.skip('needs the extra "sass"')


@cache
def launches(dtype, tile=None):
    """Each kernel that some call launches, with its signature. Nothing is run."""
    from numbaconv.cuda.conv import gemm
    from numbaconv.cuda.runtime import emulated

    found = {}

    def record(self, launch, *arrays):
        found[launch.kernel.py_func.__qualname__] = launch.kernel, launch.signature(arrays)

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(emulated.Emulated, "launch", record))
        if tile:
            patches.enter_context(mock.patch.object(gemm, "choose_tile", return_value=tile))
        patches.callback(dispatch._choose.cache_clear)
        dispatch._choose.cache_clear()
        for order, algorithm in product(ORDERS.values(), ["gemm"] if tile else [*TUNED, "direct"]):
            x, groups = order(np.ones((2, 8, 40, 40), dtype)), 8 if algorithm == "depthwise" else 1
            weight = np.ones((8, 8 // groups, 3, 3), dtype)
            options = {"groups": groups, "algorithm": algorithm, "device": "emulator"}
            for geometry in (
                {"stride": 2 if algorithm == "stencil" else 4},
                {"padding": 1, "padding_mode": "reflect"},
            ):
                y = nc.conv2d(x, weight, **geometry, **options)
                needed = ["input", "bias"] + ["weight"] * (algorithm != "tiled")
                nc.conv2d_backward(y, x, weight, **geometry, **options, needs=needed)
        pools = [*product(("max_pool2d", "avg_pool2d"), (4, 40))]
        if dtype == "float32":  # the tuned ones
            pools += product(("max_pool2d", "avg_pool2d"), [2])
            pools += product(("adaptive_max_pool2d", "adaptive_avg_pool2d"), [1, 7])
        for name, size in () if tile else pools:
            y = getattr(nc, name)(x, size, device="emulator")
            getattr(nc, f"{name}_backward")(y, x, size, device="emulator")
        if not tile:
            launch_formulas(x)
            nc.conv2d(*np.ones((2, 8, 64, 3, 3), dtype), device="emulator", algorithm="gemm")
    return found


def launch_formulas(x):
    ones = np.ones(x.shape[1], np.promote_types(x.dtype, np.float32))
    elementwise.apply(batch_norm.normalise_add_relu, [x, x], [ones] * 3, "emulator")
    elementwise.channel_sums(batch_norm.normalise_sums, 2, [x, x], [ones], "emulator")
    losses.cross_entropy(x, np.zeros(x[:, 0].shape, np.int64), "emulator")
    elementwise.update(updates.adam, [x] * 4, [ones] * 8, [x.copy("K")] * 3, "emulator")


def every_launch(dtype):
    from numbaconv.cuda.conv.gemm import FLOAT32_TILES, FLOAT64_TILES

    found = dict(launches(dtype))
    for tile in {"float16": (), "float32": FLOAT32_TILES, "float64": FLOAT64_TILES}[dtype]:
        found |= launches(dtype, tile)
    return found


@cache
def tensor_core_launches(dtype):
    from numbaconv.cuda.conv import tensor_core
    from numbaconv.cuda.runtime import emulated

    found = {}

    def record(self, launch, *arrays):
        if (name := launch.kernel.py_func.__qualname__).startswith("tensor_core"):
            found[name] = launch.kernel, launch.signature(arrays)

    x, options = (
        np.ones((16, 16, 3, 3), dtype_named(dtype)),
        {"device": "emulator", "precision": "tf32"},
    )
    for tile in tensor_core.TILES:
        with (
            mock.patch.object(emulated.Emulated, "launch", record),
            mock.patch.object(tensor_core, "choose_tile", return_value=tile),
        ):
            nc.conv2d_backward(x, x, x, padding=1, **options)
        dispatch._choose.cache_clear()
    return found


def ptx_for(kernel, signature, capability, written_for=None):
    """NVIDIA's compiler writes one PTX for all GPUs before sm_100, and one for those from it on."""
    from numbaconv.cuda.runtime import compiler

    written_for = written_for or ((9, 0) if capability < (10, 0) else (10, 0))
    text = compiler.ptx(kernel, signature, written_for)
    return re.sub(r"\.target sm_\d+", ".target sm_{}{}".format(*capability), text)


def assemble(kernel, signature, capability, folder, written_for=None):
    """The assembler's report, and the path of the machine code."""
    source, binary = folder / "kernel.ptx", folder / "kernel.cubin"
    source.write_text(ptx_for(kernel, signature, capability, written_for))
    command = tool("nvidia-cuda-nvcc", "ptxas"), "-v", "-arch", "sm_{}{}".format(*capability)
    report = subprocess.run([*command, source, "-o", binary], capture_output=True, text=True)
    assert report.returncode == 0, report.stderr
    return report.stderr, binary


def disassemble(binary):
    return subprocess.check_output(
        [tool("nvidia-cuda-nvdisasm", "nvdisasm"), "-c", binary], text=True
    )


def main_loop(listing, multiply="FFMA"):
    """The instructions of the outermost loop that has the most multiply-adds, counted by name."""
    names, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.search(r"\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)", line):
            names.append(instruction[1])
            target = re.search(r"BRA.*(\.L\w+)", line)
            if target and target[1] in labels:
                loops.append(Counter(names[labels[target[1]] :]))
    return max(loops, key=lambda loop: (loop[multiply], loop.total()))


def faults(name, kernel, signature, capability, folder, written_for=None):
    report, _ = assemble(kernel, signature, capability, folder, written_for)
    local_bytes = re.search(r"(\d+) bytes stack frame, (\d+) bytes spill", report).groups()
    if name.startswith(IN_REGISTERS) and local_bytes != ("0", "0"):
        yield f"{name} uses local memory: {local_bytes} bytes of stack and spills"
    if "float64" not in str(signature) and ".f64" in ptx_for(kernel, signature, capability):
        yield f"{name} does float64 arithmetic"


@pytest.mark.parametrize("capability", ALL_CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_no_spill_and_no_stray_float64(dtype, capability, tmp_path):
    found = every_launch(dtype).items()
    if capability in MORE_CAPABILITIES:
        found = [(name, pair) for name, pair in found if name.startswith(IN_REGISTERS)]
    assert not [
        fault for name, pair in found for fault in faults(name, *pair, capability, tmp_path)
    ]


@pytest.mark.parametrize("capability", [(7, 5), (12, 0)], ids="sm_{0[0]}{0[1]}".format)
def test_one_ptx_can_stand_for_several_targets(capability):
    from numbaconv.cuda.runtime import compiler

    launch = every_launch("float32")["gemm_weight_128x128_float32_vec4"]
    own, shared = (
        re.findall(r"^\t[a-z][\w.]+", write(*launch, capability), re.MULTILINE)
        for write in (compiler.ptx, ptx_for)
    )
    assert len(own) > 512
    assert own == shared


@pytest.mark.parametrize("capability", MORE_CAPABILITIES[1:], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("loads", ["vec4", "scalar"])
def test_the_weight_gradient_does_not_spill_from_older_ptx_either(loads, capability, tmp_path):
    name = f"gemm_weight_128x128_float32_{loads}"
    pair = every_launch("float32")[name]
    assert not list(faults(name, *pair, capability, tmp_path, written_for=(9, 0)))


def test_no_kernel_is_left_out():
    launched = every_launch("float32") | tensor_core_launches("float32")
    compiled = {kernel.py_func.__code__ for kernel, _ in launched.values()}
    dispatcher = type(next(iter(launches("float32").values()))[0])
    declared = {
        each.py_func.__code__
        for each in gc.get_objects()
        if type(each) is dispatcher
        and str(each.py_func.__module__).startswith("numbaconv")
        and not each.targetoptions.get("device")
    }
    assert declared == compiled


def test_both_faults_are_noticed(tmp_path):
    from numbaconv.cuda.runtime.compiler import cuda, kernel, signature

    @kernel
    def gemm_with_faults(x, count):
        table, total = cuda.local.array(64, np.float32), 0.0
        for index in range(count):
            table[index] = x[index]
            total += table[index // 3] * 0.1
        x[0] = total

    types = signature((np.dtype(np.float32),), (1,))
    found = [*faults("gemm_with_faults", gemm_with_faults, types, (9, 0), tmp_path)]
    assert ["local memory" in found[0], "float64" in found[1]] == [True, True]


@pytest.mark.parametrize("capability", CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("stem", ["gemm", "gemm_weight"])
@pytest.mark.parametrize("loads", ["vec4", "scalar"])
def test_the_largest_tile_mostly_multiplies(stem, loads, capability, tmp_path):
    kernel, signature = every_launch("float32")[f"{stem}_128x128_float32_{loads}"]
    _, binary = assemble(kernel, signature, capability, tmp_path)
    loop = main_loop(disassemble(binary))
    assert loop["FFMA"] >= 512
    assert loop["FFMA"] / loop.total() >= 0.8, loop


@pytest.mark.parametrize("capability", CAPABILITIES[1:], ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_tensor_cores_are_fed_and_used(dtype, capability, tmp_path):
    found = tensor_core_launches(dtype)
    assert len(found) == 6
    for name, (kernel, signature) in found.items():
        assert not list(faults(name, kernel, signature, capability, tmp_path))
        loop = main_loop(disassemble(tmp_path / "kernel.cubin"), "HMMA")
        load = "LDS" if "weight" in name and dtype == "float32" else "LDSM"
        assert min(loop["HMMA"] // 16, loop[load], loop["LDGSTS"]) > 0, (name, loop)
        if "128x128" in name:
            assert loop.total() <= MOST_FOR_EACH_HMMA[dtype] * loop["HMMA"], (name, loop)


@pytest.mark.parametrize("capability", MORE_CAPABILITIES, ids="sm_{0[0]}{0[1]}".format)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_the_tensor_cores_do_not_spill_elsewhere(dtype, capability, tmp_path):
    for name, pair in tensor_core_launches(dtype).items():
        assert not list(faults(name, *pair, capability, tmp_path))
