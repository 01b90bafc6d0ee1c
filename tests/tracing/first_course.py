"""Ten programs of a first course on CUDA. Each `run_` function checks its kernel's result."""

import numpy as np
from numba import cuda, float32, int32

THREADS, TILE, BINS = 64, 16, 10
PITCH, HALO = TILE + 1, THREADS + 2


def numbers(*shape):
    return np.random.default_rng(0).integers(-9, 10, shape).astype(np.float32)


def blocks_for(length, threads=THREADS):
    return -(-length // threads)


def tiles_for(shape):
    return (blocks_for(shape[1], TILE), blocks_for(shape[0], TILE)), (TILE, TILE)


def check(result, expected):
    np.testing.assert_array_equal(result.copy_to_host(), expected)


@cuda.jit
def saxpy(scale, x, y):
    for index in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        y[index] += scale * x[index]


def run_saxpy():
    x = numbers(1000)
    saxpy[3, THREADS](np.float32(2), cuda.to_device(x), y := cuda.to_device(x))
    check(y, 3 * x)


@cuda.jit
def transpose(x, y):
    tile = cuda.shared.array((TILE, PITCH), float32)
    across, down = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    if top + down < x.shape[0] and left + across < x.shape[1]:
        tile[down, across] = x[top + down, left + across]
    cuda.syncthreads()  # the tile is full
    if left + down < y.shape[0] and top + across < y.shape[1]:
        y[left + down, top + across] = tile[across, down]


def run_transpose():
    x, y = numbers(70, 45), cuda.device_array((45, 70), np.float32)
    transpose[tiles_for(x.shape)](cuda.to_device(x), y)
    check(y, x.T)


@cuda.jit
def product(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    across, down = cuda.threadIdx.x, cuda.threadIdx.y
    column, row = cuda.grid(2)
    (height, depth), width, total = a.shape, b.shape[1], float32(0)
    for k in range(0, depth, TILE):
        a_tile[down, across] = b_tile[down, across] = 0
        if row < height and k + across < depth:
            a_tile[down, across] = a[row, k + across]
        if column < width and k + down < depth:
            b_tile[down, across] = b[k + down, column]
        cuda.syncthreads()  # both tiles are full
        for step in range(TILE):
            total += a_tile[down, step] * b_tile[step, across]
        cuda.syncthreads()  # both tiles are used
    if row < height and column < width:
        c[row, column] = total


def run_product():
    a, b, c = numbers(50, 70), numbers(70, 40), cuda.device_array((50, 40), np.float32)
    product[tiles_for(c.shape)](cuda.to_device(a), cuda.to_device(b), c)
    check(c, a @ b)


@cuda.jit
def tree_sum(x, total):
    sums, thread, index = cuda.shared.array(THREADS, float32), cuda.threadIdx.x, cuda.grid(1)
    sums[thread] = x[index] if index < x.size else float32(0)
    half = THREADS // 2
    while half:
        cuda.syncthreads()  # a level is done
        if thread < half:
            sums[thread] += sums[thread + half]
        half //= 2
    if thread == 0:
        cuda.atomic.add(total, 0, sums[0])


def run_tree_sum():
    x, total = numbers(1000), cuda.to_device(np.zeros(1, np.float32))
    tree_sum[blocks_for(x.size), THREADS](cuda.to_device(x), total)
    check(total, [x.sum()])


@cuda.jit
def warp_sum(x, total):
    own = cuda.grid(1)
    value = x[own] if own < x.size else float32(0)
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_down_sync(0xFFFFFFFF, value, distance)
    if cuda.laneid == 0:
        cuda.atomic.add(total, 0, value)


def run_warp_sum():
    x, total = numbers(1000), cuda.to_device(np.zeros(1, np.float32))
    warp_sum[blocks_for(x.size), THREADS](cuda.to_device(x), total)
    check(total, [x.sum()])


@cuda.jit
def scan(x, y):
    running, thread = cuda.shared.array(THREADS, float32), cuda.threadIdx.x
    running[thread], reach = x[thread], 1
    while reach < THREADS:
        cuda.syncthreads()
        earlier = running[thread - reach] if thread >= reach else float32(0)
        cuda.syncthreads()  # everyone has read
        running[thread] += earlier
        reach *= 2
    y[thread] = running[thread]


def run_scan():
    x, y = numbers(THREADS), cuda.device_array(THREADS, np.float32)
    scan[1, THREADS](cuda.to_device(x), y)
    check(y, x.cumsum())


@cuda.jit
def histogram(values, counts):
    bins, thread = cuda.shared.array(BINS, int32), cuda.threadIdx.x
    if thread < BINS:
        bins[thread] = 0
    cuda.syncthreads()
    for place in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        cuda.atomic.add(bins, values[place], 1)
    cuda.syncthreads()
    if thread < BINS:
        cuda.atomic.add(counts, thread, bins[thread])


def run_histogram():
    values, counts = abs(numbers(2000)).astype(np.int32), cuda.to_device(np.zeros(BINS, np.int32))
    histogram[4, THREADS](cuda.to_device(values), counts)
    check(counts, np.bincount(values))


@cuda.jit
def laplacian(u, out):
    column, row = cuda.grid(2)
    if 0 < row < u.shape[0] - 1 and 0 < column < u.shape[1] - 1:
        beside = u[row, column - 1] + u[row, column + 1]
        out[row, column] = beside + u[row - 1, column] + u[row + 1, column]


def run_laplacian():
    u, out = numbers(40, 50), cuda.to_device(np.zeros((40, 50), np.float32))
    laplacian[tiles_for(u.shape)](cuda.to_device(u), out)
    check(out, np.pad(u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1], 1))


@cuda.jit
def moving_sum(x, y):
    halo, thread = cuda.shared.array(HALO, float32), cuda.threadIdx.x
    first = cuda.blockIdx.x * THREADS
    for slot in range(thread, HALO, THREADS):
        halo[slot] = x[first + slot] if first + slot < x.size else float32(0)
    cuda.syncthreads()
    if first + thread < y.size:
        y[first + thread] = halo[thread] + halo[thread + 1] + halo[thread + 2]


def run_moving_sum():
    x, y = numbers(302), cuda.device_array(300, np.float32)
    moving_sum[blocks_for(y.size), THREADS](cuda.to_device(x), y)
    check(y, x[:-2] + x[1:-1] + x[2:])


@cuda.jit
def bitonic_sort(x):
    keys, thread = cuda.shared.array(THREADS, float32), cuda.threadIdx.x
    keys[thread], length = x[thread], 2
    while length <= THREADS:
        gap = length // 2
        while gap:
            cuda.syncthreads()  # a round is done
            partner = thread ^ gap
            if partner > thread:
                low, high = keys[thread], keys[partner]
                if (low > high) == (thread & length == 0):
                    keys[thread], keys[partner] = high, low
            gap //= 2
        length *= 2
    cuda.syncthreads()  # all are sorted
    x[thread] = keys[thread]


def run_bitonic_sort():
    bitonic_sort[1, THREADS](x := cuda.to_device(numbers(THREADS)))
    check(x, np.sort(numbers(THREADS)))
