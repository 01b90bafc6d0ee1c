"""A seeded sweep of options against PyTorch and its autograd."""

import numpy as np
import pytest

import numbaconv as nc
from tests.helpers import ORDERS, assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional

each_rank = pytest.mark.parametrize("rank", [1, 2, 3])


class Draw:
    def __init__(self, rank, seed):
        self.rank, self.random = rank, np.random.default_rng([rank, seed])
        self.dtype = self.choice("float32", "float64")

    def choice(self, *values):
        return values[self.random.integers(len(values))]

    def per_axis(self, low, high):
        return self.random.integers(low, np.add(high, 1), self.rank).tolist()

    def array(self, *shape):
        array = self.random.standard_normal(shape, self.dtype)
        return self.choice(*ORDERS.values())(array) if array.ndim > 2 else array

    def channels(self):
        return self.choice(*[1, 2, 3, 7, 16, 20, 64, 70][: 10 - 2 * self.rank])


def leaves(*arrays):
    return [
        torch.tensor(np.ascontiguousarray(a), dtype=torch.float64, requires_grad=True)
        for a in arrays
    ]


def compare(draw, y, backward, expected, tensors, context):
    assert_close(y, expected.detach().numpy(), context)
    dy = draw.array(*y.shape)
    grads = torch.autograd.grad(expected, tensors, torch.tensor(dy).double().contiguous())
    for ours, theirs in zip(backward(dy), grads, strict=True):
        assert_close(ours, theirs.numpy(), context)


def check_convolution(draw, device):
    rank, groups = draw.rank, draw.choice(1, 1, 2, 3)
    kernel, dilation = draw.per_axis(1, 4), draw.per_axis(1, 3)
    sizes = [
        (k - 1) * d + n
        for k, d, n in zip(kernel, dilation, draw.per_axis(1, 12 // rank), strict=True)
    ]
    before, after = (draw.per_axis(0, np.minimum(3, np.subtract(sizes, 1))) for _ in range(2))
    mode = draw.choice("zeros", "zeros", "reflect", "replicate", "circular")
    inputs, outputs = draw.channels(), groups * draw.channels()
    x, weight = (
        draw.array(draw.choice(1, 3), groups * inputs, *sizes),
        draw.array(outputs, inputs, *kernel),
    )
    bias = draw.array(outputs)
    shared = {"stride": draw.per_axis(1, 3), "dilation": dilation, "groups": groups}
    pairs = list(zip(before, after, strict=True))
    options = shared | {"padding": pairs, "padding_mode": mode, "device": device}

    tensors = leaves(x, weight, bias)
    sides = [side for pair in reversed(pairs) for side in pair]
    padded = F.pad(tensors[0], sides, "constant" if mode == "zeros" else mode)
    expected = getattr(F, f"conv{rank}d")(padded, *tensors[1:], **shared)
    y = getattr(nc, f"conv{rank}d")(x, weight, bias, **options)
    backward = getattr(nc, f"conv{rank}d_backward")
    compare(draw, y, lambda dy: backward(dy, x, weight, **options), expected, tensors, options)


def check_transposed(draw, device):
    rank, groups = draw.rank, draw.choice(1, 1, 2, 3)
    kernel, stride, dilation = draw.per_axis(1, 4), draw.per_axis(1, 3), draw.per_axis(1, 3)
    padding = draw.per_axis(0, np.subtract(kernel, 1) * dilation // 2)
    arguments = (
        stride,
        padding,
        draw.per_axis(0, np.maximum(stride, dilation) - 1),
        groups,
        dilation,
    )
    inputs, outputs = groups * draw.channels(), draw.channels()
    x = draw.array(draw.choice(1, 3), inputs, *draw.per_axis(1, 12 // rank))
    weight, bias = draw.array(inputs, outputs, *kernel), draw.array(groups * outputs)

    tensors = leaves(x, weight, bias)
    expected = getattr(F, f"conv_transpose{rank}d")(*tensors, *arguments)
    y = getattr(nc, f"conv_transpose{rank}d")(x, weight, bias, *arguments, device=device)
    backward = getattr(nc, f"conv_transpose{rank}d_backward")
    # PyTorch's own autograd refuses an output_padding as large as the stride.
    if (np.array(arguments[2]) >= stride).any():
        assert_close(y, expected.detach().numpy(), arguments)
    else:
        compare(
            draw,
            y,
            lambda dy: backward(dy, x, weight, *arguments, device=device),
            expected,
            tensors,
            arguments,
        )


def check_pool(draw, device):
    stem = draw.choice("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool")
    name, kernel, dilation = f"{stem}{draw.rank}d", draw.per_axis(1, 4), draw.per_axis(1, 2)
    sizes = np.subtract(kernel, 1) * dilation + draw.per_axis(1, 9)
    arguments = [kernel, draw.per_axis(1, 4), draw.per_axis(0, np.floor_divide(kernel, 2))]
    if stem == "max_pool":
        arguments += [dilation, draw.choice(False, True)]
    elif stem == "avg_pool":
        arguments += [draw.choice(False, True), draw.choice(False, True)]
        arguments += [draw.choice(None, 5)] if draw.rank > 1 else []
    else:
        arguments = [draw.per_axis(1, 9)]
    x = draw.array(2, draw.channels(), *sizes).round(draw.choice(0, 6))  # whole numbers make ties

    tensors = leaves(x)
    expected = getattr(F, name)(*tensors, *arguments)
    y, backward = getattr(nc, name)(x, *arguments, device=device), getattr(nc, f"{name}_backward")
    compare(
        draw,
        y,
        lambda dy: [backward(dy, x, *arguments, device=device)],
        expected,
        tensors,
        arguments,
    )
    if "max" in stem:
        _, indices = getattr(nc, name)(x, *arguments, return_indices=True, device=device)
        _, right = getattr(F, name)(*tensors, *arguments, return_indices=True)
        np.testing.assert_array_equal(indices, right.numpy(), strict=True)


@each_rank
@pytest.mark.parametrize("check", [check_convolution, check_transposed, check_pool])
def test_sweep(check, rank, device):
    for seed in range(8 if device == "emulator" else 120):
        check(Draw(rank, seed), device)
