"""Names for what an `@intrinsic` handles.

Numba calls one with the types of its arguments. It returns a `Definition`: its signature, and a
function that emits its LLVM IR from the arguments' values.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types

Type: TypeAlias = types.Type
Typing: TypeAlias = Any  # Numba's typing context
Context: TypeAlias = Any  # its target context, which knows how each type is represented
Signature: TypeAlias = Any
Builder: TypeAlias = ir.IRBuilder
Value: TypeAlias = ir.Value
Values: TypeAlias = Sequence[Value]
Definition: TypeAlias = tuple[Signature, Callable[..., Value]]
Intrinsic: TypeAlias = Callable[..., Any]
