"""What the kernel of the forward pass and of the input gradient takes.

Its products have a row for each tile, and a column for each target channel of a panel. They sum
over `k`: each source channel, and within it each outer tap.
"""

from typing import NamedTuple

from numbaconv.cpu.common.panels import Panels
from numbaconv.cpu.conv.winograd.blocks import TileLayout
from numbaconv.cpu.conv.winograd.guard import NoiseModel
from numbaconv.cpu.runtime.kernel import Flat, Table


class FilterMap(NamedTuple):
    """Where the filters lie. Each table has an entry for each `k` and each tap of a tile."""

    panels: Panels
    k_size: int
    taps: int  # of a tile
    column_step: int  # in the weights
    point_step: int  # in the transformed filters, between two points
    in_weights: Table  # the offset of a panel's first column
    in_source: Table  # the offset from a window's corner, in the packed source
    gather_offsets: Table  # `in_weights`, sorted within each chunk that is gathered at once
    gather_slots: Table  # and where those go in the chunk


class Geometry(NamedTuple):
    layout: TileLayout
    filters: FilterMap
    model: NoiseModel
    job_bounds: Table  # [job + 1]: each job's first item. An item is a panel of a block.
    sample: Table  # the items that decide on an early exit
    channels: int  # of the source
    block_channels: int  # so many are multiplied at a time: all, if the filters are stored
    are_filters_stored: bool  # or else each item transforms its own, while they are in the cache
    input_step: int  # in `Buffers.inputs`, between two points
    product_step: int  # in `Buffers.products`, between two points
    a_rows: Table  # [tile]: its row in a point's inputs
    a_columns: Table  # [k of a block of channels]: its place in that row
    c_rows: Table  # [tile]: its row in a point's products


class Buffers(NamedTuple):
    source: Flat  # [pixel, channel]: the packed block
    inputs: Flat  # [block of channels, point, tile, outer tap, channel]: transformed
    products: Flat  # [point, tile, NR]
    results: Flat  # [i, j, NR]: one tile's outputs
    noise: Flat  # [NR]: the guard's estimate for those
    target: Flat  # [pixel, NR]: a block's outputs, unless the target is written in place
    chunk: Flat  # [k, tap, NR]: some filters, as they are in the weights
    filters: Flat  # [point, k, NR]: transformed, unless they are stored
    zeros: Flat  # [NR]
    tiles: Flat  # of `Tile`
    offsets: Table  # [pixel]: its place in the source, and later in the target
    slots: Table  # [pixel]: its place in the buffer of either
    doubts: Table  # [i, j]: the set of the columns that the guard doubts
    deferred_windows: Table  # [pixel deferred to the definition]: its window in the packed source
    deferred_places: Table  # and its place in the target


class Panel(NamedTuple):
    """The filters of one panel, as the definition needs them."""

    weight: Flat  # from its first column on
    bias: Flat  # [NR]
    columns: int  # those that exist
