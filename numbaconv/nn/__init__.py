"""Layers with an explicit backward pass, losses, optimizers and weight files."""

from numbaconv.nn.activation import Dropout, Flatten, Identity, ReLU, Tanh
from numbaconv.nn.containers import Residual, Sequential, SkipConcat
from numbaconv.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Linear,
)
from numbaconv.nn.files import load, save
from numbaconv.nn.gradient_check import check_gradients
from numbaconv.nn.layer import Layer
from numbaconv.nn.losses import cross_entropy, mse_loss
from numbaconv.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d
from numbaconv.nn.optimizers import SGD, Adam
from numbaconv.nn.parameter import Parameter
from numbaconv.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AdaptiveMaxPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool1d,
    GlobalAvgPool2d,
    GlobalAvgPool3d,
    GlobalMaxPool1d,
    GlobalMaxPool2d,
    GlobalMaxPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)

__all__ = [
    "SGD",
    "Adam",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Flatten",
    "GlobalAvgPool1d",
    "GlobalAvgPool2d",
    "GlobalAvgPool3d",
    "GlobalMaxPool1d",
    "GlobalMaxPool2d",
    "GlobalMaxPool3d",
    "Identity",
    "Layer",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Parameter",
    "ReLU",
    "Residual",
    "Sequential",
    "SkipConcat",
    "Tanh",
    "check_gradients",
    "cross_entropy",
    "load",
    "mse_loss",
    "save",
]
