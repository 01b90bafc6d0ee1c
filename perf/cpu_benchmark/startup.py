"""The fixed costs: compiling, loading the cache, and a call that has almost no work."""

import json
import os
import subprocess
import sys
import tempfile
from time import perf_counter
from timeit import repeat


def first_calls() -> dict[str, float]:
    start = perf_counter()
    import numpy as np
    from numba.core import event

    import numbaconv as nc

    imported = perf_counter() - start
    random = np.random.default_rng(0)
    x, weight, bias = (random.random(shape, "f4") for shape in [(8, 3, 64, 64), (8, 3, 3, 3), 8])
    start = perf_counter()
    nc.conv2d(x, weight, bias, padding=1)
    first = perf_counter() - start

    tiny = x[:1, :, :8, :8].copy()
    with event.install_recorder("numba:compile") as recorder:
        for other in (tiny, random.random((20, 3, 250, 333), "f4")):
            nc.conv2d(other, weight, bias, padding=1)
    warm = min(repeat(lambda: nc.conv2d(tiny, weight, bias, padding=1), number=1000, repeat=20))
    return {"import": imported, "first": first, "warm": warm / 1000, "new": len(recorder.buffer)}


def measure() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command, environment = [sys.executable, __file__], os.environ | {"NUMBA_CACHE_DIR": cache}
        cold, cached = (
            json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
        )
    return {
        "import_seconds": cached["import"],
        "first_call_empty_cache_seconds": cold["first"],
        "first_call_new_process_seconds": cached["first"],
        "tiny_call_seconds": min(cold["warm"], cached["warm"]),
        "compilations_for_new_sizes": cold["new"],
    }


if __name__ == "__main__":
    print(json.dumps(first_calls()))
