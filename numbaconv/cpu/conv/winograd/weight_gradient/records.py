"""What the kernel of the weight gradient takes.

Its products have a row for each input channel of a chunk, and a column for each output channel of
a panel. They sum over a block's tiles. A *row* of the partial sums is an outer tap, a tap of the
tile and an input channel, in that order.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.cpu.common.panels import Panels
from numbaconv.cpu.common.split_k import Job
from numbaconv.cpu.conv.winograd.blocks import TileLayout
from numbaconv.cpu.conv.winograd.guard import NoiseModel
from numbaconv.cpu.runtime.kernel import Flat, Table

CHUNK = 32  # input channels that are multiplied at a time


class Geometry(NamedTuple):
    layout: TileLayout  # its source is x, and its target dy
    panels: Panels
    model: NoiseModel
    jobs: Sequence[Job]
    sample: Table  # the jobs that decide on an early exit
    channels: int  # of x
    input_step: int  # in `Buffers.inputs`, between two points
    gradient_step: int  # the same in `Buffers.gradients`
    product_step: int  # and in `Buffers.products`
    a_rows: Table  # [channel of a chunk]: its place in a point's inputs
    a_columns: Table  # [tile]: the same
    panel_rows: Table  # multiples of NR: where each row of a panel starts
    in_source: Table  # [row]: its offset from a window's corner, in the packed x
    support_words: int  # in a row of `Buffers.supports`
    sparse_terms: int  # that a block may add one by one. Beyond that, whole rows are quicker.


class Buffers(NamedTuple):
    source: Flat  # [pixel, channel]: the packed x
    inputs: Flat  # [outer tap, chunk, point, tile, channel]: transformed
    dy: Flat  # [pixel, NR]: packed
    gradients: Flat  # [point, tile, NR]: transformed
    products: Flat  # [point, channel of a chunk, NR]
    results: Flat  # [tap, NR]: one channel's sums, with this block's share
    noise: Flat  # [NR]: the guard's estimate for those
    zeros: Flat  # [NR]
    tiles: Flat  # of `Tile`
    offsets: Table  # [pixel]: its place in x, and later in dy
    slots: Table  # [pixel]: its place in the buffer of either
    # The rest serve the guard.
    doubts: Table  # [tap]: the set of the columns that it doubts
    faint: Table  # [tap]: the set of those that were faint in the last channel
    windows: Table  # [output pixel]: its window in the packed x
    outputs: Table  # [output pixel]: its place in the packed dy
    supports: Flat  # see `sparse_sums.py`
    is_noted: Flat
    deferred_taps: Table  # [row deferred to the definition]: its entry of `Geometry.in_source`
    deferred_rows: Table  # and its place in the partial sums


class PanelSums(NamedTuple):
    """One panel of one split, while a block is added to it."""

    values: Flat  # [row, NR]
    columns: int  # those that exist
    is_empty: bool  # whether this block is their first
    pixels: int  # the block's outputs
