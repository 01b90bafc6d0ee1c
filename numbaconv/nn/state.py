"""Copy a state dictionary into a model's or an optimizer's arrays: all of it, or nothing."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array

NAMED_KEYS = 4
OPTIONAL = "num_batches_tracked"  # many published files lack it, and PyTorch loads them


def load(targets: dict[str, Array], given: Mapping[str, Array], owner: str = "model") -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"state_dict must map keys to arrays, got {type(given).__name__}")
    targets = {
        key: target
        for key, target in targets.items()
        if key in given or key.rpartition(".")[2] != OPTIONAL
    }
    missing = [key for key in targets if key not in given]
    unexpected = [key for key in given if key not in targets]
    if missing or unexpected:
        found = ("missing", missing), ("unexpected", unexpected)
        raise ValueError("; ".join(f"{what} {_listed(keys)}" for what, keys in found if keys))
    values = {key: _fitted(key, given[key], target, owner) for key, target in targets.items()}
    first_keys: dict[int, str] = {}
    for key, target in targets.items():
        first = first_keys.setdefault(id(target), key)
        if first != key and not np.array_equal(values[first], values[key], equal_nan=True):
            raise ValueError(f"{first!r} and {key!r} differ, but are one array in this model")
    for key, target in targets.items():
        with arrays.device_of(target):
            target[...] = arrays.beside(target, values[key])


def _fitted(key: str, value: Any, target: Array, owner: str) -> np.ndarray:
    array = arrays.to_host(arrays.as_array(repr(key), value))
    if array.shape != target.shape:
        raise ValueError(f"{key!r} has shape {array.shape}, but the {owner}'s is {target.shape}")
    if not arrays.on_gpu(target) and not target.flags.writeable:
        raise ValueError(f"the {owner}'s {key!r} is read-only")
    misfit = ValueError(f"{key!r} has values that do not fit the {owner}'s {target.dtype}")
    try:
        with np.errstate(over="raise", invalid="raise"):
            fitted = array.astype(target.dtype)
    except FloatingPointError:
        raise misfit from None
    if not arrays.is_float(target.dtype) and (fitted != array).any():
        raise misfit
    return fitted


def _listed(keys: list[str]) -> str:
    more = f" and {len(keys) - NAMED_KEYS} more" if len(keys) > NAMED_KEYS else ""
    return f"key{'s' * (len(keys) > 1)} {', '.join(map(repr, keys[:NAMED_KEYS]))}{more}"
