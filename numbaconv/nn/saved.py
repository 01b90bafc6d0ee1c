"""What `forward` keeps for `backward`. No array in it may be one that a user can still write to."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.nn.layer import Kept, Layer

Content = TypeVar("Content")


@dataclass(frozen=True, slots=True, eq=False)
class Saved:
    layer: Layer
    output_shape: tuple[int, ...]
    kept: Kept


@dataclass(frozen=True, slots=True, eq=False)
class Opaque(Generic[Content]):
    """Hides its content from `detached`, and from the search for a layer's parameters."""

    content: Content


def copy_of_options(options: dict[str, Any]) -> dict[str, Any]:
    """A user may edit a list of sizes in place. Most options are numbers, which need no copy."""
    return {
        name: value if isinstance(value, int | str | None) else deepcopy(value)
        for name, value in options.items()
    }


def detached(kept: Kept, x: Array, y: Array) -> Kept:
    """`kept`, with a copy in place of each array that shares memory with `x` or `y`."""
    if isinstance(kept, Saved):
        return Saved(kept.layer, kept.output_shape, detached(kept.kept, x, y))
    if isinstance(kept, tuple | list):
        rebuild = getattr(kept, "_make", type(kept))  # a named tuple has `_make`
        return rebuild([detached(member, x, y) for member in kept])
    is_array = isinstance(kept, np.ndarray | arrays.AbstractArray) or arrays.on_gpu(kept)
    if is_array and (arrays.may_overlap(kept, x) or arrays.may_overlap(kept, y)):
        return arrays.copy_of(kept)
    return kept
