"""Executes a kernel's PTX on the CPU, and raises where a GPU would misbehave in silence.

All threads of many blocks run in lock step: a register is a NumPy array with a lane per thread.
"""

from numbaconv.emulator.errors import EmulatorError
from numbaconv.emulator.program import Program
