"""The third rung: implicit GEMM. A convolution is a matrix product whose left factor is not built.

A tap is one position of the filter's window, and a window entry is a tap and a channel.
The im2col matrix has a row for each output pixel of the
batch and a column for each window entry, and holds the input value there, or a zero of the
padding. Then each pass is a product C = A x B for each group, of A (M x K) and B (K x N):

    forward           y[output, filter]      = im2col[output, entry] x weights[entry, filter]
    weight gradient   dweight[entry, filter] = im2col[output, entry].T x dy[output, filter]

The im2col matrix would repeat each input once for every tap, so it is never stored: a thread works
out where an element lies in the input, and reads it from there.

The input gradient needs no kernel of its own. It is the forward product again, with `dy` as its
input, the taps reversed, and channels and filters exchanged. With a stride of 2 and three taps,
every other pixel of `dx` gets taps 2 and 0, and the rest get tap 1. Each such set of pixels, a
stride phase, is a product of its own, with a stride of 1.

Read the files in this order:

    microkernel.py        the product of one tile, in shared memory and registers
    staging.py            which thread moves which values to shared memory
    im2col.py             where an element of the im2col matrix comes from
    forward.py            A, B and C of the forward pass and the input gradient
    weight_gradient.py    A, B and C of the weight gradient

This file chooses the tile. `../phases.py` packs the weights as B, on each call or once for a
frozen layer, and launches the phases. Where a lone product has too few tiles for the GPU, several
blocks share a tile's K (split-K). A second kernel then adds up their partial sums, and applies the
bias and the epilogue. `../__init__.py` names the wrappers that add the padding modes.

The kernels use these shared names:

    conv      a `PlainConv`: the sizes. `channels` and `filters` count within a group, `outputs`
              is the pixels of the whole batch, and `window_size` is the taps times the channels,
              rounded up to four. `source` and `result` hold the arrays' strides, in elements.
              `loads_vec4` and `stores_vec4` say that the one or the other has whole vec4s of
              channels innermost. In a weight gradient, `dy` takes the place of the result.
    block     a `GemmBlock`: the arrays (`given`), `conv`, this block's group, its tile's first
              row and column (`top`, `left`), and its range of K.
    vec4      four values in a tuple, and so in registers. A patch is four vec4s.
    load_vec4, load_scalars(array, offset, step, count, is_inside, zero)
              four values, `step` apart, by one access or by four. All after the first `count`
              are zero, and so is every one if they are not inside.
    store_four(array, offset, step, count, as_vec4, values)
              the reverse
    zero      has the dtype of the sums, to which loads convert.
    int32()   keeps a result in 32 bits, which Numba would otherwise widen to 64.
"""

from functools import partial

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.device import Algorithm
from numbaconv.core.task import Plan, Task
from numbaconv.cuda.conv import implicit_gemm
from numbaconv.cuda.conv.gemm.forward import forward_kernel
from numbaconv.cuda.conv.gemm.weight_gradient import weight_gradient_kernel
from numbaconv.cuda.conv.implicit_gemm import SMALL_TILE, BlockTile
from numbaconv.cuda.conv.phases import by_pass, forward_conv, plan_phases
from numbaconv.cuda.conv.plain_conv import PlainConv
from numbaconv.cuda.runtime.launch import GpuLaunch

# Rows, columns and threads; the small tile is 64, 64 and 128. A float64 takes two registers, so
# it cannot have the two largest.
FLOAT64_TILES = SMALL_TILE, BlockTile(128, 32, 256)
FLOAT32_TILES = BlockTile(128, 128, 256), BlockTile(128, 64, 256), *FLOAT64_TILES


def choose_tile(dtype: np.dtype, m: int, n: int, products: int, multiprocessors: int) -> BlockTile:
    """The tile that should finish so many products (groups times splits) of this size soonest."""

    def time(tile: BlockTile) -> int:
        # A step of K is a thread's multiply-adds, and its loads of vec4s from shared memory, which
        # each take as long as six of those. Waves are the blocks of the busiest multiprocessor.
        loads = {1: 2, 2: 3, 4: 4}[tile.patches]
        waves = implicit_gemm.count_waves(tile, m, n, products, multiprocessors)
        return waves * tile.threads * (16 * tile.patches + 6 * loads)

    return min(FLOAT32_TILES if dtype == np.float32 else FLOAT64_TILES, key=time)


def plan(task: Task, multiprocessors: int) -> Plan:
    """The forward pass or the input gradient."""
    dtype = arrays.sum_dtype(task.results[0].dtype)

    def launch_for(conv: PlainConv, splits: int) -> GpuLaunch:
        tile = choose_tile(dtype, conv.outputs, conv.filters, conv.groups, multiprocessors)
        tile = SMALL_TILE if splits > 1 else tile
        function = forward_kernel(dtype, conv.loads_vec4, tile)
        return implicit_gemm.forward_launch(function, tile, conv, splits)

    splits_for = partial(implicit_gemm.count_splits, multiprocessors=multiprocessors)
    return plan_phases(task, launch_for, count_splits=splits_for)


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    conv, dtype = forward_conv(task), arrays.sum_dtype(task.results[0].dtype)
    kernel_for = partial(weight_gradient_kernel, dtype, conv.loads_vec4 and conv.stores_vec4)
    tile_for = partial(choose_tile, dtype)
    return implicit_gemm.plan_weight_gradient(task, conv, multiprocessors, tile_for, kernel_for)


ALGORITHM = Algorithm("gemm", by_pass(plan, plan_weight_gradient))
