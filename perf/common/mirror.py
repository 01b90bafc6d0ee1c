"""A `numbaconv.nn` model as a PyTorch module with the same weights."""

import torch

from numbaconv import nn


class Residual(torch.nn.Module):
    def __init__(self, body: torch.nn.Module, shortcut: torch.nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(x)
        y += self.shortcut(x)  # in place, as torchvision does it
        return y


class SkipConcat(torch.nn.Module):
    def __init__(self, body: torch.nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.body(x)
        sizes = zip(x.shape[2:], y.shape[2:], strict=True)
        crop = (slice((whole - part) // 2, (whole + part) // 2) for whole, part in sizes)
        return torch.cat([x[(..., *crop)], y], 1)


def mirror(layer: nn.Layer) -> torch.nn.Module:
    match layer:
        case nn.Sequential():
            return torch.nn.Sequential(*map(mirror, layer.layers.values()))
        case nn.Residual():
            shortcut = torch.nn.Identity() if layer.shortcut is None else mirror(layer.shortcut)
            return Residual(mirror(layer.body), shortcut)
        case nn.SkipConcat():
            return SkipConcat(mirror(layer.body))
        case nn.GlobalAvgPool2d():
            return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        case nn.ReLU():
            return torch.nn.ReLU(inplace=True)
        case nn.Tanh():
            return torch.nn.Tanh()
        case nn.Flatten():
            return torch.nn.Flatten()
        case nn.Dropout():
            return torch.nn.Dropout(layer.p)
        case nn.MaxPool2d() | nn.AvgPool2d() | nn.AdaptiveAvgPool2d():
            return getattr(torch.nn, type(layer).__name__)(**layer.geometry)
        case nn.Conv2d() | nn.ConvTranspose2d():
            sizes = layer.in_channels, layer.out_channels, layer.weight.data.shape[2:]
            kind = getattr(torch.nn, type(layer).__name__)
            module = kind(*sizes, bias=bool(layer.bias), **layer.geometry)
        case nn.Linear():
            module = torch.nn.Linear(layer.in_features, layer.out_features, bool(layer.bias))
        case nn.BatchNorm2d():
            module = torch.nn.BatchNorm2d(layer.num_features, layer.eps, layer.momentum)
        case _:
            raise TypeError(f"no mirror for {type(layer).__name__}")
    state = {key: torch.from_numpy(array) for key, array in layer.state_dict().items()}
    module.load_state_dict(state, assign=True)
    return module
