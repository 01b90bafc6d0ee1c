"""Group norm, from formulas. Those take a value for each channel, so images go one at a time."""

from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.formulas import Formula, arithmetic, batch_norm
from numbaconv.functional.elementwise import Arrays
from numbaconv.functional.formulas import Formulas


class Statistics(NamedTuple):
    """Those of each channel's group, as `(batch, channels)`."""

    mean: Array
    inverse: Array  # of the standard deviation


def normalise(
    formulas: Formulas, x: Array, groups: int, eps: float, weight: Array | None, bias: Array | None
) -> tuple[Array, Statistics]:
    """The variance takes a second pass, so that a large mean does not swamp it."""
    channels = {len(each) for each in (weight, bias) if each is not None}
    if x.ndim < 2 or 0 in x.shape[1:] or x.shape[1] % groups or channels - {x.shape[1]}:
        wanted = channels.pop() if channels else f"a multiple of {groups}"
        raise ValueError(f"group norm needs x of shape (batch, {wanted}, ...), got {x.shape}")
    x = arrays.channels_last(x) if x.ndim > 2 else x
    (totals,) = _sums_by_image(formulas, arithmetic.identity, 1, [x], [])
    mean = _group_means(formulas, totals, x, groups)
    (squares,) = _sums_by_image(formulas, batch_norm.squared_deviation, 1, [x], [mean])
    variance = _group_means(formulas, squares, x, groups)
    inverse = formulas.apply_with(batch_norm.scale_for, [variance], [1, eps])
    shift = arrays.zeros_like(mean, mean.dtype)
    shift = shift if bias is None else formulas.apply(arithmetic.add, [shift], [bias])
    coefficients = mean, _weighted(formulas, inverse, weight), shift
    return by_image(formulas, batch_norm.normalise, [x], coefficients), Statistics(mean, inverse)


def gradients(
    formulas: Formulas, dy: Array, x: Array, groups: int, weight: Array | None, of_x: Statistics
) -> tuple[Array, Array, Array]:
    """Those of `x`, the weight and the bias."""
    mean, inverse = of_x
    totals, products = _sums_by_image(formulas, batch_norm.normalise_sums, 2, [dy, x], [mean])
    scale = _weighted(formulas, inverse, weight)
    # Through the statistics, each element also moves all the others of its group.
    offset = _group_means(formulas, totals * scale, x, groups)
    slope = _group_means(formulas, products * scale, x, groups) * inverse * inverse
    dx = by_image(formulas, batch_norm.group_gradient, [dy, x], (mean, scale, offset, slope))
    return dx, (products * inverse).sum(axis=0), totals.sum(axis=0)


def by_image(formulas: Formulas, formula: Formula, operands: Arrays, coefficients: Arrays) -> Array:
    """The formula, with coefficients of shape `(batch, channels)`."""
    dtype = arrays.result_dtype(*(each.dtype for each in operands))
    result = arrays.empty_beside(operands[0], operands[0].shape, Format(dtype, channels_last=True))
    for image in range(len(result)):
        *own, out = (each[image : image + 1] for each in (*operands, result))
        formulas.apply(formula, own, [each[image] for each in coefficients], [out])
    return result


def _sums_by_image(
    formulas: Formulas, formula: Formula, count: int, operands: Arrays, coefficients: Arrays
) -> list[Array]:
    first = operands[0]
    dtype = arrays.sum_dtype(arrays.result_dtype(*(each.dtype for each in operands)))
    tables = [arrays.empty_beside(first, first.shape[:2], Format(dtype)) for _ in range(count)]
    for image in range(len(first)):
        own = [each[image : image + 1] for each in operands]
        sums = formulas.channel_sums(formula, count, own, [each[image] for each in coefficients])
        for table, row in zip(tables, sums, strict=True):
            table[image] = row
    return tables


def _group_means(formulas: Formulas, sums: Array, x: Array, groups: int) -> Array:
    """From each channel's sum over the pixels of `x`, the mean of its whole group."""
    if not len(x):
        return sums
    by_group = sums.reshape(1, len(x) * groups, -1)
    (totals,) = formulas.channel_sums(arithmetic.identity, 1, [by_group])
    means = arrays.empty_beside(sums, by_group.shape, Format(sums.dtype))
    means[...] = formulas.apply_with(arithmetic.divide, [totals], [x.size / len(totals)])[:, None]
    return means.reshape(sums.shape)


def _weighted(formulas: Formulas, inverse: Array, weight: Array | None) -> Array:
    return inverse if weight is None else formulas.apply(arithmetic.multiply, [inverse], [weight])
