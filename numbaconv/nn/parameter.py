"""A trainable array, its gradient, and whether it has been given one."""

from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.nn.kernels import Kernels

# True inside any layer's `backward`, where a use of `grad` is a gradient, even one of zeros.
in_backward = ContextVar("in_backward", default=False)


class Gradient(Enum):
    NONE = auto()
    UNSURE = auto()  # zeros were handed out, perhaps only to be logged or clipped
    GIVEN = auto()


class Parameter:
    """A trainable array, and the gradient that `backward` adds to."""

    kernels = Kernels()
    _status = Gradient.NONE

    def __init__(self, data: Array) -> None:
        self.data: Array = data
        self._grad: Array = None  # made on first use: inference needs none

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and not value:
            raise AttributeError(
                "a Parameter has no requires_grad; to keep it fixed, leave it out of the optimizer"
            )
        super().__setattr__(name, arrays.as_array(name, value) if name == "data" else value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_grad"] is not None:  # the first release kept no status
            state.setdefault("_status", Gradient.UNSURE)
        vars(self).update(state)

    @property
    def grad(self) -> Array:
        """Zeros, until there is a gradient. An array that is assigned is copied."""
        if self._is_empty:
            self._grad = arrays.zeros_like(self.data, arrays.result_dtype(self.data.dtype))
            self._status = Gradient.UNSURE
        if in_backward.get():
            self._status = Gradient.GIVEN
        return self._grad

    @grad.setter
    def grad(self, value: Array | None) -> None:
        if value is None:
            self._grad, self._status = None, Gradient.NONE
            return
        if value is not self._grad:  # `grad += ...` assigns the same array back
            given = arrays.beside(self.data, arrays.as_array("grad", value))
            self._grad = arrays.empty_like(given, arrays.result_dtype(self.data.dtype, given.dtype))
            with arrays.device_of(given):
                self._grad[...] = given
        if self._status is not Gradient.UNSURE or in_backward.get():
            self._status = Gradient.GIVEN

    def add_gradient(self, gradient: Array) -> None:
        """The first one becomes `grad` with no copy, so the caller must not keep it."""
        if gradient.shape != self.data.shape:
            raise ValueError(
                f"a parameter had shape {gradient.shape} in forward, but now has {self.data.shape}"
            )
        if self._is_empty:
            form = arrays.format_of(self.data)
            self._grad = arrays.as_dense(
                gradient, form._replace(dtype=arrays.result_dtype(form.dtype))
            )
        else:
            self._grad += gradient
        self._status = Gradient.GIVEN

    def clear_gradient(self) -> None:
        """The old array stays until the next replaces it, so every step needs the same memory."""
        self._status = Gradient.NONE

    def has_gradient(self) -> bool:
        if self._is_empty:
            return False
        with arrays.device_of(self._grad):
            return self._status is Gradient.GIVEN or float((self._grad != 0).sum()) > 0

    def convert(self, function: Callable[[Array], Array]) -> None:
        self.data = function(self.data)
        self._grad = None if self._is_empty else function(self._grad)

    @property
    def _is_empty(self) -> bool:
        return self._grad is None or self._status is Gradient.NONE
