"""Let a user's own `@njit` function call the kernels, with the same arguments.

Plans are made in Python, so the call steps out to it (`objmode`), and holds the GIL for the few
microseconds that a repeated call spends there. The kernel itself runs without the GIL.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from numba import from_dtype, types
from numba.extending import overload

from numbaconv.core import arrays
from numbaconv.core.arguments import ConvGradients
from numbaconv.cpu.runtime import threads

Types = dict[str, Any]  # the Numba types of a call's arguments, by name

# Numba needs a function whose parameters are spelt out, and none may be keyword-only.
SOURCE = """
def implementation({parameters}):
    with numba.objmode(result=result_type):
        result = {call}
    return result
"""

_functions: dict[str, Callable[..., object]] = {}


def register(function: Callable[..., object], rank: int) -> None:
    _functions[function.__name__] = function

    @overload(function, strict=False, prefer_literal=True)
    def implement(*args: Any, **kwargs: Any) -> Callable[..., object]:
        return _implement(function, rank, args, kwargs)


def _implement(function: Any, rank: int, args: tuple, kwargs: Types) -> Callable[..., object]:
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise numba.TypingError(f"{function.__name__}() {error}") from None
    given = {name: getattr(kind, "type", kind) for name, kind in given.items()}  # less `Optional`
    if not isinstance(given["x"], types.Array):
        raise numba.TypingError(f"x must be an array, got {given['x']}")
    in_c_order = given["x"].layout == "C" and not isinstance(given.get("out"), types.Array)
    keywords = "".join(f", {name}={name}" for name in given)
    call = f"_call({function.__name__!r}, {in_c_order}{keywords})"
    # Numba's disk cache finds the block's globals again by this module's name.
    names = globals() | {"result_type": _result_type(function.__name__, rank, given)}
    exec(SOURCE.format(parameters=", ".join(given), call=call), names)
    return names["implementation"]


def _call(name: str, in_c_order: bool, **arguments: Any) -> Any:
    result = threads.safely_in_prange(partial(_functions[name], **arguments))
    # An axis of length one can make `x` both C-contiguous and channels-last.
    if isinstance(result, np.ndarray) and in_c_order:
        return np.asarray(result, order="C")
    return result


def _result_type(name: str, rank: int, given: Types) -> Any:
    x, out = given["x"], given.get("out")
    operands = {each: _as_array(given.get(each)) for each in ("dy", "x", "weight", "bias")}
    dtypes = [np.dtype(str(each.dtype)) for each in operands.values() if each is not None]
    dtype, is_backward = from_dtype(arrays.result_dtype(*dtypes)), name.endswith("_backward")
    if is_backward and name.startswith("conv"):
        weight_ndim = getattr(operands["weight"], "ndim", 0)  # the call itself refuses a number
        members = [types.Array(dtype, ndim, "A") for ndim in (x.ndim, weight_ndim, 1)]
        members = [*map(types.Optional, members)] if "needs" in given else members
        return types.NamedTuple(members, ConvGradients)

    ndim = x.ndim - rank if name.startswith("global") and not is_backward else x.ndim
    dtype = x.dtype if "max" in name and not is_backward else dtype
    with_indices = given.get("return_indices", types.literal(False))
    if not isinstance(with_indices, types.BooleanLiteral):
        raise numba.TypingError(
            "return_indices must be a constant, since it sets the result's type"
        )
    layout = "C" if x.layout == "C" and not with_indices.literal_value else "A"
    result = out if isinstance(out, types.Array) else types.Array(dtype, ndim, layout)
    if with_indices.literal_value:
        return types.Tuple([result, types.Array(types.int64, ndim, "A")])
    return result


def _as_array(kind: Any) -> Any:
    """The type of the array that NumPy makes of a sequence. `None` for a number."""
    if isinstance(kind, types.Array):
        return kind
    if isinstance(kind, types.BaseTuple):
        members = [*kind]
    elif isinstance(kind, types.ListType):
        members = [kind.dtype]
    else:
        return None
    rows = [_as_array(member) or _as_python_number(member) for member in members]
    dtype = np.result_type(bool, *(str(row.dtype) for row in rows))
    return types.Array(from_dtype(dtype), 1 + max((row.ndim for row in rows), default=0), "C")


def _as_python_number(kind: Any) -> Any:
    dtype = types.float64 if isinstance(kind, types.Float) else types.int64
    return types.Array(dtype, 0, "C")
