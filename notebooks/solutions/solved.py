"""Solutions to the exercises. A teacher may leave this folder out."""

from checker import MOST_TAPS, THREADS, TILE
from numba import cuda, float32

HALO, SQUARE_HALO = THREADS + MOST_TAPS - 1, TILE + MOST_TAPS - 1
EVERY_LANE = 0xFFFFFFFF


@cuda.jit
def relu(x, y):
    index = cuda.grid(1)
    if index < x.size:
        y[index] = max(x[index], float32(0))


@cuda.jit
def add_bias(x, bias, y):
    # Neighbouring threads differ in x, so x must go along the axis that is contiguous.
    column, row = cuda.grid(2)
    if row < x.shape[0] and column < x.shape[1]:
        y[row, column] = x[row, column] + bias[column]


@cuda.jit
def convolve(x, weight, y):
    output = cuda.grid(1)
    if output < y.size:
        total = float32(0)
        for tap in range(weight.size):
            position = output + tap - weight.size // 2
            if 0 <= position < x.size:  # x[-1] is no fault: it is the last element
                total += x[position] * weight[tap]
        y[output] = total


@cuda.jit
def average_pool(x, y):
    column, row = cuda.grid(2)
    if row < y.shape[0] and column < y.shape[1]:
        total = float32(0)
        for down in range(2):
            for across in range(2):
                total += x[2 * row + down, 2 * column + across]
        y[row, column] = total * float32(0.25)


@cuda.jit
def reverse_blocks(x, y):
    slots = cuda.shared.array(THREADS, float32)
    thread, start = cuda.threadIdx.x, cuda.blockIdx.x * THREADS
    length = min(THREADS, x.size - start)
    if thread < length:
        slots[thread] = x[start + thread]
    cuda.syncthreads()  # outside the condition, so that every thread comes
    if thread < length:
        y[start + thread] = slots[length - 1 - thread]


@cuda.jit
def convolve_shared(x, weight, y):
    halo = cuda.shared.array(HALO, float32)
    taps = cuda.shared.array(MOST_TAPS, float32)
    thread, start = cuda.threadIdx.x, cuda.blockIdx.x * THREADS
    for slot in range(thread, THREADS + weight.size - 1, THREADS):
        position = start + slot - weight.size // 2
        halo[slot] = x[position] if 0 <= position < x.size else float32(0)
    if thread < weight.size:
        taps[thread] = weight[thread]
    cuda.syncthreads()
    if start + thread < y.size:
        total = float32(0)
        for tap in range(weight.size):
            total += halo[thread + tap] * taps[tap]
        y[start + thread] = total


@cuda.jit
def transpose(x, y):
    tile = cuda.shared.array((32, 33), float32)  # a spare column moves each row on by one bank
    across, down = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = cuda.blockIdx.y * 32, cuda.blockIdx.x * 32
    if top + down < x.shape[0] and left + across < x.shape[1]:
        tile[down, across] = x[top + down, left + across]
    cuda.syncthreads()
    if left + down < y.shape[0] and top + across < y.shape[1]:
        y[left + down, top + across] = tile[across, down]


@cuda.jit
def filter_image(x, weight, y):
    halo = cuda.shared.array((SQUARE_HALO, SQUARE_HALO), float32)
    taps = cuda.shared.array((MOST_TAPS, MOST_TAPS), float32)
    across, down = cuda.threadIdx.x, cuda.threadIdx.y
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    height, width = weight.shape
    for halo_row in range(down, TILE + height - 1, TILE):
        for halo_column in range(across, TILE + width - 1, TILE):
            row, column = top + halo_row - height // 2, left + halo_column - width // 2
            is_inside = 0 <= row < x.shape[0] and 0 <= column < x.shape[1]
            halo[halo_row, halo_column] = x[row, column] if is_inside else float32(0)
    if down < height and across < width:
        taps[down, across] = weight[down, across]
    cuda.syncthreads()
    if top + down < y.shape[0] and left + across < y.shape[1]:
        total = float32(0)
        for tap_row in range(height):
            for tap_column in range(width):
                total += halo[down + tap_row, across + tap_column] * taps[tap_row, tap_column]
        y[top + down, left + across] = total


@cuda.jit
def block_sums(x, y):
    sums = cuda.shared.array(THREADS, float32)
    thread, index = cuda.threadIdx.x, cuda.grid(1)
    sums[thread] = x[index] if index < x.size else float32(0)  # a spare thread stays, with a zero
    half = THREADS // 2
    while half > 0:
        cuda.syncthreads()
        if thread < half:
            sums[thread] += sums[thread + half]
        half //= 2
    if thread == 0:
        y[cuda.blockIdx.x] = sums[0]


@cuda.jit
def input_gradient(dy, weight, dx):
    position = cuda.grid(1)  # a thread owns one element of dx, and gathers from the outputs
    if position < dx.size:
        total = float32(0)
        for tap in range(weight.size):
            if 0 <= position - tap < dy.size:
                total += dy[position - tap] * weight[tap]
        dx[position] = total


@cuda.jit
def weight_gradient(x, dy, dweight):
    output = cuda.grid(1)
    is_inside = output < dy.size
    factor = dy[output] if is_inside else float32(0)
    for tap in range(dweight.size):
        total = x[output + tap] * factor if is_inside else float32(0)
        for distance in (16, 8, 4, 2, 1):
            total += cuda.shfl_down_sync(EVERY_LANE, total, distance)
        if cuda.laneid == 0:
            cuda.atomic.add(dweight, tap, total)


@cuda.jit
def matrix_product(a, b, c):
    a_tile = cuda.shared.array((TILE, TILE), float32)
    b_tile = cuda.shared.array((TILE, TILE), float32)
    across, down = cuda.threadIdx.x, cuda.threadIdx.y
    column, row = cuda.grid(2)
    total = zero = float32(0)
    for start in range(0, a.shape[1], TILE):
        in_a = row < a.shape[0] and start + across < a.shape[1]
        in_b = start + down < b.shape[0] and column < b.shape[1]
        a_tile[down, across] = a[row, start + across] if in_a else zero
        b_tile[down, across] = b[start + down, column] if in_b else zero
        cuda.syncthreads()
        for step in range(TILE):
            total += a_tile[down, step] * b_tile[step, across]
        cuda.syncthreads()  # before the tiles are filled again
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total
