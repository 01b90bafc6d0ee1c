"""Filter and pool an image that is far larger than the memory of a Dask cluster.

Fails if a value is wrong, or if a worker was restarted or spilled to disk.
"""

import json
import os
import resource
from time import perf_counter

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import numbaconv as nc

HEIGHT, WIDTH, CHUNK = 65536, 32768, 1024
WORKERS, WORKER_BYTES = 2, 2**30


def outer_sum(rows: np.ndarray, columns: np.ndarray, chunk: int) -> da.Array:
    """Filters and pools act on each term of such an image apart, so the answer is known."""

    def generate(block_id: tuple[int, int]) -> np.ndarray:
        top, left = (number * chunk for number in block_id)
        return rows[top : top + chunk, None] + columns[left : left + chunk]

    chunks = da.core.normalize_chunks(chunk, (rows.size, columns.size))
    return da.map_blocks(generate, chunks=chunks, meta=np.empty((0, 0), rows.dtype))


def features(x: da.Array, weight: np.ndarray) -> da.Array:
    return nc.max_pool2d(nc.conv2d(x, weight, padding="same", padding_mode="reflect"), 2)


def expected_term(term: np.ndarray, taps: np.ndarray) -> np.ndarray:
    filtered = np.correlate(np.pad(term, taps.size // 2, "reflect"), taps)
    return filtered.reshape(-1, 2).max(axis=1)


def worker_state(dask_worker) -> dict[str, int]:
    return {
        "process": os.getpid(),
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "spilled_bytes": int(dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0)),
    }


def main() -> None:
    random = np.random.default_rng(0)
    rows, columns, weight = (
        random.integers(-9, 10, shape, np.int8).astype(np.float32)
        for shape in (HEIGHT, WIDTH, (5, 5))
    )
    x = outer_sum(rows, columns, CHUNK)
    terms = expected_term(rows, weight.sum(axis=1)), expected_term(columns, weight.sum(axis=0))
    features(x[: 3 * CHUNK, : 3 * CHUNK], weight).compute()  # compiles
    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=WORKER_BYTES,
            env={"NUMBA_NUM_THREADS": "1"},
            host="127.0.0.1",
            dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        before, start = client.run(worker_state).values(), perf_counter()
        y = features(x, weight)
        built = perf_counter()
        error = abs(y - outer_sum(*terms, CHUNK // 2)).max().compute()
        done, after = perf_counter(), client.run(worker_state).values()
    figures = {
        "input_bytes": x.nbytes,
        "cluster_bytes": WORKERS * WORKER_BYTES,
        "chunks": x.npartitions,
        "graph_seconds": built - start,
        "compute_seconds": done - built,
        "largest_error": float(error),
        "worker_peak_bytes": max(state["peak_bytes"] for state in after),
        "spilled_bytes": sum(state["spilled_bytes"] for state in after),
        "restarts": len({each["process"] for each in before} - {each["process"] for each in after}),
    }
    print(json.dumps(figures, indent=2))
    if figures["largest_error"] or figures["spilled_bytes"] or figures["restarts"]:
        raise SystemExit("a value was wrong, or a worker spilled or was restarted")


if __name__ == "__main__":
    main()
