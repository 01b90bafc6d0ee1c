"""All of the project's LLVM IR: the few operations that Python loops cannot express.

None of them checks its indices, except under `NUMBA_BOUNDSCHECK=1`.
"""

from numbaconv.cpu.simd.jobs import bind, has_failed, keep_small, run_part, take_ticket, unlikely
from numbaconv.cpu.simd.memory import SHORT_FLOATS, prefetch, read, same_type_or, write
from numbaconv.cpu.simd.moves import (
    clear_vector,
    copy_shifted,
    copy_vector,
    load_square,
    store_square,
    transpose,
)
from numbaconv.cpu.simd.patches import ENERGY, PEAK, Measure, sandwich
from numbaconv.cpu.simd.sliding import sliding, store_line
from numbaconv.cpu.simd.target import MAX_VECTORS, TARGET, lanes, lanes_of, tile_height
from numbaconv.cpu.simd.tile import (
    add_outer,
    add_products,
    add_row,
    add_rows,
    add_rows_to,
    shape_of,
    store_rows,
    zeros,
)
from numbaconv.cpu.simd.vector import (
    add_to,
    bit_lanes,
    count_bits,
    double_width,
    first_lanes,
    lane_bits,
    lane_of,
    load,
    load_each,
    lowest_bit,
    splat,
    store,
    store_each,
    sum_of,
    where,
)

__all__ = [
    "ENERGY",
    "MAX_VECTORS",
    "PEAK",
    "SHORT_FLOATS",
    "TARGET",
    "Measure",
    "add_outer",
    "add_products",
    "add_row",
    "add_rows",
    "add_rows_to",
    "add_to",
    "bind",
    "bit_lanes",
    "clear_vector",
    "copy_shifted",
    "copy_vector",
    "count_bits",
    "double_width",
    "first_lanes",
    "has_failed",
    "keep_small",
    "lane_bits",
    "lane_of",
    "lanes",
    "lanes_of",
    "load",
    "load_each",
    "load_square",
    "lowest_bit",
    "prefetch",
    "read",
    "run_part",
    "same_type_or",
    "sandwich",
    "shape_of",
    "sliding",
    "splat",
    "store",
    "store_each",
    "store_line",
    "store_rows",
    "store_square",
    "sum_of",
    "take_ticket",
    "tile_height",
    "transpose",
    "unlikely",
    "where",
    "write",
    "zeros",
]
