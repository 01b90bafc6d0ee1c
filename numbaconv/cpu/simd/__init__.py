"""All of the CPU's LLVM IR: the few operations that Python loops cannot express.

None of them checks its indices, except under `NUMBA_BOUNDSCHECK=1`.
"""

from numbaconv.cpu.simd import elementary
from numbaconv.cpu.simd.aliases import Vector
from numbaconv.cpu.simd.closures import (
    address_of,
    call_closure,
    export_closure,
    fetch_and_increment,
    has_raised,
    make_closure,
    word_at,
    zeros_on_stack,
)
from numbaconv.cpu.simd.hints import keep_small, unlikely
from numbaconv.cpu.simd.keys import MOST_KEYS, load_keys, pixel_of_key
from numbaconv.cpu.simd.memory import SHORT_FLOATS, prefetch, read, same_type_or, shifted, write
from numbaconv.cpu.simd.moves import (
    clear_vector,
    copy_shifted,
    copy_vector,
    load_square,
    store_square,
    transpose,
)
from numbaconv.cpu.simd.openmp import OPENMP_FUNCTIONS, call_on_openmp
from numbaconv.cpu.simd.patches import ENERGY, PEAK, Measure, Patch, patch_transform
from numbaconv.cpu.simd.records import by_reference, carve
from numbaconv.cpu.simd.sliding import Lanes, Line, Term, address_lister, load_picks, sliding
from numbaconv.cpu.simd.target import (
    HAS_BFLOAT16,
    MAX_VECTORS,
    TARGET,
    lanes,
    lanes_of,
    tile_height,
    values_in,
)
from numbaconv.cpu.simd.tile import (
    add_outer,
    add_products,
    add_row,
    add_row_or_rows,
    add_rows,
    add_rows_to,
    rectified,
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
    larger,
    load,
    load_each,
    lowest_bit,
    splat,
    store,
    store_each,
    sum_of,
    where,
)
