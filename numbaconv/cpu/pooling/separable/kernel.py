"""The loops of a separable pool.

    for each plane, band of rows and strip of columns, shared out among the threads:
        for each row of the target:
            line = the source's rows under it, reduced
            windows = the line's neighbouring elements, reduced by doubling
            store every `stride`-th of those

Tall windows share their rows, as in the algorithm of van Herk, and of Gil and Werman. A window is
a *suffix* of an earlier one, whose suffixes were all kept, joined to a running *prefix* of the rows
after that. Each row is then read twice, whatever the window's height.
"""

from functools import cache

from numbaconv.core.indexing import PoolAxis
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import block_range
from numbaconv.cpu.pooling.separable.lines import (
    Buffers,
    Geometry,
    Kind,
    Rows,
    line_functions,
    row_divisor,
    some_of,
)
from numbaconv.cpu.pooling.windows import counted, outputs_reaching, window_within
from numbaconv.cpu.runtime.kernel import Flat, Kernel, Part, compiled, inlined, parallel, take_jobs


@compiled
def copy_pixels(
    source: Flat, source_step: int, target: Flat, target_step: int, pixels: int, channels: int
) -> None:
    simd.keep_small()
    lanes = simd.lanes_of(source)
    if channels > 3:
        for pixel in range(pixels):
            for channel in range(0, channels, lanes):
                count = min(lanes, channels - channel)
                simd.copy_vector(
                    source,
                    source,
                    pixel * source_step + channel,
                    target,
                    pixel * target_step + channel,
                    count,
                )
        return
    for channel in range(channels):
        for pixel in range(pixels):
            simd.write(
                target,
                pixel * target_step + channel,
                simd.read(source, pixel * source_step + channel),
            )


@cache
def kernel_for(kind: Kind) -> Kernel:
    reduce_rows, combine, reduce_windows = line_functions(kind)
    is_backward, is_average = kind is Kind.SPREAD, kind is Kind.AVERAGE
    finds_indices = kind is Kind.ARGMAX

    @inlined
    def under(axis: PoolAxis, position: int) -> tuple[int, int]:
        """Along one axis: the source's first pixel that one of the target needs, and how many."""
        if not is_backward:
            return window_within(axis, position, 0, axis.length)
        first, stop = outputs_reaching(axis, (position, position + 1))
        return first, max(stop - first, 0)

    def store_values(
        geometry: Geometry,
        buffers: Buffers,
        values: Flat,
        x: Flat,
        y: Flat,
        indices: Flat,
        layer: int,
        row: int,
    ) -> None:
        lanes = simd.lanes_of(values)
        whole = len(values) // lanes * lanes
        for index in range(0, whole, lanes):
            simd.copy_vector(values, values, index, y, index, lanes)
        if whole < len(values):
            simd.copy_vector(values, values, whole, y, whole, len(values) - whole)

    def store_averages(
        geometry: Geometry,
        buffers: Buffers,
        values: Flat,
        x: Flat,
        y: Flat,
        indices: Flat,
        layer: int,
        row: int,
    ) -> None:
        lanes, by_row = simd.lanes_of(values), simd.splat(values, row_divisor(geometry, layer, row))
        for index in range(0, len(values), lanes):
            count = min(lanes, len(values) - index)
            divisors = simd.load(values, buffers.by_column, index, lanes) * by_row
            simd.store(simd.load(values, values, index, count) / divisors, y, index, count)

    def store_winners(
        geometry: Geometry,
        buffers: Buffers,
        values: Flat,
        x: Flat,
        y: Flat,
        indices: Flat,
        layer: int,
        row: int,
    ) -> None:
        """`y` is empty if only the indices are wanted."""
        channel = 0
        for index in range(len(values)):
            pixel = simd.pixel_of_key(simd.read(values, index))
            simd.write(indices, index, pixel)
            if len(y):
                simd.write(y, index, simd.read(x, pixel * geometry.channels + channel))
            channel = channel + 1 if channel + 1 < geometry.channels else 0

    store = inlined(
        {Kind.AVERAGE: store_averages, Kind.ARGMAX: store_winners}.get(kind, store_values)
    )

    @inlined
    def slide(
        geometry: Geometry,
        buffers: Buffers,
        now: Rows,
        base: int,
        middle: int,
        stop: int,
        target: Flat,
    ) -> tuple[int, int, int]:
        """The suffixes are of the rows from `base` to `middle`; the prefix reaches `stop`."""
        by_column, prefix, pitch, end = (
            buffers.by_column,
            buffers.prefix,
            len(buffers.prefix),
            now.row + now.rows,
        )
        if now.row >= middle:
            base, middle, stop, later = now.row, end, end, prefix[:0]
            for row in range(end - 1, base - 1, -1):
                suffix = buffers.suffixes[(row - base) * pitch :]
                reduce_rows(geometry, by_column, some_of(geometry, now, row, 1), later, suffix)
                later = suffix
        new = some_of(geometry, now, stop, end - stop)
        reduce_rows(geometry, by_column, new, prefix if stop > middle else prefix[:0], prefix)
        combine(buffers.suffixes[(now.row - base) * pitch :], prefix, target, now.length)
        return base, middle, end

    def pool(
        part: Part, source: Flat, target: Flat, indices: Flat, geometry: Geometry, buffers: Buffers
    ) -> None:
        simd.keep_small()
        (depth, height, axis), width, blocks = geometry.axes, geometry.width, geometry.blocks
        channels, line, compact, by_column = (
            geometry.channels,
            buffers.line,
            buffers.compact,
            buffers.by_column,
        )
        source_rows = height.outputs if is_backward else height.length
        for item in take_jobs(part, geometry.items):
            plane, layer = block_range(blocks[0], item)[0], block_range(blocks[1], item)[0]
            left, right = block_range(blocks[3], item)
            # The line's positions, and the source's columns that lie among them.
            origin = left * width.stride - width.before
            positions = (right - left - 1) * width.stride + (width.size - 1) * width.dilation + 1
            first = min(max(-(-origin // width.spacing), 0), width.columns)
            stop = max(min((origin + positions - 1) // width.spacing + 1, width.columns), first)
            inside = line[(first * width.spacing - origin) * channels :]
            line[: positions * channels] = geometry.identity[0]
            if is_backward or finds_indices or is_average:
                start, end = (left, right) if is_average else (first, stop)
                for column in range(start, end):
                    own = by_column[(column - start) * channels :][:channels]
                    own[:] = column if finds_indices else geometry.divisor or counted(axis, column)

            whole = source[plane * len(source) // blocks[0].stop :]
            (front, layers), base, middle, end = under(depth, layer), 0, 0, 0
            reduced = compact if width.spacing > 1 else inside
            for row in range(*block_range(blocks[2], item)):
                top, rows = under(height, row)
                corner = ((front * source_rows + top) * width.columns + first) * channels
                now = Rows(whole, corner, (stop - first) * channels, front, layers, top, rows)
                if len(buffers.suffixes) and rows:
                    base, middle, end = slide(geometry, buffers, now, base, middle, end, reduced)
                else:
                    reduce_rows(geometry, by_column, now, line[:0], reduced)
                if width.spacing > 1:
                    copy_pixels(
                        compact, channels, inside, width.spacing * channels, stop - first, channels
                    )
                reduce_windows(
                    line,
                    buffers.windows,
                    positions * channels,
                    width.size,
                    width.dilation * channels,
                )
                values = buffers.windows if width.size > 1 else line
                if width.stride > 1:
                    copy_pixels(
                        values, width.stride * channels, compact, channels, right - left, channels
                    )
                    values = compact
                start = (
                    ((plane * blocks[1].stop + layer) * blocks[2].stop + row) * blocks[3].stop
                    + left
                ) * channels
                store(
                    geometry,
                    buffers,
                    values[: (right - left) * channels],
                    whole,
                    target[start:],
                    indices[start:],
                    layer,
                    row,
                )

    return parallel(pool, f"separable_{kind}")
