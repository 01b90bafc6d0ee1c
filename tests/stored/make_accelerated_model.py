"""Write `accelerated_model.pt`. README.md says which version of numbaconv must run this."""

import sys

import torch
from torch import nn

from numbaconv.torch import accelerate

ARGUMENTS = {
    "Conv": (2, 3, 2),
    "ConvTranspose": (2, 1, 2),
    "MaxPool": (2,),
    "AvgPool": (2,),
    "AdaptiveMaxPool": (2,),
    "AdaptiveAvgPool": (2,),
}

torch.manual_seed(0)
model = nn.ModuleDict(
    {
        f"{kind}{rank}d": getattr(nn, f"{kind}{rank}d")(*arguments)
        for kind, arguments in ARGUMENTS.items()
        for rank in (1, 2, 3)
    }
)
model["LazyConv2d"] = nn.LazyConv2d(3, 2)
inputs = {f"{rank}d": torch.randn(1, 2, *(5, 4, 3)[:rank]) for rank in (1, 2, 3)}
with torch.no_grad():
    outputs = {name: module(inputs[name[-2:]]) for name, module in accelerate(model).items()}
never_run = accelerate(nn.LazyConv2d(3, 2))
stored = {"model": model, "never_run": never_run, "inputs": inputs, "outputs": outputs}
torch.save(stored, sys.argv[1])
