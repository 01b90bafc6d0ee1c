"""What the tests of `numbaconv.torch` share. Import this after `importorskip("torch")`."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from numbaconv.torch import accelerate
from perf.common.architectures import ARCHITECTURES

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="it is gone")


def assert_alike(results, expected):
    """For whole networks, in which some gradients cancel to nothing but rounding errors."""
    assert_close(results[0], expected[0], check_stride=True)
    largest = max(each.abs().max().item() for each in expected)
    assert_close(results, expected, rtol=1e-3, atol=1e-4 * largest)


class Operators(TorchDispatchMode):
    """Notes the convolutions and pools that run, whoever's they are."""

    def __enter__(self):
        super().__enter__()
        self.names = set()
        return self.names

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        if "conv" in operator.name() or "pool" in operator.name():
            self.names.add(operator.name())
        return operator(*args, **kwargs or {})


def network():
    return nn.Sequential(
        *(nn.Conv2d(4, 6, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.ConvTranspose2d(6, 6, 2, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 3)),
    )


def miniature(name, batch=2):
    """One of the benchmark's architectures, with batch norms that do something, and an input."""
    torch.manual_seed(0)
    build, shape = ARCHITECTURES[name]
    model = build(small=True)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
            tensor.data.uniform_(0.5, 1.5)
    return model, torch.randn(batch, *((3, 32, 32) if len(shape) > 1 else (400,)))


def ours_and_theirs(model):
    return accelerate(copy.deepcopy(model)), model


def outcome(model, x):
    """The results, then the gradients of `x` and of the parameters."""
    x = x.detach().requires_grad_()
    results = model(x)
    y, *indices = results if isinstance(results, tuple) else [results]
    dy = torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().to(y.dtype)
    return [y, *indices, *torch.autograd.grad(y, [x, *model.parameters()], dy)]


def outcome_on_kernels(model, x):
    with Operators() as names:
        results = outcome(model, x)
    assert names
    assert all(name.startswith("numbaconv::") for name in names), names
    return results
