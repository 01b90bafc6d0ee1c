"""Names for the types that only Numba or CuPy can check. They are for the reader."""

from typing import Any, TypeAlias

# On the host
DeviceArray: TypeAlias = Any  # a flat array of CuPy's, or on the emulator of NumPy's
KernelFunction: TypeAlias = Any  # a function under `@kernel`
DeviceFunction: TypeAlias = Any  # a function under `@device_function`, or an intrinsic
NumbaType: TypeAlias = Any

# In a kernel
Pointer: TypeAlias = Any  # a `DeviceArray`: the address of its first element, with its dtype
Scalar: TypeAlias = Any  # a float32 or a float64 in a register
