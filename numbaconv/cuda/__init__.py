"""The CUDA devices. NVIDIA's packages are imported only when one of them is asked for."""

from functools import partial
from typing import TYPE_CHECKING, Any

from numba import config

from numbaconv.core import arrays
from numbaconv.core.device import Device
from numbaconv.core.task import Epilogue, Extras, Plan, Planner, Task

if TYPE_CHECKING:
    from numbaconv.cuda.launch import Runtime

GPU_EXTRA = 'install the extra for your driver: pip install ".[cuda13]" or ".[cuda12]"'
EMULATOR_EXTRA = 'install NVIDIA\'s compiler, which needs no GPU: pip install ".[emulator]"'
NO_GPU = 'check the GPU and its driver with nvidia-smi, or use device="emulator"'
SIMULATOR = "Numba's CUDA simulator is on, and it compiles nothing"
NO_SIMULATOR = "unset NUMBA_ENABLE_CUDASIM and start Python again"


def emulator_device() -> Device:
    description = "the CUDA kernels, executed on the CPU"
    if config.ENABLE_CUDASIM:
        return Device("emulator", description, SIMULATOR, NO_SIMULATOR)
    if reason := _missing_compiler():
        return Device("emulator", description, reason, EMULATOR_EXTRA)
    from numbaconv.cuda.emulated import Emulated

    return _device("emulator", description, Emulated())


def find_gpus() -> tuple[int, Device]:
    """How many GPUs can be used and, for when that is none, the record that says why."""
    unavailable = partial(Device, "cuda", "an NVIDIA GPU")
    if config.ENABLE_CUDASIM:
        return 0, unavailable(SIMULATOR, NO_SIMULATOR)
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
    from numbaconv.cuda import tensor_core
    from numbaconv.cuda.ladder import ALGORITHMS

    algorithms = tuple(
        each._replace(
            planners={key: _on(runtime, planner) for key, planner in each.planners.items()}
        )
        for each in ALGORITHMS
    )
    if runtime.capability < tensor_core.LEAST_CAPABILITY:
        algorithms = tuple(
            each._replace(rejects=lambda task: "it needs a GPU of sm_80 or later")
            if each.name == "tensor_core"
            else each
            for each in algorithms
        )
    return Device(name, description, None, None, algorithms, runtime.multiprocessors)


def _on(runtime: "Runtime", planner: Planner) -> Planner:
    """Make a plan run on `runtime`. NumPy arrays are copied there and back; CuPy's stay put."""

    def plan(task: Task, multiprocessors: int) -> Plan:
        inner, operands = planner(task, multiprocessors), len(task.operands)

        def run(*given: Any, extras: Extras) -> None:
            stays = arrays.on_gpu(given[0])

            def flat(array: Any) -> Any:
                return arrays.flat(array) if stays else runtime.upload(arrays.flat(array))

            with runtime.active():
                if extras.epilogue:
                    addend, relu, gate = extras.epilogue
                    addend, gate = (each if each is None else flat(each) for each in (addend, gate))
                    extras = extras._replace(epilogue=Epilogue(addend, relu, gate))
                if stays:
                    inner.run(runtime, *map(flat, given), extras=extras)
                    return
                results = [runtime.empty(array.size, array.dtype) for array in given[operands:]]
                inner.run(runtime, *map(flat, given[:operands]), *results, extras=extras)
                for result, destination in zip(results, given[operands:], strict=True):
                    runtime.download(result, arrays.flat(destination))

        return inner._replace(run=run)

    return plan
