"""What a worker does for one chunk of a result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, PoolProblem
from numbaconv.core.task import Pass
from numbaconv.core.window import Window
from numbaconv.dispatch import find_device
from numbaconv.functional.call import Step
from numbaconv.functional.lazy.halos import Stretch, cut

Block = tuple[Stretch, ...]  # of the batch, the groups of channels, and each spatial axis


@dataclass(frozen=True)
class Job:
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

    def cut(self, chunks: Sequence[Sequence[int]]) -> list[list[Stretch]]:
        """The stretches of each axis. A group is a window that steps along the channels."""
        inputs, _ = self.group_channels
        windows = Window(), Window(size=inputs, stride=inputs), *self.problem.windows
        return [*map(cut, windows, chunks)]

    def step(self, block: Block, x: np.ndarray, parameters: Sequence[np.ndarray]) -> Step:
        """The ordinary step for `x`, the block's cells, given the whole weight and bias."""
        _, groups, *spatial = block
        windows = tuple(stretch.window for stretch in spatial)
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

    def run(self, block: Block, pieces: Sequence[Any], parameters: Sequence[np.ndarray]) -> Any:
        """The block's values or, for a max pool that was asked for them, values and indices."""
        kept: Any = (..., *(stretch.kept for stretch in block[2:]))
        results = self.step(block, _join(block, pieces), parameters).run()
        values, *indices = (result[kept] for result in results)
        return (values, self._in_whole_image(block, *indices)) if indices else values

    def _in_whole_image(self, block: Block, indices: np.ndarray) -> np.ndarray:
        whole, step = np.zeros_like(indices), 1
        for stretch, length in zip(block[:1:-1], self.problem.lengths[::-1], strict=True):
            indices, position = np.divmod(indices, len(stretch.cells))
            whole += (position + stretch.cells.start) * step
            step *= length
        return whole


def _join(block: Block, pieces: Sequence[Any]) -> np.ndarray:
    """One array from the pieces of a block, in the memory order of the largest."""
    pieces = [arrays.as_array("a chunk of x", piece) for piece in pieces]
    places = [*product(*([piece.place for piece in stretch.pieces] for stretch in block))]
    for piece, place in zip(pieces, places, strict=True):
        # Dask takes `chunks` on trust, and NumPy would broadcast a piece that is too thin.
        if piece.shape != tuple(cells.stop - cells.start for cells in place):
            raise ValueError("a chunk of x does not have the shape that x.chunks gives for it")
    if len(pieces) == 1:
        return pieces[0]
    shape = tuple(len(stretch.cells) for stretch in block)
    x = arrays.empty(shape, arrays.format_of(max(pieces, key=np.size)))
    for piece, place in zip(pieces, places, strict=True):
        x[place] = piece
    return x
