"""Frozen, validated descriptions of a convolution, a pooling, an elementwise formula and a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from numbaconv.core.sampling import Sampling
from numbaconv.core.window import AdaptiveWindow, Window

Shape = tuple[int, ...]

# Keeps every byte offset, and every product of a position and a count, inside 64 bits.
MAX_ELEMENTS = 2**56

STRAY_INDICES = (
    "indices point outside their windows; pass those that the forward call returned, "
    "with the same options"
)


@dataclass(frozen=True)
class ConvProblem:
    """A convolution. A transposed one is described by the convolution that it is the adjoint of."""

    batch: int
    in_channels: int
    out_channels: int
    lengths: Shape
    windows: tuple[Window, ...]
    groups: int = 1
    is_part_of_causal: bool = False  # whether it is one chunk of a causal problem

    def __post_init__(self) -> None:
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups={self.groups} must divide both channel counts, "
                f"{self.in_channels} and {self.out_channels}"
            )
        _check_fit(self, "weight")

    @cached_property
    def input_shape(self) -> Shape:
        return (self.batch, self.in_channels, *self.lengths)

    @cached_property
    def weight_shape(self) -> Shape:
        taps = (window.size for window in self.windows)
        return (self.out_channels, self.in_channels // self.groups, *taps)

    @cached_property
    def output_shape(self) -> Shape:
        return (self.batch, self.out_channels, *_output_lengths(self))

    @property
    def pads_with_zeros(self) -> bool:
        return all(window.mode == "zeros" for window in self.windows)

    @property
    def is_causal(self) -> bool:
        """Whether it is a signal (an image of one line counts) or has an axis padded causally."""
        return (
            self.is_part_of_causal
            or sum(length > 1 for length in self.lengths) <= 1
            or any(each.before >= each.span - 1 > 0 >= each.after for each in self.windows)
        )

    @property
    def has_taps_on_zeros(self) -> bool:
        """Whether a window may lie partly on padding that is zero."""
        return any(
            each.mode == "zeros" and max(each.before, each.after) > 0 for each in self.windows
        )

    @property
    def has_taps_without_output(self) -> bool:
        """Whether a window just before the first, or after the last, could reach an input pixel."""
        axes = zip(self.windows, self.lengths, self.output_shape[2:], strict=True)
        return any(
            window.span > window.stride
            or outputs * window.stride < window.before + length + max(window.after, 0)
            for window, length, outputs in axes
        )

    @cached_property
    def macs(self) -> int:
        """The multiply-adds of one pass, by definition."""
        return prod(self.output_shape) * prod(self.weight_shape[1:])

    def __str__(self) -> str:
        groups = f" g{self.groups}" if self.groups > 1 else ""
        return f"{_join(self.input_shape)} to {self.out_channels} {_describe(self.windows)}{groups}"


@dataclass(frozen=True)
class PoolProblem:
    """A pooling. The last two fields concern averages only."""

    batch: int
    channels: int
    lengths: Shape
    windows: tuple[Window | AdaptiveWindow, ...]
    count_include_pad: bool = True
    divisor: int | None = None

    def __post_init__(self) -> None:
        _check_fit(self, "kernel_size")
        for axis, (window, length) in enumerate(zip(self.windows, self.lengths, strict=True)):
            if isinstance(window, AdaptiveWindow):
                if window.outputs * length >= 2**63:
                    raise ValueError(f"output_size {window.outputs} is impossibly large")
            elif window.has_empty_window(length):
                raise ValueError(
                    f"padding {(window.before, window.after)} leaves a window of kernel_size "
                    f"{window.size} and dilation {window.dilation} with no input pixel along "
                    f"spatial axis {axis} (length {length}); use less padding"
                )

    @cached_property
    def input_shape(self) -> Shape:
        return (self.batch, self.channels, *self.lengths)

    @cached_property
    def output_shape(self) -> Shape:
        return (self.batch, self.channels, *_output_lengths(self))

    @property
    def index_dtype(self) -> np.dtype:
        """The smaller of the two types that can number the pixels of a channel."""
        return np.dtype(np.int32 if prod(self.lengths) < 2**31 else np.int64)

    @cached_property
    def reads(self) -> int:
        """The number of taps over all outputs, padding included."""
        taps = self.batch * self.channels
        for window, length in zip(self.windows, self.lengths, strict=True):
            if isinstance(window, AdaptiveWindow):
                # Neighbours share a pixel unless their border falls exactly between two pixels.
                taps *= length + window.outputs - gcd(length, window.outputs)
            else:
                taps *= window.output_size(length) * window.size
        return taps

    def __str__(self) -> str:
        sliding = tuple(window for window in self.windows if isinstance(window, Window))
        windows = _describe(sliding) if sliding else f"to {_join(self.output_shape[2:])}"
        return f"{_join(self.input_shape)} {windows}"


class ElementwiseProblem(NamedTuple):
    """A formula over `operands` arrays of one shape, then coefficients of length `period`."""

    formula: Callable[..., tuple]
    shape: Shape
    operands: int = 1
    period: int = 0

    @property
    def batch(self) -> int:
        return prod(self.shape)

    def __str__(self) -> str:
        return _join(self.shape)


class LossProblem(NamedTuple):
    """A softmax, alone or inside a cross-entropy."""

    shape: Shape  # of the logits

    @property
    def batch(self) -> int:
        return self.shape[0]


class ResizeProblem(NamedTuple):
    """One axis of an array is resampled. Going backward, the source has the resampled length."""

    shape: Shape  # of the source
    axis: int
    sampling: Sampling
    is_backward: bool = False

    @property
    def batch(self) -> int:
        return prod(self.shape)

    @property
    def output_shape(self) -> Shape:
        length = self.sampling.length if self.is_backward else self.sampling.outputs
        return (*self.shape[: self.axis], length, *self.shape[self.axis + 1 :])

    @property
    def reads(self) -> int:
        outputs = self.shape if self.is_backward else self.output_shape
        return prod(outputs) * self.sampling.taps


Problem = ConvProblem | PoolProblem | ElementwiseProblem | LossProblem | ResizeProblem


def _output_lengths(problem: ConvProblem | PoolProblem) -> Shape:
    pairs = zip(problem.windows, problem.lengths, strict=True)
    return tuple(window.output_size(length) for window, length in pairs)


def _check_fit(problem: ConvProblem | PoolProblem, kernel_name: str) -> None:
    for axis, (window, length) in enumerate(zip(problem.windows, problem.lengths, strict=True)):
        if isinstance(window, Window) and window.output_size(length) < 1:
            raise ValueError(
                f"{kernel_name} spans {window.span} pixels along spatial axis {axis} (size "
                f"{window.size}, dilation {window.dilation}), but x has only "
                f"{length + window.before + window.after} there with its padding"
            )
    for shape in (problem.input_shape, problem.output_shape):
        if prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
            raise ValueError(f"an array of shape {shape} is impossibly large; check the options")


def _join(sizes: Shape) -> str:
    return "x".join(map(str, sizes))


def _describe(windows: tuple[Window, ...]) -> str:
    """For example `k3x3 s2 p1`: defaults are left out, and equal axes are written once."""
    paddings = [
        f"{window.before}" if window.before == window.after else f"{window.before}:{window.after}"
        for window in windows
    ]
    parts = [f"k{_join(tuple(window.size for window in windows))}"]
    for letter, default, values in (
        ("s", "1", [str(window.stride) for window in windows]),
        ("d", "1", [str(window.dilation) for window in windows]),
        ("p", "0", paddings),
        ("", "zeros", [window.mode for window in windows]),
    ):
        if set(values) != {default}:
            parts.append(letter + (values[0] if len(set(values)) == 1 else ",".join(values)))
    return " ".join(parts)
