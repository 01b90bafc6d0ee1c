"""Register tiling for small windows: what the tuned pools and depthwise kernels have in common.

    for image, channel, patch:                  # a thread each
        for pixel in the patch's halo:          # unrolled
            value = source[pixel]
            for each entry of the patch that has a tap on the pixel:     # unrolled
                update the entry with the value
        store the entries

A patch is a few results of one channel, its entries, which a thread holds in registers. Its halo is
the pixels of the source that they depend on. The window's size and stride are compiled in, so the
loops leave no index arithmetic behind, and each pixel is loaded once for all entries that need it.

A patch is tall and narrow. In either memory order, neighbouring threads then have neighbouring
elements of a row, and so the order need not be compiled in.
"""

from collections import defaultdict
from itertools import product
from math import gcd
from typing import NamedTuple

from numbaconv.core.arrays import Format, dense_steps
from numbaconv.core.problem import ConvProblem, PoolProblem, Shape
from numbaconv.core.window import Window, ceil_div
from numbaconv.cuda.common.coalescing import WARP
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.intrinsics import (
    advance,
    advance_by_steps,
    read_if_below,
    unrolled,
    unrolled_nest,
    write,
)
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32
from numbaconv.cuda.runtime.launch import GpuLaunch

SMALL_BLOCK = 128  # threads. With so few, each may have 255 registers.
STRIDES = 1, 2
INPUT_ROWS = 8  # a patch spans so many rows of `x` or `dx`


class PatchShape(NamedTuple):
    """What is compiled in. Entries and taps are numbered row by row."""

    size: int  # of the window, along both axes
    stride: int
    is_gradient: bool = False  # whether the patch is of `dx`, and the halo of `dy`
    widening: int = 1  # a wider patch has less halo for each entry, but its loads coalesce less

    def __str__(self) -> str:
        return f"{'gradient_' * self.is_gradient}k{self.size}s{self.stride}"

    @property
    def rows(self) -> int:
        return INPUT_ROWS if self.is_gradient else INPUT_ROWS // self.stride

    @property
    def columns(self) -> int:
        """A patch of `dx` has every stride phase, so that all threads run the same taps."""
        return self.widening * (self.stride if self.is_gradient else 1)

    @property
    def entries(self) -> int:
        return self.rows * self.columns

    @property
    def earlier_outputs(self) -> int:
        """How many windows start before a patch of `dx` and reach into it, along an axis."""
        return (self.size - 1) // self.stride

    def terms(self, entries: int) -> list[tuple[int, int, int]]:
        """Along one axis: a position in the halo, an entry, and the tap that joins the two."""
        pairs = product(range(entries), range(self.size))
        if not self.is_gradient:
            return [(entry * self.stride + tap, entry, tap) for entry, tap in pairs]
        return [
            ((entry - tap) // self.stride + self.earlier_outputs, entry, tap)
            for entry, tap in pairs
            if (entry - tap) % self.stride == 0
        ]

    def over_halo(self, fetch: DeviceFunction, use: DeviceFunction) -> DeviceFunction:
        """Unroll `value = fetch(row, column, *source)` and `use(entry, tap, value, *state)`."""
        uses = defaultdict(list)
        for (row, i, r), (column, j, s) in product(self.terms(self.rows), self.terms(self.columns)):
            uses[row, column].append((i * self.columns + j, r * self.size + s))
        return unrolled_nest(dict(sorted(uses.items())), fetch, use)

    def over_halo_rows(self, fetch: DeviceFunction, use: DeviceFunction) -> DeviceFunction:
        """The same by whole rows: `value = fetch(row, *source)` and `use(entry, value, *state)`."""
        uses = defaultdict(list)
        for row, entry, _ in self.terms(self.rows):
            uses[row,].append((entry,))
        return unrolled_nest(dict(sorted(uses.items())), fetch, use)

    def over_entries(self, body: DeviceFunction) -> DeviceFunction:
        """Unroll `body(entry, row, column, *arguments)`."""
        return unrolled(
            [(entry, *divmod(entry, self.columns)) for entry in range(self.entries)], body
        )


def window_rejection(problem: ConvProblem | PoolProblem, sizes: tuple[int, ...]) -> str | None:
    """Why patches cannot serve a problem. Each size and stride is a kernel, so they are few."""
    windows = [each for each in problem.windows if isinstance(each, Window)]
    if len(windows) != 2:
        return "it needs a window that slides over two axes"
    (size, stride, dilation), *others = {(w.size, w.stride, w.dilation) for w in windows}
    if others or dilation > 1:
        return "it needs the same size and stride along both axes, and no dilation"
    if size not in sizes or stride not in STRIDES:
        return f"it needs a size in {sizes} and a stride in {STRIDES}"
    return None


def in_small_blocks(count: int, kernel: KernelFunction, *constants: object) -> GpuLaunch:
    """`GpuLaunch.for_each`, for a kernel that was declared with `SMALL_BLOCK`."""
    return GpuLaunch(kernel, ceil_div(count, SMALL_BLOCK), SMALL_BLOCK, (count, *constants))


class Images(NamedTuple):
    """An array `[image, channel, row, column]`, and where the patches or the halos lie in it."""

    height: int
    width: int
    steps: Shape
    top: int  # of the first one; it may start outside
    left: int
    down: int  # rows from one to the next
    across: int


class PatchGrid(NamedTuple):
    """A thread's number counts through the first four, fastest first, and then the images."""

    lanes: FastDivmod  # the channels of a bundle, which lie side by side in memory
    across: FastDivmod
    down: FastDivmod
    bundles: FastDivmod
    channels: int
    channel_patches: int  # those of one channel, over the whole batch
    patches: Images
    halos: Images

    @classmethod
    def of(
        cls, problem: ConvProblem | PoolProblem, shape: PatchShape, x: Format, y: Format
    ) -> "PatchGrid":
        """`x` and `y` are the formats of the arrays that have the input's and output's shapes."""
        stride, entries = shape.stride, (shape.rows, shape.columns)
        befores = [window.before for window in problem.windows if isinstance(window, Window)]

        def images(lengths: Shape, form: Format, *placement: int) -> Images:
            steps = dense_steps(lengths, form.channels_last)
            return Images(lengths[2], lengths[3], steps, *placement)

        if shape.is_gradient:  # a patch starts where a window does
            starts = [-(before % stride) for before in befores]
            patches = images(problem.input_shape, x, *starts, *entries)
            starts = [before // stride - shape.earlier_outputs for before in befores]
            halos = images(problem.output_shape, y, *starts, *(each // stride for each in entries))
        else:
            patches = images(problem.output_shape, y, 0, 0, *entries)
            starts = [-before for before in befores]
            halos = images(problem.input_shape, x, *starts, *(each * stride for each in entries))
        channels = problem.input_shape[1]
        lanes = _lanes(channels) if halos.steps[1] == 1 else 1
        across = ceil_div(patches.width - patches.left, shape.columns)
        down = ceil_div(patches.height - patches.top, shape.rows)
        counts = map(FastDivmod.of, (lanes, across, down, channels // lanes))
        return cls._make((*counts, channels, problem.batch * down * across, patches, halos))

    @property
    def threads(self) -> int:
        return self.channels * self.channel_patches


def _lanes(channels: int) -> int:
    """Small bundles give a block several columns, whose halos overlap in its first-level cache."""
    return gcd(channels, WARP) if channels % (WARP // 2) == 0 else channels


class Region(NamedTuple):
    """A thread's patch or halo. Rows and columns count from its corner."""

    images: Images
    top: int
    left: int
    offset: int  # of the corner, which may lie outside the array


@device_function
def region_of(images: Images, image: int, channel: int, down: int, across: int) -> Region:
    top, left = int32(images.top + down * images.down), int32(images.left + across * images.across)
    plane = int32(image * images.steps[0] + channel * images.steps[1])
    return Region(images, top, left, plane + top * images.steps[2] + left * images.steps[3])


@device_function
def locate_patch(grid: PatchGrid, thread: int) -> tuple[int, Region, Region]:
    """A thread's channel, patch and halo."""
    rest, lane = fast_divmod(thread, grid.lanes)
    rest, across = fast_divmod(rest, grid.across)
    rest, down = fast_divmod(rest, grid.down)
    image, bundle = fast_divmod(rest, grid.bundles)
    channel = int32(bundle * grid.lanes.value + lane)
    patch = region_of(grid.patches, image, channel, down, across)
    return channel, patch, region_of(grid.halos, image, channel, down, across)


@device_function
def is_inside(row: int, column: int, region: Region) -> bool:
    images = region.images
    return is_below(region.top + row, images.height) & is_below(region.left + column, images.width)


@device_function
def pointer_to(row: int, column: int, array: Pointer, region: Region) -> Pointer:
    line = advance_by_steps(advance(array, region.offset), row, region.images.steps[2])
    return advance_by_steps(line, column, region.images.steps[3])


@device_function
def read_pixel(row: int, column: int, array: Pointer, region: Region, outside: Scalar) -> Scalar:
    images = region.images
    height = images.height if is_below(region.left + column, images.width) else int32(0)
    return read_if_below(region.top + row, height, pointer_to(row, column, array, region), outside)


@device_function
def store_entry(
    entry: int, row: int, column: int, array: Pointer, patch: Region, values: Pointer
) -> None:
    if is_inside(row, column, patch):
        write(pointer_to(row, column, array, patch), 0, values[entry])
