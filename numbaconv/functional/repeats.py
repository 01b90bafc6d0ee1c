"""Spare a repeated call its checks: they depend only on its options and its arrays' layouts."""

from collections.abc import Hashable, Sequence

import numpy as np

from numbaconv.core.arrays import Array, on_gpu

MOST_REMEMBERED = 256
PLAIN = {int, bool, str, type(None)}


def describe(args: tuple, kwargs: dict) -> tuple[Hashable | None, list[Array]]:
    """A key that only equivalent calls share, and the call's arrays in order.

    The key is `None` for any argument that is not plain, such as a list or a subclass of array.
    """
    key: list[object] = [*kwargs]
    arrays = []
    for value in (*args, *kwargs.values()):
        kind = type(value)
        if kind in PLAIN or (kind is tuple and {*map(type, value)} == {int}):
            key += kind, value  # the type tells 1 from True
        elif kind is np.ndarray or on_gpu(value):
            gpu = None if kind is np.ndarray else value.device.id
            key.append((value.shape, value.strides, value.dtype, gpu))
            arrays.append(value)
        else:
            return None, []
    # Which GPU "cuda" names can change from one call to the next.
    return None if kwargs.get("device") == "cuda" else tuple(key), arrays


def are_same(operands: Sequence[Array], given: Sequence[Array]) -> bool:
    """Whether a step takes the call's arrays as they are. One array given twice would not tell."""
    identities = [*map(id, given)]
    return [*map(id, operands)] == identities and len(set(identities)) == len(identities)
