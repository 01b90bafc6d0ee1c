"""The kernels inside PyTorch. Importing this registers the operators `torch.ops.numbaconv.*`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError('numbaconv.torch needs PyTorch: pip install ".[torch]"', name="torch")

from numbaconv.torch.conversion import accelerate

__all__ = ["accelerate"]
