"""The parts of `cpu.py` beside single kernels against PyTorch."""
