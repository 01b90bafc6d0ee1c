"""A training step on each side: forward, loss, backward and update. Each returns its logits."""

import torch

from numbaconv import nn
from numbaconv.core.arrays import Array


def ours(model: nn.Layer, optimizer: nn.SGD, x: Array, labels: Array) -> Array:
    logits, saved = model.forward(x)
    optimizer.zero_grad()
    model.backward(saved, nn.cross_entropy(logits, labels)[1], needs_input=False)
    optimizer.step()
    return logits


def peer(
    module: torch.nn.Module, optimizer: torch.optim.SGD, x: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    logits = module(x)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits, labels).backward()
    optimizer.step()
    return logits.detach()
