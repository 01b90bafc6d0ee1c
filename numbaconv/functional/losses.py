"""The kernel behind `nn.cross_entropy`. It is not public."""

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
