"""What nodes compute. An operator is a function of a `Context`, its inputs and its options.

    windows.py       convolutions, linear layers and pools
    elementwise.py   activations, norms, and arithmetic with broadcasting
    movement.py      concatenation, slices, padding, resizing and reshapes

Each only calls `functional/` or copies arrays. On an array with no data, the same function
therefore gives its result's shape, the launches to record, and the counts of a profile.
"""

from numbaconv.graph.operators import elementwise, movement, windows  # noqa: F401
from numbaconv.graph.operators.context import OPERATORS, Context

__all__ = ["OPERATORS", "Context"]
