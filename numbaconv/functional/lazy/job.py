"""What a worker does for one chunk of a result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arguments import Maxima
from numbaconv.core.arrays import Array, Format
from numbaconv.core.problem import ConvProblem, PoolProblem
from numbaconv.core.task import Pass
from numbaconv.core.window import Window
from numbaconv.dispatch import find_device
from numbaconv.functional.call import Step
from numbaconv.functional.lazy.halos import Segment, cut

Block = tuple[Segment, ...]  # of the batch, the groups of channels, and each spatial axis


@dataclass(frozen=True)
class LazyJob:
    """A forward pass over a whole array, as plain data that can be sent to another process."""

    device: str
    algorithm: str
    pass_: Pass
    problem: Any  # a ConvProblem or a PoolProblem
    dtypes: tuple[np.dtype, ...]  # of the results
    precision: str = "full"

    @property
    def group_channels(self) -> tuple[int, int]:
        """The input and the output channels of one group. A pool's groups are single channels."""
        if isinstance(self.problem, PoolProblem):
            return 1, 1
        groups = self.problem.groups
        return self.problem.in_channels // groups, self.problem.out_channels // groups

    def cut(self, chunks: Sequence[Sequence[int]]) -> list[list[Segment]]:
        """The segments of each axis. A group is a window that steps along the channels."""
        inputs, _ = self.group_channels
        windows = Window(), Window(size=inputs, stride=inputs), *self.problem.windows
        return [*map(cut, windows, chunks)]

    def step(self, block: Block, x: np.ndarray, parameters: Sequence[np.ndarray]) -> Step:
        """The ordinary step for `x`, the block's inputs, given the whole weight and bias."""
        _, groups, *spatial = block
        windows = tuple(segment.window for segment in spatial)
        batch, channels, *lengths = x.shape
        if isinstance(self.problem, PoolProblem):
            problem: ConvProblem | PoolProblem = replace(
                self.problem, batch=batch, channels=channels, lengths=x.shape[2:], windows=windows
            )
        else:
            count, each = len(groups.outputs), self.group_channels[1]
            sizes = batch, channels, count * each, tuple(lengths)
            problem = ConvProblem(*sizes, windows, count, self.problem.is_causal)
            filters = slice(groups.outputs.start * each, groups.outputs.stop * each)
            parameters = [parameter[filters] for parameter in parameters]
        form = arrays.format_of(x)
        results = tuple(Format(dtype, form.channels_last) for dtype in self.dtypes)
        if self.pass_ is Pass.MAX:  # never cast a maximum, even if x misstates its chunks' dtype
            results = (form, *results[1:])
        return Step(
            find_device(self.device),
            self.algorithm,
            self.pass_,
            problem,
            [x, *parameters],
            problem.output_shape,
            results,
            precision=self.precision,
        )

    def run(self, block: Block, parts: Sequence[Array], parameters: Sequence[np.ndarray]) -> Maxima:
        """The block's values or, for a max pool that was asked for them, values and indices."""
        kept: tuple = (..., *(segment.kept for segment in block[2:]))
        results = self.step(block, _join(block, parts), parameters).run()
        values, *indices = (result[kept] for result in results)
        return (values, self._in_whole_image(block, *indices)) if indices else values

    def _in_whole_image(self, block: Block, indices: np.ndarray) -> np.ndarray:
        whole, step = np.zeros_like(indices), 1
        for segment, length in zip(block[:1:-1], self.problem.lengths[::-1], strict=True):
            indices, position = np.divmod(indices, len(segment.inputs))
            whole += (position + segment.inputs.start) * step
            step *= length
        return whole


def _join(block: Block, parts: Sequence[Array]) -> np.ndarray:
    """One array from the parts of a block, in the memory order of the largest."""
    parts = [arrays.as_array("a chunk of x", part) for part in parts]
    places = [*product(*([part.target for part in segment.slices] for segment in block))]
    for part, place in zip(parts, places, strict=True):
        # Dask takes `chunks` on trust, and NumPy would broadcast a part that is too thin.
        if part.shape != tuple(target.stop - target.start for target in place):
            raise ValueError("a chunk of x does not have the shape that x.chunks gives for it")
    if len(parts) == 1:
        return parts[0]
    shape = tuple(len(segment.inputs) for segment in block)
    x = arrays.empty(shape, arrays.format_of(max(parts, key=np.size)))
    for part, place in zip(parts, places, strict=True):
        x[place] = part
    return x
