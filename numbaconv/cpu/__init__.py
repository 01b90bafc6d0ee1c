"""The CPU device. `algorithms.py` lists what it can run."""
