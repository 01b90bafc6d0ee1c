"""Names for what an `@intrinsic` handles.

Numba calls one with the types of its arguments. It returns a `Definition`: its signature, and a
function that emits its LLVM IR from the arguments' values.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

Type: TypeAlias = types.Type
Context: TypeAlias = Any  # Numba's own: for typing, or for how each type is represented
Signature: TypeAlias = Any
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Values: TypeAlias = Sequence[Value]
Vector: TypeAlias = Any  # in a kernel, a value of `SimdType`: it has a number's arithmetic
Definition: TypeAlias = tuple[Signature, Callable[..., Value]]
