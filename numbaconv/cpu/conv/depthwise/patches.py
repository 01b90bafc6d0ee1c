"""A patch: two runs of neighbouring results, which stay in registers for one vector of channels.

The runs lie one above the other, and so share most of their source in the first-level cache. A row
with no partner has them side by side. Before the channels' loop, a table is filled with the address
of each pixel that the patch needs: this is the indirection buffer of XNNPACK's depthwise kernels.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from numbaconv.core.indexing import PoolAxis
from numbaconv.core.phases import stride_phases
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.items import Items
from numbaconv.cpu.common.channelwise.runs import PixelRun
from numbaconv.cpu.conv.depthwise.vectors import ChannelVector
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.simd import Line, Term

LONGEST_RUN = simd.TARGET.registers // 4  # results. Two runs take half the registers.
MISSING = -1  # in place of a line's first pixel


def run_length(columns: int) -> int:
    """The longest, unless one a little shorter leaves much less of the last patch empty."""
    lengths = LONGEST_RUN, LONGEST_RUN - LONGEST_RUN // 8
    return min(lengths, key=lambda length: ceil_div(columns, length) * (length + 0.5))


class Pattern(NamedTuple):
    """What a kernel is compiled for."""

    width: Window  # with no padding
    run: int
    is_backward: bool
    is_grouped: bool  # whether a group has several channels, on either side
    is_planar: bool

    def __str__(self) -> str:
        size, stride, dilation, *_ = self.width
        traits = (name[3:] for name in self._fields[2:] if getattr(self, name))
        return "_".join((f"k{size}s{stride}d{dilation}r{self.run}", *traits))

    @property
    def phases(self) -> int:
        return self.width.stride if self.is_backward else 1

    @property
    def results(self) -> int:
        """Of a run. Going backward, it has whole stride phases, and starts under a first tap."""
        return self.phases * ceil_div(self.run, self.phases)

    @property
    def terms(self) -> list[Term]:
        width = self.width
        if not self.is_backward:
            return [
                Term(result, result * width.stride + tap * width.dilation, tap)
                for result in range(self.results)
                for tap in range(width.size)
            ]
        return [
            Term(result, phase.origin + i + j * phase.dilation, tap)
            for phase in stride_phases(width, self.results)
            for i, result in enumerate(phase.pixels)
            for j, tap in enumerate(phase.taps)
        ]

    @property
    def columns(self) -> list[int]:
        """The source's, that a run needs."""
        return sorted({term.pixel for term in self.terms})


class Geometry(NamedTuple):
    items: Items
    vectors: Sequence[ChannelVector]
    block_vectors: int  # those of a whole channel block
    picks: Flat  # [vector, lane]: the permutation for source channel 0; empty without groups
    channels: int  # of the source, in a group
    layer_taps: int
    row_taps: int
    weight_pitch: int  # between two vectors


class Buffers(NamedTuple):
    source: Flat  # its run, transposed; empty if channels are innermost
    target: Flat  # the same for the result, or for dy
    zeros: Flat  # a pixel of padding
    scratch: Flat  # a pixel for results that do not exist
    tap_rows: Table  # [row of taps that meets the source]: its number
    lines: Table  # [the same, run]: the source's pixel in column 0, or `MISSING`
    pixels: Table  # [the same, run, column]: addresses
    results: Table  # [run, result]: addresses


@inlined
def met_by(axis: PoolAxis, position: int, tap: int, is_backward: bool) -> int:
    """The input pixel that an output's tap meets or, backward, the reverse; < 0 for none."""
    if not is_backward:
        pixel = position * axis.stride + tap * axis.dilation - axis.before
        return pixel if pixel < axis.length else -1
    distance = position + axis.before - tap * axis.dilation
    output = distance // axis.stride if axis.stride > 1 else distance
    return output if output * axis.stride == distance and output < axis.outputs else -1


@compiled
def list_lines(
    geometry: Geometry,
    buffers: Buffers,
    layer: int,
    row: int,
    other_row: int,
    is_backward: bool,
    keeps_padding: bool,
) -> int:
    """List the rows of taps that meet the source for either run, and their lines. Count them."""
    simd.keep_small()
    (depth, height, width), count = geometry.items.axes, 0
    rows, columns = (
        (height.outputs, width.outputs) if is_backward else (height.length, width.length)
    )
    for layer_tap in range(geometry.layer_taps):
        plane = met_by(depth, layer, layer_tap, is_backward)
        for row_tap in range(geometry.row_taps):
            upper = met_by(height, row, row_tap, is_backward) if plane >= 0 else -1
            lower = met_by(height, other_row, row_tap, is_backward) if plane >= 0 else -1
            buffers.tap_rows[count] = layer_tap * geometry.row_taps + row_tap
            buffers.lines[2 * count] = (plane * rows + upper) * columns if upper >= 0 else MISSING
            buffers.lines[2 * count + 1] = (
                (plane * rows + lower) * columns if lower >= 0 else MISSING
            )
            count += max(upper, lower) >= 0 or keeps_padding
    return count


@inlined
def line_of(run: PixelRun, origin: int, otherwise: Flat) -> Line:
    """`origin` is the pixel of its column 0."""
    box, pitch = run.box, run.pitch * run.values.itemsize
    address = simd.address_of(run.values) + (origin - box.first) * pitch
    return Line(
        address,
        pitch,
        box.column,
        box.column_stop if origin >= 0 else 0,
        simd.address_of(otherwise),
    )


@cache
def patch_lister(pattern: Pattern) -> Callable[..., None]:
    """Make the function that lists the addresses of a run, from `column` of the line `origin`."""
    results, stride, is_backward = pattern.results, pattern.width.stride, pattern.is_backward
    list_pixels, list_results = map(simd.address_lister, (pattern.columns, range(results)))
    columns = len(pattern.columns)

    @inlined
    def fill_tables(
        geometry: Geometry,
        buffers: Buffers,
        source: PixelRun,
        target: PixelRun,
        nowhere: Flat,
        tap_rows: int,
        run: int,
        origin: int,
        column: int,
    ) -> None:
        before = geometry.items.axes[2].before
        list_results(buffers.results, run * results, line_of(target, origin, nowhere), column)
        pixel = (column + before) // stride if is_backward else column * stride - before
        for number in range(run, 2 * tap_rows, 2):
            line = line_of(source, simd.read(buffers.lines, number), buffers.zeros)
            list_pixels(buffers.pixels, number * columns, line, pixel)

    return fill_tables
