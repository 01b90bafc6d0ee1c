"""Forward passes over a Dask array, which give Dask arrays and compute nothing until asked."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbaconv.core.arguments import Form
from numbaconv.functional.call import Call
from numbaconv.functional.lazy.job import Job

__all__ = ["Job", "call"]


def call(job: Job, operands: Sequence[Any], form: Form, out: Any) -> Call[Any]:
    """Its one step is that of the largest block: it checks `algorithm`, and `explain` shows it."""
    from numbaconv.functional.lazy import graph  # whoever has a Dask array has Dask

    if out is not None:
        raise TypeError(
            "out cannot be used when x is a Dask array, since the result is lazy; "
            "call result.store(out) to compute it into an array"
        )
    x, *parameters = operands
    axes = job.cut(x.chunks)
    largest = tuple(max(axis, key=lambda stretch: len(stretch.cells)) for axis in axes)
    no_data = np.broadcast_to(np.zeros((), x.dtype), [len(stretch.cells) for stretch in largest])

    def run() -> Any:
        values, *indices = map(form.restore, graph.results(job, axes, x, parameters))
        return (values, *indices) if indices else values

    return Call([job.step(largest, no_data, parameters)], run)
