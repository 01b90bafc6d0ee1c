"""The CUDA devices. NVIDIA's packages are imported only when one of them is asked for."""

from functools import partial
from typing import TYPE_CHECKING

from numbaconv.core.device import Device
from numbaconv.cuda.runtime.availability import first_line, is_simulator_on, missing_compiler

if TYPE_CHECKING:
    from numbaconv.cuda.runtime.launch import Runtime

GPU_EXTRA = 'install the extra for your driver: pip install ".[cuda13]" or ".[cuda12]"'
EMULATOR_EXTRA = 'install NVIDIA\'s compiler, which needs no GPU: pip install ".[emulator]"'
NO_GPU = 'check the GPU and its driver with nvidia-smi, or use device="emulator"'
SIMULATOR = "Numba's CUDA simulator is on, and it compiles nothing"
NO_SIMULATOR = "unset NUMBA_ENABLE_CUDASIM and start Python again"


def emulator_device() -> Device:
    description = "the CUDA kernels, executed on the CPU"
    if is_simulator_on():
        return Device("emulator", description, SIMULATOR, NO_SIMULATOR)
    if reason := missing_compiler():
        return Device("emulator", description, reason, EMULATOR_EXTRA)
    from numbaconv.cuda.runtime.emulated import Emulated

    return _device("emulator", description, Emulated())


def find_gpus() -> tuple[int, Device]:
    """How many GPUs can be used and, for when that is none, the record that says why."""
    unavailable = partial(Device, "cuda", "an NVIDIA GPU")
    if is_simulator_on():
        return 0, unavailable(SIMULATOR, NO_SIMULATOR)
    try:
        import cupy
    except ImportError as error:
        return 0, unavailable(f"CuPy cannot be imported ({first_line(error)})", GPU_EXTRA)
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return 0, unavailable(f"no GPU or driver was found ({first_line(error)})", NO_GPU)
    if reason := missing_compiler():
        return 0, unavailable(reason, GPU_EXTRA)
    return count, unavailable("no GPU was found", NO_GPU)


def current_gpu() -> int:
    import cupy

    return cupy.cuda.runtime.getDevice()


def gpu_device(number: int) -> Device:
    from numbaconv.cuda.runtime.gpu import Gpu

    gpu = Gpu(number)
    return _device(f"cuda:{number}", "{}, sm_{}{}".format(gpu.name, *gpu.capability), gpu)


def _device(name: str, description: str, runtime: "Runtime") -> Device:
    from numbaconv.cuda.algorithms import algorithms_on

    return Device(name, description, None, None, algorithms_on(runtime), runtime.multiprocessors)
