"""Choose the device and the algorithm for a task, and remember its plan."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from numbaconv import cuda
from numbaconv.core.arrays import Array, on_gpu
from numbaconv.core.device import Device
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cpu.algorithms import CPU

_emulator = cache(cuda.emulator_device)
_find_gpus = cache(cuda.find_gpus)
_gpu = cache(cuda.gpu_device)


class Choice(NamedTuple):
    algorithm: str
    plan: Plan
    passed_over: dict[str, str]


def devices() -> list[Device]:
    """List the devices, with the reason and the fix for any that cannot be used."""
    count, no_gpu = _find_gpus()
    return [CPU, *(map(_gpu, range(count)) if count else [no_gpu]), _emulator()]


def find_device(name: str | None, *operands: Array) -> Device:
    """The device that the caller named or, by default, the one that holds the arrays."""
    gpus = {array.device.id for array in operands if on_gpu(array)}
    if not gpus:
        return CPU if name is None else _named(name)
    if len(gpus) > 1 or not all(array is None or on_gpu(array) for array in operands):
        places = [
            f"cuda:{each.device.id}" if on_gpu(each) else "cpu"
            for each in operands
            if each is not None
        ]
        raise ValueError(f"the arrays must all be on one device, got {', '.join(places)}")
    own = f"cuda:{gpus.pop()}"
    if name not in (None, "cuda", own):
        raise ValueError(
            f"device is {name!r}, but the arrays are on {own}; move them, or leave it out"
        )
    return _named(own)


def _named(name: str) -> Device:
    if name == "cpu":
        return CPU
    if name == "emulator":
        device = _emulator()
    elif isinstance(name, str) and (match := re.fullmatch(r"cuda(?::(\d+))?", name)):
        count, device = _find_gpus()
        if count:
            number = int(match[1] or cuda.current_gpu())
            if number >= count:
                raise ValueError(f"device {name!r} does not exist; the last is 'cuda:{count - 1}'")
            device = _gpu(number)
    else:
        raise ValueError(f"device must be one of 'cpu', 'cuda', 'cuda:N', 'emulator', got {name!r}")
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
    if not able:
        raise ValueError(f"{task.pass_} runs only on the CPU, not on {device.name!r}")
    # The bias gradient is a plain sum, whichever algorithm convolves.
    if wanted == "auto" or (task.pass_ is Pass.CHANNEL_SUM and wanted in rejections):
        chosen = next((algorithm for algorithm in able if algorithm.prefers(task)), able[-1])
        otherwise = f"{chosen.name} is expected to be faster"
    else:
        reason = rejections.get(wanted, f"the {device.name} has none of that name")
        if reason is not None:
            names = ", ".join(repr(algorithm.name) for algorithm in able)
            raise ValueError(f"algorithm {wanted!r} cannot run: {reason}; use 'auto', {names}")
        by_name = {algorithm.name: algorithm for algorithm in able}
        chosen = by_name[by_name[wanted].stand_in(task) or wanted]
        rejections[wanted] = f"it would break a promise here, so {chosen.name} stands in"
        otherwise = f"{wanted} was asked for"
    del rejections[chosen.name]
    passed_over = {name: reason or otherwise for name, reason in rejections.items()}
    plan = (
        chosen.planners[task.pass_](task, workers) if task.problem.batch else Plan(_sum_nothing, 0)
    )
    return Choice(chosen.name, plan, passed_over)


def _sum_nothing(*arrays: Array, extras: Extras) -> None:
    """With an empty batch, the last result is either empty too or a sum of no terms."""
    arrays[-1][...] = 0
