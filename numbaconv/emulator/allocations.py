"""Global memory that outlasts a launch: arrays of bytes, each at an address of its own."""

import re
from itertools import count
from threading import Lock
from weakref import WeakValueDictionary

import numpy as np

from numbaconv.emulator.wave import GLOBAL_SEGMENT, global_address

MOST_ALLOCATIONS = 2**18  # whose addresses fit an int64

_live: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
_numbers, _lock = count(), Lock()


def place(memory: np.ndarray) -> int:
    """Give these bytes an address, for as long as the array lives."""
    with _lock:
        addresses = (global_address(number % MOST_ALLOCATIONS) for number in _numbers)
        address = next(each for each in addresses if each not in _live)
        _live[address] = memory
    return address


def allocate(size: int) -> tuple[int, np.ndarray]:
    memory = np.full(size, 0xFF, np.uint8)  # NaNs, so that an element that is never written shows
    return place(memory), memory


def live_bytes() -> int:
    return sum(map(len, _live.values()))


def find(address: int) -> tuple[int, np.ndarray] | None:
    """The allocation that an address lies in or near."""
    start = address // GLOBAL_SEGMENT * GLOBAL_SEGMENT + GLOBAL_SEGMENT // 2
    memory = _live.get(start)
    return None if memory is None else (start, memory)


def bytes_at(address: int, size: int) -> np.ndarray:
    start, memory = find(address) or (address, np.empty(0, np.uint8))
    if size and not start <= address <= start + len(memory) - size:
        raise ValueError(f"the emulator has no {size:,} bytes of device memory at {address:#x}")
    return memory[address - start :][:size]


def possible_addresses(ptx: str) -> list[int]:
    """Numba compiles in the addresses of the device arrays that are global names."""
    return [*map(int, re.findall(r"\b\d{14,19}\b", ptx))]
