"""Launch a kernel: check its grid, bind its arguments, and run its blocks wave by wave."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from numbaconv.emulator import ptx
from numbaconv.emulator.errors import BAD_PTX_ERRORS, EmulatorError
from numbaconv.emulator.lanes import Lanes
from numbaconv.emulator.memory import Global, Label
from numbaconv.emulator.operands import Action
from numbaconv.emulator.races import Clock
from numbaconv.emulator.scheduler import Scheduler
from numbaconv.emulator.wave import (
    Dimensions,
    LaunchState,
    Notes,
    Observer,
    Wave,
    global_address,
    lanes_per_block,
)

# Enough lanes to hide the interpreter's overhead, and few enough to keep registers in cache.
WAVE_LANES = 2**13

# What every GPU from sm_75 on allows.
LARGEST_GRID, LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MOST_THREADS, MOST_SHARED_BYTES, MOST_REGISTERS = 1024, 48 * 1024, 65536

Memory = Mapping[int, tuple[Label, np.ndarray]]  # flat arrays, by their addresses


class Program:
    """A kernel's PTX, ready to run."""

    def __init__(self, text: str) -> None:
        try:
            self.text, self.kernel = text, ptx.parse(text)
        except BAD_PTX_ERRORS as error:
            raise EmulatorError(f"the PTX is damaged: {error!r}") from error
        self._actions: dict[int, Action | None] = {}  # decoded when first reached

    def run(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[np.ndarray | np.generic],
        observer: Observer | None = None,
        *,
        dynamic_bytes: int = 0,
        labels: Mapping[int, Label] | None = None,
        memory: Memory | None = None,
        only: range | None = None,
    ) -> list[str]:
        """There is an argument for each PTX parameter; a flat array stands for a pointer to it.

        `labels` names arrays by their place among the arguments, and `only` picks some blocks.
        Instead, the arguments may be addresses in `memory`. Returns notes on what was suspect.
        An observed launch is slower, and also notices a write to global memory after a read.
        """
        blocks, threads = three(grid), three(block)
        self._check_launch(blocks, threads, dynamic_bytes)
        clock = Clock(lanes_per_block(threads))
        values, arrays = self._bind(arguments, labels or {}, clock, observer is not None)
        for address, (label, array) in (memory or {}).items():
            arrays.append(Global(clock, label, address, array, observer is not None))
        state = values, arrays, clock, observer or Observer(), Notes()
        launch = LaunchState(blocks, threads, dynamic_bytes, *state)
        numbers, together = only or range(prod(blocks)), max(WAVE_LANES // clock.block_lanes, 1)
        with np.errstate(all="ignore"):
            for start in range(0, len(numbers), together):
                wave = Wave(self.kernel, launch, numbers[start : start + together])
                Scheduler(self.kernel, self._actions, wave).run()
        return [*launch.notes.values()]

    def _bind(
        self, arguments: Sequence, labels: Mapping[int, Label], clock: Clock, remembers_reads: bool
    ) -> tuple[dict[str, Lanes], list[Global]]:
        parameters = self.kernel.parameters
        values: dict[str, Lanes] = {}
        arrays: list[tuple[Global, np.ndarray]] = []
        if len(arguments) != len(parameters):
            raise EmulatorError(
                f"the kernel has {len(parameters)} parameters, got {len(arguments)}"
            )
        for (name, bits), value in zip(parameters, arguments, strict=True):
            if isinstance(value, np.ndarray):
                # An array that is passed twice is one array, to the checks as well.
                known = next((each for each, array in arrays if array is value), None)
                if known is None:
                    overlaps = any(np.may_share_memory(value, array) for _, array in arrays)
                    if overlaps or not value.flags.c_contiguous:
                        raise EmulatorError(
                            f"argument {len(values)} must be a contiguous array of its own"
                        )
                    label = labels.get(len(values), Label(f"argument {len(values)}"))
                    # As aligned as the array really is, up to the 16 bytes of the widest access.
                    address = global_address(len(arrays)) + value.ctypes.data % 16
                    known = Global(clock, label, address, value, remembers_reads)
                    arrays.append((known, value))
                value = known.address
            values[name] = np.array([value]).view(np.uint8)
            if values[name].nbytes * 8 != bits:
                raise EmulatorError(
                    f"argument {len(values) - 1} must have {bits} bits, got {value!r}"
                )
        return values, [region for region, _ in arrays]

    def _check_launch(self, grid: Dimensions, block: Dimensions, dynamic_bytes: int) -> None:
        shared = self.kernel.shared_bytes + dynamic_bytes
        most_threads = self.kernel.most_threads or MOST_THREADS
        for what, sizes, limits in (
            ("the grid", grid, LARGEST_GRID),
            ("the block", block, LARGEST_BLOCK),
            ("the number of threads in a block", [prod(block)], [most_threads]),
            ("the number of bytes of shared memory", [shared or 1], [MOST_SHARED_BYTES]),
        ):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                given, allowed = ("x".join(map(str, each)) for each in (sizes, limits))
                raise EmulatorError(
                    f"cannot launch {grid} blocks of {block} threads: {what} is {given}, but must "
                    f"be from 1 to {allowed}{self.kernel.instructions[-1].traceback}"
                )


def three(sizes: int | Sequence[int]) -> Dimensions:
    x, y, z, *_ = [sizes, 1, 1] if isinstance(sizes, int | np.integer) else [*sizes, 1, 1]
    return int(x), int(y), int(z)
