"""The work of one of PyTorch's operators, by the same conventions as for `nc.nn`.

Convolutions and pools make a dry run of numbaconv's own. Any other operator has a rule here, or is
the sum of the operators that PyTorch decomposes it into, or else is listed as not counted.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from numbaconv.core.arrays import dense_steps
from numbaconv.core.formulas import activations, batch_norm
from numbaconv.functional.call import Call
from numbaconv.profiling.fake_arrays import FakeArray
from numbaconv.profiling.ledger import Ledger, Work, operations_in
from numbaconv.profiling.pytorch.copies import tensors_in
from numbaconv.torch import internals
from numbaconv.torch.operators import OPERATORS
from numbaconv.torch.tensors import DTYPES
from numbaconv.torch.translation import Translation, translate

# These only make, copy or pick values. The second set reads no more than it writes.
COPIES = {
    *("_to_copy", "_unsafe_view", "arange", "as_strided", "cat", "clone", "constant_pad_nd"),
    *("copy", "eye", "fill", "flip", "full", "full_like", "im2col", "linspace", "masked_fill"),
    *("new_full", "new_ones", "new_zeros", "ones", "ones_like", "pixel_shuffle", "pixel_unshuffle"),
    *("repeat", "roll", "scalar_tensor", "scatter", "select_backward", "slice_backward", "stack"),
    *("tril", "triu", "where", "zero", "zeros", "zeros_like", "as_strided_scatter"),
    *("bernoulli", "normal", "rand", "rand_like", "randint", "randn", "randn_like", "uniform"),
    *(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)),
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
}
GATHERS = {"_unsafe_index", "embedding", "gather", "index", "index_select"}
NO_WORK = {"_unsafe_view", "empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
NO_WORK |= {"new_empty_strided", "resize", "squeeze", "transpose", "unsqueeze", "as_strided"}

# FLOPs for each element of the first operand.
FOR_EACH_INPUT = {
    **dict.fromkeys(["all", "amax", "amin", "any", "argmax", "argmin", "cumsum", "max"], 1),
    **dict.fromkeys(["mean", "min", "prod", "sum", "col2im", "unfold_backward"], 1),
    **dict.fromkeys(["embedding_dense_backward", "hardsigmoid", "hardswish", "hardtanh"], 1),
    **{f"{mode}_pad{n}d_backward": 1 for mode in ("reflection", "replication") for n in (1, 2, 3)},
    **{f"upsample_nearest{rank}d_backward": 1 for rank in (1, 2, 3)},
    **dict.fromkeys(["std", "std_mean", "var", "var_mean"], 4),
    **{"linalg_vector_norm": 2, "tanh_backward": operations_in(activations.tanh_gradient)},
}
INTERPOLATED_TAPS = {"linear1d": 2, "bilinear2d": 4, "trilinear3d": 8, "bicubic2d": 16}


def name_of(operator: Any) -> str:
    """Without its overload, or the underscore of one that works in place."""
    return operator.overloadpacket.__name__.removesuffix("_")


def bytes_of(tensor: Tensor) -> int:
    """An expanded axis takes none."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return tensor.numel() * tensor.itemsize
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return prod(sizes) * tensor.itemsize


def work_of(operator: Any, args: tuple, kwargs: dict, results: list[Tensor]) -> Work:
    name = name_of(operator)
    if name in NO_WORK:
        return Work()
    if kernel := kernel_call(operator, args, kwargs):
        work = _dry_run(kernel, is_ours=operator in OPERATORS)
    else:
        work = _arithmetic(operator, args, kwargs, results)
        work.executed_flops = work.flops
    operands = results if name in GATHERS else tensors_in((args, kwargs))
    work.moved_bytes = sum(map(bytes_of, [*operands, *results]))
    return work


def kernel_call(operator: Any, args: tuple, kwargs: dict) -> Translation | None:
    """A convolution or a pool, whether PyTorch's or numbaconv's."""
    if operator in OPERATORS:
        return Translation(OPERATORS[operator], args)
    return translate(operator, args, kwargs)


def plan_of(kernel: Translation, ledger: Ledger) -> Call:
    def fake(tensor: Tensor, channels_last: bool) -> FakeArray:
        shape, dtype = tuple(tensor.shape), DTYPES[tensor.dtype]
        return FakeArray.new(
            ledger, shape, dense_steps(shape, channels_last, dtype.itemsize), dtype
        )

    tensors, options = kernel.operator.split(kernel.arguments)
    return kernel.operator.plan([fake(each, options["channels_last"]) for each in tensors], options)


def _dry_run(kernel: Translation, is_ours: bool) -> Work:
    ledger = Ledger()
    call = plan_of(kernel, ledger)
    call.run()
    work = ledger.work
    if is_ours:
        return work
    executed = work.flops
    if kernel.operator.name.endswith("max_pool_backward"):  # PyTorch has kept the indices
        executed = prod(call.steps[0].task.problem.output_shape)
    return Work(work.macs, work.flops, executed)


def _arithmetic(operator: Any, args: tuple, kwargs: dict, results: list[Tensor]) -> Work:
    name = name_of(operator)
    if rule := RULES.get(name):
        return rule(args, results)
    if name in COPIES or name in GATHERS:
        return Work()
    if name in FOR_EACH_INPUT:
        return Work(flops=FOR_EACH_INPUT[name] * args[0].numel())
    if taps := INTERPOLATED_TAPS.get(name.removeprefix("upsample_").removesuffix("_backward")):
        return Work(flops=2 * taps * (args[0] if "backward" in name else results[0]).numel())
    if torch.Tag.pointwise in operator.tags and not name.endswith("_backward"):
        return Work(flops=results[0].numel())
    work = _decomposed(operator, args, kwargs)
    return Work(uncounted={operator.name()}) if work is None else work


class _Parts(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()

    def __torch_dispatch__(
        self, operator: Any, _: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        with self:
            if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result  # it is only another name for its parts
        result = operator(*args, **kwargs or {})
        if not operator.is_view and (results := tensors_in(result)):
            self.work.add(work_of(operator, args, kwargs or {}, results))
        return result


def _decomposed(operator: Any, args: tuple, kwargs: dict) -> Work | None:
    """`None` unless all of its parts are counted."""
    if (decomposition := internals.decomposition_of(operator)) is None:
        return None
    with internals.without_modes(), torch.no_grad():
        try:
            on_meta = lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta")  # noqa: E731
            args, kwargs = internals.tree_map_only(Tensor, on_meta, (args, kwargs))
            with _Parts() as parts:
                is_done = decomposition(*args, **kwargs) is not NotImplemented
        except RuntimeError:  # it needs values, or is made of itself
            return None
    return parts.work if is_done and not parts.work.uncounted else None


def _product(macs: int, sums: int = 0) -> Work:
    return Work(macs, 2 * macs + sums)


def _matrix_product(args: tuple, results: list[Tensor]) -> Work:
    *addend, left, _ = tensors_in(args)
    return _product(results[0].numel() * left.shape[-1], len(addend) * results[0].numel())


def _attention(operands: Sequence[Tensor], passes: int) -> Work:
    """By its definition: two products, and between them a scale and a softmax of five steps."""
    query, key, value = operands
    scores = prod(query.shape[:-1]) * key.shape[-2]
    return _product(passes * scores * (query.shape[-1] + value.shape[-1]), 6 * scores)


def _lstm(operands: Sequence[Tensor], passes: int) -> Work:
    """A cell has two biases and a function for each of four gates, and five steps of its own."""
    x, input_weight, hidden_weight = operands
    steps, cells = prod(x.shape[:-1]), hidden_weight.shape[1]
    weights = input_weight.numel() + hidden_weight.numel()
    return _product(passes * steps * weights, 17 * steps * cells)


def _batch_norm(args: tuple, _: list[Tensor]) -> Work:
    x, weight = args[:2]
    uses_batch = args[3] is None or args[5] is True
    each = operations_in(batch_norm.normalise)
    each += uses_batch * (2 + operations_in(batch_norm.squared_deviation))
    return Work(flops=each * x.numel() + (3 + (weight is not None)) * x.shape[1])


def _batch_norm_backward(args: tuple, _: list[Tensor]) -> Work:
    dy, weight, uses_batch = args[0], args[2], args[7] is not False
    each = operations_in(batch_norm.normalise_sums) + 2
    each += operations_in(batch_norm.normalise_gradient) if uses_batch else 1
    return Work(flops=each * dy.numel() + (4 * uses_batch + (weight is not None)) * dy.shape[1])


ATTENTIONS = "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"
RULES: dict[str, Callable[[tuple, list[Tensor]], Work]] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "addmm", "addmv", "baddbmm"], _matrix_product),
    **dict.fromkeys(["native_batch_norm", "cudnn_batch_norm"], _batch_norm),
    "index_put": lambda args, _: Work(flops=args[2].numel() * (args[3:] == (True,))),
    **dict.fromkeys(["index_add", "scatter_add"], lambda args, _: Work(flops=args[3].numel())),
    "native_batch_norm_backward": _batch_norm_backward,
    **{f"_scaled_dot_product_{x}": lambda args, _: _attention(args[:3], 1) for x in ATTENTIONS},
    **{
        f"_scaled_dot_product_{x}_backward": lambda args, _: _attention(args[1:4], 2)
        for x in ATTENTIONS
    },
    "mkldnn_rnn_layer": lambda args, _: _lstm(args[:3], 1),
    "mkldnn_rnn_layer_backward": lambda args, _: _lstm(args[:3], 2),
}
