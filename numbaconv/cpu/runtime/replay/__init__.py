"""Run a call's Python once, on placeholders, and from then on repeat just its launches.

Checking arguments, choosing a plan and slicing arrays take tens of microseconds, for kernels that
may take one. What is launched depends only on the options and on the arrays' layouts.

    placeholder.py   an array with no values. Whatever would need some cannot be recorded.
    recording.py     notes the launches, and lays their scratch out in one arena
    program.py       the list of launches, and the compiled loop that runs it
    copying.py       the kernel for `target[...] = source`
"""

from numbaconv.cpu.runtime.replay.placeholder import Placeholder, Unrecordable
from numbaconv.cpu.runtime.replay.program import Program
from numbaconv.cpu.runtime.replay.recording import record

__all__ = ["Placeholder", "Program", "Unrecordable", "record"]
