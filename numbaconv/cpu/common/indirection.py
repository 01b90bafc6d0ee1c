"""Build a block's offset tables, from the views that `views.py` describes.

A table over four axes is an outer sum. It starts as the single entry 0, and each axis, from the
last to the first, repeats what is there once for each of its cells.
"""

import numpy as np

from numbaconv.core import indexing
from numbaconv.cpu.blocks import AXES, block_range
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import clear_vector, copy_shifted, keep_small, lanes_of, read, write

# The offset of a zero. It stays negative, without overflow, whatever the other axes add to it.
NOWHERE = -(2**60)

source_index = compiled(indexing.source_index)


@compiled(forceinline=True)
def repeat(table: np.ndarray, length: int, copy: int, shift: int) -> None:
    """Write copy number `copy` of the first `length` entries. Copy 0 must come last."""
    if length == 1:
        write(table, copy, read(table, 0) + shift)
        return
    for entry in range(0, length, lanes_of(table)):
        count = min(lanes_of(table), length - entry)
        copy_shifted(table, entry, copy * length + entry, count, shift)


@compiled
def list_cells(
    grid: np.ndarray, view: np.ndarray, block: int, offsets: np.ndarray, slots: np.ndarray
) -> int:
    """List where each cell that a block needs lies in the array and in its buffer; count them."""
    keep_small()
    offsets[0], slots[0], length = 0, 0, 1
    for number in range(AXES - 1, -1, -1):
        axis = view[number]
        start, stop = block_range(grid[number], block)
        first, last = (start + axis.lead) // axis.spread, (stop - 1 + axis.lead) // axis.spread
        cells = (last - first) * axis.cells_per_window + axis.cells_of_window
        for strip in range(axis.strips - 1, -1, -1):
            origin = first * axis.stride + (strip * axis.dilation + axis.origin) // axis.spread
            for cell in range(cells - 1, -1, -1):
                index = source_index(origin + cell * axis.cell_spacing, axis.length, axis.mode)
                copy = strip * cells + cell
                repeat(offsets, length, copy, index * axis.array_step if index >= 0 else NOWHERE)
                repeat(slots, length, copy, strip * axis.strip_step + cell * axis.buffer_step)
        length *= axis.strips * cells
    return length


@compiled
def clear_padding(
    buffer: np.ndarray, offsets: np.ndarray, slots: np.ndarray, cells: int, channels: int
) -> int:
    """Zero the cells that are padding and drop them from the list; count the rest."""
    keep_small()
    kept = 0
    for cell in range(cells):
        offset, slot = offsets[cell], slots[cell]
        if offset >= 0:
            write(offsets, kept, offset)
            write(slots, kept, slot)
            kept += 1
        else:
            for channel in range(0, channels, lanes_of(buffer)):
                clear_vector(buffer, slot + channel, min(lanes_of(buffer), channels - channel))
    return kept


@compiled
def list_rows(
    grid: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    block: int,
    sweep: np.ndarray,
    a_rows: np.ndarray,
    c_rows: np.ndarray,
) -> int:
    """List where each output of one sweep finds its window, and where it goes; count them."""
    keep_small()
    length = 1
    for number in range(AXES - 1, -1, -1):
        inputs, outputs = source[number], target[number]
        start, stop = block_range(grid[number], block)
        first, stop = max(start, sweep[number].start), min(stop, sweep[number].stop)
        first += (sweep[number].phase - first - inputs.lead) % inputs.spread
        if first >= stop:
            return 0
        if number == AXES - 1:
            a_rows[0], c_rows[0] = 0, 0
        # A buffer starts at the block's corner; an array that is used in place starts at zero.
        window = (first + inputs.lead) // inputs.spread
        window -= 0 if inputs.in_place else (start + inputs.lead) // inputs.spread
        output = first - (0 if outputs.in_place else start)
        count = (stop - 1 - first) // inputs.spread + 1
        for copy in range(count - 1, -1, -1):
            repeat(a_rows, length, copy, (window + copy) * inputs.row_step)
            repeat(c_rows, length, copy, (output + copy * inputs.spread) * outputs.row_step)
        length *= count
    return length


@compiled
def stage_block(
    array: np.ndarray,
    grid: np.ndarray,
    view: np.ndarray,
    block: int,
    offsets: np.ndarray,
    slots: np.ndarray,
    buffer: np.ndarray,
) -> None:
    """Copy what a block needs into a buffer, with its padding."""
    keep_small()
    copy = view[0]
    for plane in range(copy.planes):
        target = buffer[plane * copy.plane + copy.shift :]
        cells = list_cells(grid, view, block, offsets, slots)
        cells = clear_padding(target, offsets, slots, cells, copy.run)
        gather(
            array[plane * copy.plane_step :],
            offsets[:cells],
            copy.run_step,
            target,
            slots,
            copy.run,
        )
