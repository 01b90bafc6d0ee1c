"""Capture a function's GPU work as a CUDA graph."""

from collections.abc import Callable


def captured(function: Callable[[], object]) -> Callable[[], None]:
    """`function` must have run once, and is not run here. The result replays it."""
    import cupy

    # The graph goes on using the memory that the function frees, so that has a pool of its own.
    stream, pool = cupy.cuda.Stream(non_blocking=True), cupy.cuda.MemoryPool()
    cupy.cuda.Device().synchronize()
    with stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        function()
        graph = stream.end_capture()

    def replay(kept: object = pool) -> None:
        graph.launch(cupy.cuda.get_current_stream())

    return replay
