"""The public kernels: they check their arguments, allocate their results, and dispatch."""

from numbaconv.functional.convolution import *  # noqa: F403
from numbaconv.functional.pooling import *  # noqa: F403
