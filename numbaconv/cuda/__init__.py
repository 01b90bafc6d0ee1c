"""The CUDA devices. NVIDIA's packages are imported only when one of them is asked for."""

from functools import partial
from typing import TYPE_CHECKING, Any

from numbaconv import arrays
from numbaconv.algorithm import Plan, Planner, Task
from numbaconv.device import Device

if TYPE_CHECKING:
    from numbaconv.cuda.launch import Runtime

GPU_EXTRA = 'install the extra for your driver: pip install ".[cuda13]" or ".[cuda12]"'
EMULATOR_EXTRA = 'install NVIDIA\'s compiler, which needs no GPU: pip install ".[emulator]"'
NO_GPU = 'check the GPU and its driver with nvidia-smi, or use device="emulator"'


def emulator_device() -> Device:
    description = "the CUDA kernels, executed on the CPU"
    if reason := _missing_compiler():
        return Device("emulator", description, reason, EMULATOR_EXTRA)
    from numbaconv.cuda.emulated import Emulated

    return _device("emulator", description, Emulated())


def find_gpus() -> tuple[int, Device]:
    """How many GPUs can be used and, for when that is none, the record that says why."""
    unavailable = partial(Device, "cuda", "an NVIDIA GPU")
    try:
        import cupy
    except ImportError as error:
        return 0, unavailable(f"CuPy cannot be imported ({_first_line(error)})", GPU_EXTRA)
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return 0, unavailable(f"no GPU or driver was found ({_first_line(error)})", NO_GPU)
    if reason := _missing_compiler():
        return 0, unavailable(reason, GPU_EXTRA)
    return count, unavailable("no GPU was found", NO_GPU)


def current_gpu() -> int:
    import cupy

    return cupy.cuda.runtime.getDevice()


def gpu_device(number: int) -> Device:
    from numbaconv.cuda.gpu import Gpu

    gpu = Gpu(number)
    return _device(f"cuda:{number}", "{}, sm_{}{}".format(gpu.name, *gpu.capability), gpu)


def _missing_compiler() -> str | None:
    try:
        import numba_cuda  # noqa: F401  (without it, `numba.cuda` is Numba's own, older target)

        from numbaconv.cuda import toolchain

        toolchain.check_compiler()
    except (ImportError, OSError, RuntimeError) as error:
        return f"numba-cuda or its compiler cannot be loaded ({_first_line(error)})"
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _device(name: str, description: str, runtime: "Runtime") -> Device:
    from numbaconv.cuda.ladder import ALGORITHMS

    algorithms = tuple(
        each._replace(
            planners={key: _on(runtime, planner) for key, planner in each.planners.items()}
        )
        for each in ALGORITHMS
    )
    return Device(name, description, None, None, algorithms, runtime.multiprocessors)


def _on(runtime: "Runtime", planner: Planner) -> Planner:
    """Make a plan run on `runtime`. NumPy arrays are copied there and back; CuPy's stay put."""

    def plan(task: Task, multiprocessors: int) -> Plan:
        inner, operands = planner(task, multiprocessors), len(task.operands)

        def run(*given: Any) -> None:
            with runtime.active():
                if arrays.on_gpu(given[0]):
                    inner.run(runtime, *map(arrays.flat, given))
                else:
                    run_on_copies([*map(arrays.flat, given)])

        def run_on_copies(flat: list[Any]) -> None:
            results = [runtime.empty(array.size, array.dtype) for array in flat[operands:]]
            inner.run(runtime, *map(runtime.upload, flat[:operands]), *results)
            for result, destination in zip(results, flat[operands:], strict=True):
                runtime.download(result, destination)

        return Plan(run, inner.workspace_bytes)

    return plan
