"""Convolution and pooling, forward and backward, as hand-written Numba kernels."""

from numbaconv import functional, models, nn, reference
from numbaconv.core.arrays import channels_last
from numbaconv.dispatch import devices
from numbaconv.functional.convolution import *  # noqa: F403
from numbaconv.functional.explain import explain
from numbaconv.functional.pooling import *  # noqa: F403
from numbaconv.onnx import load_onnx
from numbaconv.profiling import profile
from numbaconv.tracing import emulate, trace

__all__ = ["channels_last", "devices", "emulate", "explain", "models", "nn", "profile"]
__all__ += ["load_onnx", "reference", "trace"]
__all__ += functional.convolution.__all__
__all__ += functional.pooling.__all__
