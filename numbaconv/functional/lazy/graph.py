"""A job as a Dask graph. This is the only import of Dask."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np
from dask.array import Array
from dask.array.chunk import getitem
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from numbaconv.functional.lazy.halos import ChunkSlice, Segment
from numbaconv.functional.lazy.job import LazyJob


def results(
    job: LazyJob, axes: list[list[Segment]], x: Array, parameters: Sequence[np.ndarray]
) -> list[Array]:
    """The lazy results, with a chunk for each combination of the axes' segments."""
    copies = [parameter.copy("K") for parameter in parameters]  # the caller may edit theirs
    token = tokenize(repr(job), x.name, x.chunks, copies)
    name = f"{job.pass_.name.lower()}-{token}"
    parameter_keys = [f"{role}-{token}" for role in ("weight", "bias")[: len(copies)]]
    tasks: dict[str | tuple, object] = dict(zip(parameter_keys, copies, strict=True))

    def key_of(parts: Sequence[ChunkSlice]) -> tuple:
        """Slicing is a task of its own, so that only the halo travels between workers."""
        chunk = (x.name, *(part.chunk for part in parts))
        sources = tuple(part.source for part in parts)
        whole = (slice(0, sizes[index]) for sizes, index in zip(x.chunks, chunk[1:], strict=True))
        if sources == tuple(whole):
            return chunk
        key = (f"halo-{token}", len(tasks))
        tasks[key] = (getitem, chunk, sources)
        return key

    counts = [len(axis) for axis in axes]
    for index, block in zip(np.ndindex(*counts), product(*axes), strict=True):
        keys = [*map(key_of, product(*(segment.slices for segment in block)))]
        tasks[name, *index] = (partial(job.run, block), keys, parameter_keys)

    chunks = [tuple(len(segment.outputs) for segment in axis) for axis in axes]
    chunks[1] = tuple(groups * job.group_channels[1] for groups in chunks[1])

    def array(name: str, graph: HighLevelGraph, dtype: np.dtype) -> Array:
        return Array(graph, name, chunks, meta=np.empty((0,) * x.ndim, dtype))

    graph = HighLevelGraph.from_collections(name, tasks, [x])
    if len(job.dtypes) == 1:
        return [array(name, graph, *job.dtypes)]
    pairs, members = array(name, graph, np.dtype(object)), []
    for number, dtype in enumerate(job.dtypes):
        member = f"{('values', 'indices')[number]}-{token}"
        picks = {
            (member, *index): (getitem, (name, *index), number) for index in np.ndindex(*counts)
        }
        members.append(
            array(member, HighLevelGraph.from_collections(member, picks, [pairs]), dtype)
        )
    return members
