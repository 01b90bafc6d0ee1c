"""Small random PyTorch programs, with the awkward things that real ones do."""

import random
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Tagged(torch.Tensor):
    """As MONAI's `MetaTensor` does, it gives a method other arguments."""

    def new_empty(self, size, dtype=None):
        return super().new_empty(tuple(size), dtype=dtype)


def in_order(x, order):
    """The same values, with the axes lying in memory in this order."""
    inverse = [order.index(axis) for axis in range(x.dim())]
    return x.permute(order).contiguous().permute(inverse)


INPUT_VIEWS = {
    "contiguous": lambda x, rank: x,
    "channels-last": lambda x, rank: x.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1),
    "transposed": lambda x, rank: x.mT.contiguous().mT,
    "strided": lambda x, rank: x.repeat_interleave(2, -1)[..., 1::2],
    "offset": lambda x, rank: torch.cat([x, x])[len(x) :],
    "negated": lambda x, rank: torch.complex(x, x).conj().imag,
}
SMOOTH = [nn.SiLU(), nn.SiLU(inplace=True), nn.GELU(), nn.GELU("tanh"), nn.Tanh()]
KINKED = [nn.ReLU(), nn.ReLU(inplace=True), nn.ReLU6(inplace=True), nn.Hardswish()]


class ViewedConv(nn.Module):
    """A functional convolution, whose weight is a view of the parameter."""

    def __init__(self, conv, view, order):
        super().__init__()
        self.bias, self.view, self.order = conv.bias, view, order
        self.options = conv.stride, conv.padding, conv.dilation, conv.groups
        weight = conv.weight.detach()
        stored = {
            "permuted": weight.permute([order.index(axis) for axis in range(len(order))]),
            "sliced": weight.repeat_interleave(2, 0),
        }
        self.weight = nn.Parameter(stored.get(view, weight).contiguous())

    def forward(self, x):
        weight = self.weight
        if self.view == "permuted":
            weight = weight.permute(self.order)
        elif self.view == "sliced":
            weight = weight[1::2]
        elif self.view == "mT" and weight.dim() > 3:
            weight = weight.mT
        elif self.view == "computed":
            weight = weight.tanh()
        return getattr(functional, f"conv{weight.dim() - 2}d")(x, weight, self.bias, *self.options)


class Residual(nn.Module):
    def __init__(self, body, in_place):
        super().__init__()
        self.body, self.in_place = body, in_place

    def forward(self, x):
        y = self.body(x)
        return y.add_(x) if self.in_place else x + y


class View(nn.Module):
    def __init__(self, kind, rank):
        super().__init__()
        self.kind, self.rank = kind, rank

    def forward(self, x):
        if self.kind == "transposed":
            return x.transpose(-1, -self.rank)
        if self.kind == "cropped":
            return x[..., 1:]
        if self.kind == "joined":
            channels = x.shape[-self.rank - 1]
            return torch.cat([x, x.sin()], -self.rank - 1).narrow(-self.rank - 1, 1, channels)
        return x * x.mean([*range(-self.rank, 0)], keepdim=True).sigmoid()


class Case(NamedTuple):
    model: nn.Module
    shapes: list[tuple[int, ...]]  # of its inputs, in turn
    rank: int
    dtype: torch.dtype
    autocast: torch.dtype | None
    view: str
    is_tagged: bool
    learns: bool

    def input(self, shape):
        return INPUT_VIEWS[self.view](torch.randn(shape, dtype=self.dtype), self.rank)


class Generator:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random = random.Random(seed)
        self.choose = choose = self.random.choice
        self.rank, self.channels = choose([1, 2, 2, 2, 3]), choose([1, 3, 4, 8, 16])
        self.is_batched = choose([True] * 4 + [False])
        self.autocast = choose([None] * 6 + [torch.bfloat16, torch.float16])
        self.learns = choose([False, True])
        # In 16 bits, rounding often tips a value over a kink, and so changes a whole gradient.
        self.is_smooth = self.learns and self.autocast is not None
        self.convs = []

    def case(self):
        choose = self.choose
        makers = [self.conv] * 3 + [self.block] * 3 + [self.pool] * 2 + [self.view, self.activation]
        stages = [choose(makers)() for _ in range(choose([1, 2, 3]))]
        stages.insert(choose(range(len(stages) + 1)), self.conv())
        dtype = torch.float32 if self.autocast else choose([torch.float32] * 3 + [torch.float64])
        model = nn.Sequential(*stages).to(dtype).train(self.learns and choose([True, True, False]))
        batch = [choose([1, 2, 3])] * self.is_batched
        lengths = range(6, 10) if self.rank == 3 else range(7, 22)
        shapes = [
            (*batch, self.channels, *(choose(lengths) for _ in range(self.rank))) for _ in "ab"
        ]
        view, is_tagged = choose([*INPUT_VIEWS]), choose([False] * 5 + [True])
        return Case(model, shapes, self.rank, dtype, self.autocast, view, is_tagged, self.learns)

    def layer(self, name, *arguments, **options):
        return getattr(nn, f"{name}{self.rank}d")(*arguments, **options)

    def conv(self, keeps_shape=False):
        choose, channels = self.choose, self.channels
        size = choose([1, 3] if keeps_shape else [1, 2, 3])
        stride = 1 if keeps_shape or size == 1 else choose([1, 1, 2])  # 1x1 by 2 can crash PyTorch
        options = {"groups": choose([1, 1, 1, channels]), "bias": choose([False, True])}
        geometry = channels, channels, size, stride, size // 2
        kind = choose(["module", "module", "transposed", "view", "view"])
        if kind == "module":
            # PyTorch's tracing gives a reflected volume other strides than its kernel does.
            mirrored = "reflect" if self.rank < 3 else "zeros"
            options["padding_mode"] = choose(["zeros"] * 4 + [mirrored, "circular"])
        conv = self.layer("ConvTranspose" if kind == "transposed" else "Conv", *geometry, **options)
        order = self.random.sample(range(self.rank + 2), self.rank + 2)
        if kind == "view":
            return ViewedConv(
                conv, choose(["permuted", "permuted", "sliced", "mT", "computed"]), order
            )
        twins = [each for each in self.convs if each.weight.shape == conv.weight.shape]
        if twins and choose([False, True]):
            conv.weight = choose(twins).weight
        elif choose([False, True]):
            order = choose([order, [0, *range(2, self.rank + 2), 1]])
            conv.weight = nn.Parameter(in_order(conv.weight.detach(), order))
        self.convs.append(conv)
        return conv

    def norm(self):
        if not self.is_batched:
            return nn.Identity()
        eps = 0.1  # a small one would magnify the rounding errors of a few similar values
        if self.choose([False] * 4 + [True]):
            return nn.GroupNorm(1, self.channels, eps)
        norm = self.layer("BatchNorm", self.channels, eps, affine=self.choose([True, True, False]))
        for tensor in *norm.parameters(), norm.running_mean, norm.running_var:
            tensor.data.uniform_(0.5, 1.5)
        return norm

    def activation(self):
        return self.choose(SMOOTH if self.is_smooth else SMOOTH + KINKED)

    def block(self):
        body = nn.Sequential(self.conv(keeps_shape=True), self.norm())
        has_skip, in_place = self.choose([False, True]), self.choose([False, True])
        return nn.Sequential(Residual(body, in_place) if has_skip else body, self.activation())

    def pool(self):
        choose = self.choose
        kind = "Avg" if self.is_smooth else choose(["Avg", "Max"])
        if choose([False, False, True]):
            return self.layer(f"Adaptive{kind}Pool", choose([1, 3, 4]))
        size = choose([2, 3])
        window = size, choose([1, 2]), choose([0, size // 2])
        return self.layer(f"{kind}Pool", *window, ceil_mode=choose([False, True]))

    def view(self):
        return View(self.choose(["transposed", "cropped", "joined", "gated"]), self.rank)
