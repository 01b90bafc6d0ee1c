"""The geometry of one spatial axis."""

from typing import Any, NamedTuple, TypeAlias

PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
Numbers: TypeAlias = Any  # a number, or a NumPy array of them


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class Window(NamedTuple):
    """A window that slides along a padded axis.

    Tap `t` of output `o` reads position `o * stride + t * dilation - before`.
    """

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    mode: str = "zeros"
    ceil_mode: bool = False

    @property
    def span(self) -> int:
        """The number of pixels from the first tap to the last."""
        return (self.size - 1) * self.dilation + 1

    def output_size(self, length: int) -> int:
        slack = length + self.before + self.after - self.span
        if not self.ceil_mode:
            return slack // self.stride + 1
        outputs = ceil_div(slack, self.stride) + 1
        last_starts_in_padding = (outputs - 1) * self.stride >= length + self.before
        return outputs - last_starts_in_padding

    def input_size(self, outputs: int) -> int:
        """The shortest axis that gives this many outputs."""
        return (outputs - 1) * self.stride + self.span - self.before - self.after

    def padded_same(self, length: int) -> "Window":
        """This window, padded to give `ceil(length / stride)` outputs."""
        unpadded = self._replace(before=0, after=0)
        total = max(unpadded.input_size(ceil_div(length, self.stride)) - length, 0)
        return self._replace(before=total // 2, after=total - total // 2)

    def has_empty_window(self, length: int) -> bool:
        """Whether some output sees nothing but padding."""
        outputs = self.output_size(length)
        # If the axis is shorter than the dilation, a window's taps can jump over it. Only `length`
        # alignments of the taps hit it, so `length + 1` windows either find a miss or repeat.
        leading = min(outputs, length + 1) if self.dilation > length else 1
        for output in (*range(leading), outputs - 1):
            start = output * self.stride - self.before
            tap = max(ceil_div(-start, self.dilation), 0)
            if tap >= self.size or start + tap * self.dilation >= length:
                return True
        return False

    def covers(self, output: Numbers, position: Numbers, length: int) -> Numbers:
        """Whether an output has a tap on a position."""
        distance = position + self.before - output * self.stride
        return (distance >= 0) & (distance < self.span) & (distance % self.dilation == 0)


class AdaptiveWindow(NamedTuple):
    """Output `o` covers `floor(o * length / outputs)` up to `ceil((o + 1) * length / outputs)`."""

    outputs: int

    def output_size(self, length: int) -> int:
        return self.outputs

    def covers(self, output: Numbers, position: Numbers, length: int) -> Numbers:
        start, stop = output * length // self.outputs, ceil_div((output + 1) * length, self.outputs)
        return (start <= position) & (position < stop)
