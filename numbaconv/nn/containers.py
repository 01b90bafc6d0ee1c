"""Layers made of layers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from numbaconv.nn.layer import Layer, Leaf, Parameter


class Sequential(Layer):
    """Layers that run one after another."""

    def __init__(self, *layers: Layer) -> None:
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise TypeError(f"Sequential takes one or more layers as arguments, got {layers!r}")
        self.layers = layers

    def __getitem__(self, index: int) -> Layer:
        return self.layers[index]

    def __len__(self) -> int:
        return len(self.layers)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        saved = []
        for layer in self.layers:
            x, kept = layer.forward(x)
            saved.append(kept)
        return x, saved

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        for index in reversed(range(len(self.layers))):
            dy = self.layers[index].backward(saved[index], dy, needs_input or index > 0)
        return dy

    def parameters(self) -> list[Parameter]:
        return list(dict.fromkeys(each for layer in self.layers for each in layer.parameters()))

    def leaves(self, name: str = "") -> Iterator[tuple[str, Leaf]]:
        for index, layer in enumerate(self.layers):
            yield from layer.leaves(f"{name}.{index}".lstrip("."))
