"""Elementwise formulas: plain functions that each device compiles for itself.

A formula takes a value from each operand, then its channel's coefficients, and returns a tuple.
The CPU runs it on vectors, a GPU on single numbers, and the reference on whole arrays. It may use
arithmetic and the functions in `primitives.py`. On the CPU, a constant takes the type of the vector
beside it. On a GPU it makes that arithmetic float64, so formulas that must be fast have none.
"""

from collections.abc import Callable

Formula = Callable[..., tuple]
