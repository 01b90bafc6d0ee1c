"""Layers with an explicit backward pass."""

from numbaconv.nn.activation import ReLU
from numbaconv.nn.containers import Sequential
from numbaconv.nn.convolution import Conv2d, Linear
from numbaconv.nn.layer import Layer, Parameter
from numbaconv.nn.pooling import GlobalAvgPool2d, MaxPool2d

__all__ = [
    "Conv2d",
    "GlobalAvgPool2d",
    "Layer",
    "Linear",
    "MaxPool2d",
    "Parameter",
    "ReLU",
    "Sequential",
]
