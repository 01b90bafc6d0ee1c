"""How much memory an engine takes to load a network and to run it. This needs Linux and glibc."""

import ctypes
import gc
import re
from pathlib import Path

import numpy as np

from inference_benchmark.engines import ENGINES
from numbaconv.core.nested import members_of


def _status(name: str) -> int:
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(engine: str, folder: Path, x: np.ndarray) -> tuple[int, int]:
    """Call it in a new process. It gives the growth of that, and our packed weights' share.

    A first copy of the model comes and goes beforehand, so that libraries and kernels do not count.
    """

    def load_and_run() -> object:
        model = ENGINES[engine](folder)
        for _ in range(3):
            model(x)
        return model

    load_and_run()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, model = _status("VmRSS"), load_and_run()
    caches = model._executor._packed.values() if engine == "numbaconv" else ()
    arrays = members_of(np.ndarray, [[*cache.values()] for cache in caches])
    packed = {id(array.base): array.base.nbytes for array in arrays}
    return _status("VmHWM") - before, sum(packed.values())
