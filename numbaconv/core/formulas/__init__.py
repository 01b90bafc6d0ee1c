"""Elementwise formulas: plain functions that each device compiles for itself.

A formula takes a value from each operand, then its channel's coefficients, and returns a tuple.
The CPU runs it on vectors, a GPU on single numbers, and the reference on whole arrays. It may use
arithmetic and the functions in `primitives.py`, but no constants, which would make it float64.
"""

from collections.abc import Callable

Formula = Callable[..., tuple]
