"""Make the public `1d`, `2d` and `3d` functions out of one that takes the rank."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

RANKS = 1, 2, 3
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])


def named_for_rank(function: Wrapper, template: Callable[..., Any], rank: int) -> Wrapper:
    """Give `function` the name, signature and docstring of `template` with its rank fixed."""
    stem, suffix, _ = template.__name__.partition("_backward")
    function.__name__ = function.__qualname__ = f"{stem}{rank}d{suffix}"
    function.__module__ = template.__module__
    function.__doc__ = (template.__doc__ or "").replace("{N}", str(rank))
    parameters = list(inspect.signature(template).parameters.values())[1:]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    vars(function)["__signature__"] = inspect.Signature(bare)
    return function


def for_each_rank(
    template: Callable[Concatenate[int, Arguments], Result],
) -> list[Callable[Arguments, Result]]:
    return [for_rank(template, rank) for rank in RANKS]


def for_rank(
    template: Callable[Concatenate[int, Arguments], Result], rank: int
) -> Callable[Arguments, Result]:
    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return template(rank, *args, **kwargs)
        except TypeError:
            _check_arguments(function, args, kwargs)
            raise

    return named_for_rank(function, template, rank)


def _check_arguments(function: Callable[..., object], args: tuple, kwargs: dict) -> None:
    """Python's own message would name the template, and count the rank as an argument."""
    signature = inspect.signature(function)
    try:
        signature.bind_partial(*args, **kwargs)  # a misspelt keyword, before the one it leaves out
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__name__}() {error}") from None
