"""The benchmark that `gpu.py` runs in a process of its own, after its checks."""
