"""What kernels of any kind are made of."""
