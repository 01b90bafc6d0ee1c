"""Turn a case into trials: the same call for numbaconv and for PyTorch, and its right answer."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from cases import Conv, Pool

import numbaconv as nc

ORDERS = {"C-contiguous": np.ascontiguousarray, "channels-last": nc.channels_last}


class Trial(NamedTuple):
    problem: str
    order: str
    pass_: str
    ours: Callable[[], np.ndarray]
    peer: Callable[[], Any]
    expected: np.ndarray
    flops: int
    bytes_moved: int  # the least possible: every operand and result once


def trials(case: Conv | Pool) -> Iterator[Trial]:
    random = np.random.default_rng(0)
    return (_conv_trials if isinstance(case, Conv) else _pool_trials)(case, random)


def _tensor(array: np.ndarray) -> torch.Tensor:
    """The same memory. PyTorch has no 1-D channels-last, so it gets signals as one-row images."""
    if array.ndim == 3:
        strides = (*array.strides[:2], array.shape[2] * array.strides[2], array.strides[2])
        array = np.lib.stride_tricks.as_strided(array, np.insert(array.shape, 2, 1), strides)
    return torch.from_numpy(array)


def _aligned(array: np.ndarray) -> np.ndarray:
    """A copy on a cache line, as either library's previous layer would have left it."""
    return nc.arrays.clean(array.astype(array.dtype.newbyteorder()), nc.arrays.format_of(array))


def _conv_trials(case: Conv, random: np.random.Generator) -> Iterator[Trial]:
    rank, options = len(case.x_shape) - 2, case.options
    name = f"conv_transpose{rank}d" if case.transposed else f"conv{rank}d"
    forward, backward = getattr(nc, name), getattr(nc, f"{name}_backward")
    x, weight, bias = (
        random.standard_normal(shape, case.dtype)
        for shape in (case.x_shape, case.weight_shape, case.out_channels)
    )
    y = getattr(nc.reference, name)(x, weight, bias, **options)
    dy = random.standard_normal(y.shape, case.dtype)
    gradients = getattr(nc.reference, f"{name}_backward")(dy, x, weight, **options)
    problem = nc.explain(forward, x, weight, **options).problem
    flops = 2 * (x if case.transposed else y).size * weight[0].size
    cost = flops, x.nbytes + weight.nbytes + dy.nbytes

    def per_axis(option: str, unit: int) -> list[int]:
        return [unit] * (rank == 1) + [options[option]] * rank

    geometry = per_axis("stride", 1), per_axis("padding", 0), per_axis("dilation", 1)
    geometry += case.transposed, [0] * max(rank, 2), case.groups
    for order, arrange in ORDERS.items():
        arrays = [_aligned(arrange(array)) for array in (dy, x, weight)]
        tensors = [_tensor(array) for array in arrays]
        ours = partial(forward, *arrays[1:], bias, **options)
        peer = partial(torch.ops.aten.convolution, *tensors[1:], torch.from_numpy(bias), *geometry)
        yield Trial(problem, order, "forward", ours, peer, y, *cost)
        for index, needed in enumerate(("input", "weight")):
            mask = [index == 0, index == 1, False]
            call = partial(backward, *arrays, **options, needs=(needed,))
            ours = partial(lambda call, index: call()[index], call, index)
            peer = partial(torch.ops.aten.convolution_backward, *tensors, None, *geometry, mask)
            yield Trial(problem, order, f"{needed} gradient", ours, peer, gradients[index], *cost)


def _pool_trials(case: Pool, random: np.random.Generator) -> Iterator[Trial]:
    forward, backward = getattr(nc, case.function), getattr(nc, f"{case.function}_backward")
    peer_forward = getattr(torch.nn.functional, case.function)
    x = random.standard_normal(case.x_shape, np.float32)
    y = getattr(nc.reference, case.function)(x, *case.arguments)
    dy = random.standard_normal(y.shape, np.float32)
    dx = getattr(nc.reference, f"{case.function}_backward")(dy, x, *case.arguments)
    problem, cost = nc.explain(forward, x, *case.arguments).problem, (0, x.nbytes + dy.nbytes)
    for order, arrange in ORDERS.items():
        x, dy = _aligned(arrange(x)), _aligned(arrange(dy))
        ours = partial(forward, x, *case.arguments)
        peer = partial(peer_forward, _tensor(x), *case.arguments)
        yield Trial(problem, order, "forward", ours, peer, y, *cost)
        # Both sides keep the indices of their forward pass.
        is_max = case.function == "max_pool2d"
        saved = {"indices": ours(return_indices=True)[1]} if is_max else {}
        leaf = _tensor(x).requires_grad_()
        graph = peer_forward(leaf, *case.arguments)
        ours = partial(backward, dy, x, *case.arguments, **saved)
        peer = partial(torch.autograd.grad, graph, leaf, _tensor(dy), retain_graph=True)
        yield Trial(problem, order, "input gradient", ours, peer, dx, *cost)
