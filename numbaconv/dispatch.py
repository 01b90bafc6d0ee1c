"""Choose the device and the algorithm for a task, and remember its plan."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from numbaconv.algorithm import Pass, Plan, Task
from numbaconv.cpu import CPU
from numbaconv.device import Device

_NO_CUDA = "this version has no CUDA kernels", 'use device="cpu" with NumPy arrays'
_DEVICES = {
    device.name: device
    for device in (
        CPU,
        Device("cuda", "an NVIDIA GPU", *_NO_CUDA),
        Device("emulator", "the CUDA kernels, executed on the CPU", *_NO_CUDA),
    )
}


class Choice(NamedTuple):
    algorithm: str
    plan: Plan
    passed_over: dict[str, str]


def devices() -> list[Device]:
    """List the devices, with the reason and the fix for any that cannot be used."""
    return list(_DEVICES.values())


def find_device(name: str | None, *arrays: Any) -> Device:
    """The device that the caller named or, by default, the one that holds the arrays."""
    for array in arrays:
        if hasattr(array, "__cuda_array_interface__"):
            name = "cuda"
    if name is None:
        return CPU
    device = _DEVICES.get(re.sub(r"^cuda:\d+$", "cuda", name)) if isinstance(name, str) else None
    if device is None:
        raise ValueError(f"device must be one of {', '.join(map(repr, _DEVICES))}, got {name!r}")
    if not device.available:
        raise ValueError(f"device {name!r} is unavailable: {device.reason}; {device.fix}")
    return device


def choose(device: Device, task: Task, algorithm: str) -> Choice:
    if not isinstance(algorithm, str):
        raise TypeError(f'algorithm must be a name such as "auto" or "gemm", got {algorithm!r}')
    return _choose(device, task, algorithm, device.workers())


@lru_cache(maxsize=256)
def _choose(device: Device, task: Task, wanted: str, workers: int) -> Choice:
    rejections = {algorithm.name: algorithm.rejection(task) for algorithm in device.algorithms}
    able = [algorithm for algorithm in device.algorithms if rejections[algorithm.name] is None]
    # The bias gradient is a plain sum, whichever algorithm convolves.
    if wanted == "auto" or (task.pass_ is Pass.CHANNEL_SUM and wanted in rejections):
        chosen = next((algorithm for algorithm in able if algorithm.prefers(task)), able[-1])
        otherwise = f"{chosen.name} is expected to be faster"
    else:
        reason = rejections.get(wanted, f"the {device.name} has none of that name")
        if reason is not None:
            names = ", ".join(repr(algorithm.name) for algorithm in able)
            raise ValueError(f"algorithm {wanted!r} cannot run: {reason}; use 'auto', {names}")
        chosen = next(algorithm for algorithm in able if algorithm.name == wanted)
        otherwise = f"{chosen.name} was asked for"
    del rejections[chosen.name]
    passed_over = {name: reason or otherwise for name, reason in rejections.items()}
    plan = (
        chosen.planners[task.pass_](task, workers) if task.problem.batch else Plan(_sum_nothing, 0)
    )
    return Choice(chosen.name, plan, passed_over)


def _sum_nothing(*arrays: Any) -> None:
    """With an empty batch, the last result is either empty too or a sum of no terms."""
    arrays[-1][...] = 0
