"""Nearest and linear resizing, one axis at a time. It is not public."""

from collections.abc import Sequence

from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array, Format
from numbaconv.core.options import Ints
from numbaconv.core.problem import ResizeProblem, Shape
from numbaconv.core.sampling import Sampling
from numbaconv.core.task import Pass
from numbaconv.dispatch import find_device
from numbaconv.functional.call import Step


def samplings_for(
    lengths: Sequence[int],
    sizes: Sequence[int] | None,
    scales: Sequence[float] | None,
    coordinates: str,
    rounding: str | None,
) -> list[Sampling]:
    """For axes of these lengths, from either their new `sizes` or their `scales`."""
    if 0 in lengths:
        raise ValueError(f"an empty axis cannot be resized, got lengths {tuple(lengths)}")
    if scales is None:
        scales = [size / length for size, length in zip(sizes or (), lengths, strict=True)]
    sizes = sizes or [int(length * scale) for length, scale in zip(lengths, scales, strict=True)]
    if min(sizes) < 1:
        raise ValueError(f"resizing lengths {tuple(lengths)} gives {tuple(sizes)}, which is empty")
    axes = zip(lengths, sizes, scales, strict=True)
    return [Sampling(length, size, scale, coordinates, rounding) for length, size, scale in axes]


def image_samplings(
    shape: Shape,
    size: Ints | None,
    scale_factor: float | Sequence[float] | None,
    coordinates: str,
    rounding: str | None,
    rank: int | None,
    recomputes_scale: bool,
) -> list[Sampling]:
    """For the spatial axes of a batch, from the arguments of `nn.Upsample`."""
    lengths = shape[2:]
    if len(lengths) not in ((rank,) if rank else (1, 2, 3)):
        axes = f"{rank or '1 to 3'} spatial axes"
        raise ValueError(f"x must have a batch, channels and {axes} for this mode, got {shape}")
    if size is not None:
        sizes = options.integers("size", size, len(lengths))
    else:
        factors = options.per_axis("scale_factor", scale_factor, len(lengths))
        scales = [options.number("scale_factor", each, options.LARGEST) for each in factors]
        samplings = samplings_for(lengths, None, scales, coordinates, rounding)
        if not recomputes_scale:
            return samplings
        sizes = tuple(each.outputs for each in samplings)
    return samplings_for(lengths, sizes, None, coordinates, rounding)


def resize(
    x: Array, samplings: Sequence[Sampling], is_backward: bool = False, device: str | None = None
) -> Array:
    """Resample the last axes. Going backward, `x` is the gradient of the result."""
    place, dtype = find_device(device, x), arrays.result_dtype(x.dtype)
    axes = enumerate(samplings, x.ndim - len(samplings))
    # The last axis has the shortest runs, so it goes while an enlarged image is still small.
    passes = [(axis, each) for axis, each in axes if not each.changes_nothing]
    passes = passes if is_backward else passes[::-1]
    for number, (axis, sampling) in enumerate(passes, 1):
        problem = ResizeProblem(x.shape, axis, sampling, is_backward)
        form = Format(dtype if number == len(passes) else arrays.sum_dtype(dtype), True)
        (x,) = Step(place, "auto", Pass.RESIZE, problem, [x], problem.output_shape, (form,)).run()
    return x
