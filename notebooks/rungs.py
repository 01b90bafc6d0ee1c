"""For the CUDA lessons: run a program, show the library's kernels, count their work, time them."""

import inspect
import textwrap

from IPython.display import Markdown
from numba import cuda

import numbaconv as nc
from numbaconv.emulator.counts import Tally


def traced(program, *arguments, **options):
    """Run host code on the emulator. If it has no fault, run it on a GPU too, if there is one."""
    with nc.emulate() as traces:
        program(*arguments, **options)
    if cuda.is_available():
        program(*arguments, **options)
    return traces[-1]


def source_of(*functions):
    """The code that really runs, straight from the package."""
    texts = (inspect.getsource(getattr(each, "py_func", each)) for each in functions)
    return Markdown("```python\n" + "\n\n".join(map(textwrap.dedent, texts)) + "```")


def main_kernel(traces):
    """A call also launches small kernels that pack weights and add up partial sums."""
    return max(traces, key=lambda trace: trace.total.flops)


def table(headings, rows):
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return Markdown("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines))


def compare(calls):
    """A row for each named list of traces. The counts cover all of a call's kernels."""
    rows = []
    for name, traces in calls.items():
        total = sum((trace.total for trace in traces), Tally())
        counts = total.sectors, total.shared_requests, total.bank_conflicts, total.instructions
        used, registers = total.used_bytes / total.moved_bytes, main_kernel(traces).registers
        rows.append([name, f"{used:.0%}", *(f"{count:,}" for count in counts), registers])
    counted = "global sectors", "shared requests", "bank conflicts", "warp instructions"
    return table(["", "bytes used", *counted, "registers"], rows)


def time_on_gpu(function, arrays, algorithms, **options):
    """The best of 20 calls for each algorithm, by CUDA events. The emulator has no times."""
    gpu = next(device for device in nc.devices() if device.name.startswith("cuda"))
    if not gpu.available:
        return Markdown("*No times: that takes a GPU, and the extra `cuda12` or `cuda13`.*")
    import cupy
    from cupyx.profiler import benchmark

    arrays, rows = tuple(map(cupy.asarray, arrays)), []
    for name in algorithms:
        times = benchmark(function, arrays, options | {"algorithm": name}, n_repeat=20).gpu_times
        rows.append([name, f"{times.min() * 1e6:,.0f}"])
    return table([gpu.description, "microseconds"], rows)
