"""The kernels behind `nn.cross_entropy` and a graph's softmax. They are not public."""

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.problem import LossProblem
from numbaconv.core.task import Pass
from numbaconv.dispatch import find_device
from numbaconv.functional.call import Step


def cross_entropy(logits: Array, labels: Array, device: str | None = None) -> list[Array]:
    """The gradient of the mean loss, and each label's own loss."""
    labels, dtype = labels[:, None], arrays.result_dtype(logits.dtype)
    order = arrays.format_of(logits).channels_last
    forms = Format(dtype, order), Format(arrays.sum_dtype(dtype), order)
    out = [
        arrays.empty_beside(logits, each.shape, form)
        for each, form in zip((logits, labels), forms, strict=True)
    ]
    place, problem = find_device(device, logits, labels), LossProblem(logits.shape)
    return Step(
        place, "auto", Pass.CROSS_ENTROPY, problem, [logits, labels], logits.shape, forms, out
    ).run()


def softmax(x: Array, axis: int, device: str | None = None) -> Array:
    order = [*(other for other in range(x.ndim) if other != axis % x.ndim), axis % x.ndim]
    rows, form = x.transpose(order), Format(arrays.result_dtype(x.dtype))
    problem = LossProblem((rows.size // max(x.shape[axis], 1), x.shape[axis]))
    place = find_device(device, x)
    (y,) = Step(place, "auto", Pass.SOFTMAX, problem, [rows], rows.shape, (form,)).run()
    return y.transpose([*map(order.index, range(x.ndim))])
