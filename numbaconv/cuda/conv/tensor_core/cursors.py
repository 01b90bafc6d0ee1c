"""Cursors, which follow the im2col matrix along K with no division.

An output's number has four digits: its image, layer, row and column. So has a window entry's: its
tap's layer, row and column, and its channel. Finding the digits takes three divisions, so a thread
does that before its main loop, for its first number and for BLOCK_K. From then on it adds them:

    for each digit, from the last to the first:
        digit += the same digit of BLOCK_K + carry
        carry = digit >= base
        digit -= base * carry
"""

from typing import NamedTuple

from numbaconv.cuda.common.fast_divmod import fast_divmod
from numbaconv.cuda.common.layout import Triple
from numbaconv.cuda.conv.plain_conv import OutputPixel, PlainConv, locate_output, locate_tap
from numbaconv.cuda.conv.tensor_core.instructions import sign_bit
from numbaconv.cuda.runtime.compiler import device_function, int32


class WindowEntry(NamedTuple):
    tap: Triple
    channel: int


@device_function
def locate_entry(conv: PlainConv, entry: int) -> WindowEntry:
    tap, channel = fast_divmod(entry, conv.padded_channels)
    return WindowEntry(locate_tap(conv, tap), channel)


@device_function
def locate_outputs(conv: PlainConv, first: int, apart: int) -> tuple[OutputPixel, ...]:
    """Those of a thread's copies. Where it makes only two, the last two are optimised away."""
    return (
        locate_output(conv, first),
        locate_output(conv, int32(first + apart)),
        locate_output(conv, int32(first + 2 * apart)),
        locate_output(conv, int32(first + 3 * apart)),
    )


@device_function
def add_digit(digit: int, step: int, no_carry: int, base: int) -> tuple[int, int]:
    """The new digit, and 1 if nothing is carried. In that form, this takes three instructions."""
    excess = int32(digit - int32(base + ~step) - no_carry)  # `~step` is `-step - 1`
    no_carry = int32(sign_bit(excess)[0])
    return int32(excess + no_carry * base), no_carry


@device_function
def next_entry(conv: PlainConv, entry: WindowEntry, step: WindowEntry) -> WindowEntry:
    channel, no_carry = add_digit(entry.channel, step.channel, 1, conv.padded_channels.value)
    column, no_carry = add_digit(entry.tap[2], step.tap[2], no_carry, conv.width.taps.value)
    row, no_carry = add_digit(entry.tap[1], step.tap[1], no_carry, conv.height.taps.value)
    return WindowEntry((int32(entry.tap[0] + step.tap[0] + 1 - no_carry), row, column), channel)


@device_function
def next_output(conv: PlainConv, output: OutputPixel, step: OutputPixel) -> OutputPixel:
    column, no_carry = add_digit(output.column, step.column, 1, conv.width.outputs.value)
    row, no_carry = add_digit(output.row, step.row, no_carry, conv.height.outputs.value)
    layer, no_carry = add_digit(output.layer, step.layer, no_carry, conv.depth.outputs.value)
    return OutputPixel(int32(output.image + step.image + 1 - no_carry), layer, row, column)
