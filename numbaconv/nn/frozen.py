"""What `freeze()` returns."""

from collections.abc import Callable

from numbaconv.core.arrays import Array
from numbaconv.functional import repeats


class FrozenModel:
    """On the CPU, a model that `is_recordable` becomes one list of launches for each layout."""

    def __init__(self, infer: Callable[[Array], Array], is_recordable: bool) -> None:
        self._infer, self._is_recordable = infer, is_recordable
        self._histories = repeats.new_histories()

    def __reduce__(self) -> tuple[type, tuple]:
        """Recordings suit only this process. A copy makes its own."""
        return FrozenModel, (self._infer, self._is_recordable)

    def __call__(self, x: Array) -> Array:
        if not self._is_recordable:
            return self._infer(x)
        return repeats.call(self._infer, (x,), {}, repeats.by_recording, self._histories)
