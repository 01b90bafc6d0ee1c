"""Tell a shape from an example of a model's input."""

from numbers import Number
from typing import Any

import numpy as np

from numbaconv.core import options
from numbaconv.core.problem import Shape


def as_shape(x_or_shape: Any) -> Shape | None:
    is_sequence = isinstance(x_or_shape, tuple | list)
    if not is_sequence or not all(
        isinstance(each, Number | np.generic | str) for each in x_or_shape
    ):
        return None
    return tuple(options.integer("x_or_shape", size, 1) for size in x_or_shape)
