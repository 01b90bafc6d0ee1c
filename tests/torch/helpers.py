"""What the tests of `numbaconv.torch` share. Import this after `importorskip("torch")`."""

import copy
from functools import partial

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from numbaconv.torch import accelerate

assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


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
