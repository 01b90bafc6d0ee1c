"""Every kernel in plain float64 NumPy: slow, and independent of the kernels that it checks."""

from numbaconv.reference.convolution import *  # noqa: F403
from numbaconv.reference.pooling import *  # noqa: F403
