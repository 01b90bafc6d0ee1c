"""Forward passes over a Dask array, which give Dask arrays and compute nothing until asked."""

from collections.abc import Sequence

import numpy as np

from numbaconv.core.arguments import ImplicitAxes
from numbaconv.core.arrays import Array
from numbaconv.functional.call import Call
from numbaconv.functional.lazy.job import LazyJob


def call(
    job: LazyJob, operands: Sequence[Array], implicit: ImplicitAxes, out: object
) -> Call[Array]:
    """The call's one step is that of the largest block, to check `algorithm` and for `explain`."""
    from numbaconv.functional.lazy import graph  # it imports Dask, which is optional

    if out is not None:
        raise TypeError(
            "out cannot be used when x is a Dask array, since the result is lazy; "
            "call result.store(out) to compute it into an array"
        )
    x, *parameters = operands
    axes = job.cut(x.chunks)
    largest = tuple(max(axis, key=lambda segment: len(segment.inputs)) for axis in axes)
    no_data = np.broadcast_to(np.zeros((), x.dtype), [len(segment.inputs) for segment in largest])

    def run() -> Array:
        values, *indices = map(implicit.restore, graph.results(job, axes, x, parameters))
        return (values, *indices) if indices else values

    return Call([job.step(largest, no_data, parameters)], run)
