"""Launch a kernel: check its grid, bind its arguments, and run its blocks wave by wave."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from numbaconv.emulator import ptx
from numbaconv.emulator.decode import Action
from numbaconv.emulator.errors import EmulatorError
from numbaconv.emulator.memory import Counts, Global
from numbaconv.emulator.scheduler import Scheduler
from numbaconv.emulator.wave import Dimensions, Wave, global_address, lanes_per_block

Array = np.ndarray

# Enough lanes to hide the interpreter's overhead, and few enough to keep registers in cache.
WAVE_LANES = 2**13

# What every GPU from sm_75 on allows.
LARGEST_GRID, LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MOST_THREADS, MOST_SHARED_BYTES = 1024, 48 * 1024


class Program:
    """A kernel's PTX, ready to run."""

    def __init__(self, text: str) -> None:
        self.kernel = ptx.parse(text)
        self._actions: dict[int, Action | None] = {}  # decoded when first reached

    def run(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        counts: Counts | None = None,
    ) -> None:
        """There is an argument for each PTX parameter; a flat array stands for a pointer to it.

        If `counts` is given, bank conflicts and global traffic are added to it.
        """
        blocks, threads = _three(grid), _three(block)
        self._check_launch(blocks, threads)
        values, arrays = self._bind(arguments)
        together = max(WAVE_LANES // lanes_per_block(threads), 1)
        with np.errstate(all="ignore"):
            for start in range(0, prod(blocks), together):
                numbers = range(start, min(start + together, prod(blocks)))
                wave = Wave(self.kernel, blocks, threads, numbers, values, arrays)
                wave.counts = counts
                Scheduler(self.kernel, self._actions, wave).run()

    def _bind(self, arguments: Sequence) -> tuple[dict[str, Array], list[Global]]:
        parameters = self.kernel.parameters
        values: dict[str, Array] = {}
        arrays: list[tuple[Global, Array]] = []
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
                    known = Global(
                        f"argument {len(values)}", global_address(len(arrays), value), value
                    )
                    arrays.append((known, value))
                value = known.address
            values[name] = np.array([value]).view(np.uint8)
            if values[name].nbytes * 8 != bits:
                raise EmulatorError(
                    f"argument {len(values) - 1} must have {bits} bits, got {value!r}"
                )
        return values, [region for region, _ in arrays]

    def _check_launch(self, grid: Dimensions, block: Dimensions) -> None:
        shared = sum(each.size for each in self.kernel.variables if each.space == "shared")
        for what, sizes, limits in (
            ("the grid", grid, LARGEST_GRID),
            ("the block", block, LARGEST_BLOCK),
            (
                "the number of threads in a block",
                [prod(block)],
                [self.kernel.most_threads or MOST_THREADS],
            ),
            ("the number of bytes of shared memory", [shared or 1], [MOST_SHARED_BYTES]),
        ):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                given, allowed = ("x".join(map(str, each)) for each in (sizes, limits))
                raise EmulatorError(
                    f"cannot launch {grid} blocks of {block} threads: {what} is {given}, but must "
                    f"be from 1 to {allowed}{self.kernel.instructions[-1].traceback}"
                )


def _three(sizes: int | Sequence[int]) -> Dimensions:
    x, y, z, *_ = [sizes, 1, 1] if isinstance(sizes, int | np.integer) else [*sizes, 1, 1]
    return int(x), int(y), int(z)
